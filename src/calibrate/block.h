// Runs the calibration samples through one transformer block at a time, and compresses its layers.
#pragma once

#include <functional>
#include <optional>

#include "calibrate/segment.h"
#include "calibrate/treat.h"

namespace shardfit {

/// Splits every block into subgraphs, with a cut before each set of layers that is compressed or
/// smoothed. Throws if the recipe cannot be applied, for example if an N:M pattern does not divide
/// a row or a smoothing mapping matches nothing.
std::vector<std::vector<Leg>> schedule_legs(const Graph& model, const WeightSelection& selection,
                                            const std::optional<Smoothing>& smoothing);

/// Runs this rank's samples through the model, and compresses each block on the way.
class Calibrator {
 public:
  struct Settings {
    const Graph& model;
    const std::optional<Smoothing>& smoothing;
    RuntimeConfig sizing;
    bool spills = false;
    /// Whether per-channel scales may be folded into the preceding node. If false, any compressed
    /// layer can replace its original independently of the others, which `--fit` needs.
    bool stretches = true;
  };

  Calibrator(const Settings& settings, const Samples& samples, BlockWeights& weights,
             const Crew& crew);

  Spool new_spool(int64_t width) const { return {tokens_, width, settings_.spills}; }
  /// Returns the embeddings of all samples, which are the first block's inputs.
  Spools embed() const;
  /// Runs one subgraph with the current weights.
  void forward(const Leg& leg, Spools& spools);
  /// Compresses one block. `stores` holds the block's inputs before the call and its outputs after.
  /// Calls `on_subgraph` after each subgraph.
  void compress(std::span<const Leg> legs, Spools& spools, std::vector<Fallback>& fallbacks,
                const std::function<void()>& on_leg);

 private:
  void treat_linears(const Leg& leg, Spools& spools, Treater& treater);
  Statistics observe(const Spool& inputs, std::span<Slab* const> slabs) const;

  Settings settings_;
  const Samples& samples_;
  int64_t tokens_ = 0;
  BlockWeights& weights_;
  const Crew& crew_;
};

}  // namespace shardfit
