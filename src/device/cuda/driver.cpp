#include "device/cuda/driver.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/error.h"
#include "base/plugin.h"
#include "base/strings.h"
#include "device/cuda/gpu.h"

namespace shardfit::cuda {
namespace {

constexpr int kMinCapability = 80;

std::string visibility() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible == nullptr ? "" : fmt::format(" with CUDA_VISIBLE_DEVICES={}", quote(visible));
}

Driver broken(std::string problem) {
  return {.problem = std::move(problem), .is_broken = true};
}

Driver find_driver() {
  if (const auto path = environment("SHARDFIT_CUDA_PLUGIN")) return open_driver(*path);
  // Check for the driver first, because the plug-in loads hundreds of MiB of cuBLAS.
  if (::dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    return {.problem = "NVIDIA's driver is not installed"};
  }
  return open_driver("libshardfit_cuda.so");
}

}  // namespace

Driver open_driver(const std::string& path) {
  Driver opened;
  try {
    opened.runtime =
        &open_plugin<Runtime>("CUDA", path, "shardfit_cuda_runtime", SHARDFIT_PLUGIN_VERSION,
                              "the CUDA toolkit to build and cuBLAS to run");
  } catch (const IoError& error) {
    return broken(error.what());
  }
  const Status status = opened.runtime->count_gpus(&opened.gpus);
  if (status.ok()) return opened;
  if (status.kind == Status::Kind::no_gpu)
    return {.problem = "the driver sees none" + visibility()};
  return broken(fmt::format("the driver does not start{} ({})", visibility(), status.message));
}

const Driver& driver() {
  static const Driver found = find_driver();
  return found;
}

std::string Driver::why_unavailable(int gpu) const {
  if (gpus == 0) return problem;
  if (gpu >= gpus) return fmt::format("the driver sees {}{}, numbered from 0", gpus, visibility());
  int version = 0;
  if (const Status status = runtime->capability(gpu, &version); !status.ok()) return status.message;
  if (version >= kMinCapability) return "";
  return fmt::format("its compute capability is {}.{}, and the kernels need 8.0", version / 10,
                     version % 10);
}

std::string Driver::visible_devices_without(int gpu) const {
  const std::string visible = environment("CUDA_VISIBLE_DEVICES").value_or("");
  const std::vector<std::string_view> names = split(visible, ',');
  std::vector<std::string> kept;
  for (int index = 0; index < gpus; ++index) {
    if (index == gpu) continue;
    const bool is_named = !visible.empty() && index < std::ssize(names);
    kept.push_back(is_named ? printable(trim(names[index])) : std::to_string(index));
  }
  return "CUDA_VISIBLE_DEVICES=" + (kept.empty() ? "''" : join(kept, ","));
}

std::string Driver::summary() const {
  if (gpus == 0) return problem;
  int version = 0;
  if (const Status status = runtime->driver_version(&version); !status.ok()) return status.message;
  return fmt::format("CUDA {}.{}, and it sees {}{}", version / 1000, version % 1000 / 10,
                     gpus == 1 ? "one GPU" : fmt::format("{} GPUs", gpus), visibility());
}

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
