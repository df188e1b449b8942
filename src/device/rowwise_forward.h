// The arithmetic of the row-wise ops that a forward pass uses. Each `compute` handles one row, on
// any device.
#pragma once

#include "device/lanes.h"
#include "device/local_index.h"

namespace shardfit::rowwise {

template <class Lanes>
SHARDFIT_FORMULA void compute(const StridedCopy& args, int64_t row) {
  const int64_t width = args.width();
  const float* in = floats_at<Lanes>(args.in, row * args.from.period + args.from.columns.begin);
  float* out = floats_at<Lanes>(args.out, row * args.to.period + args.to.columns.begin);
  if (!args.accumulate && !args.from.deinterleaved && !args.to.deinterleaved) {
    return Lanes::each(width, [=](int64_t i) { out[i] = in[i]; });
  }
  const auto column_of = [=](const StridedSlice& side, int64_t i) {
    return !side.deinterleaved ? i : 2 * i < width ? 2 * i : 2 * i + 1 - width;
  };
  Lanes::each(width, [&](int64_t i) {
    float& to = out[column_of(args.to, i)];
    to = (args.accumulate ? to : 0) + in[column_of(args.from, i)];
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const WeightlessRmsNorm& args, int64_t row) {
  const int64_t width = args.width();
  const float* in = floats_at<Lanes>(args.in, row * width);
  float* out = floats_at<Lanes>(args.out, row * width);
  const float squares = Lanes::sum(width, [=](int64_t i) { return in[i] * in[i]; });
  const float scale = 1 / sqrtf(squares / static_cast<float>(width) + args.epsilon);
  Lanes::each(width, [=](int64_t i) { out[i] = in[i] * scale; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Scale& args, int64_t row) {
  const float* in = floats_at<Lanes>(args.in, row * args.width());
  float* out = floats_at<Lanes>(args.out, row * args.width());
  const float factor = element_at<Lanes>(args.factor, 0);
  Lanes::each(args.width(), [=](int64_t i) { out[i] = in[i] * factor; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const ExactGelu& args, int64_t row) {
  const float* in = floats_at<Lanes>(args.in, row * args.width());
  float* out = floats_at<Lanes>(args.out, row * args.width());
  Lanes::each(args.width(), [=](int64_t i) { out[i] = in[i] * normal_cdf<Lanes>(in[i]); });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const SigmoidGate& args, int64_t row) {
  const int64_t width = args.width();
  const float* in = floats_at<Lanes>(args.in, row * width);
  float* out = floats_at<Lanes>(args.out, row * width);
  if (args.has_one_gate) {
    const float sigmoid_value = sigmoid<Lanes>(*floats_at<Lanes>(args.gates, row));
    return Lanes::each(width, [=](int64_t i) { out[i] = in[i] * sigmoid_value; });
  }
  const float* gates = floats_at<Lanes>(args.gates, row * width);
  Lanes::each(width, [=](int64_t i) { out[i] = in[i] * sigmoid<Lanes>(gates[i]); });
}

// The terms `x * 0` propagate NaN and infinity, so that a later check can see them.
template <class Lanes>
SHARDFIT_FORMULA void compute(const GroupedTopK& args, int64_t row) {
  constexpr float kLowest = -1e30F;
  const int64_t groups = args.grouping.groups;
  const int64_t size = args.width() / groups;
  float group_scores[ExpertGroups::kMaxGroups];
  for (int64_t group = 0; group < groups; ++group) {
    const float* scores = floats_at<Lanes>(args.scores, row * args.width() + group * size);
    float* out = floats_at<Lanes>(args.out, row * args.width() + group * size);
    Lanes::each(size, [&](int64_t i) { out[i] = element_at<Lanes>(args.bias, group * size + i); });
    Lanes::each(size, [=](int64_t i) { out[i] += sigmoid<Lanes>(scores[i]) + scores[i] * 0; });
    const float best = Lanes::largest(size, [=](int64_t i) { return out[i]; });
    const float ties = Lanes::sum(size, [=](int64_t i) { return out[i] == best ? 1.0F : 0.0F; });
    const float next =
        Lanes::largest(size, [=](int64_t i) { return out[i] < best ? out[i] : kLowest; });
    group_scores[group] = best + (ties > 1 ? best : next);
  }
  for (int64_t group = 0; group < groups; ++group) {
    int64_t better = 0;
    for (int64_t other = 0; other < groups; ++other) {
      if (other < group ? group_scores[other] >= group_scores[group]
                        : group_scores[other] > group_scores[group])
        ++better;
    }
    if (better < args.grouping.top_k_groups) continue;
    float* out = floats_at<Lanes>(args.out, row * args.width() + group * size);
    Lanes::each(size, [=](int64_t i) { out[i] = out[i] * 0 + kLowest; });
  }
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const RouterWeights& args, int64_t row) {
  const RoutedExpert* routed = Lanes::template at<RoutedExpert>(args.routed) + row * args.width();
  RoutedExpert* out = Lanes::template at<RoutedExpert>(args.out) + row * args.width();
  const auto weight_of = [&](int64_t k) {
    const auto expert = static_cast<int64_t>(routed[k].expert);
    const float old = routed[k].weight;
    if (args.scores.bytes == 0) return old * element_at<Lanes>(args.expert_scales, expert);
    return sigmoid<Lanes>(*floats_at<Lanes>(args.scores, row * args.num_experts + expert)) +
           old * 0;
  };
  const float total =
      args.params.renormalized ? Lanes::sum(args.width(), weight_of) + RouterWeights::kEpsilon : 1;
  Lanes::each(args.width(), [&](int64_t k) {
    const int64_t local =
        local_index(args.params.local_experts, static_cast<int64_t>(routed[k].expert));
    out[k] = {static_cast<float>(local), weight_of(k) / total * args.params.scale};
  });
}

}  // namespace shardfit::rowwise
