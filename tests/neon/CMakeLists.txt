# Cross-compiles the CPU device and its op tests for 64-bit Arm, to run under qemu-user.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(shardfit_neon LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/cmake/Compiler.cmake)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

set(googletest /usr/src/googletest/googletest)
add_library(gtest STATIC ${googletest}/src/gtest-all.cc ${googletest}/src/gtest_main.cc)
target_include_directories(gtest SYSTEM PUBLIC ${googletest}/include PRIVATE ${googletest})

set(sources
    base/error.cpp base/thread_pool.cpp quant/kv_layout.cpp quant/matrix.cpp
    device/host_device.cpp device/selftest/random_weight.cpp device/host_fake_quant.cpp device/selftest/op_test.cpp
    device/selftest/forward_cases.cpp device/selftest/tolerances.cpp device/reference/kernels.cpp
    device/reference/recurrence.cpp device/reference/training.cpp device/selftest/training_cases.cpp
    device/cpu/cpu_device.cpp device/cpu/kernels.cpp device/cpu/quantized_matmul.cpp
    device/cpu/moe.cpp device/cpu/schedule.cpp)
list(TRANSFORM sources PREPEND ${root}/src/)
add_library(cpu_device OBJECT ${sources})
target_include_directories(cpu_device PUBLIC ${root}/src ${root}/include)
target_compile_definitions(cpu_device PUBLIC FMT_HEADER_ONLY)
target_compile_options(cpu_device PRIVATE -O2 ${SHARDFIT_SIMD_LOOPS})
set_source_files_properties(${root}/src/device/cpu/kernels.cpp ${root}/src/device/cpu/quantized_matmul.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(neon_test ${root}/tests/cpp/device/forward_ops_test.cpp
               ${root}/tests/cpp/device/sharded_ops_test.cpp
               ${root}/tests/cpp/device/training_ops_test.cpp
               ${root}/tests/cpp/device/cpu_ops_test.cpp
               ${root}/tests/cpp/device/quantized_ops_test.cpp only_neon.cpp)
target_include_directories(neon_test PRIVATE ${root}/tests/cpp)
target_link_libraries(neon_test PRIVATE cpu_device gtest)
# The host has no Arm builds of the other libraries. The op tests never reach the code that needs
# them (files, NUMA binding, messages), and would crash if they did.
target_link_options(neon_test PRIVATE -static -Wl,--unresolved-symbols=ignore-all)
