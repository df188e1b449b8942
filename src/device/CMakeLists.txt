shardfit_module(device
  SOURCES allowances.cpp host_device.cpp host_rounding.cpp random_weight.cpp recurrent_cases.cpp
          rule_cases.cpp step_builders.cpp step_case.cpp training_cases.cpp cpu/cpu_device.cpp
          cpu/experts.cpp cpu/isa.cpp cpu/kernels.cpp cpu/rounded.cpp cpu/schedule.cpp
          reference/recurrence.cpp reference/reference_device.cpp reference/steps.cpp
          reference/training.cpp
  USES quant
  LINKS hwy::hwy)

# Highway includes these again for each instruction set.
set_source_files_properties(cpu/kernels.cpp cpu/rounded.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set_source_files_properties(cpu/kernels.cpp PROPERTIES COMPILE_OPTIONS "${SHARDFIT_SIMD_LOOPS}")

# Instrumented kernels take minutes to compile for each instruction set, and no fuzzer reaches them.
if(SHARDFIT_SANITIZE)
  set_source_files_properties(cpu/kernels.cpp cpu/rounded.cpp PROPERTIES
    COMPILE_DEFINITIONS "SHARDFIT_TARGETS=(HWY_AVX2|HWY_NEON)")
endif()
if(SHARDFIT_FUZZ)
  target_compile_options(shardfit_device PRIVATE -fno-sanitize=fuzzer-no-link)
endif()

add_subdirectory(cuda)
