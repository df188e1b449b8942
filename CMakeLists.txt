cmake_minimum_required(VERSION 3.25)
project(shardfit VERSION 0.1.0 LANGUAGES CXX)

option(SHARDFIT_TESTS "Build the tests" OFF)
option(SHARDFIT_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
option(SHARDFIT_WERROR "Treat warnings as errors" OFF)
set(SHARDFIT_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize spells them")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)

set(SHARDFIT_MODULES base encoding hub text checkpoint model plan device runtime engine api cli)
foreach(module IN LISTS SHARDFIT_MODULES)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${module}/CMakeLists.txt)
    add_subdirectory(src/${module})
  endif()
endforeach()

if(SHARDFIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
