// Results of `ModelFiles::verify` and `doctor`, which test devices and the links between them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

/// How far a module's output (hidden states or logits) is from that of a CPU-only run.
struct BlockError {
  std::string module;
  std::string device;
  /// Relative error of the worst token: norm(actual - expected) / norm(expected). It is infinite if
  /// the values contain NaN or infinity.
  double error = 0;
};

/// The result of `ModelFiles::verify`.
struct Verification {
  bool ok() const { return symptoms.empty(); }
  std::string to_json() const;

  std::vector<Fault> faults;
  /// A description of each problem. If the model itself gives NaN or infinity, that is listed here
  /// and not in `faults`.
  std::vector<std::string> symptoms;
  /// The numerical error of each module, in the model's order. Empty if a fault prevented the run.
  std::vector<BlockError> blocks;
  std::optional<BlockError> first_divergence;
  std::optional<double> max_logit_error;
  int64_t tokens = 0;  ///< Number of tokens compared.
};

/// Test result and speeds of one device. A speed is unset if a fault prevented its measurement.
struct DeviceReport {
  std::string name;
  bool ok = true;
  uint64_t budget_bytes = 0;
  /// The device shares the host's cores with other devices. Its speeds are then the whole host's.
  bool shares_cores = false;
  std::optional<double> read_bytes_per_second;
  std::optional<double> flops;
};

struct LinkReport {
  std::string from;
  std::string to;
  bool ok = true;
  /// For a bad link, this is the speed of copies staged through host memory.
  std::optional<double> bytes_per_second;
};

/// The speed of the disk that holds shardfit's temporary files.
struct DiskReport {
  std::string folder;
  double read_bytes_per_second = 0;
  bool is_direct = false;  ///< Whether that is the speed of direct I/O.
};

/// The machine's resources and libraries. A library's string describes the library, or says why it
/// is unavailable.
struct MachineLimits {
  uint64_t memory_bytes = 0;
  std::string memory_source;
  int cores = 0;
  std::optional<int> cpu_quota;  ///< The cgroup CPU quota, in cores.
  int numa_nodes = 0;
  std::string instruction_set;
  std::string driver;
  std::string nccl;
  std::string mpi;
  std::string blas;
};

/// The result of `doctor`.
struct Checkup {
  bool ok() const { return symptoms.empty(); }
  /// Returns JSON in the format that `PlacementOptions::hardware` reads.
  std::string to_json() const;

  std::vector<Fault> faults;
  std::vector<std::string> symptoms;
  std::vector<DeviceReport> devices;
  std::vector<LinkReport> links;
  MachineLimits limits;
  std::optional<DiskReport> disk;  ///< Unset if no folder on a disk can be written.
};

}  // namespace shardfit
