#pragma once

#include <functional>
#include <optional>

#include "calibrate/segment.h"
#include "calibrate/treat.h"

namespace shardfit {

/// The legs of each block, by what a selection and smoothing change in it. It refuses what could
/// not be done: a run of zeros that does not divide a row, or a norm to smooth that is not there.
std::vector<std::vector<Leg>> schedule_legs(const Description& model, const Selection& selection,
                                            const std::optional<Smoothing>& smoothing);

/// Takes this rank's samples through the model, and compresses each block on the way.
class Calibrator {
 public:
  struct Settings {
    const Description& model;
    const std::optional<Smoothing>& smoothing;
    Sizing sizing;
    bool spills = false;
    bool stretches = true;  ///< Without it, each layer can stand in for its original alone.
  };

  Calibrator(const Settings& settings, const Samples& samples, BlockWeights& weights,
             const Crew& crew);

  Spool new_spool(int64_t width) const { return {tokens_, width, settings_.spills}; }
  /// What the first block reads.
  Spools embed() const;
  /// Runs one leg with the weights as they are.
  void forward(const Leg& leg, Spools& spools);
  /// Turns what a block is handed into what it hands on. `on_leg` is called after each of its legs.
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
