# The CUDA and NCCL plug-ins' own sources, compiled for the host against a stand-in for NVIDIA's
# libraries. Only tests load it.
find_package(Boost REQUIRED COMPONENTS context)
include(${PROJECT_SOURCE_DIR}/src/device/cuda/plugin/Sources.cmake)

set(nccl_plugin ${PROJECT_SOURCE_DIR}/src/distributed/nccl/plugin.cpp)
get_source_file_property(abi_version ${nccl_plugin} TARGET_DIRECTORY shardfit_distributed
                         COMPILE_DEFINITIONS)
set_source_files_properties(${nccl_plugin} PROPERTIES COMPILE_DEFINITIONS ${abi_version})

add_library(cuda_shim SHARED blas.cpp blocks.cpp devices.cpp machine.cpp nccl.cpp streams.cpp
                             ${SHARDFIT_PLUGIN_SOURCES} ${nccl_plugin})
set_source_files_properties(${SHARDFIT_PLUGIN_SOURCES} PROPERTIES LANGUAGE CXX)
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/device/cuda/plugin/runtime.cpp
                            PROPERTIES COMPILE_DEFINITIONS ${SHARDFIT_PLUGIN_VERSION})
target_include_directories(cuda_shim PRIVATE . include ${SHARDFIT_PLUGIN_INCLUDES}
                                     INTERFACE ..)
# Kernels read one array as several types, as CUDA code does.
target_compile_options(cuda_shim PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed -fno-sanitize=fuzzer-no-link>)
if(SHARDFIT_KERNEL_SANITIZE)
  # Unrolled kernels take minutes to instrument.
  target_compile_options(cuda_shim PRIVATE ${SHARDFIT_KERNEL_SANITIZE} -mllvm -pragma-unroll-threshold=0)
endif()
# The scheduler changes threads at every shuffle, so instrumenting it would take most of the time.
set_source_files_properties(blocks.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_link_libraries(cuda_shim PRIVATE Boost::context)
set_target_properties(cuda_shim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/shim)
