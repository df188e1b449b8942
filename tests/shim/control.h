// Lets tests configure the shim's simulated GPUs, inject failures and read counters.

#pragma once

#include <cstdint>
#include <set>

namespace shim {

constexpr uint64_t kContextBytes = 100 << 20;

struct Settings {
  bool peer_access = true;
  /// Enabling peer access fails, although it was reported as possible.
  bool refuses_peers = false;
  bool peer_copies_fail = false;  ///< Peer copies report success, but copy nothing.
  bool can_pin = true;
  int capability = 90;
  uint64_t taken_by_others = 0;
  float gemm_error = 0;  ///< Added to each result of cuBLAS.
  float nccl_error = 0;  ///< Added to each result of NCCL.
  bool nccl_fails = false;
  /// Number of API calls that succeed before one fails. With `sticky`, all later calls fail too.
  int64_t calls_to_failure = -1;
  bool sticky = false;
};

struct Counts {
  int64_t calls = 0;
  int64_t kernels = 0;  ///< Kernels that the host launched or captured. Graph replays do not count.
  std::set<const void*> kernel_functions;
  int64_t replays = 0;
  int64_t gemms = 0;
  int64_t peer_copies = 0;
  int64_t nccl_calls = 0;
  uint64_t uploaded_bytes = 0;
  uint64_t downloaded_bytes = 0;
  /// Uploads that the order of the streams allowed to run before a kernel that was queued earlier.
  int64_t overlapped_uploads = 0;
};

Settings& settings();
Counts& counts();

/// Returns the number of allocations, streams, events, graphs and handles not yet released.
int64_t resources();
uint64_t allocated_bytes(int gpu);

/// Releases everything, as the end of a process would, and restores the default settings.
void restart();

}  // namespace shim
