// The builder with which the layers add their nodes to a graph.

#pragma once

#include <string>
#include <vector>

#include "model/description.h"
#include "model/parameters.h"

namespace shardfit {

/// Appends nodes to the last unit of a graph, and binds their parameters to checkpoint tensors.
class StepWriter {
 public:
  using Part = ParameterBinder::Part;

  /// The graph's `config` must already be set.
  StepWriter(Description& model, const Checkpoint& checkpoint)
      : model_(model), binder_(model.spec, checkpoint, model.parameters) {}

  const Spec& spec() const { return model_.spec; }
  Description& model() { return model_; }
  ParameterBinder& binder() { return binder_; }
  Dimension hidden() const { return {Axis::hidden, spec().hidden}; }
  int64_t width(ValueId value) const { return model_.values[value].width; }

  /// Appends a node. Its output has the rows of the first input, or one row per token if the node
  /// has no inputs.
  ValueId add(const step::Kind& kind, const std::string& name, int64_t width,
              const std::vector<ValueId>& inputs, const std::vector<ParameterId>& parameters = {});
  /// Appends a node whose output is as wide as the last input.
  ValueId map(const step::Kind& kind, const std::string& name, const std::vector<ValueId>& inputs,
              const std::vector<ParameterId>& parameters = {});
  int add_state(LayerState state);
  ParameterId buffer(const std::string& name, Dimension dimension);

  ValueId linear(const std::string& module, ValueId x, Dimension outputs, Dimension inputs,
                 bool bias = false);
  /// Appends a linear node on the hidden state that routes or gates, and so is never quantized.
  ValueId router(const std::string& module, ValueId x, Dimension outputs, bool bias = false);
  /// Appends one linear node on the hidden state for each part. If `fused` is not empty, the
  /// checkpoint stores the weights of all parts in that module.
  std::vector<ValueId> projections(const std::string& fused, ValueId x, bool bias,
                                   const std::vector<Part>& parts);
  ValueId norm(const std::string& module, ValueId x, Dimension over, const NormParams& form);
  ValueId norm(const std::string& module, ValueId x, Dimension over) {
    return norm(module, x, over, spec().norm);
  }
  ValueId norm(const std::string& module, ValueId x) { return norm(module, x, hidden()); }
  ValueId scale(ValueId x, float factor);
  ValueId take(const std::string& name, ValueId x, const StridedSlice& stripes);
  ValueId select(ValueId x);

 private:
  LinearShape shape(Dimension outputs, Dimension inputs, bool bias) const;
  ValueId product(const std::string& module, ValueId x, const LinearParameters& parameters);

  Description& model_;
  ParameterBinder binder_;
};

}  // namespace shardfit
