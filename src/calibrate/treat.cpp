#include "calibrate/treat.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "calibrate/solver.h"
#include "quant/small_floats.h"

namespace shardfit {
namespace {

// A weight with more than this fraction of zeros is treated as pruned, and keeps its zeros.
constexpr double kLeastSparsity = 0.05;

bool is_pruned(std::span<const float> weight) {
  return static_cast<double>(std::ranges::count(weight, 0.0F)) >
         kLeastSparsity * static_cast<double>(weight.size());
}

/// Calls `visit(input, value)` for every weight.
template <typename Float, typename Take>
void for_each_weight(std::span<Float> weight, int64_t inputs, const Take& take) {
  for (size_t row = 0; row < weight.size(); row += inputs) {
    for (int64_t input = 0; input < inputs; ++input) take(input, weight[row + input]);
  }
}

void share_one_scale(const Matrix& matrix, std::byte* packed) {
  std::byte* scales = packed + matrix.offset(Plane::scales);
  const uint64_t bytes = bytes_of(matrix.scaling.type);
  int64_t largest = 0;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const bool is_empty =
        std::all_of(packed + row * matrix.row_bytes(), packed + (row + 1) * matrix.row_bytes(),
                    [](std::byte code) { return code == std::byte{0}; });
    if (!is_empty &&
        scale_at(matrix.scaling.type, scales, row) > scale_at(matrix.scaling.type, scales, largest))
      largest = row;
  }
  for (int64_t row = 0; row < matrix.rows; ++row)
    std::memmove(scales + row * bytes, scales + largest * bytes, bytes);
}

}  // namespace

bool Treater::wants_hessian(std::span<Slab* const> slabs) {
  return std::ranges::any_of(slabs, [](const Slab* slab) {
    const LayerRecipe& treatment = slab->treatment();
    return treatment.gptq ||
           (treatment.pruning && treatment.pruning->method == PruneMethod::sparsegpt);
  });
}

void Treater::fall_back(const Slab& slab, std::string reason) {
  const auto is_same = [&](const Fallback& earlier) {
    return earlier.name == slab.name && earlier.reason == reason;
  };
  if (std::ranges::none_of(fallbacks_, is_same))
    fallbacks_.push_back({slab.name, std::move(reason)});
}

void Treater::factor(const Slab& slab, Hessian& hessian, bool reorders,
                     std::optional<double> dampening) {
  if (const std::optional<double> raised = hessian.factor(reorders, dampening, crew_)) {
    fall_back(slab,
              fmt::format("its inputs are too alike, so the damping was raised to {:g}", *raised));
  }
}

std::vector<float> Treater::smoothing(std::span<Slab* const> slabs, const Statistics& inputs,
                                      double strength) const {
  std::vector<float> factors(inputs.largest.size());
  for (const Slab* slab : slabs) {
    const std::vector<float> weight = weights_.original(*slab);
    for_each_weight(std::span(weight), slab->inputs, [&](int64_t input, float value) {
      factors[input] = std::max(factors[input], std::abs(value));
    });
  }
  for (size_t i = 0; i < factors.size(); ++i) {
    const double factor =
        std::pow(inputs.largest[i], strength) / std::pow(factors[i], 1 - strength);
    factors[i] = std::isnormal(factor) ? static_cast<float>(std::clamp(factor, 1e-3, 1e3)) : 1;
  }
  return factors;
}

std::vector<float> Treater::stretch(std::span<Slab* const> slabs, Statistics& inputs) {
  // Scaling is skipped if activations are quantized too, because it would widen their range.
  const auto gains = [](const Slab* slab) {
    return slab->treatment().gptq && !slab->is_across() &&
           slab->conversion->scheme->inputs == Scheme::Inputs::exact &&
           bits_of(slab->conversion->scheme->encoding) < 8;
  };
  if (!inputs.hessian || !std::ranges::all_of(slabs, gains)) return {};
  Hessian& hessian = *inputs.hessian;
  const Slab& first = *slabs.front();
  factor(first, hessian, first.treatment().act_order, first.treatment().dampening);

  std::vector<double> squares(hessian.size());
  for (const Slab* slab : slabs) {
    const std::vector<float> weight = weights_.original(*slab);
    for_each_weight(std::span(weight), slab->inputs,
                    [&](int64_t input, float value) { squares[input] += value * value; });
  }
  std::vector<float> factors(hessian.size());
  for (int64_t place = 0; place < hessian.size(); ++place) {
    const int32_t input = hessian.order()[place];
    factors[input] =
        static_cast<float>(std::sqrt(hessian.pivot(place) / std::sqrt(squares[input])));
  }
  std::vector<float> sorted = factors;
  std::ranges::sort(sorted);
  const float typical = sorted[sorted.size() / 2];
  for (float& factor : factors)
    factor = std::isnormal(factor / typical) ? std::clamp(factor / typical, 0.125F, 8.0F) : 1;
  return factors;
}

void Treater::prune(const Slab& slab, std::span<float> weight, Statistics& inputs) {
  const Pruning& asked = *slab.treatment().pruning;
  if (inputs.tokens == 0) {
    fall_back(slab, "no calibration token reached it, so its smallest weights were pruned");
    return shardfit::prune(weight, {asked.sparsity, asked.nm_group_size, PruneMethod::wanda},
                           {.squares = std::vector<float>(slab.inputs, 1)}, crew_);
  }
  if (asked.method == PruneMethod::sparsegpt) factor(slab, *inputs.hessian, false, asked.dampening);
  shardfit::prune(weight, asked, inputs, crew_);
}

void Treater::quantize(Slab& slab, std::span<float> weight, Statistics& inputs,
                       std::span<const float> stretch, float largest) {
  const LayerRecipe& treatment = slab.treatment();
  Hessian* hessian = treatment.gptq && inputs.hessian ? &*inputs.hessian : nullptr;
  std::vector<float> importance;
  if (hessian != nullptr) {
    factor(slab, *hessian, treatment.act_order, treatment.dampening);
    importance.resize(slab.inputs);
    for (int64_t place = 0; place < slab.inputs; ++place) {
      const int32_t input = hessian->order()[place];
      importance[input] = hessian->pivot(place) / stretch[input];
    }
    const float most = std::ranges::max(importance);
    for (float& each : importance) each = (each / most) * (each / most);
    // A Conv1D's groups run along its outputs, which are equally important.
    if (slab.is_across()) importance.assign(slab.outputs, 1);
  } else if (treatment.gptq) {
    fall_back(slab, "no calibration token reached it, so it was rounded to nearest");
  }

  const Matrix matrix = slab.quantized();
  slab.result.resize(matrix.bytes());
  for_each_weight(weight, slab.inputs,
                  [&](int64_t input, float& value) { value *= stretch[input]; });
  shardfit::quantize(*slab.conversion->scheme,
                     {slab.plain(), slab.narrowed(weight, slab.is_across()).data(),
                      slab.conversion->name, importance.empty() ? nullptr : importance.data()},
                     slab.result.data(), crew_.pool, largest);
  if (hessian == nullptr && !treatment.per_tensor_scale) return;
  if (treatment.per_tensor_scale) share_one_scale(matrix, slab.result.data());
  for_each_weight(weight, slab.inputs,
                  [&](int64_t input, float& value) { value /= stretch[input]; });
  const Grid grid(matrix, slab.result.data(), slab.is_across());
  round_to_levels(weight, stretch, grid,
                  {hessian, inputs.output_metric ? &*inputs.output_metric : nullptr},
                  treatment.pruning || is_pruned(weight), crew_);
  grid.pack(weight, slab.result.data());
}

void Treater::treat(std::span<Slab* const> slabs, Statistics& inputs, std::vector<float> stretch) {
  const bool is_stretched = !stretch.empty();
  stretch.resize(inputs.largest.size(), 1);
  float largest = 0;  // Layers that vLLM fuses must share NVFP4's global scale.
  for (const Slab* slab : slabs) {
    if (!slab->conversion->scheme || !slab->quantized().scaling.has_global_scale) continue;
    const std::vector<float> weight = weights_.original(*slab);
    for_each_weight(std::span(weight), slab->inputs, [&](int64_t input, float value) {
      largest = std::max(largest, std::abs(value) * stretch[input]);
    });
  }

  for (Slab* slab : slabs) {
    if (!changes(*slab->conversion) && !is_stretched) continue;
    {
      std::vector<float> weight = weights_.original(*slab);
      if (slab->treatment().pruning) prune(*slab, weight, inputs);
      if (slab->conversion->scheme) {
        quantize(*slab, weight, inputs, stretch, largest);
      } else {
        for_each_weight(std::span(weight), slab->inputs,
                        [&](int64_t input, float& value) { value *= stretch[input]; });
        slab->result = slab->narrowed(weight, slab->is_transposed);
      }
    }
    for (size_t i = 0; i < stretch.size(); ++i) {
      slab->largest_input = std::max(slab->largest_input, inputs.largest[i] / stretch[i]);
    }
    weights_.measure(*slab, stretch);
  }
}

}  // namespace shardfit
