// The arithmetic of the row-wise ops that training uses. Each `compute` handles one row, on any
// device.
#pragma once

#include <cmath>

#include "device/lanes.h"

namespace shardfit::rowwise {

/// Computes SiLU or GELU, and its derivative. Both have the form x * sigmoid(slope * x + cubic *
/// x^3).
template <class Lanes>
struct GateActivation {
  static constexpr float kGeluSlope = kGeluGlu.slope;
  static constexpr float kGeluCubic = kGeluGlu.cubic;

  SHARDFIT_FORMULA GateActivation(float x, float slope, float cubic) {
    const float sigmoid = 1 / (1 + Lanes::exp(-x * (slope + cubic * x * x)));
    value = x * sigmoid;
    derivative = sigmoid + value * (1 - sigmoid) * (slope + 3 * cubic * x * x);
  }

  float value = 0;
  float derivative = 0;
};

template <class Lanes>
SHARDFIT_FORMULA void compute(const Fill& args, int64_t row) {
  float* out = floats_at<Lanes>(args.out, args.chunk(row).begin);
  const float value = args.value;
  Lanes::each(args.chunk(row).size(), [=](int64_t i) { out[i] = value; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Upcast& args, int64_t row) {
  const Range chunk = args.chunk(row);
  Lanes::each(chunk.size(), [&](int64_t i) {
    *floats_at<Lanes>(args.out, chunk.begin + i) =
        element_at<Lanes>(args.in, chunk.begin + i) + args.offset;
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Gather& args, int64_t row) {
  const int64_t from = Lanes::template at<int32_t>(args.indices)[row];
  const float* in = floats_at<Lanes>(args.in, from * args.width());
  float* out = floats_at<Lanes>(args.out, row * args.width());
  Lanes::each(args.width(), [=](int64_t i) { out[i] = in[i]; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Scatter& args, int64_t part) {
  const Range columns =
      Range{part, part + 1}.scaled(Scatter::kColumns).intersect({0, args.columns});
  const float scale = args.scale;
  for (int64_t row = 0; row < args.count; ++row) {
    const int64_t to = Lanes::template at<int32_t>(args.indices)[row];
    if (to < 0) continue;
    const float* in = floats_at<Lanes>(args.in, row * args.columns + columns.begin);
    float* out = floats_at<Lanes>(args.out, to * args.columns + columns.begin);
    Lanes::each(columns.size(), [=](int64_t i) { out[i] += scale * in[i]; });
  }
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const NormGradient& args, int64_t row) {
  const int64_t width = args.width();
  const float* in = floats_at<Lanes>(args.in, row * width);
  const float* out_gradient = floats_at<Lanes>(args.out_gradient, row * width);
  const float* norm_weight = floats_at<Lanes>(args.weight);
  const auto mean_of = [=](const auto& term) {
    return Lanes::sum(width, term) / static_cast<float>(width);
  };
  const float mean = args.params.is_layer_norm ? mean_of([=](int64_t i) { return in[i]; }) : 0;
  const float scale = 1 / sqrtf(args.params.epsilon + mean_of([=](int64_t i) {
                                  return (in[i] - mean) * (in[i] - mean);
                                }));
  const auto normalized = [=](int64_t i) { return (in[i] - mean) * scale; };
  if (args.weight_gradient_terms.bytes > 0) {
    float* terms = floats_at<Lanes>(args.weight_gradient_terms, row * width);
    Lanes::each(width, [=](int64_t i) { terms[i] = out_gradient[i] * normalized(i); });
  }
  if (args.in_gradient.bytes == 0) return;
  const auto weighted = [=](int64_t i) { return out_gradient[i] * norm_weight[i]; };
  const float shift = args.params.is_layer_norm ? mean_of(weighted) : 0;
  const float projection = mean_of([=](int64_t i) { return weighted(i) * normalized(i); });
  const auto gradient = [=](int64_t i) {
    return scale * (weighted(i) - shift - normalized(i) * projection);
  };
  float* out = floats_at<Lanes>(args.in_gradient, row * width);
  if (args.accumulate) return Lanes::each(width, [=](int64_t i) { out[i] += gradient(i); });
  Lanes::each(width, [=](int64_t i) { out[i] = gradient(i); });
}

template <class Lanes, int64_t kStride>
SHARDFIT_FORMULA void gate_gradients(const GateGradient& args, Range chunk) {
  const float* gates = floats_at<Lanes>(args.gates, chunk.begin * kStride);
  const float* ups = floats_at<Lanes>(args.ups, chunk.begin * kStride);
  float* gate_grads = floats_at<Lanes>(args.gate_gradients, chunk.begin * kStride);
  float* up_grads = floats_at<Lanes>(args.up_gradients, chunk.begin * kStride);
  float* out_gradient = floats_at<Lanes>(args.out_gradient, chunk.begin);
  const bool is_gelu = args.function == Epilogue::gelu_gate;
  const float slope = is_gelu ? GateActivation<Lanes>::kGeluSlope : args.gating.slope;
  const float cubic = is_gelu ? GateActivation<Lanes>::kGeluCubic : args.gating.cubic;
  const float limit = args.gating.limit;
  const float shift = args.gating.shift;
  Lanes::each(chunk.size(), [=](int64_t i) {
    const float gate = gates[i * kStride];
    const float up = ups[i * kStride];
    const GateActivation<Lanes> activated(gate > limit ? limit : gate, slope, cubic);
    const float factor = (fabsf(up) > limit ? copysignf(limit, up) : up) + shift;
    const float gradient = out_gradient[i];
    gate_grads[i * kStride] = gate > limit ? 0 : gradient * factor * activated.derivative;
    up_grads[i * kStride] = fabsf(up) > limit ? 0 : gradient * activated.value;
    out_gradient[i] = activated.value * factor;
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const GateGradient& args, int64_t row) {
  if (args.stride == 1) return gate_gradients<Lanes, 1>(args, args.chunk(row));
  gate_gradients<Lanes, 2>(args, args.chunk(row));
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const ExactGeluGradient& args, int64_t row) {
  const Range chunk = args.chunk(row);
  const float* in = floats_at<Lanes>(args.in, chunk.begin);
  const float* out_gradient = floats_at<Lanes>(args.out_gradient, chunk.begin);
  float* out = floats_at<Lanes>(args.in_gradient, chunk.begin);
  Lanes::each(chunk.size(), [=](int64_t i) {
    const float density = 0.39894228F * Lanes::exp(-0.5F * in[i] * in[i]);
    out[i] = out_gradient[i] * (normal_cdf<Lanes>(in[i]) + in[i] * density);
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const UnaryGradient& args, int64_t row) {
  const Range chunk = args.chunk(row);
  const float* in = floats_at<Lanes>(args.in, chunk.begin);
  const float* out_gradient = floats_at<Lanes>(args.out_gradient, chunk.begin);
  float* out = floats_at<Lanes>(args.in_gradient, chunk.begin);
  if (args.function.kind == UnaryOp::Kind::gelu) {
    return Lanes::each(chunk.size(), [=](int64_t i) {
      using Gelu = GateActivation<Lanes>;
      out[i] = out_gradient[i] * Gelu(in[i], Gelu::kGeluSlope, Gelu::kGeluCubic).derivative;
    });
  }
  const float inverse = 1 / args.function.factor;
  Lanes::each(chunk.size(), [=](int64_t i) {
    const float tanh_value = tanh_of<Lanes>(in[i] * inverse);
    out[i] = out_gradient[i] * (1 - tanh_value * tanh_value);
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const AttentionScoreGradient& args, int64_t row) {
  const int64_t query = row % args.queries;
  const int64_t head = row / args.queries * args.head_stride;
  const int64_t end = args.first_key + query + 1;
  const int64_t first = args.window > 0 && end > args.window ? end - args.window : 0;
  const int64_t visible = end - first;
  float* scores = floats_at<Lanes>(args.scores, row * args.width() + first);
  float* gradients = floats_at<Lanes>(args.gradients, row * args.width() + first);
  const auto clear = [=](int64_t from, int64_t count) {
    Lanes::each(count, [=](int64_t i) { scores[from + i] = gradients[from + i] = 0; });
  };
  clear(-first, first);
  clear(visible, args.width() - end);

  const float cap = args.soft_cap;
  const float scale = args.scale;
  if (cap != 0) {
    Lanes::each(visible, [=](int64_t i) {
      scores[i] = cap / scale * tanh_of<Lanes>(scores[i] * scale / cap);
    });
  }
  const bool has_sink = args.sinks.bytes > 0;
  const float sink = has_sink ? *floats_at<Lanes>(args.sinks, head) : -INFINITY;
  const float max_value =
      fmaxf(sink, scale * Lanes::largest(visible, [=](int64_t i) { return scores[i]; }));
  const float sink_exp = has_sink ? Lanes::exp(sink - max_value) : 0;
  const float normalizer = 1 / (sink_exp + Lanes::sum(visible, [=](int64_t i) {
                                  return scores[i] = Lanes::exp(scale * scores[i] - max_value);
                                }));
  const float mean =
      normalizer * Lanes::sum(visible, [=](int64_t i) { return scores[i] * gradients[i]; });
  Lanes::each(visible, [=](int64_t i) {
    scores[i] *= normalizer;
    gradients[i] = scale * scores[i] * (gradients[i] - mean);
  });
  if (cap != 0) {
    // The capped score is recovered from its attention weight. Where the weight is zero, the
    // gradient is zero too.
    Lanes::each(visible, [=](int64_t i) {
      const float tanh_value = scores[i] > 0 ? (logf(scores[i] / normalizer) + max_value) / cap : 0;
      gradients[i] *= 1 - tanh_value * tanh_value;
    });
  }
  if (args.sink_terms.bytes == 0) return;
  float* term = floats_at<Lanes>(args.sink_terms, query * args.heads + head);
  Lanes::each(1, [=](int64_t /*lane*/) { *term = -sink_exp * normalizer * mean; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const MoeCombineGradient& args, int64_t row) {
  const int64_t width = args.width();
  const float* in = floats_at<Lanes>(args.in, row * width);
  const float* out_gradient = floats_at<Lanes>(args.out_gradient, row / args.top_k * width);
  float* out = floats_at<Lanes>(args.in_gradient, row * width);
  const float weight = Lanes::template at<RoutedExpert>(args.routed)[row].weight;
  const float weight_gradient = Lanes::sum(width, [=](int64_t i) {
    out[i] = weight * out_gradient[i];
    return in[i] * out_gradient[i];
  });
  RoutedExpert* gradient = Lanes::template at<RoutedExpert>(args.routed_gradients) + row;
  Lanes::each(1, [=](int64_t /*lane*/) { gradient->weight = weight_gradient; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const RouteGradient& args, int64_t row) {
  const int64_t top_k = args.routing.top_k;
  const RoutedExpert* routed = Lanes::template at<RoutedExpert>(args.routed) + row * top_k;
  const RoutedExpert* out_gradient =
      Lanes::template at<RoutedExpert>(args.routed_gradients) + row * top_k;
  const float* scores = floats_at<Lanes>(args.scores, row * args.width());
  float* out = floats_at<Lanes>(args.score_gradients, row * args.width());
  float mean = 0;
  for (int64_t k = 0; k < top_k; ++k) mean += routed[k].weight * out_gradient[k].weight;
  const float best = scores[static_cast<int64_t>(routed[0].expert)];
  const float best_weight = args.routing.renormalized ? 0 : routed[0].weight;
  Lanes::each(args.width(), [=](int64_t expert) {
    float gradient = -mean * best_weight * Lanes::exp(scores[expert] - best);
    for (int64_t k = 0; k < top_k; ++k) {
      if (routed[k].expert != static_cast<float>(expert)) continue;
      gradient = routed[k].weight * (out_gradient[k].weight - mean);
    }
    out[expert] = gradient;
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const RouterWeightsGradient& args, int64_t row) {
  const RouterWeights& forward = args.forward;
  const int64_t top_k = forward.width();
  const RoutedExpert* routed = Lanes::template at<RoutedExpert>(forward.routed) + row * top_k;
  const RoutedExpert* out_gradient =
      Lanes::template at<RoutedExpert>(args.out_gradient) + row * top_k;
  const auto expert_of = [=](int64_t k) { return static_cast<int64_t>(routed[k].expert); };
  const auto scatter_terms = [&](const auto& term) {
    if (args.terms.bytes == 0) return;
    float* terms = floats_at<Lanes>(args.terms, row * args.width());
    Lanes::each(args.width(), [&](int64_t expert) {
      terms[expert] = 0;
      for (int64_t k = 0; k < top_k; ++k) {
        if (expert_of(k) == expert) terms[expert] = term(k);
      }
    });
  };
  if (forward.scores.bytes == 0) {
    RoutedExpert* wanted = Lanes::template at<RoutedExpert>(args.routed_gradients) + row * top_k;
    Lanes::each(top_k, [&](int64_t k) {
      wanted[k].weight =
          out_gradient[k].weight * element_at<Lanes>(forward.expert_scales, expert_of(k));
    });
    return scatter_terms([&](int64_t k) { return out_gradient[k].weight * routed[k].weight; });
  }
  const float* scores = floats_at<Lanes>(forward.scores, row * args.width());
  const auto sigmoid_value = [&](int64_t k) { return sigmoid<Lanes>(scores[expert_of(k)]); };
  float total = 1;
  float mean = 0;
  if (forward.params.renormalized) {
    total = Lanes::sum(top_k, sigmoid_value) + RouterWeights::kEpsilon;
    mean = Lanes::sum(top_k, [&](int64_t k) { return out_gradient[k].weight * sigmoid_value(k); }) /
           total;
  }
  scatter_terms([&](int64_t k) {
    return forward.params.scale * (out_gradient[k].weight - mean) / total * sigmoid_value(k) *
           (1 - sigmoid_value(k));
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Loss& args, int64_t row) {
  const int64_t width = args.width();
  const float scale = args.scale;
  float* logits = floats_at<Lanes>(args.logits, row * width);
  const auto max_of = [=](const float* values) {
    return Lanes::largest(width, [=](int64_t i) { return values[i]; });
  };
  const auto exponentiate = [=](float* values, float max_value) {
    return Lanes::sum(width,
                      [=](int64_t i) { return values[i] = Lanes::exp(values[i] - max_value); });
  };
  float loss = 0;
  if (args.teacher.bytes == 0) {
    const int64_t target = Lanes::template at<int32_t>(args.targets)[row];
    const float wanted = logits[target];  // Read before any lane overwrites it.
    const float max_value = max_of(logits);
    const float total = exponentiate(logits, max_value);
    loss = logf(total) + (max_value - wanted);
    const float normalizer = scale / total;
    const auto index = static_cast<int32_t>(target);
    Lanes::each(width, [=](int64_t i) {
      logits[i] = logits[i] * normalizer - (static_cast<int32_t>(i) == index ? scale : 0);
    });
  } else {
    float* teacher = floats_at<Lanes>(args.teacher, row * width);
    const float max_value = max_of(logits);
    const float teacher_max = max_of(teacher);
    const float gaps = Lanes::sum(width, [=](int64_t i) {
      const float gap = (teacher[i] - teacher_max) - (logits[i] - max_value);
      return gap * (teacher[i] = Lanes::exp(teacher[i] - teacher_max));
    });
    const float teacher_total = Lanes::sum(width, [=](int64_t i) { return teacher[i]; });
    const float total = exponentiate(logits, max_value);
    loss = gaps / teacher_total + logf(total / teacher_total);
    const float normalizer = scale / total;
    const float teacher_normalizer = scale / teacher_total;
    Lanes::each(width, [=](int64_t i) {
      logits[i] = logits[i] * normalizer - teacher[i] * teacher_normalizer;
    });
  }
  float* out = floats_at<Lanes>(args.losses, row);
  Lanes::each(1, [=](int64_t /*lane*/) { *out = loss; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const SumOfSquares& args, int64_t row) {
  const Range chunk = args.chunk(row);
  float* gradients = floats_at<Lanes>(args.gradients, chunk.begin);
  if (args.mask.bytes > 0) {
    const float* mask = floats_at<Lanes>(args.mask, chunk.begin);
    Lanes::each(chunk.size(), [=](int64_t i) {
      const float gradient = gradients[i];
      gradients[i] = mask[i] == 0 ? 0 : gradient;
    });
  }
  const float sum =
      Lanes::sum(chunk.size(), [=](int64_t i) { return gradients[i] * gradients[i]; });
  float* out = floats_at<Lanes>(args.sums, row);
  Lanes::each(1, [=](int64_t /*lane*/) { *out = sum; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const AdamW& args, int64_t row) {
  const Range chunk = args.chunk(row);
  float* weights = floats_at<Lanes>(args.weights, chunk.begin);
  float* gradients = floats_at<Lanes>(args.gradients, chunk.begin);
  float* exp_avg = floats_at<Lanes>(args.exp_avg, chunk.begin);
  float* exp_avg_sq = floats_at<Lanes>(args.exp_avg_sq, chunk.begin);
  const float clip_scale = args.clip_scale;
  const float decay_factor = args.decay_factor;
  const float step_size = args.step_size;
  const float inv_sqrt_bias_correction2 = args.inv_sqrt_bias_correction2;
  Lanes::each(chunk.size(), [=](int64_t i) {
    const float gradient = clip_scale * gradients[i];
    exp_avg[i] += static_cast<float>(1 - AdamW::kBeta1) * (gradient - exp_avg[i]);
    exp_avg_sq[i] += static_cast<float>(1 - AdamW::kBeta2) * (gradient * gradient - exp_avg_sq[i]);
    weights[i] = decay_factor * weights[i] -
                 step_size * exp_avg[i] /
                     (sqrtf(exp_avg_sq[i]) * inv_sqrt_bias_correction2 + AdamW::kEpsilon);
    gradients[i] = 0;
  });
}

}  // namespace shardfit::rowwise
