// The arithmetic of the row-wise ops that a forward pass uses. Each `compute` handles one row, on
// any device.
#pragma once

#include "device/held.h"
#include "device/lanes.h"

namespace shardfit::rule {

template <class Lanes>
SHARDFIT_FORMULA void compute(const MoveStripes& rule, int64_t row) {
  const int64_t width = rule.width();
  const float* in = floats_at<Lanes>(rule.in, row * rule.from.period + rule.from.columns.begin);
  float* out = floats_at<Lanes>(rule.out, row * rule.to.period + rule.to.columns.begin);
  if (!rule.adds && !rule.from.deinterleaved && !rule.to.deinterleaved) {
    return Lanes::each(width, [=](int64_t i) { out[i] = in[i]; });
  }
  const auto place = [=](const StridedSlice& side, int64_t i) {
    return !side.deinterleaved ? i : 2 * i < width ? 2 * i : 2 * i + 1 - width;
  };
  Lanes::each(width, [&](int64_t i) {
    float& to = out[place(rule.to, i)];
    to = (rule.adds ? to : 0) + in[place(rule.from, i)];
  });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Normalize& rule, int64_t row) {
  const int64_t width = rule.width();
  const float* in = floats_at<Lanes>(rule.in, row * width);
  float* out = floats_at<Lanes>(rule.out, row * width);
  const float squares = Lanes::sum(width, [=](int64_t i) { return in[i] * in[i]; });
  const float scale = 1 / sqrtf(squares / static_cast<float>(width) + rule.epsilon);
  Lanes::each(width, [=](int64_t i) { out[i] = in[i] * scale; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Scale& rule, int64_t row) {
  const float* in = floats_at<Lanes>(rule.in, row * rule.width());
  float* out = floats_at<Lanes>(rule.out, row * rule.width());
  const float factor = element_at<Lanes>(rule.factor, 0);
  Lanes::each(rule.width(), [=](int64_t i) { out[i] = in[i] * factor; });
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const SigmoidGate& rule, int64_t row) {
  const int64_t width = rule.width();
  const float* in = floats_at<Lanes>(rule.in, row * width);
  float* out = floats_at<Lanes>(rule.out, row * width);
  if (rule.has_one_gate) {
    const float opened = sigmoid<Lanes>(*floats_at<Lanes>(rule.gates, row));
    return Lanes::each(width, [=](int64_t i) { out[i] = in[i] * opened; });
  }
  const float* gates = floats_at<Lanes>(rule.gates, row * width);
  Lanes::each(width, [=](int64_t i) { out[i] = in[i] * sigmoid<Lanes>(gates[i]); });
}

// The terms `x * 0` propagate NaN and infinity, so that a later check can see them.
template <class Lanes>
SHARDFIT_FORMULA void compute(const RankExperts& rule, int64_t row) {
  constexpr float kLowest = -1e30F;
  const int64_t groups = rule.grouping.groups;
  const int64_t size = rule.width() / groups;
  float worths[ExpertGroups::kMaxGroups];
  for (int64_t group = 0; group < groups; ++group) {
    const float* scores = floats_at<Lanes>(rule.scores, row * rule.width() + group * size);
    float* out = floats_at<Lanes>(rule.out, row * rule.width() + group * size);
    Lanes::each(size, [&](int64_t i) { out[i] = element_at<Lanes>(rule.bias, group * size + i); });
    Lanes::each(size, [=](int64_t i) { out[i] += sigmoid<Lanes>(scores[i]) + scores[i] * 0; });
    const float best = Lanes::largest(size, [=](int64_t i) { return out[i]; });
    const float ties = Lanes::sum(size, [=](int64_t i) { return out[i] == best ? 1.0F : 0.0F; });
    const float next =
        Lanes::largest(size, [=](int64_t i) { return out[i] < best ? out[i] : kLowest; });
    worths[group] = best + (ties > 1 ? best : next);
  }
  for (int64_t group = 0; group < groups; ++group) {
    int64_t better = 0;
    for (int64_t other = 0; other < groups; ++other) {
      if (other < group ? worths[other] >= worths[group] : worths[other] > worths[group]) ++better;
    }
    if (better < rule.grouping.top_k_groups) continue;
    float* out = floats_at<Lanes>(rule.out, row * rule.width() + group * size);
    Lanes::each(size, [=](int64_t i) { out[i] = out[i] * 0 + kLowest; });
  }
}

template <class Lanes>
SHARDFIT_FORMULA void compute(const Reweigh& rule, int64_t row) {
  const RoutedExpert* choices = Lanes::template at<RoutedExpert>(rule.choices) + row * rule.width();
  RoutedExpert* out = Lanes::template at<RoutedExpert>(rule.out) + row * rule.width();
  const auto weight_of = [&](int64_t rank) {
    const auto expert = static_cast<int64_t>(choices[rank].expert);
    const float old = choices[rank].weight;
    if (rule.scores.bytes == 0) return old * element_at<Lanes>(rule.gains, expert);
    return sigmoid<Lanes>(*floats_at<Lanes>(rule.scores, row * rule.experts + expert)) + old * 0;
  };
  const float total =
      rule.form.renormalized ? Lanes::sum(rule.width(), weight_of) + Reweigh::kLeastTotal : 1;
  Lanes::each(rule.width(), [&](int64_t rank) {
    const int64_t held =
        index_among(rule.form.local_experts, static_cast<int64_t>(choices[rank].expert));
    out[rank] = {static_cast<float>(held), weight_of(rank) / total * rule.form.scale};
  });
}

}  // namespace shardfit::rule
