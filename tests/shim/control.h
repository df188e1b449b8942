#pragma once

#include <cstdint>
#include <set>

/// How tests steer the shim's GPUs, and what they can see of them.
namespace shim {

constexpr uint64_t kContextBytes = 100 << 20;

struct Settings {
  bool peers_reach = true;
  bool refuses_peers = false;     ///< Though it has said that they reach each other.
  bool peer_copies_fail = false;  ///< They report success, and deliver nothing.
  bool can_pin = true;
  int capability = 90;
  uint64_t taken_by_others = 0;
  float gemm_error = 0;  ///< Added to each result of cuBLAS.
  float nccl_error = 0;  ///< Added to each result of NCCL.
  bool nccl_fails = false;
  /// The call that this counts down to fails. With `sticky`, all later ones do too.
  int64_t calls_to_failure = -1;
  bool sticky = false;
};

struct Counts {
  int64_t calls = 0;
  int64_t kernels = 0;  ///< Queued or captured by the host, so not those of a replay.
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

/// Memory, streams, events, graphs and handles that have not been given back.
int64_t resources();
uint64_t allocated_bytes(int gpu);

/// What the end of a process would do, and the default settings.
void restart();

}  // namespace shim
