cmake_minimum_required(VERSION 3.16)
project(controller CXX)

option(STATIC "Link steadygraph into the program" OFF)

find_package(steadygraph 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(controller controller.cpp)
target_compile_features(controller PRIVATE cxx_std_17)
target_link_libraries(controller PRIVATE
  $<IF:$<BOOL:${STATIC}>,steadygraph::static,steadygraph::steadygraph> Threads::Threads)
