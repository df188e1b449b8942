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
  set(unoptimized hub checkpoint model distributed runtime fault_injection health engine compress
                  train server api)
  # Under ASan, the deepest chat template would overflow the stack, and the planner's tests are long.
  if(SHARDFIT_SANITIZE STREQUAL "thread")
    list(APPEND unoptimized text plan)
  endif()
  foreach(module IN LISTS unoptimized)
    target_compile_options(shardfit_${module} PRIVATE -O0)
  endforeach()
endif()
if(SHARDFIT_FUZZ)
  # These modules parse nothing, so the fuzzers need no coverage of them.
  foreach(module device distributed runtime health train api)
    target_compile_options(shardfit_${module} PRIVATE -fno-sanitize=fuzzer-no-link)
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
