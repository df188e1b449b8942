#include "device/cuda/gpu.h"

#include "base/error.h"
#include "device/cuda/driver.h"

namespace shardfit::cuda {

void fail_as_lost(int gpu, std::string_view cause) {
  throw DeviceLostError(
      fmt::format("cuda:{} is lost: {}. This process can use no GPU again; restart it with {}", gpu,
                  cause, driver().visible_devices_without(gpu)),
      gpu);
}

void Gpu::check(const Status& status) const {
  if (status.ok()) return;
  const std::string cause = fmt::format("{} ({})", status.message, status.call);
  if (status.kind == Status::Kind::lost) fail_as_lost(index, cause);
  if (status.kind == Status::Kind::out_of_memory) {
    fail<IoError>("cuda:{}: {}; lower --max-memory, or stop other programs on it", index, cause);
  }
  fail<CheckError>("cuda:{} failed: {}", index, cause);
}

}  // namespace shardfit::cuda
