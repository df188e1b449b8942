// Lowers the forward and backward nodes of the autograd tape to device operations.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "train/optimizer_state.h"

namespace shardfit::train {

/// One device's auxiliary buffers for training. plan/memory/training.h gives their sizes.
struct TrainBuffers {
  TrainBuffers(const Arena& arena, const Graph& model, const RuntimeConfig& runtime_config);

  Region kv_cache;
  std::vector<Region> inverse_angles;
  Region ones;
  Region vector;
  Region token_indices;
  Region routing_indices;
  Region targets;
  Region losses;
};

/// The layout of one micro-batch, which determines the sizes of the operations.
struct BatchShape {
  std::vector<Range> sequences;  ///< Each sequence's range in `tokens`.
  std::span<const TokenRecord> tokens;
  int64_t outputs = 0;
  float loss_scale = 1;
  Range logit_window;  ///< The output rows whose logits the LM head is computing.
};

/// Enqueues the operations for the tape nodes of one placement unit.
class TapeLowering {
 public:
  /// Fetches the unit's frozen weights. `optimizer` must already have gathered the unit.
  TapeLowering(TrainExecutor& executor, const OptimizerState& optimizer, const Tape& tape,
               const BatchShape& batch, int unit);

  void run(const Tape::TapeNode& tape_node);

 private:
  /// The weight and bias of a linear layer, or of one expert's projection.
  struct Layer {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    int64_t expert = 0;
  };

  void forward(const Tape::TapeNode& tape_node);
  op::MoeFfn lower_moe(const node::MoeFfn& kind, const Tape::TapeNode& tape_node) const;
  void backward(const Tape::TapeNode& tape_node);
  void embedding_backward(const node::Embedding& kind, const Tape::TapeNode& tape_node);
  /// Expects the norm's weight in `buffers_.vector`, as float32.
  void normalize_backward(const NormParams& params, int64_t length,
                          const Tape::TapeNode& tape_node);
  void norm_backward(const node::Norm& kind, const Tape::TapeNode& tape_node);
  void per_head_matmul_backward(const node::PerHeadMatmul& kind, const Tape::TapeNode& tape_node);
  void router_weights_backward(const node::RouterWeights& kind, const Tape::TapeNode& tape_node);
  void attention_backward(const node::Attention& kind, const Tape::TapeNode& tape_node);
  void moe_backward(const node::MoeFfn& kind, const Tape::TapeNode& tape_node);
  void expert_backward(const node::MoeFfn& kind, const Tape::TapeNode& tape_node, int64_t expert,
                       Range sorted);

  // The backward pass of a linear layer. `weight_gradient` accumulates into the gradient.
  void weight_gradient(const Layer& layer, int64_t rows, const Region& in,
                       const Region& grad_output);
  void input_gradient(const Layer& layer, int64_t rows, const Region& grad_output,
                      const Region& grad_input, bool adds);
  /// Adds the sum of the rows of `terms` to a 1-D parameter's gradient, if it is trainable.
  void accumulate_vector_gradient(ParameterId vector, const Region& terms, int64_t rows,
                                  int64_t expert = 0);
  /// Returns a gradient's buffer for a kernel that can only accumulate. Zeroes the buffer first if
  /// nothing has contributed to it yet.
  Region accumulator_for(const Tape::Gradient& gradient);

  const Parameter& parameter(ParameterId id) const { return model_.parameters[id]; }
  StackedWeight stack(ParameterId id) const;
  Weight weight(ParameterId id) const { return stack(id).at(0); }
  std::optional<Weight> weight_if_any(const Node& node, size_t index) const;
  Region gradient_of(ParameterId id, int64_t expert) const;
  int64_t rows(ActivationId activation) const;
  int64_t width(ActivationId activation) const { return tape_.buffers[activation].width; }
  /// Returns an empty region for `Tape::kNone`.
  Region region(ActivationId activation) const;
  Operand operand(ActivationId activation) const {
    return {region(activation), RowKind::tokens, width(activation)};
  }
  void enqueue(const Op& operation) { executor_.enqueue(device_, operation); }
  void enqueue_simple(const Node& node, ActivationId first, ActivationId last, ActivationId out,
                      std::span<const Region> angles);

  TrainExecutor& executor_;
  const OptimizerState& optimizer_;
  const Graph& model_;
  const Tape& tape_;
  const BatchShape& batch_;
  int device_;
  const Arena& arena_;
  TrainBuffers buffers_;
  TrainExecutor::FrozenWeights frozen_;
  bool in_logit_window_ = false;  // Whether the current node sees only `logit_window`.
};

/// Returns the region that `device` reserves for a buffer of the tape.
Region region_of(const TrainExecutor& executor, const Tape& tape, ActivationId activation,
                 int device);

}  // namespace shardfit::train
