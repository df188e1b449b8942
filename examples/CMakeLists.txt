cmake_minimum_required(VERSION 3.25)
project(shardfit_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(shardfit 0.1 REQUIRED)
endif()

add_executable(example_generate generate.cpp)
target_link_libraries(example_generate PRIVATE shardfit::shardfit)
