// The arithmetic of the row-wise ops that training uses. Each `compute` handles one row, on any
// device.
#pragma once

#include <cmath>

#include "device/lanes.h"

namespace shardfit::rule {

/// Computes x * sigmoid(x * (slope + cubic * x * x)), which is SiLU or GELU, and its derivative.
template <class Lanes>
struct Opening {
  static constexpr float kGeluSlope = kGeluGlu.slope;
  static constexpr float kGeluCubic = kGeluGlu.cubic;

  SHARDFIT_FORMULA Opening(float x, float slope, float cubic) {
    const float sigmoid = 1 / (1 + Lanes::exp(-x * (slope + cubic * x * x)));
    value = x * sigmoid;
    derivative = sigmoid + value * (1 - sigmoid) * (slope + 3 * cubic * x * x);
  }

  float value = 0;
  float derivative = 0;
};

template <class Lanes>
SHARDFIT_FORMULA void compute(const Fill& rule, int64_t row) {
  float* out = floats_at<Lanes>(rule.out, rule.run(row).begin);
  const float value = rule.value;
  Lanes::each(rule.run(row).size(), [=](int64_t i) { out[i] = value; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Widen& rule, int64_t row) {
  const Range run = rule.run(row);
  Lanes::each(run.size(), [&](int64_t i) {
    *floats_at<Lanes>(rule.out, run.begin + i) =
        element_at<Lanes>(rule.in, run.begin + i) + rule.offset;
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Gather& rule, int64_t row) {
  const int64_t from = Lanes::template at<int32_t>(rule.indices)[row];
  const float* in = floats_at<Lanes>(rule.in, from * rule.width());
  float* out = floats_at<Lanes>(rule.out, row * rule.width());
  Lanes::each(rule.width(), [=](int64_t i) { out[i] = in[i]; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Scatter& rule, int64_t part) {
  const Range columns =
      Range{part, part + 1}.scaled(Scatter::kColumns).intersect({0, rule.columns});
  const float scale = rule.scale;
  for (int64_t row = 0; row < rule.count; ++row) {
    const int64_t to = Lanes::template at<int32_t>(rule.indices)[row];
    if (to < 0) continue;
    const float* in = floats_at<Lanes>(rule.in, row * rule.columns + columns.begin);
    float* out = floats_at<Lanes>(rule.out, to * rule.columns + columns.begin);
    Lanes::each(columns.size(), [=](int64_t i) { out[i] += scale * in[i]; });
  }
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const NormGradient& rule, int64_t row) {
  const int64_t width = rule.width();
  const float* in = floats_at<Lanes>(rule.in, row * width);
  const float* given = floats_at<Lanes>(rule.out_gradient, row * width);
  const float* gains = floats_at<Lanes>(rule.gains);
  const auto mean_of = [=](const auto& term) {
    return Lanes::sum(width, term) / static_cast<float>(width);
  };
  const float mean = rule.form.is_layer_norm ? mean_of([=](int64_t i) { return in[i]; }) : 0;
  const float scale = 1 / sqrtf(rule.form.epsilon + mean_of([=](int64_t i) {
                                  return (in[i] - mean) * (in[i] - mean);
                                }));
  const auto unit = [=](int64_t i) { return (in[i] - mean) * scale; };
  if (rule.gain_terms.bytes > 0) {
    float* terms = floats_at<Lanes>(rule.gain_terms, row * width);
    Lanes::each(width, [=](int64_t i) { terms[i] = given[i] * unit(i); });
  }
  if (rule.in_gradient.bytes == 0) return;
  const auto gained = [=](int64_t i) { return given[i] * gains[i]; };
  const float shift = rule.form.is_layer_norm ? mean_of(gained) : 0;
  const float along = mean_of([=](int64_t i) { return gained(i) * unit(i); });
  const auto gradient = [=](int64_t i) { return scale * (gained(i) - shift - unit(i) * along); };
  float* out = floats_at<Lanes>(rule.in_gradient, row * width);
  if (rule.adds) return Lanes::each(width, [=](int64_t i) { out[i] += gradient(i); });
  Lanes::each(width, [=](int64_t i) { out[i] = gradient(i); });
}

template <class Lanes, int64_t kStep>
SHARDFIT_FORMULA void gate_gradients(const GateGradient& rule, Range run) {
  const float* gates = floats_at<Lanes>(rule.gates, run.begin * kStep);
  const float* ups = floats_at<Lanes>(rule.ups, run.begin * kStep);
  float* of_gates = floats_at<Lanes>(rule.gate_gradients, run.begin * kStep);
  float* of_ups = floats_at<Lanes>(rule.up_gradients, run.begin * kStep);
  float* given = floats_at<Lanes>(rule.out_gradient, run.begin);
  const bool is_gelu = rule.function == Epilogue::gelu_gate;
  const float slope = is_gelu ? Opening<Lanes>::kGeluSlope : rule.gating.slope;
  const float cubic = is_gelu ? Opening<Lanes>::kGeluCubic : rule.gating.cubic;
  const float limit = rule.gating.limit;
  const float shift = rule.gating.shift;
  Lanes::each(run.size(), [=](int64_t i) {
    const float gate = gates[i * kStep];
    const float up = ups[i * kStep];
    const Opening<Lanes> opening(gate > limit ? limit : gate, slope, cubic);
    const float factor = (fabsf(up) > limit ? copysignf(limit, up) : up) + shift;
    const float gradient = given[i];
    of_gates[i * kStep] = gate > limit ? 0 : gradient * factor * opening.derivative;
    of_ups[i * kStep] = fabsf(up) > limit ? 0 : gradient * opening.value;
    given[i] = opening.value * factor;
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const GateGradient& rule, int64_t row) {
  if (rule.step == 1) return gate_gradients<Lanes, 1>(rule, rule.run(row));
  gate_gradients<Lanes, 2>(rule, rule.run(row));
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const ActivationGradient& rule, int64_t row) {
  const Range run = rule.run(row);
  const float* in = floats_at<Lanes>(rule.in, run.begin);
  const float* given = floats_at<Lanes>(rule.out_gradient, run.begin);
  float* out = floats_at<Lanes>(rule.in_gradient, run.begin);
  if (rule.activation.kind == UnaryOp::Kind::gelu) {
    return Lanes::each(run.size(), [=](int64_t i) {
      using Gelu = Opening<Lanes>;
      out[i] = given[i] * Gelu(in[i], Gelu::kGeluSlope, Gelu::kGeluCubic).derivative;
    });
  }
  const float inverse = 1 / rule.activation.factor;
  Lanes::each(run.size(), [=](int64_t i) {
    const float bent = hyperbolic_tangent<Lanes>(in[i] * inverse);
    out[i] = given[i] * (1 - bent * bent);
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const ScoreGradient& rule, int64_t row) {
  const int64_t query = row % rule.queries;
  const int64_t head = row / rule.queries * rule.head_step;
  const int64_t end = rule.first_key + query + 1;
  const int64_t first = rule.window > 0 && end > rule.window ? end - rule.window : 0;
  const int64_t seen = end - first;
  float* scores = floats_at<Lanes>(rule.products, row * rule.width() + first);
  float* gradients = floats_at<Lanes>(rule.gradients, row * rule.width() + first);
  const auto clear = [=](int64_t from, int64_t count) {
    Lanes::each(count, [=](int64_t i) { scores[from + i] = gradients[from + i] = 0; });
  };
  clear(-first, first);
  clear(seen, rule.width() - end);

  const float cap = rule.soft_cap;
  const float scale = rule.scale;
  if (cap != 0) {
    Lanes::each(seen, [=](int64_t i) {
      scores[i] = cap / scale * hyperbolic_tangent<Lanes>(scores[i] * scale / cap);
    });
  }
  const bool has_sink = rule.sinks.bytes > 0;
  const float sink = has_sink ? *floats_at<Lanes>(rule.sinks, head) : -INFINITY;
  const float peak =
      fmaxf(sink, scale * Lanes::largest(seen, [=](int64_t i) { return scores[i]; }));
  const float sunk = has_sink ? Lanes::exp(sink - peak) : 0;
  const float share = 1 / (sunk + Lanes::sum(seen, [=](int64_t i) {
                             return scores[i] = Lanes::exp(scale * scores[i] - peak);
                           }));
  const float mean = share * Lanes::sum(seen, [=](int64_t i) { return scores[i] * gradients[i]; });
  Lanes::each(seen, [=](int64_t i) {
    scores[i] *= share;
    gradients[i] = scale * scores[i] * (gradients[i] - mean);
  });
  if (cap != 0) {
    // The capped score is recovered from its attention weight. Where the weight is zero, the
    // gradient is zero too.
    Lanes::each(seen, [=](int64_t i) {
      const float bent = scores[i] > 0 ? (logf(scores[i] / share) + peak) / cap : 0;
      gradients[i] *= 1 - bent * bent;
    });
  }
  if (rule.sink_terms.bytes == 0) return;
  float* term = floats_at<Lanes>(rule.sink_terms, query * rule.heads + head);
  Lanes::each(1, [=](int64_t /*lane*/) { *term = -sunk * share * mean; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const MixGradient& rule, int64_t row) {
  const int64_t width = rule.width();
  const float* in = floats_at<Lanes>(rule.in, row * width);
  const float* given = floats_at<Lanes>(rule.out_gradient, row / rule.chosen * width);
  float* out = floats_at<Lanes>(rule.in_gradient, row * width);
  const float weight = Lanes::template at<RoutedExpert>(rule.choices)[row].weight;
  const float of_weight = Lanes::sum(width, [=](int64_t i) {
    out[i] = weight * given[i];
    return in[i] * given[i];
  });
  RoutedExpert* gradient = Lanes::template at<RoutedExpert>(rule.choice_gradients) + row;
  Lanes::each(1, [=](int64_t /*lane*/) { gradient->weight = of_weight; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const RouteGradient& rule, int64_t row) {
  const int64_t chosen = rule.routing.top_k;
  const RoutedExpert* choices = Lanes::template at<RoutedExpert>(rule.choices) + row * chosen;
  const RoutedExpert* given =
      Lanes::template at<RoutedExpert>(rule.choice_gradients) + row * chosen;
  const float* scores = floats_at<Lanes>(rule.scores, row * rule.width());
  float* out = floats_at<Lanes>(rule.score_gradients, row * rule.width());
  float mean = 0;
  for (int64_t rank = 0; rank < chosen; ++rank) mean += choices[rank].weight * given[rank].weight;
  const float best = scores[static_cast<int64_t>(choices[0].expert)];
  const float of_best = rule.routing.renormalized ? 0 : choices[0].weight;
  Lanes::each(rule.width(), [=](int64_t expert) {
    float gradient = -mean * of_best * Lanes::exp(scores[expert] - best);
    for (int64_t rank = 0; rank < chosen; ++rank) {
      if (choices[rank].expert != static_cast<float>(expert)) continue;
      gradient = choices[rank].weight * (given[rank].weight - mean);
    }
    out[expert] = gradient;
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const ReweighGradient& rule, int64_t row) {
  const Reweigh& forward = rule.forward;
  const int64_t chosen = forward.width();
  const RoutedExpert* choices = Lanes::template at<RoutedExpert>(forward.choices) + row * chosen;
  const RoutedExpert* given = Lanes::template at<RoutedExpert>(rule.out_gradient) + row * chosen;
  const auto expert_of = [=](int64_t rank) { return static_cast<int64_t>(choices[rank].expert); };
  const auto spread = [&](const auto& term) {
    if (rule.terms.bytes == 0) return;
    float* terms = floats_at<Lanes>(rule.terms, row * rule.width());
    Lanes::each(rule.width(), [&](int64_t expert) {
      terms[expert] = 0;
      for (int64_t rank = 0; rank < chosen; ++rank) {
        if (expert_of(rank) == expert) terms[expert] = term(rank);
      }
    });
  };
  if (forward.scores.bytes == 0) {
    RoutedExpert* wanted = Lanes::template at<RoutedExpert>(rule.choice_gradients) + row * chosen;
    Lanes::each(chosen, [&](int64_t rank) {
      wanted[rank].weight = given[rank].weight * element_at<Lanes>(forward.gains, expert_of(rank));
    });
    return spread([&](int64_t rank) { return given[rank].weight * choices[rank].weight; });
  }
  const float* scores = floats_at<Lanes>(forward.scores, row * rule.width());
  const auto opened = [&](int64_t rank) { return sigmoid<Lanes>(scores[expert_of(rank)]); };
  float total = 1;
  float mean = 0;
  if (forward.form.renormalized) {
    total = Lanes::sum(chosen, opened) + Reweigh::kLeastTotal;
    mean =
        Lanes::sum(chosen, [&](int64_t rank) { return given[rank].weight * opened(rank); }) / total;
  }
  spread([&](int64_t rank) {
    return forward.form.scale * (given[rank].weight - mean) / total * opened(rank) *
           (1 - opened(rank));
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Loss& rule, int64_t row) {
  const int64_t width = rule.width();
  const float scale = rule.scale;
  float* logits = floats_at<Lanes>(rule.logits, row * width);
  const auto peak_of = [=](const float* values) {
    return Lanes::largest(width, [=](int64_t i) { return values[i]; });
  };
  const auto exponentiate = [=](float* values, float peak) {
    return Lanes::sum(width, [=](int64_t i) { return values[i] = Lanes::exp(values[i] - peak); });
  };
  float loss = 0;
  if (rule.teacher.bytes == 0) {
    const int64_t target = Lanes::template at<int32_t>(rule.targets)[row];
    const float wanted = logits[target];  // Read before any lane overwrites it.
    const float peak = peak_of(logits);
    const float total = exponentiate(logits, peak);
    loss = logf(total) + (peak - wanted);
    const float share = scale / total;
    const auto index = static_cast<int32_t>(target);
    Lanes::each(width, [=](int64_t i) {
      logits[i] = logits[i] * share - (static_cast<int32_t>(i) == index ? scale : 0);
    });
  } else {
    float* taught = floats_at<Lanes>(rule.teacher, row * width);
    const float peak = peak_of(logits);
    const float taught_peak = peak_of(taught);
    const float gaps = Lanes::sum(width, [=](int64_t i) {
      const float gap = (taught[i] - taught_peak) - (logits[i] - peak);
      return gap * (taught[i] = Lanes::exp(taught[i] - taught_peak));
    });
    const float taught_total = Lanes::sum(width, [=](int64_t i) { return taught[i]; });
    const float total = exponentiate(logits, peak);
    loss = gaps / taught_total + logf(total / taught_total);
    const float share = scale / total;
    const float taught_share = scale / taught_total;
    Lanes::each(width,
                [=](int64_t i) { logits[i] = logits[i] * share - taught[i] * taught_share; });
  }
  float* out = floats_at<Lanes>(rule.losses, row);
  Lanes::each(1, [=](int64_t /*lane*/) { *out = loss; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const SquareSums& rule, int64_t row) {
  const Range run = rule.run(row);
  float* gradients = floats_at<Lanes>(rule.gradients, run.begin);
  if (rule.mask.bytes > 0) {
    const float* mask = floats_at<Lanes>(rule.mask, run.begin);
    Lanes::each(run.size(), [=](int64_t i) {
      const float gradient = gradients[i];
      gradients[i] = mask[i] == 0 ? 0 : gradient;
    });
  }
  const float sum = Lanes::sum(run.size(), [=](int64_t i) { return gradients[i] * gradients[i]; });
  float* out = floats_at<Lanes>(rule.sums, row);
  Lanes::each(1, [=](int64_t /*lane*/) { *out = sum; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Adam& rule, int64_t row) {
  const Range run = rule.run(row);
  float* weights = floats_at<Lanes>(rule.weights, run.begin);
  float* gradients = floats_at<Lanes>(rule.gradients, run.begin);
  float* means = floats_at<Lanes>(rule.means, run.begin);
  float* squares = floats_at<Lanes>(rule.squares, run.begin);
  const float clipping = rule.clipping;
  const float kept = rule.kept;
  const float step_size = rule.step_size;
  const float root_scale = rule.root_scale;
  Lanes::each(run.size(), [=](int64_t i) {
    const float gradient = clipping * gradients[i];
    means[i] += static_cast<float>(1 - Adam::kMeanDecay) * (gradient - means[i]);
    squares[i] += static_cast<float>(1 - Adam::kSquareDecay) * (gradient * gradient - squares[i]);
    weights[i] = kept * weights[i] -
                 step_size * means[i] / (sqrtf(squares[i]) * root_scale + Adam::kEpsilon);
    gradients[i] = 0;
  });
}

}  // namespace shardfit::rule
