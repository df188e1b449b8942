// Autograd: derives the backward pass of a graph, and decides which activations are saved for it.

#pragma once

#include <vector>

#include "model/description.h"

namespace shardfit {

/// Prepares an unfused graph for training. A block and its experts become one unit. Models with a
/// gated delta-net are rejected. With `full`, all weights are trained, as floats. Otherwise only
/// the LoRA weights are trained.
void prepare_training(Description& model, bool full);

/// The forward and backward passes of a graph. Each kind of node has one rule that says which
/// activations its backward pass reads. Each such activation is either saved in the forward pass or
/// recomputed by the same node.
struct Tape {
  static constexpr ValueId kNone = -1;

  struct Gradient {
    /// `kNone` if the gradient is not needed, or if it aliases the gradient of the output.
    ValueId value = kNone;
    bool adds = false;  ///< A later node has already contributed to this gradient.
  };

  struct Move {
    enum class Kind {
      keep,     ///< Copies an activation, such as a unit's input, for the backward pass.
      forward,  ///< Runs `node`.
      loss,     ///< Replaces the logits in `output` with their gradient.
      /// Runs the backward pass of `node`. `output` is the gradient of the node's output, and the
      /// inputs that are not read are `kNone`.
      backward,
    };

    Kind kind = Kind::forward;
    const Step* step = nullptr;
    std::vector<ValueId> inputs;
    ValueId output = kNone;
    std::vector<Gradient> gradients;  ///< One for each input.
    ValueId scratch = kNone;          ///< For the loss, this holds the teacher's logits.

    /// Returns every buffer that the tape node reads or writes.
    std::vector<ValueId> values() const;
  };

  struct Slot {
    RowKind rows = RowKind::tokens;
    int64_t width = 0;
    /// The unit that saves this buffer from its forward pass until its backward pass, or -1.
    int keeper = -1;
  };

  /// The tape nodes of one unit. Those of the LM head, except `save`, run once per window of
  /// logits.
  struct Pass {
    std::vector<Move> forward;
    std::vector<Move> backward;
    std::vector<ValueId> carried;    ///< Activations received from the previous unit.
    std::vector<ValueId> gradients;  ///< Gradients received from the next unit.
  };

  /// With `gradient_checkpointing`, a unit saves only its inputs. `model` must outlive the tape.
  Tape(const Description& model, bool recomputes, bool has_teacher);

  std::vector<Slot> values;  ///< The graph's activations come first.
  std::vector<Pass> units;
};

/// The widths, in floats, of the scratch arrays for the backward pass of a `MoeFfn` node.
struct ExpertScratchWidths {
  ExpertScratchWidths(const Description& model, const step::Experts& experts);

  int64_t total() const { return 2 * outer + 3 * inner; }

  int64_t outer = 0;  ///< For the inputs and for the gradients of the outputs.
  /// For the gate and up outputs, and for the gradient of their gated product.
  int64_t inner = 0;
};

}  // namespace shardfit
