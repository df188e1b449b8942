// The entry point of the CUDA tests. Without a usable GPU, it reports them as skipped.

#include "gpus.h"

#include <iostream>

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  if (const std::string reason = shardfit::cuda::driver().why_unavailable(0); !reason.empty()) {
    constexpr int kSkipped = 77;
    std::cout << "There is no GPU to test: " << reason << "\n";
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
