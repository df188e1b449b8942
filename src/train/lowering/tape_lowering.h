// Lowers the forward and backward nodes of the autograd tape to device operations.
#pragma once

#include <span>
#include <vector>

#include "train/optimizer_state.h"

namespace shardfit::train {

/// One device's auxiliary buffers for training. plan/memory/training.h gives their sizes.
struct TrainBuffers {
  TrainBuffers(Executor& executor, int device);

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
  Launch launch;  ///< `launch.logits` is the chunk of output rows that the LM head is computing.
  float loss_scale = 1;
};

/// Enqueues the operations for the tape nodes of one placement unit.
class TapeLowering {
 public:
  /// The caller must first call `optimizer.all_gather_unit` for this placement unit.
  TapeLowering(Executor& executor, const OptimizerState& optimizer, const BatchShape& batch,
               const UnitPass& pass);

  void run(const Tape::TapeNode& tape_node);

 private:
  /// The weight and bias of a linear layer, or of one expert's projection.
  struct Layer {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    int64_t expert = 0;
    int64_t slot = 0;  ///< The expert's index in the stacked weight.
  };

  NodeBinding bind(std::span<const ActivationId> inputs, ActivationId out) const;
  void backward(const Tape::TapeNode& tape_node);
  void embedding_backward(const node::Embedding& kind, const Tape::TapeNode& tape_node);
  /// Expects the norm's weight in `buffers_.vector`, as float32.
  void normalize_backward(const NormParams& params, int64_t length,
                          const Tape::TapeNode& tape_node);
  void norm_backward(const node::Norm& kind, const Tape::TapeNode& tape_node);
  void per_head_matmul_backward(const node::PerHeadMatmul& kind, const Tape::TapeNode& tape_node);
  void router_weights_backward(const Tape::TapeNode& tape_node);
  void attention_backward(const node::Attention& kind, const Tape::TapeNode& tape_node);
  void moe_backward(const node::MoeFfn& kind, const Tape::TapeNode& tape_node);
  void expert_backward(const node::MoeFfn& kind, const Tape::TapeNode& tape_node, int64_t expert,
                       int64_t slot, Range sorted);

  // The backward pass of a linear layer. `weight_gradient` accumulates into the gradient.
  void weight_gradient(const Layer& layer, int64_t rows, const Region& in,
                       const Region& grad_output);
  void input_gradient(const Layer& layer, int64_t rows, const Region& grad_output,
                      const Region& grad_input, bool adds);
  /// Adds the sum of the rows of `terms` to a 1-D parameter's gradient, if it is trainable.
  void accumulate_vector_gradient(ParameterId vector, const Region& terms, int64_t rows,
                                  int64_t expert = 0);
  /// Returns a gradient's buffer for a kernel that adds to its output and cannot overwrite it.
  /// Zeroes the buffer first if nothing has been written to it yet.
  Region accumulator_for(const Tape::Gradient& gradient);

  const Parameter& parameter(ParameterId id) const { return model_.parameters[id]; }
  StackedWeight stack(ParameterId id) const;
  Weight weight(ParameterId id) const { return stack(id).at(0); }
  Region gradient_of(ParameterId id, int64_t expert) const;
  int64_t rows(ActivationId activation) const;
  int64_t width(ActivationId activation) const { return tape_.buffers[activation].width; }
  /// Returns the part of a buffer that the batch fills, or an empty region for `Tape::kNone`.
  Region region(ActivationId activation) const;
  Operand operand(ActivationId activation) const { return executor_.operand(activation, device_); }
  void enqueue(const Op& operation) { devices_.enqueue(device_, operation, batch_.launch); }
  /// Enqueues a GEMM whose activations are quantized if the forward pass quantizes them.
  void gemm(op::Gemm matmul);

  Executor& executor_;
  DeviceSet& devices_;
  const OptimizerState& optimizer_;
  const Graph& model_;
  const Tape& tape_;
  const BatchShape& batch_;
  const UnitPass& pass_;
  int device_;
  TrainBuffers buffers_;
  bool in_logit_window_ = false;  // Whether the current node runs only on `launch.logits` rows.
};

}  // namespace shardfit::train
