shardfit_module(device
  SOURCES host_device.cpp random_weight.cpp host_rounding.cpp step_case.cpp
          reference/reference_device.cpp reference/steps.cpp
          cpu/cpu_device.cpp cpu/isa.cpp cpu/kernels.cpp cpu/rounded.cpp cpu/schedule.cpp
  USES encoding
  LINKS hwy::hwy)
add_subdirectory(cuda)
