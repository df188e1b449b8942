#include "model/graph/parameter_binder.h"

#include <array>
#include <utility>

#include "base/error.h"

namespace shardfit {
namespace {

bool are_alike(const StoredLinear& first, const StoredLinear& other) {
  if (first.bias.has_value() != other.bias.has_value() ||
      first.input_quant.has_value() != other.input_quant.has_value())
    return false;
  return !first.input_quant || first.input_quant->format == other.input_quant->format;
}

}  // namespace

ParameterId ParameterBinder::add(const std::string& name, const Dimensions& dimensions,
                                 std::vector<StoredWeight> sources) {
  const Matrix matrix = sources.front().matrix;
  for (const StoredWeight& source : sources) {
    if (source.matrix != matrix ||
        source.is_directly_readable() != sources.front().is_directly_readable())
      finder_.reject_unlike(source, sources.front());
  }
  parameters_.push_back(
      {name, dimensions, matrix, std::make_shared<std::vector<StoredWeight>>(std::move(sources))});
  return static_cast<ParameterId>(parameters_.size()) - 1;
}

FakeQuantRule ParameterBinder::add_rule(const std::string& stem,
                                        std::vector<StoredFakeQuant> sources) {
  constexpr std::array kEndings = {"_scale", "_zero_point"};
  FakeQuantRule rule{sources.front().format};
  for (size_t i = 0; i < sources.front().qparams.size(); ++i) {
    std::vector<StoredWeight> qparams;
    qparams.reserve(sources.size());
    for (StoredFakeQuant& source : sources) qparams.push_back(std::move(source.qparams[i]));
    rule.parameters.push_back(add(stem + kEndings.at(i), {}, std::move(qparams)));
  }
  return rule;
}

LinearParameters ParameterBinder::add_linear(const std::string& module, const LinearShape& shape,
                                             std::vector<StoredLinear> sources) {
  for (const StoredLinear& source : sources) {
    if (!are_alike(sources.front(), source))
      finder_.reject_unlike(source.weight, sources.front().weight);
  }
  std::vector<StoredWeight> weights;
  std::vector<StoredWeight> biases;
  std::vector<StoredFakeQuant> inputs;
  weights.reserve(sources.size());
  for (StoredLinear& source : sources) {
    weights.push_back(std::move(source.weight));
    if (source.bias) biases.push_back(std::move(*source.bias));
    if (source.input_quant) inputs.push_back(std::move(*source.input_quant));
  }
  LinearParameters added{
      add(module + ".weight", {shape.outputs, shape.inputs}, std::move(weights))};
  if (!biases.empty()) {
    added.bias = add(module + ".bias", {shape.outputs}, std::move(biases));
    parameters_.back().is_added_bias = !shape.bias;
  }
  if (!inputs.empty()) {
    FakeQuantRule rule = add_rule(module + ".input", std::move(inputs));
    parameters_[added.weight].input_quant = std::move(rule);
  }
  return added;
}

std::pair<ParameterId, ParameterId> ParameterBinder::embedding_and_lm_head(
    const std::string& embedding, const std::string& head, const Reporter& reporter) {
  const LinearShape shape{{Axis::vocabulary, config_.vocabulary}, {Axis::hidden, config_.hidden}};
  const bool has_head = finder_.has(head + ".weight");
  if (config_.tied && has_head && !finder_.has(embedding + ".weight")) {
    const ParameterId only = add_linear(head, shape, {finder_.lm_head(head, shape)}).weight;
    return {only, only};
  }
  const ParameterId first = embedding_weight(embedding, {shape.outputs, shape.inputs});
  if (!config_.tied || has_head) {
    const StoredLinear own = finder_.lm_head(head, shape);
    if (!config_.tied || !finder_.equal(own.weight, parameters_[first].source())) {
      if (config_.tied) {
        reporter.warn(
            fmt::format("config.json, or its default, ties {}.weight to {}.weight, but they "
                        "differ: both are used",
                        head, embedding));
      }
      return {first, add_linear(head, shape, {own}).weight};
    }
  }
  if (const auto input = finder_.lm_head_input_rule(head, parameters_[first].source())) {
    FakeQuantRule rule = add_rule(head + ".input", {*input});
    parameters_[first].input_quant = std::move(rule);
  }
  return {first, first};
}

std::vector<LinearParameters> ParameterBinder::fused(const std::string& module,
                                                     const LinearShape& shape,
                                                     const std::vector<Part>& parts) {
  StoredLinear whole = finder_.linear(module, shape);
  // Giving all parts the same rule lets them share one `FakeQuant` node.
  std::optional<FakeQuantRule> input;
  if (const auto stored = std::exchange(whole.input_quant, std::nullopt))
    input = add_rule(module + ".input", {*stored});
  std::vector<LinearParameters> all;
  Range rows;
  for (const Part& part : parts) {
    rows = {rows.end, rows.end + part.outputs.size};
    all.push_back(
        add_linear(part.module, {part.outputs, shape.inputs, shape.bias}, {whole.slice(rows)}));
    parameters_[all.back().weight].input_quant = input;
    parameters_[all.back().weight].aliases = {module};
  }
  return all;
}

std::vector<ParameterId> ParameterBinder::conv_weights(const std::string& module,
                                                       int64_t kernel_size,
                                                       const std::vector<Part>& parts) {
  Dimension all{Axis::other};
  for (const Part& part : parts) all.size += part.outputs.size;
  const Dimension each{Axis::other, kernel_size};
  const StoredWeight whole = finder_.plain(module + ".weight", {all, {Axis::other, 1}, each});
  std::vector<ParameterId> ids;
  Range rows;
  for (const Part& part : parts) {
    rows = {rows.end, rows.end + part.outputs.size};
    ids.push_back(add(module + ".weight", {part.outputs, each}, {whole.slice(rows)}));
    parameters_.back().never_quantized = true;
  }
  return ids;
}

std::vector<LinearParameters> ParameterBinder::experts(const std::string& module,
                                                       const LayerConfig& layer) {
  std::vector<LinearParameters> all = stored_experts(module, layer);
  const auto name = [&](const LinearParameters& projection,
                        const std::vector<std::string>& children) {
    for (const std::string& child : children) {
      parameters_[projection.weight].aliases.push_back(fmt::format("{}.{}", module, child));
    }
  };
  name(all.front(), {"gate_up_proj", "*.gate_proj", "*.w1"});
  if (all.size() == 3) name(all[1], {"gate_up_proj", "*.up_proj", "*.w3"});
  name(all.back(), {"*.down_proj", "*.w2"});
  return all;
}

std::vector<LinearParameters> ParameterBinder::stored_experts(const std::string& module,
                                                              const LayerConfig& layer) {
  const LinearShape in{{Axis::ffn, layer.ffn}, {Axis::hidden, config_.hidden}, layer.mlp_bias};
  const LinearShape out{in.inputs, in.outputs, layer.mlp_bias};
  if (finder_.has_any(module + ".gate_up_proj") || finder_.has_any(module + ".down_proj")) {
    return fused_experts(module, layer.experts, in, out);
  }
  const bool is_numbered = finder_.has_any(module + ".0.w");  // As Mixtral was published.
  const auto one_by_one = [&](const char* name, const char* number, const LinearShape& shape) {
    std::vector<StoredLinear> sources;
    sources.reserve(layer.experts);
    for (int64_t i = 0; i < layer.experts; ++i) {
      const std::string expert = fmt::format("{}.{}.", module, i);
      sources.push_back(is_numbered ? finder_.linear(expert + number, shape, expert + name)
                                    : finder_.linear(expert + name, shape));
    }
    return add_linear(module + "." + name, shape, std::move(sources));
  };
  return {one_by_one("gate_proj", "w1", in), one_by_one("up_proj", "w3", in),
          one_by_one("down_proj", "w2", out)};
}

std::vector<LinearParameters> ParameterBinder::fused_experts(const std::string& module,
                                                             int64_t count, const LinearShape& in,
                                                             const LinearShape& out) {
  // llm-compressor's config names the modules that it quantized before it fused them.
  const std::string stack = module + ".gate_up_proj";
  const std::string alias = module + ".0.gate_proj";
  std::vector<LinearParameters> all;
  if (config_.interleaved_experts) {
    const LinearShape both{{Axis::ffn, 2 * in.outputs.size}, in.inputs, in.bias};
    all = {add_linear(stack, both, finder_.stacked(stack, both, {count}, alias))};
  } else {
    std::array<std::vector<StoredLinear>, 2> halves;
    size_t next = 0;
    for (StoredLinear& half : finder_.stacked(stack, in, {count, 2}, alias)) {
      halves.at(next++ % 2).push_back(std::move(half));
    }
    all = {add_linear(module + ".gate_proj", in, std::move(halves[0])),
           add_linear(module + ".up_proj", in, std::move(halves[1]))};
  }
  const std::string down = module + ".down_proj";
  all.push_back(
      add_linear(down, out, finder_.stacked(down, out, {count}, module + ".0.down_proj")));
  return all;
}

std::optional<FakeQuantRule> ParameterBinder::kv_cache_rule(const std::string& attention,
                                                            const std::string& which) {
  const std::optional<StoredFakeQuant> stored = finder_.kv_cache_rule(attention, which);
  if (!stored) return std::nullopt;
  return add_rule(attention + "." + which, {*stored});
}

}  // namespace shardfit
