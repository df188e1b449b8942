#pragma once

#include <vector>

#include "model/description.h"

namespace shardfit {

/// Readies a description that is not fused for training. A block and its experts become one unit.
/// A delta-net is refused. With `full` all of its weights train, as floats; otherwise those of its
/// adapter do.
void prepare_training(Description& model, bool full);

/// The steps of a model, and after them those of its gradients. Each kind of step has one rule that
/// says what its gradient reads. A value that a rule reads is kept from the forward pass, or else
/// computed again by the very same step.
struct Tape {
  static constexpr ValueId kNone = -1;

  struct Gradient {
    ValueId value = kNone;  ///< None if it is not wanted, or is the output's own.
    bool adds = false;      ///< A later step has already contributed to it.
  };

  struct Move {
    enum class Kind {
      keep,      ///< Copies the input of a unit.
      forward,   ///< Runs `step`.
      loss,      ///< Turns the logits in `output` into their gradient.
      backward,  ///< `output` is the gradient of the step's. Inputs that it does not read are none.
    };

    Kind kind = Kind::forward;
    const Step* step = nullptr;
    std::vector<ValueId> inputs;
    ValueId output = kNone;
    std::vector<Gradient> gradients;  ///< For each input.
    ValueId scratch = kNone;          ///< For the loss, the teacher's logits.

    /// All that it reads or writes.
    std::vector<ValueId> values() const;
  };

  struct Slot {
    Rows rows = Rows::tokens;
    int64_t width = 0;
    int keeper = -1;  ///< The unit that keeps it from its forward pass to its backward pass.
  };

  /// The head's moves, apart from its `keep`, run once for each window of logits.
  struct Pass {
    std::vector<Move> forward;
    std::vector<Move> backward;
    std::vector<ValueId> carried;    ///< What it gets from the unit before it.
    std::vector<ValueId> gradients;  ///< What it gets from the next one.
  };

  /// With `recomputes`, a unit keeps only its inputs. `model` must outlive this.
  Tape(const Description& model, bool recomputes, bool has_teacher);

  std::vector<Slot> values;  ///< The description's come first.
  std::vector<Pass> units;
};

/// The widths of the arrays in the scratch of the gradient of experts.
struct ExpertScratchWidths {
  ExpertScratchWidths(const Description& model, const step::Experts& experts);

  int64_t total() const { return 2 * outer + 3 * inner; }

  int64_t outer = 0;  ///< Inputs, and the gradients of outputs.
  int64_t inner = 0;  ///< Gates, ups, and the gradients of what they give.
};

}  // namespace shardfit
