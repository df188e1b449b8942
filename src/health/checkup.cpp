#include "health/checkup.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "device/blocking.h"
#include "device/host_call.h"
#include "quant/cpu_workspace.h"
#include "quant/gpu_workspace.h"
#include "runtime/direct_reader.h"
#include "runtime/guard/checked_copier.h"
#include "runtime/open_devices.h"
#include "runtime/spill_file.h"

namespace shardfit {
namespace {

constexpr uint64_t kScanBytes = 512 * kMiB;  // Larger than the hardware caches.
constexpr uint64_t kCopyBytes = 32 * kMiB;

/// Returns `amount` per second in the fastest of a few rounds. Other load can only slow a round.
template <typename Work>
double rate_of(double amount, Device& device, const Work& work) {
  using Clock = std::chrono::steady_clock;
  double best_seconds = HUGE_VAL;
  for (int round = 0; round < 6; ++round) {
    const Clock::time_point start = Clock::now();
    work();
    device.record(Queue::compute).wait();
    best_seconds =
        std::min(best_seconds, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return amount / best_seconds;
}

/// The memory is filled because untouched pages all map to one zero page, and because zeros are
/// cheaper to multiply.
Region allocate_filled(Device& device, uint64_t bytes) {
  const Region all{device.allocate(bytes, bytes), 0, bytes};
  std::vector<uint16_t> block(128 * kKiB);
  // The values have a magnitude near 1, whether read as bf16 or as f32.
  for (size_t i = 0; i < block.size(); ++i) block[i] = 0x3f00 | (hash_bits(1, i) & 0x80ff);
  const auto block_bytes = std::as_bytes(std::span(block));
  for_each_fragment(bytes, block_bytes.size(), [&](uint64_t first, uint64_t count) {
    upload_sync(device, block_bytes.first(count), all.part(first, count));
  });
  return all;
}

uint64_t test_bytes_for(const DeviceBudget& device, uint64_t max_bytes) {
  return std::clamp<uint64_t>(device.bytes / 2 / kMiB * kMiB, kMiB, max_bytes);
}

double measure_reads(Device& device, uint64_t bytes) {
  const Region memory = allocate_filled(device, bytes);
  return rate_of(static_cast<double>(bytes), device, [&] { device.scan(memory); });
}

double measure_flops(Device& device, const DeviceBudget& budget, int threads) {
  const DeviceKind kind = budget.name.kind;
  int64_t width = kind == DeviceKind::cuda ? 4096 : kind == DeviceKind::cpu ? 2048 : 256;
  while (width > 128 && static_cast<uint64_t>(8 * width * width) > budget.bytes) width /= 2;
  const int64_t tokens = width / 4;
  const Matrix matrix{Encoding::bf16, width, width};
  const auto operand = [&] {
    return Operand{allocate_filled(device, tokens * width * sizeof(float)), RowKind::tokens, width};
  };
  const uint64_t workspace = kind == DeviceKind::cuda
                                 ? gpu::matmul_workspace_bytes(tokens, matrix, true)
                                 : threads * cpu::thread_workspace_bytes(tokens, width, 0, 0) +
                                       tokens * cpu::staged_row_bytes(matrix, true);
  const auto program =
      device.prepare({op::Linear{.in = operand(),
                                 .weight = {allocate_filled(device, matrix.bytes()), matrix},
                                 .out = operand(),
                                 .quantize_activations = true}},
                     {.workspace = allocate_filled(device, workspace)});
  return rate_of(2.0 * static_cast<double>(tokens * width * width), device,
                 [&] { device.run(*program, {tokens}); });
}

std::optional<DiskReport> measure_disk() {
  constexpr uint64_t kFileBytes = 64 * kMiB;
  // Some file systems compress, so the bytes are random.
  std::vector<uint32_t> block(kMiB / sizeof(uint32_t));
  for (size_t i = 0; i < block.size(); ++i) block[i] = static_cast<uint32_t>(hash_bits(1, i));
  try {
    File file = open_spill_file(kFileBytes);
    std::vector<StoredRange> ranges;
    for (uint64_t offset = 0; offset < kFileBytes; offset += kMiB) {
      write_at(file, offset, std::as_bytes(std::span(block)));
      ranges.push_back({0, offset, kMiB});
    }
    file.sync();
    const DiskSpeed speed = time_disk({&file, 1}, ranges, 8 * kMiB);
    return DiskReport{spill_folder().string(),
                      speed.prefers_direct() ? speed.direct : speed.buffered,
                      speed.prefers_direct()};
  } catch (const Error&) {
    return std::nullopt;
  }
}

class CheckupRunner {
 public:
  CheckupRunner(int threads, const RuntimeEnv& env) : threads_(threads), opener_(env, threads) {}

  Checkup run(std::span<const DeviceBudget> devices) {
    for (const DeviceBudget& device : devices) examine(device);
    for (size_t from = 0; from < devices.size(); ++from) {
      for (size_t to = 0; to < devices.size(); ++to) {
        if (from != to && checkup_.devices[from].ok && checkup_.devices[to].ok)
          examine(devices[from], devices[to]);
      }
    }
    checkup_.disk = measure_disk();
    return checkup_;
  }

 private:
  void examine(const DeviceBudget& device) {
    DeviceReport& report = checkup_.devices.emplace_back(DeviceReport{
        .name = device.name.text(),
        .budget_bytes = device.bytes,
        .shares_cores =
            device.name.is_host() && device.name.index >= 0 && !numa_node_of(device.name)});
    report.ok =
        (device.name.is_host() || !are_gpus_lost_) && passes([&] {
          FaultCollector findings;
          opener_.test_kernels(device.name, {.caches = {{KvEncoding::bf16, 1, 128}}}, findings);
          findings.throw_if_any();
          report.read_bytes_per_second =
              measure_reads(*opener_.open(device.name), test_bytes_for(device, kScanBytes));
          report.flops = measure_flops(*opener_.open(device.name), device, threads_);
        });
  }

  void examine(const DeviceBudget& from, const DeviceBudget& to) {
    LinkReport& report = checkup_.links.emplace_back(LinkReport{from.name.text(), to.name.text()});
    const auto time = [&](const CheckConfig& checks) {
      report.bytes_per_second = measure_link({from, to}, checks);
    };
    report.ok = passes([&] { time({.enabled = true}); });
    if (report.ok) return;
    passes([&] { time({.enabled = true, .staged_links = {{from.name, to.name}}}); });
  }

  double measure_link(const std::array<DeviceBudget, 2>& ends, const CheckConfig& checks) {
    const std::array devices = {opener_.open(ends[0].name), opener_.open(ends[1].name)};
    const CheckedCopier::DevicePair pair{0, 1};
    CheckedCopier checked(devices, ends, {pair}, checks);
    checked.test_links();
    const uint64_t bytes =
        std::min(test_bytes_for(ends[0], kCopyBytes), test_bytes_for(ends[1], kCopyBytes));
    const Region from = allocate_filled(*devices[0], bytes);
    const Region to{devices[1]->allocate(bytes, bytes), 0, bytes};
    // Host memory is pinned, as it is for weights that stream from the host.
    const std::unique_ptr<PinnedMemory> pin =
        ends[0].name.is_host() ? devices[1]->pin(host_bytes(from)) : nullptr;
    checked.transfer(pair, from, to);
    checked.verify();
    CheckedCopier unchecked(devices, ends, {pair}, {.staged_links = checks.staged_links});
    return rate_of(static_cast<double>(bytes), *devices[1],
                   [&] { unchecked.transfer(pair, from, to); });
  }

  template <typename Test>
  bool passes(const Test& test) {
    try {
      test();
      return true;
    } catch (const FaultError& error) {
      are_gpus_lost_ |= dynamic_cast<const DeviceLostError*>(&error) != nullptr;
      for (const Fault& fault : error.faults()) {
        if (std::ranges::count(checkup_.faults, fault) == 0) checkup_.faults.push_back(fault);
      }
      checkup_.symptoms.emplace_back(error.what());
    } catch (const Error& error) {
      checkup_.symptoms.emplace_back(error.what());
    }
    return false;
  }

  int threads_;
  DeviceOpener opener_;
  Checkup checkup_;
  bool are_gpus_lost_ = false;
};

}  // namespace

Checkup run_checkup(std::span<const DeviceBudget> devices, int threads, const RuntimeEnv& env) {
  return CheckupRunner(threads, env).run(devices);
}

}  // namespace shardfit
