// Sampling kernels for one row of logits: argmax, and the exponentials of a softmax.

ArgMax argmax(std::span<const float> scores) {
  const Floats d;
  const int64_t count = std::ssize(scores);
  Vector largest = hn::Set(d, scores.front());
  Vector zero_if_finite = hn::Zero(d);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector values = hn::LoadU(d, &scores[i]);
    largest = hn::Max(largest, values);
    zero_if_finite = hn::Or(zero_if_finite, hn::Sub(values, values));
  }
  float max_score = hn::GetLane(hn::MaxOfLanes(d, largest));
  bool all_finite = hn::AllTrue(d, hn::Eq(zero_if_finite, hn::Zero(d)));
  for (; i < count; ++i) {
    max_score = std::max(max_score, scores[i]);
    all_finite &= std::isfinite(scores[i]);
  }

  i = 0;
  while (i + kLanes < count &&
         hn::AllFalse(d, hn::Eq(hn::LoadU(d, &scores[i]), hn::Set(d, max_score)))) {
    i += kLanes;
  }
  while (i + 1 < count && scores[i] != max_score) ++i;
  return {i, all_finite};
}

double exponentiate(std::span<const float> scores, float shift, float scale, float* weights) {
  // Each short block is summed in floats, and the blocks' sums are added in a double. This keeps
  // the sum accurate for a large vocabulary.
  constexpr int64_t kRun = 512;
  double total = 0;
  for (int64_t start = 0; start < std::ssize(scores); start += kRun) {
    Vector sums = hn::Zero(Floats());
    for_each_vector(std::min(kRun, std::ssize(scores) - start), [&](auto d, int64_t i) HWY_ATTR {
      const auto shifted = hn::Sub(hn::LoadU(d, &scores[start + i]), hn::Set(d, shift));
      const auto weight = exponential(d, hn::Mul(shifted, hn::Set(d, scale)));
      if (weights != nullptr) hn::StoreU(weight, d, weights + start + i);
      if constexpr (std::is_same_v<decltype(d), Floats>) {
        sums = hn::Add(sums, weight);
      } else {
        total += hn::GetLane(weight);
      }
    });
    total += sum_of(Floats(), sums);
  }
  return total;
}
