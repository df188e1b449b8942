// `GraphBuilder`, which the code for each layer uses to add nodes to a graph.

#pragma once

#include "model/graph/parameter_binder.h"

namespace shardfit {

/// Appends nodes to the last unit of a graph, and binds their parameters to checkpoint tensors.
class GraphBuilder {
 public:
  using Part = ParameterBinder::Part;

  /// The graph's `config` must already be set.
  GraphBuilder(Graph& model, const Checkpoint& checkpoint)
      : graph_(model), binder_(model.config, checkpoint, model.parameters) {}

  const ModelConfig& config() const { return graph_.config; }
  Graph& graph() { return graph_; }
  ParameterBinder& binder() { return binder_; }
  Dimension hidden() const { return {Axis::hidden, config().hidden}; }
  int64_t width(ActivationId activation) const { return graph_.activations[activation].width; }

  /// Appends a node. Its output has as many rows as its first input. Without inputs, the output has
  /// one row per token.
  ActivationId add(const node::Kind& kind, const std::string& name, int64_t width,
                   const std::vector<ActivationId>& inputs,
                   const std::vector<ParameterId>& parameters = {});
  /// Appends a node whose output is as wide as the last input.
  ActivationId add_same_width(const node::Kind& kind, const std::string& name,
                              const std::vector<ActivationId>& inputs,
                              const std::vector<ParameterId>& parameters = {}) {
    return add(kind, name, width(inputs.back()), inputs, parameters);
  }
  ActivationId sum(const std::string& name, const std::vector<ActivationId>& terms) {
    return add_same_width(node::Add{}, name, terms);
  }
  ParameterId buffer(const std::string& name, Dimension dimension);

  ActivationId linear(const std::string& module, ActivationId x, Dimension outputs,
                      Dimension inputs, bool bias = false);
  /// Appends a router or gate projection of the hidden state. Its weight is never quantized.
  ActivationId router(const std::string& module, ActivationId x, Dimension outputs,
                      bool bias = false);
  /// Appends one linear node for each of `parts`. All of them read the hidden state `x`. If the
  /// checkpoint fuses their weights, `fused` names that module. Otherwise `fused` is empty.
  std::vector<ActivationId> projections(const std::string& fused, ActivationId x, bool bias,
                                        const std::vector<Part>& parts);
  ActivationId norm(const std::string& module, ActivationId x, Dimension over,
                    const NormParams& params);
  ActivationId norm(const std::string& module, ActivationId x, Dimension over) {
    return norm(module, x, over, config().norm);
  }
  ActivationId norm(const std::string& module, ActivationId x) { return norm(module, x, hidden()); }
  ActivationId scale(ActivationId x, float factor);
  ActivationId slice(const std::string& name, ActivationId x, const StridedSlice& strided);
  /// Splits `x` into `parts`. `x` is interleaved by head: all parts of head 0, then all parts of
  /// head 1, and so on.
  std::vector<ActivationId> deinterleave(ActivationId x, const std::vector<Part>& parts,
                                         int64_t heads);
  ActivationId gather_rows(ActivationId x);

 private:
  LinearShape shape(Dimension outputs, Dimension inputs, bool bias) const;
  ActivationId add_linear(const std::string& module, ActivationId x,
                          const LinearParameters& parameters);

  Graph& graph_;
  ParameterBinder binder_;
};

}  // namespace shardfit
