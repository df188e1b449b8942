#include "calibrate/producer.h"

#include "quant/downcast.h"
#include "quant/small_floats.h"

namespace shardfit {

std::optional<Producer> Producer::of(const Node& step, const Graph& model, BlockWeights& weights) {
  if (std::holds_alternative<node::Norm>(step.kind)) return Producer(step, model, weights);
  const auto* linear = std::get_if<node::Linear>(&step.kind);
  if (linear == nullptr || linear->epilogue < Epilogue::silu_gate || step.parameters.size() > 1) {
    return std::nullopt;
  }
  // A row is divided by changing its quantization scales. Rows must therefore not share scales, and
  // the scales' type must be precise enough.
  const Slab& slab = weights.slab_of(step.parameters.front());
  if (!slab.is_packed() || slab.is_across() || slab.treatment().per_tensor_scale)
    return std::nullopt;
  const Scaling scaling = slab.quantized().scaling;
  if (scaling.block_rows > 1 || slab.conversion->scheme->scale_type ||
      slab.conversion->scheme->uses_reciprocal) {
    return std::nullopt;
  }
  return Producer(step, model, weights);
}

void Producer::divide(std::span<float> divisors) const {
  is_norm() ? divide_norm(divisors) : divide_rows(divisors);
}

void Producer::divide_norm(std::span<float> divisors) const {
  const float one = std::get<node::Norm>(step_.kind).params.unit_offset ? 1 : 0;
  const auto change = [&](ParameterId id, float shift) {
    std::vector<float> values = weights_.current(id, 0);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = (values[i] + shift) / divisors[i] - shift;
    Slab& slab = weights_.slab_of(id);
    slab.result = downcast_all(slab.encoding, values);
  };
  const ParameterId gain = step_.parameters.front();
  const std::vector<float> before = weights_.current(gain, 0);
  change(gain, one);
  const std::vector<float> after = weights_.current(gain, 0);
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (const float ratio = (before[i] + one) / (after[i] + one); std::isnormal(ratio))
      divisors[i] = ratio;
  }
  if (step_.parameters.size() > 1) change(step_.parameters[1], 0);
}

void Producer::divide_rows(std::span<const float> divisors) const {
  const ParameterId id = step_.parameters.front();
  Slab& slab = weights_.slab_of(id);
  const Matrix matrix = slab.quantized();
  std::byte* scales = slab.result.data() + matrix.offset(Plane::scales);
  int64_t index = model_.parameters[id].source().rows_before * matrix.groups();
  for (const float divisor : divisors) {
    for (int64_t group = 0; group < matrix.groups(); ++group, ++index) {
      const float scale = scale_at(matrix.scaling.type, scales, index) / divisor;
      downcast(slab.encoding,
               std::max(scale, slab.encoding == Encoding::f16 ? 0x1p-24F : 0x1p-126F), scales,
               index);
    }
  }
}

}  // namespace shardfit
