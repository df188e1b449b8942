#include "device/cuda/gpu.h"

#include "base/error.h"

namespace shardfit::cuda {

void Gpu::check(const Status& status) const {
  if (status.ok()) return;
  const std::string cause = fmt::format("{} ({})", status.message, status.call);
  if (status.kind == Status::Kind::lost) {
    throw DeviceLostError(
        fmt::format("cuda:{} is lost: {}. This process can use no GPU again; restart it, and if "
                    "that does not help, leave the GPU out of CUDA_VISIBLE_DEVICES",
                    index, cause),
        index);
  }
  if (status.kind == Status::Kind::out_of_memory) {
    fail<IoError>("cuda:{}: {}; lower --max-memory, or stop other programs on it", index, cause);
  }
  fail<CheckError>("cuda:{} failed: {}", index, cause);
}

}  // namespace shardfit::cuda
