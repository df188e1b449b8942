// Lowers the forward and backward nodes of the autograd tape to device operations.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "train/learned.h"

namespace shardfit::train {

/// One device's auxiliary buffers for training. plan/memory/training.h gives their sizes.
struct Aids {
  Aids(const Arena& arena, const Graph& model, const RuntimeConfig& sizing);

  Region cache;
  std::vector<Region> angles;
  Region ones;
  Region vector;
  Region token_indices;
  Region choice_indices;
  Region targets;
  Region losses;
};

/// The layout of one micro-batch, which determines the sizes of the operations.
struct BatchShape {
  std::vector<Range> sequences;  ///< Each sequence's range in `tokens`.
  std::span<const TokenRecord> tokens;
  int64_t outputs = 0;
  float loss_scale = 1;
  Range window;  ///< The output rows whose logits the LM head is computing.
};

/// Enqueues the operations for the tape nodes of one placement unit.
class Mover {
 public:
  /// Fetches the unit's frozen weights. `optimizer` must already have gathered the unit.
  Mover(Site& site, const Learned& learned, const Tape& tape, const BatchShape& batch, int unit);

  void run(const Tape::TapeNode& move);

 private:
  /// The weight and bias of a linear layer, or of one expert's projection.
  struct Layer {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    int64_t expert = 0;
  };

  void forward(const Tape::TapeNode& move);
  op::MoeFfn experts_of(const node::MoeFfn& kind, const Tape::TapeNode& move) const;
  void backward(const Tape::TapeNode& move);
  void embed_gradient(const node::Embedding& kind, const Tape::TapeNode& move);
  /// Expects the norm's weight in `buffers_.vector`, as float32.
  void normalizing_gradient(const NormParams& form, int64_t length, const Tape::TapeNode& move);
  void norm_gradient(const node::Norm& kind, const Tape::TapeNode& move);
  void head_product_gradient(const node::PerHeadMatmul& kind, const Tape::TapeNode& move);
  void reweigh_gradient(const node::RouterWeights& kind, const Tape::TapeNode& move);
  void attention_gradient(const node::Attention& kind, const Tape::TapeNode& move);
  void experts_gradient(const node::MoeFfn& kind, const Tape::TapeNode& move);
  void expert_gradient(const node::MoeFfn& kind, const Tape::TapeNode& move, int64_t expert,
                       Range sorted);

  // The backward pass of a linear layer. `weight_gradient` accumulates into the gradient.
  void weight_gradient(const Layer& layer, int64_t rows, const Region& in, const Region& given);
  void input_gradient(const Layer& layer, int64_t rows, const Region& given, const Region& wanted,
                      bool adds);
  /// Adds the sum of the rows of `terms` to a 1-D parameter's gradient, if it is trainable.
  void add_rows_to(ParameterId vector, const Region& terms, int64_t rows, int64_t expert = 0);
  /// Returns a gradient's buffer for a kernel that can only accumulate. Zeroes the buffer first if
  /// nothing has contributed to it yet.
  Region sum_for(const Tape::Gradient& gradient);

  const Parameter& parameter(ParameterId id) const { return model_.parameters[id]; }
  StackedWeight stack(ParameterId id) const;
  Weight weight(ParameterId id) const { return stack(id).at(0); }
  std::optional<Weight> weight_if_any(const Node& step, size_t index) const;
  Region gradient_of(ParameterId id, int64_t expert) const;
  int64_t rows(ActivationId value) const;
  int64_t width(ActivationId value) const { return tape_.buffers[value].width; }
  /// Returns an empty region for `Tape::kNone`.
  Region region(ActivationId value) const;
  Operand operand(ActivationId value) const {
    return {region(value), RowKind::tokens, width(value)};
  }
  void issue(const Op& operation) { site_.issue(device_, operation); }
  void issue_simple(const Node& step, ActivationId first, ActivationId last, ActivationId out,
                    std::span<const Region> angles);

  Site& site_;
  const Learned& learned_;
  const Graph& model_;
  const Tape& tape_;
  const BatchShape& batch_;
  int device_;
  const Arena& arena_;
  Aids aids_;
  Site::Frozen frozen_;
  bool in_window_ = false;  // Whether the current node sees only `logit_window`.
};

/// Returns the region that `device` reserves for a buffer of the tape.
Region room_of(const Site& site, const Tape& tape, ActivationId value, int device);

}  // namespace shardfit::train
