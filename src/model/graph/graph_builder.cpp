#include "model/graph/graph_builder.h"

namespace shardfit {

ActivationId GraphBuilder::add(const node::Kind& kind, const std::string& name, int64_t width,
                               const std::vector<ActivationId>& inputs,
                               const std::vector<ParameterId>& parameters) {
  const RowKind rows = inputs.empty() ? RowKind::tokens : graph_.activations[inputs.front()].rows;
  return graph_.add_node({kind, inputs, parameters}, {name, rows, width});
}

ParameterId GraphBuilder::buffer(const std::string& name, Dimension dimension) {
  const ParameterId id = binder_.plain(name, {dimension});
  graph_.parameters[id].is_buffer = true;
  return id;
}

LinearShape GraphBuilder::shape(Dimension outputs, Dimension inputs, bool bias) const {
  return {outputs, inputs, bias,
          config().conv1d ? LinearShape::Class::conv1d : LinearShape::Class::linear};
}

ActivationId GraphBuilder::add_linear(const std::string& module, ActivationId x,
                                      const LinearParameters& parameters) {
  return add(node::Linear{}, module, graph_.parameters[parameters.weight].matrix.rows, {x},
             parameters.ids());
}

ActivationId GraphBuilder::linear(const std::string& module, ActivationId x, Dimension outputs,
                                  Dimension inputs, bool bias) {
  return add_linear(module, x, binder_.linear(module, shape(outputs, inputs, bias)));
}

ActivationId GraphBuilder::router(const std::string& module, ActivationId x, Dimension outputs,
                                  bool bias) {
  const LinearParameters parameters =
      binder_.linear(module, {outputs, hidden(), bias, LinearShape::Class::router});
  graph_.parameters[parameters.weight].never_quantized = true;
  return add_linear(module, x, parameters);
}

std::vector<ActivationId> GraphBuilder::projections(const std::string& fused, ActivationId x,
                                                    bool bias, const std::vector<Part>& parts) {
  std::vector<LinearParameters> parameters;
  if (fused.empty()) {
    for (const Part& part : parts)
      parameters.push_back(binder_.linear(part.module, shape(part.outputs, hidden(), bias)));
  } else {
    Dimension all{parts.front().outputs.axis};
    for (const Part& part : parts) all.size += part.outputs.size;
    parameters = binder_.fused(fused, shape(all, hidden(), bias), parts);
  }
  std::vector<ActivationId> outputs;
  outputs.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i)
    outputs.push_back(add_linear(parts[i].module, x, parameters[i]));
  return outputs;
}

ActivationId GraphBuilder::norm(const std::string& module, ActivationId x, Dimension over,
                                const NormParams& params) {
  std::vector<ParameterId> parameters = {binder_.plain(module + ".weight", {over})};
  if (params.is_layer_norm) parameters.push_back(binder_.plain(module + ".bias", {over}));
  return add_same_width(node::Norm{params}, module, {x}, parameters);
}

ActivationId GraphBuilder::scale(ActivationId x, float factor) {
  return add_same_width(node::Unary{{UnaryOp::Kind::scale, factor}},
                        graph_.activations[x].name + ".scaled", {x});
}

ActivationId GraphBuilder::slice(const std::string& name, ActivationId x,
                                 const StridedSlice& strided) {
  return add(node::Slice{strided}, name, width(x) / strided.period * strided.columns.size(), {x});
}

std::vector<ActivationId> GraphBuilder::deinterleave(ActivationId x, const std::vector<Part>& parts,
                                                     int64_t heads) {
  std::vector<ActivationId> outputs;
  StridedSlice strided{width(x) / heads};
  for (const Part& part : parts) {
    strided.columns = Range{0, part.outputs.size / heads}.shifted(strided.columns.end);
    outputs.push_back(slice(part.module, x, strided));
  }
  return outputs;
}

ActivationId GraphBuilder::gather_rows(ActivationId x) {
  const ActivationId wanted =
      add_same_width(node::GatherRows{}, graph_.activations[x].name + ".selected", {x});
  graph_.activations[wanted].rows = RowKind::outputs;
  return wanted;
}

}  // namespace shardfit
