// Collects the statistics of a linear layer's inputs: per-channel ranges and the Hessian.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compress/calibration/hessian.h"
#include "runtime/host_view.h"

namespace shardfit {

/// Statistics of a layer's inputs over all calibration tokens. They are the same on every rank.
struct InputStatistics {
  int64_t tokens = 0;
  std::vector<float> absmax;       ///< Largest magnitude of each input channel.
  std::vector<float> sum_squares;  ///< Sum of squares of each input channel.
  std::optional<Hessian> hessian;
  std::optional<Hessian> output_hessian;  ///< Cost of errors in the layer's outputs, if known.
};

/// Accumulates statistics over this rank's tokens. The Hessian's matmuls run on the rank's device.
class InputObserver {
 public:
  InputObserver(int64_t width, bool wants_hessian, const CalibrationContext& ctx);

  /// Returns the memory that an observer needs, as (host bytes, device bytes). The host bytes
  /// include the Hessian.
  static std::pair<uint64_t, uint64_t> bytes_for(int64_t width, const BatchSizes& batch_sizes,
                                                 DeviceKind kind, int threads);

  /// Adds `rows` [tokens, width]. `weights` holds one factor per token. The factors scale the rows
  /// in the Hessian, but not in the other statistics.
  void add(std::span<const float> rows, std::span<const float> weights);
  /// All-reduces the statistics and resets the observer, so all ranks must call this together.
  /// Throws a CheckError that names `layer` if a sum is not finite.
  InputStatistics finish(const std::string& layer);

 private:
  void accumulate_hessian();

  int64_t width_;
  const CalibrationContext& ctx_;
  InputStatistics sums_;
  std::vector<float> hessian_sum_;
  std::span<float> pending_;  // Inputs not yet in the Hessian, as [width, hessian_tokens].
  int64_t pending_tokens_ = 0;
  std::unique_ptr<Device> device_;
  std::optional<HostView> to_device_;
  std::optional<HostView> from_device_;
  Region inputs_;
  Region outputs_;
  std::vector<std::unique_ptr<Program>> panels_;
};

}  // namespace shardfit
