# Defines steadygraph::steadygraph, the shared library, and steadygraph::static.
get_filename_component(_steadygraph_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET steadygraph::steadygraph)
  add_library(steadygraph::steadygraph SHARED IMPORTED)
  set_target_properties(steadygraph::steadygraph PROPERTIES
    IMPORTED_LOCATION "${_steadygraph_prefix}/lib/@SONAME@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_steadygraph_prefix}/include")

  add_library(steadygraph::static STATIC IMPORTED)
  set_target_properties(steadygraph::static PROPERTIES
    IMPORTED_LOCATION "${_steadygraph_prefix}/lib/libsteadygraph.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_steadygraph_prefix}/include"
    INTERFACE_LINK_LIBRARIES "@SYSTEM_LIBRARIES@"
    INTERFACE_LINK_OPTIONS "LINKER:--gc-sections")
endif()

unset(_steadygraph_prefix)
