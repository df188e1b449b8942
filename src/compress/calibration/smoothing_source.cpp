#include "compress/calibration/smoothing_source.h"

#include "quant/downcast.h"
#include "quant/small_floats.h"

namespace shardfit {

std::optional<SmoothingSource> SmoothingSource::of(const Node& node, const Graph& model,
                                                   BlockWeights& weights) {
  if (node.is<node::Norm>()) return SmoothingSource(node, model, weights);
  const auto* linear = std::get_if<node::Linear>(&node.kind);
  if (linear == nullptr || linear->epilogue < Epilogue::silu_gate || node.parameters.size() > 1) {
    return std::nullopt;
  }
  // A row is divided by changing its quantization scales. Rows must therefore not share scales, and
  // the scales' type must be precise enough.
  const WeightEntry& entry = weights.entry_of(node.parameters.front());
  if (!entry.is_packed() || entry.has_transposed_groups() || entry.recipe().per_tensor_scale)
    return std::nullopt;
  const Scaling scaling = entry.quantized().scaling;
  if (scaling.block_rows > 1 || entry.conversion->scheme->scale_type ||
      entry.conversion->scheme->uses_reciprocal) {
    return std::nullopt;
  }
  return SmoothingSource(node, model, weights);
}

void SmoothingSource::divide(std::span<float> divisors) const {
  if (!node_.is<node::Norm>()) return divide_rows(divisors);
  const float one = std::get<node::Norm>(node_.kind).params.unit_offset ? 1 : 0;
  const auto change = [&](ParameterId id, float shift) {
    std::vector<float> values = weights_.current(id, 0);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = (values[i] + shift) / divisors[i] - shift;
    WeightEntry& entry = weights_.entry_of(id);
    entry.result = downcast_all(entry.encoding, values);
  };
  const ParameterId gain = node_.parameters.front();
  const std::vector<float> before = weights_.current(gain, 0);
  change(gain, one);
  const std::vector<float> after = weights_.current(gain, 0);
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (const float ratio = (before[i] + one) / (after[i] + one); std::isnormal(ratio))
      divisors[i] = ratio;
  }
  if (node_.parameters.size() > 1) change(node_.parameters[1], 0);
}

void SmoothingSource::divide_rows(std::span<const float> divisors) const {
  const ParameterId id = node_.parameters.front();
  WeightEntry& entry = weights_.entry_of(id);
  const Matrix matrix = entry.quantized();
  std::byte* scales = entry.result.data() + matrix.offset(Plane::scales);
  int64_t index = model_.parameters[id].source().rows_before * matrix.groups();
  for (const float divisor : divisors) {
    for (int64_t group = 0; group < matrix.groups(); ++group, ++index) {
      const float scale = scale_at(matrix.scaling.type, scales, index) / divisor;
      downcast(entry.encoding,
               std::max(scale, entry.encoding == Encoding::f16 ? 0x1p-24F : 0x1p-126F), scales,
               index);
    }
  }
}

}  // namespace shardfit
