// Runs the calibration samples through one transformer block at a time, and compresses its layers.
#pragma once

#include <functional>
#include <optional>

#include "compress/calibration/activation_store.h"
#include "compress/calibration/layer_compressor.h"
#include "compress/calibration/samples.h"
#include "compress/calibration/subgraph.h"
#include "runtime/executor.h"

namespace shardfit {

/// Splits every block into subgraphs, with a cut before each set of layers that is compressed or
/// smoothed. Throws if the recipe cannot be applied, for example if an N:M pattern does not divide
/// a row or a smoothing mapping matches nothing.
std::vector<std::vector<Subgraph>> partition_blocks(const Graph& model,
                                                    const WeightSelection& selection,
                                                    const std::optional<Smoothing>& smoothing);

/// Each rank's calibrator runs only that rank's samples.
class Calibrator {
 public:
  struct Settings {
    const Graph& model;
    const std::optional<Smoothing>& smoothing;
    bool spills_to_disk = false;
    /// Whether per-channel scales may be folded into the preceding node. `--fit` sets this to
    /// false, because it swaps compressed layers into the original model independently of each
    /// other.
    bool scales_channels = true;
  };

  Calibrator(const Settings& settings, const Samples& samples, BlockWeights& weights,
             const CalibrationContext& ctx);

  ActivationStore new_store(int64_t width) const {
    return {tokens_, width, settings_.spills_to_disk};
  }
  /// Runs one subgraph over all samples, with the current weights. An output that is not finite is
  /// a CheckError.
  void forward(const Subgraph& subgraph, ActivationStores& stores);
  /// Compresses one block. `stores` holds the block's inputs before the call and its outputs after.
  /// Calls `on_subgraph` after each subgraph.
  void compress(std::span<const Subgraph> subgraphs, ActivationStores& stores,
                std::vector<Fallback>& fallbacks, const std::function<void()>& on_subgraph);

 private:
  void compress_linears(const Subgraph& subgraph, ActivationStores& stores,
                        LayerCompressor& compressor, const CalibrationContext& ctx);
  InputStatistics observe(const ActivationStore& inputs, std::span<WeightEntry* const> entries,
                          const CalibrationContext& ctx) const;
  Executor load(ExtractedGraph& part, const ActivationStores& stores);

  Settings settings_;
  const Samples& samples_;
  int64_t tokens_ = 0;
  BlockWeights& weights_;
  const CalibrationContext& ctx_;
};

}  // namespace shardfit
