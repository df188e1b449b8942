#include "train/output/adapter_base.h"

#include <cmath>

#include "hub/checksum.h"
#include "model/graph/dataflow.h"
#include "model/passes/quantize.h"
#include "quant/half.h"
#include "train/float_weight_reader.h"

namespace shardfit::train {

std::string base_digest(const Graph& model, const std::vector<LoraPair>& lora_pairs,
                        std::span<const File> shards) {
  constexpr size_t kMaxWeights = 32;
  constexpr float kMinNormalF16 = 0x1p-14F;
  hub::Digest digest(hub::Digest::Kind::sha256);
  for (size_t index = 0; index < lora_pairs.size();
       index += ceil_div(lora_pairs.size(), kMaxWeights)) {
    FloatWeightReader weight(model.parameters[lora_pairs[index].weight], 0, shards);
    std::vector<uint16_t> row;
    for (const float value : weight.read({0, 1}))
      row.push_back(std::abs(value) < kMinNormalF16 ? 0 : to_bf16(value));
    digest.update({reinterpret_cast<const char*>(row.data()), row.size() * sizeof(uint16_t)});
  }
  return digest.hex();
}

bool restore_base(Graph& model, const std::vector<LoraPair>& lora_pairs,
                  const AdapterBaseModel& base, std::span<const File> shards) {
  const auto matches = [&](const Graph& some) {
    return base_digest(some, lora_pairs, shards) == base.digest;
  };
  const auto is_plain = [&](ParameterId id) {
    const Parameter& parameter = model.parameters[id];
    return !parameter.is_vector() && !is_quantized(parameter.matrix.encoding);
  };
  LoadSchemes schemes(base.quantize, base.quantize_head, base.group_size);
  // A model that `compress` wrote with the same schemes needs no further quantization.
  if (matches(model) || std::ranges::none_of(lora_pairs, is_plain, &LoraPair::weight))
    schemes.blocks.reset();
  const auto has_plain = [&](const PlacementUnit& unit) {
    const std::vector<ParameterId> ids = parameters_of(unit.nodes);
    return !ids.empty() && is_plain(ids.front());
  };
  if (!has_plain(model.units.front()) && !has_plain(model.units[model.lm_head()]))
    schemes.lm_head.reset();
  Graph restored = model;
  quantize_on_load(restored, schemes, {});
  if (!matches(restored)) return false;
  model = std::move(restored);
  return true;
}

}  // namespace shardfit::train
