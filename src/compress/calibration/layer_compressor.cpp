#include "compress/calibration/layer_compressor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "compress/calibration/solver.h"
#include "quant/small_floats.h"

namespace shardfit {
namespace {

// A weight with more than this fraction of zeros is treated as pruned, and keeps its zeros.
constexpr double kMinSparsity = 0.05;

bool is_pruned(std::span<const float> weight) {
  return static_cast<double>(std::ranges::count(weight, 0.0F)) >
         kMinSparsity * static_cast<double>(weight.size());
}

/// Calls `visit(input, value)` for every weight.
template <typename Float, typename Visit>
void for_each_weight(std::span<Float> weight, int64_t inputs, const Visit& visit) {
  for (size_t row = 0; row < weight.size(); row += inputs) {
    for (int64_t input = 0; input < inputs; ++input) visit(input, weight[row + input]);
  }
}

void share_one_scale(const Matrix& matrix, std::byte* packed) {
  std::byte* scales = packed + matrix.offset(Plane::scales);
  const uint64_t bytes = bytes_of(matrix.scaling.type);
  std::vector<float> values(matrix.columns);
  int64_t largest = 0;
  float largest_scale = 0;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const float scale = scale_at(matrix.scaling.type, scales, row);
    if (scale <= largest_scale) continue;
    // The scale of an all-zero row is only a placeholder.
    decode_tile(matrix, packed, {row, row + 1}, {0, matrix.columns}, values.data());
    if (std::ranges::count(values, 0.0F) == matrix.columns) continue;
    largest = row;
    largest_scale = scale;
  }
  for (int64_t row = 0; row < matrix.rows; ++row)
    std::memmove(scales + row * bytes, scales + largest * bytes, bytes);
}

}  // namespace

bool LayerCompressor::wants_hessian(std::span<WeightEntry* const> entries) {
  return std::ranges::any_of(
      entries, [](const WeightEntry* entry) { return uses_hessian(entry->recipe()); });
}

void LayerCompressor::record_fallback(const WeightEntry& entry, std::string reason) {
  const auto is_same = [&](const Fallback& earlier) {
    return earlier.name == entry.name && earlier.reason == reason;
  };
  if (std::ranges::none_of(fallbacks_, is_same))
    fallbacks_.push_back({entry.name, std::move(reason)});
}

void LayerCompressor::factorize(const WeightEntry& entry, Hessian& hessian, bool act_order,
                                std::optional<double> dampening) {
  if (const std::optional<double> raised = hessian.factorize(act_order, dampening, ctx_)) {
    record_fallback(
        entry, fmt::format("its Hessian is ill-conditioned, so the dampening was raised to {:g}",
                           *raised));
  }
}

std::vector<float> LayerCompressor::smoothquant_scales(std::span<WeightEntry* const> entries,
                                                       const InputStatistics& inputs,
                                                       double strength) const {
  std::vector<float> factors(inputs.absmax.size());
  for (const WeightEntry* entry : entries) {
    const std::vector<float> weight = weights_.original(*entry);
    for_each_weight(std::span(weight), entry->inputs, [&](int64_t input, float value) {
      factors[input] = std::max(factors[input], std::abs(value));
    });
  }
  for (size_t i = 0; i < factors.size(); ++i) {
    const double factor = std::pow(inputs.absmax[i], strength) / std::pow(factors[i], 1 - strength);
    factors[i] = std::isnormal(factor) ? static_cast<float>(std::clamp(factor, 1e-3, 1e3)) : 1;
  }
  return factors;
}

std::vector<float> LayerCompressor::gptq_channel_scales(std::span<WeightEntry* const> entries,
                                                        InputStatistics& inputs) {
  // Scaling is skipped if activations are quantized too, because it would widen their range.
  const auto benefits = [](const WeightEntry* entry) {
    return entry->recipe().gptq && !entry->has_transposed_groups() &&
           entry->conversion->scheme->inputs == Scheme::Inputs::exact &&
           bits_of(entry->conversion->scheme->encoding) < 8;
  };
  if (!inputs.hessian || !std::ranges::all_of(entries, benefits)) return {};
  Hessian& hessian = *inputs.hessian;
  const WeightEntry& first = *entries.front();
  factorize(first, hessian, first.recipe().act_order, first.recipe().dampening);

  std::vector<double> squares(hessian.size());
  for (const WeightEntry* entry : entries) {
    const std::vector<float> weight = weights_.original(*entry);
    for_each_weight(std::span(weight), entry->inputs,
                    [&](int64_t input, float value) { squares[input] += value * value; });
  }
  std::vector<float> factors(hessian.size());
  for (int64_t position = 0; position < hessian.size(); ++position) {
    const int32_t input = hessian.permutation()[position];
    factors[input] =
        static_cast<float>(std::sqrt(hessian.pivot(position) / std::sqrt(squares[input])));
  }
  std::vector<float> sorted = factors;
  std::ranges::sort(sorted);
  const float median = sorted[sorted.size() / 2];
  for (float& factor : factors)
    factor = std::isnormal(factor / median) ? std::clamp(factor / median, 0.125F, 8.0F) : 1;
  return factors;
}

void LayerCompressor::prune(const WeightEntry& entry, std::span<float> weight,
                            InputStatistics& inputs) {
  const Pruning& requested = *entry.recipe().pruning;
  if (inputs.tokens == 0) {
    record_fallback(entry, "no calibration token reached it, so its smallest weights were pruned");
    return shardfit::prune(weight,
                           {requested.sparsity, requested.nm_group_size, PruneMethod::wanda},
                           {.sum_squares = std::vector<float>(entry.inputs, 1)}, ctx_);
  }
  if (requested.method == PruneMethod::sparsegpt)
    factorize(entry, *inputs.hessian, false, requested.dampening);
  shardfit::prune(weight, requested, inputs, ctx_);
}

void LayerCompressor::quantize(WeightEntry& entry, std::span<float> weight, InputStatistics& inputs,
                               std::span<const float> channel_scales, float weight_absmax) {
  const LayerRecipe& recipe = entry.recipe();
  Hessian* hessian = recipe.gptq && inputs.hessian ? &*inputs.hessian : nullptr;
  std::vector<float> importance;
  if (hessian != nullptr) {
    factorize(entry, *hessian, recipe.act_order, recipe.dampening);
    importance.resize(entry.inputs);
    for (int64_t position = 0; position < entry.inputs; ++position) {
      const int32_t input = hessian->permutation()[position];
      importance[input] = hessian->pivot(position) / channel_scales[input];
    }
    const float max_importance = std::ranges::max(importance);
    for (float& each : importance) each = (each / max_importance) * (each / max_importance);
    // A Conv1D's groups run along its outputs, which are equally important.
    if (entry.has_transposed_groups()) importance.assign(entry.outputs, 1);
  } else if (recipe.gptq) {
    record_fallback(entry, "no calibration token reached it, so it was rounded to nearest");
  }

  const Matrix matrix = entry.quantized();
  entry.result.resize(matrix.bytes());
  for_each_weight(weight, entry.inputs,
                  [&](int64_t input, float& value) { value *= channel_scales[input]; });
  shardfit::quantize(
      *entry.conversion->scheme,
      {entry.plain(), entry.to_stored_dtype(weight, entry.has_transposed_groups()).data(),
       entry.conversion->name, importance.empty() ? nullptr : importance.data()},
      entry.result.data(), ctx_.pool, weight_absmax);
  if (hessian == nullptr && !recipe.per_tensor_scale) return;
  if (recipe.per_tensor_scale) share_one_scale(matrix, entry.result.data());
  for_each_weight(weight, entry.inputs,
                  [&](int64_t input, float& value) { value /= channel_scales[input]; });
  const QuantGrid grid(matrix, entry.result.data(), entry.has_transposed_groups());
  round_to_grid(weight, channel_scales, grid,
                {hessian, inputs.output_hessian ? &*inputs.output_hessian : nullptr},
                recipe.pruning || is_pruned(weight), ctx_);
  grid.pack(weight, entry.result.data());
}

void LayerCompressor::compress(std::span<WeightEntry* const> entries, InputStatistics& inputs,
                               std::vector<float> channel_scales) {
  const bool has_channel_scales = !channel_scales.empty();
  channel_scales.resize(inputs.absmax.size(), 1);
  float weight_absmax = 0;  // Layers that vLLM fuses must share NVFP4's global scale.
  for (const WeightEntry* entry : entries) {
    if (!entry->conversion->scheme || !entry->quantized().scaling.has_global_scale) continue;
    const std::vector<float> weight = weights_.original(*entry);
    for_each_weight(std::span(weight), entry->inputs, [&](int64_t input, float value) {
      weight_absmax = std::max(weight_absmax, std::abs(value) * channel_scales[input]);
    });
  }

  for (WeightEntry* entry : entries) {
    if (!modifies(*entry->conversion) && !has_channel_scales) continue;
    {
      std::vector<float> weight = weights_.original(*entry);
      if (entry->recipe().pruning) prune(*entry, weight, inputs);
      if (entry->conversion->scheme) {
        quantize(*entry, weight, inputs, channel_scales, weight_absmax);
      } else {
        for_each_weight(std::span(weight), entry->inputs,
                        [&](int64_t input, float& value) { value *= channel_scales[input]; });
        entry->result = entry->to_stored_dtype(weight, entry->is_transposed);
      }
    }
    for (size_t i = 0; i < channel_scales.size(); ++i) {
      entry->input_absmax = std::max(entry->input_absmax, inputs.absmax[i] / channel_scales[i]);
    }
    weights_.measure_distortion(*entry, channel_scales);
  }
}

}  // namespace shardfit
