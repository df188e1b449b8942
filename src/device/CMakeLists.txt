shardfit_module(device
  SOURCES host_device.cpp host_fake_quant.cpp cpu/cpu_device.cpp cpu/quantized_matmul.cpp cpu/isa.cpp
          cpu/kernels.cpp cpu/moe.cpp cpu/schedule.cpp reference/kernels.cpp
          reference/recurrence.cpp reference/reference_device.cpp reference/training.cpp
          selftest/forward_cases.cpp selftest/op_test.cpp selftest/random_weight.cpp
          selftest/tolerances.cpp selftest/training_cases.cpp
  USES quant
  LINKS hwy::hwy)

# Highway includes these again for each instruction set.
set_source_files_properties(cpu/kernels.cpp cpu/quantized_matmul.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set_source_files_properties(cpu/kernels.cpp PROPERTIES COMPILE_OPTIONS "${SHARDFIT_SIMD_LOOPS}")
# Without this option, GCC spills the running sums of loops whose instructions are written in
# assembly. With it, GCC spills those of the float kernels.
set_source_files_properties(cpu/quantized_matmul.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-coalesce-vars>)

# Instrumented kernels take minutes to compile for each instruction set.
if(SHARDFIT_SANITIZE)
  set_source_files_properties(cpu/kernels.cpp cpu/quantized_matmul.cpp PROPERTIES
    COMPILE_DEFINITIONS "SHARDFIT_TARGETS=(HWY_AVX2|HWY_NEON)")
  set_property(SOURCE cpu/kernels.cpp cpu/quantized_matmul.cpp APPEND
               PROPERTY COMPILE_OPTIONS ${SHARDFIT_KERNEL_SANITIZE})
endif()

add_subdirectory(cuda)
