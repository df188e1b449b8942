#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

/// How far the hidden states after a module, or the logits, lie from those of a run on one device.
struct BlockError {
  std::string module;
  std::string device;
  /// Of the worst token: the length of the difference over that of the right values. It is infinite
  /// where they are not finite.
  double error = 0;
};

/// What `ModelFiles::verify` found.
struct Verification {
  bool ok() const { return symptoms.empty(); }
  std::string to_json() const;

  std::vector<Fault> faults;
  std::vector<std::string> symptoms;  ///< In words. A model that overflows has one, and no fault.
  /// In the order of the model. It is empty if a fault let nothing run.
  std::vector<BlockError> blocks;
  std::optional<BlockError> first_divergence;
  std::optional<double> max_logit_error;
  int64_t tokens = 0;  ///< That were compared.
};

/// A speed is missing where a fault let nothing be timed.
struct DeviceReport {
  std::string name;
  bool ok = true;
  uint64_t budget_bytes = 0;
  bool shares_cores = false;  ///< Its speeds are those of all the host's cores.
  std::optional<double> read_bytes_per_second;
  std::optional<double> flops;
};

struct LinkReport {
  std::string from;
  std::string to;
  bool ok = true;
  std::optional<double> bytes_per_second;  ///< Of a bad link, through the host.
};

/// What bounds a run on this machine. A text says what is there, or why it is not.
struct MachineLimits {
  uint64_t memory_bytes = 0;
  std::string memory_source;
  int cores = 0;
  std::optional<int> cpu_quota;  ///< Of a cgroup, in cores.
  int numa_nodes = 0;
  std::string instruction_set;
  std::string driver;
  std::string nccl;
  std::string mpi;
  std::string blas;
};

/// What `doctor` found.
struct Checkup {
  bool ok() const { return symptoms.empty(); }
  /// As `PlacementOptions::hardware` reads it.
  std::string to_json() const;

  std::vector<Fault> faults;
  std::vector<std::string> symptoms;
  std::vector<DeviceReport> devices;
  std::vector<LinkReport> links;
  MachineLimits limits;
};

}  // namespace shardfit
