#include "device/cpu/isa.h"

// qemu runs all that was built, so Highway's library need not ask the CPU.
std::vector<const shardfit::cpu::Kernels*> shardfit::cpu::runnable_kernels() {
  return built_kernels();
}
