// The entry point of the CUDA tests. Without a usable GPU, it reports them as skipped.

#include "gpus.h"

#include <iostream>

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  if (const std::string absence = shardfit::cuda::driver().absence(0); !absence.empty()) {
    constexpr int kSkipped = 77;
    std::cout << "There is no GPU to test: " << absence << "\n";
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
