// Autograd: derives the backward pass of a graph, and decides which activations are saved for it.

#pragma once

#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Prepares an unfused graph for training. With `full`, all weights become float32 and are trained.
/// Otherwise only the LoRA weights are trained. Models with a gated delta-net are rejected.
void prepare_training(Graph& model, bool full);

/// The forward and backward passes of a graph. Each kind of node has one rule that says which
/// activations its backward pass reads. Each such activation is either saved in the forward pass,
/// or recomputed by running its producer again.
struct Tape {
  static constexpr ActivationId kNone = -1;

  struct Gradient {
    /// `kNone` if the gradient is not needed, or if it aliases the gradient of the output.
    ActivationId buffer = kNone;
    bool accumulates = false;  ///< A later node has already contributed to this gradient.
  };

  struct TapeNode {
    enum class Kind {
      save,     ///< Copies an activation, such as a unit's input, for the backward pass.
      forward,  ///< Runs `node`.
      loss,     ///< Replaces the logits in `output` with their gradient.
      add,      ///< Adds the two `inputs`, which are contributions to one gradient.
      /// Runs the backward pass of `node`. `output` is the gradient of the node's output. An entry
      /// of `inputs` is `kNone` if the backward pass does not read it.
      backward,
    };

    Kind kind = Kind::forward;
    const Node* node = nullptr;
    std::vector<ActivationId> inputs;
    ActivationId output = kNone;
    std::vector<Gradient> gradients;  ///< One for each input.
    ActivationId scratch = kNone;     ///< For the loss, this holds the teacher's logits.

    /// Returns every buffer that the tape node reads or writes.
    std::vector<ActivationId> buffers() const;
  };

  struct BufferInfo {
    RowKind rows = RowKind::tokens;
    int64_t width = 0;
    /// The placement unit that keeps this buffer alive for its backward pass, or -1.
    int saved_by = -1;
  };

  /// The tape nodes of one placement unit. The LM head computes the logits for a slice of the
  /// tokens at a time. So its nodes run once per slice, except for `save` nodes.
  struct UnitPasses {
    std::vector<TapeNode> forward;
    std::vector<TapeNode> backward;
    std::vector<ActivationId> live_in;    ///< Activations received from the previous unit.
    std::vector<ActivationId> gradients;  ///< Gradients received from the next unit.
  };

  /// With `gradient_checkpointing`, a unit saves only its inputs. `model` must outlive the tape.
  Tape(const Graph& model, bool gradient_checkpointing, bool has_teacher);

  std::vector<BufferInfo> buffers;  ///< The graph's activations come first.
  std::vector<UnitPasses> units;
};

/// The widths, in floats, of the scratch arrays for the backward pass of a `MoeFfn` node.
struct ExpertScratchWidths {
  ExpertScratchWidths(const Graph& model, const node::MoeFfn& experts);

  int64_t total() const { return 2 * outer + 3 * inner; }

  int64_t outer = 0;  ///< Two arrays have this width: the inputs, and the gradients of the outputs.
  /// Three arrays have this width: the gate output, the up output, and the gradient of their
  /// product.
  int64_t inner = 0;
};

}  // namespace shardfit
