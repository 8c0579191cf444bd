# scripts/check-c builds this against an installed library, and runs each program in a scratch folder.
cmake_minimum_required(VERSION 3.16)
project(steadygraph_tests C CXX)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
# CMake would otherwise hide the warnings in our headers.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-g -Wall -Wextra -Wpedantic -Wshadow -Werror)

find_package(steadygraph 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_library(support OBJECT support.c)
add_library(cases OBJECT interface.c refusals.c wrapper.cpp)
foreach(objects support cases)
  target_link_libraries(${objects} PRIVATE steadygraph::steadygraph)
endforeach()

add_executable(interface $<TARGET_OBJECTS:support> $<TARGET_OBJECTS:cases>)
target_link_libraries(interface steadygraph::steadygraph)

add_executable(interface-static $<TARGET_OBJECTS:support> $<TARGET_OBJECTS:cases>)
target_link_libraries(interface-static steadygraph::static)
# Copying a dev build's debug information would take most of the time.
target_link_options(interface-static PRIVATE LINKER:--strip-debug)

add_executable(realtime $<TARGET_OBJECTS:support> realtime.c watch.c)
target_link_libraries(realtime steadygraph::steadygraph Threads::Threads)

add_subdirectory(controller)
