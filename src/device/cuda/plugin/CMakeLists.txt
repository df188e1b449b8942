# The CUDA plug-in. It needs nothing but the toolkit, so this folder can also be built alone.
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Code for 8.0 runs on all of 8.x; the driver compiles the PTX of 9.0 for later GPUs.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to compile for")
endif()
project(shardfit_cuda LANGUAGES CXX CUDA)

find_package(CUDAToolkit 12.0 REQUIRED)
include(Sources.cmake)
if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

set_directory_properties(PROPERTIES COMPILE_OPTIONS "")  # The program's are not for nvcc.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake 3.25.1 does not know it yet.
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})

add_library(shardfit_cuda MODULE ${SHARDFIT_PLUGIN_SOURCES})
target_include_directories(shardfit_cuda PRIVATE ${SHARDFIT_PLUGIN_INCLUDES})
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS ${SHARDFIT_PLUGIN_VERSION})
target_compile_options(shardfit_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
if(SHARDFIT_WERROR)
  target_compile_options(shardfit_cuda PRIVATE
    $<IF:$<COMPILE_LANGUAGE:CUDA>,-Werror=all-warnings,-Werror>)
endif()
target_link_libraries(shardfit_cuda PRIVATE CUDA::cudart_static CUDA::cublas)
set_target_properties(shardfit_cuda PROPERTIES
  UNITY_BUILD OFF CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
