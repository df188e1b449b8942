cmake_minimum_required(VERSION 3.25)
project(shardfit VERSION 0.2.0 LANGUAGES CXX)

option(SHARDFIT_TESTS "Build the tests" OFF)
option(SHARDFIT_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
option(SHARDFIT_WERROR "Treat warnings as errors" OFF)
set(SHARDFIT_CUDA AUTO CACHE STRING "Build the CUDA plug-in: ON, OFF, or AUTO if the toolkit is found")
set(SHARDFIT_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize spells them")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)

set(SHARDFIT_MODULES base quant hub text checkpoint model plan device distributed runtime
                     fault_injection health engine compress train server api cli)
foreach(module IN LISTS SHARDFIT_MODULES)
  add_subdirectory(src/${module})
endforeach()
if(SHARDFIT_SANITIZE)
  # Optimizing these doubles the time of their build, and the tests spend little in them.
  # Not `text`: unoptimized, its deepest template would overflow the stack under ASan.
  foreach(module hub checkpoint model distributed runtime fault_injection health engine compress train
                server api)
    target_compile_options(shardfit_${module} PRIVATE -O0)
  endforeach()
endif()

if(SKBUILD)
  add_subdirectory(src/python)
elseif(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()

if(SHARDFIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
endif()
