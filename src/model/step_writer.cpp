#include "model/step_writer.h"

namespace shardfit {

ValueId StepWriter::add(const step::Kind& kind, const std::string& name, int64_t width,
                        const std::vector<ValueId>& inputs,
                        const std::vector<ParameterId>& parameters) {
  const auto id = static_cast<ValueId>(model_.values.size());
  const RowKind rows = inputs.empty() ? RowKind::tokens : model_.values[inputs.front()].rows;
  model_.values.push_back({name, rows, width});
  model_.units.back().steps.push_back({kind, inputs, parameters, id});
  return id;
}

ValueId StepWriter::map(const step::Kind& kind, const std::string& name,
                        const std::vector<ValueId>& inputs,
                        const std::vector<ParameterId>& parameters) {
  return add(kind, name, width(inputs.back()), inputs, parameters);
}

int StepWriter::add_state(LayerState state) {
  model_.states.push_back(std::move(state));
  return static_cast<int>(model_.states.size()) - 1;
}

ParameterId StepWriter::buffer(const std::string& name, Dimension dimension) {
  const ParameterId id = binder_.plain(name, {dimension});
  model_.parameters[id].is_buffer = true;
  return id;
}

LinearShape StepWriter::shape(Dimension outputs, Dimension inputs, bool bias) const {
  return {outputs, inputs, bias,
          spec().conv1d ? LinearShape::Class::conv1d : LinearShape::Class::linear};
}

ValueId StepWriter::product(const std::string& module, ValueId x,
                            const LinearParameters& parameters) {
  return add(step::Linear{}, module, model_.parameters[parameters.weight].matrix.rows, {x},
             parameters.ids());
}

ValueId StepWriter::linear(const std::string& module, ValueId x, Dimension outputs,
                           Dimension inputs, bool bias) {
  return product(module, x, binder_.linear(module, shape(outputs, inputs, bias)));
}

ValueId StepWriter::router(const std::string& module, ValueId x, Dimension outputs, bool bias) {
  const LinearParameters parameters =
      binder_.linear(module, {outputs, hidden(), bias, LinearShape::Class::router});
  model_.parameters[parameters.weight].stays_exact = true;
  return product(module, x, parameters);
}

std::vector<ValueId> StepWriter::projections(const std::string& fused, ValueId x, bool bias,
                                             const std::vector<Part>& parts) {
  std::vector<LinearParameters> parameters;
  if (fused.empty()) {
    for (const Part& part : parts)
      parameters.push_back(binder_.linear(part.module, shape(part.outputs, hidden(), bias)));
  } else {
    Dimension all{parts.front().outputs.axis};
    for (const Part& part : parts) all.size += part.outputs.size;
    parameters = binder_.fused(fused, shape(all, hidden(), bias), parts);
  }
  std::vector<ValueId> outputs;
  outputs.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i)
    outputs.push_back(product(parts[i].module, x, parameters[i]));
  return outputs;
}

ValueId StepWriter::norm(const std::string& module, ValueId x, Dimension over,
                         const NormParams& form) {
  std::vector<ParameterId> parameters = {binder_.plain(module + ".weight", {over})};
  if (form.is_layer_norm) parameters.push_back(binder_.plain(module + ".bias", {over}));
  return map(step::Norm{form}, module, {x}, parameters);
}

ValueId StepWriter::scale(ValueId x, float factor) {
  return map(step::Activate{{UnaryOp::Kind::scale, factor}}, model_.values[x].name + ".scaled",
             {x});
}

ValueId StepWriter::take(const std::string& name, ValueId x, const StridedSlice& stripes) {
  return add(step::Take{stripes}, name, width(x) / stripes.period * stripes.columns.size(), {x});
}

ValueId StepWriter::select(ValueId x) {
  const ValueId wanted = map(step::Select{}, model_.values[x].name + ".selected", {x});
  model_.values[wanted].rows = RowKind::outputs;
  return wanted;
}

}  // namespace shardfit
