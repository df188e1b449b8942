#pragma once

#include <vector>

#include "model/tape.h"
#include "plan/footprint.h"

namespace shardfit {

/// The ways to train a batch, from the fastest to the leanest.
std::vector<Sizing> training_sizings(Sizing sizing);

/// How a rank holds a weight that trains: its part of the values, then as many gradients, means and
/// squares, then a sum for each run of `kRuleRun` gradients.
struct LearnedShape {
  static constexpr int kArrays = 4;

  LearnedShape(const Parameter& parameter, int sharers);

  /// The values that fall to one of the sharers, which may be none.
  Range part(int sharer) const {
    return Range{sharer, sharer + 1}.scaled(floats).within({0, elements});
  }
  uint64_t array_bytes() const { return floats * sizeof(float); }
  uint64_t sum_bytes() const;
  uint64_t bytes() const { return kArrays * array_bytes() + sum_bytes(); }

  int64_t elements;
  int64_t floats;  ///< Of each array.
};

/// The bytes of what every device needs in training, beside the inputs of a forward call.
struct TrainingInputs {
  TrainingInputs(const Description& model, const Sizing& sizing);

  uint64_t total() const { return cache + angles + ones + vector + 2 * (indices + targets); }

  uint64_t cache = 0;    ///< Of one layer. Each uses it in turn.
  uint64_t angles = 0;   ///< That rotate back.
  uint64_t ones = 0;     ///< To add up rows with.
  uint64_t vector = 0;   ///< A norm's weight or the sinks, as floats.
  uint64_t indices = 0;  ///< One for each choice of an expert. There are two such arrays.
  uint64_t targets = 0;  ///< And as much for the losses.
};

/// The table of tokens that a unit starts with, unless it trains. Only a batch's rows of it travel.
std::optional<ParameterId> frozen_table(const Description& model, const Unit& unit);

Tape tape_of(const Description& model, const Sizing& sizing);
uint64_t bytes_of(const Tape::Slot& slot, const Sizing& sizing);

/// Turns the footprint of a forward call into that of training. A streamed unit comes whole.
void count_training(const Description& model, Footprint& footprint);

}  // namespace shardfit
