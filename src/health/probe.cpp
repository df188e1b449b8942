#include "health/probe.h"

#include <cmath>

namespace shardfit {

double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double difference = 0;
  double length = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(double{actual[i]} - expected[i], 2);
    length += std::pow(double{expected[i]}, 2);
  }
  if (!std::isfinite(difference)) return HUGE_VAL;
  return difference == 0 ? 0 : std::sqrt(difference / length);
}

bool passes_probe(Runner& runner) {
  constexpr int64_t kPrefill = 2;
  constexpr int64_t kDecodeSteps = 3;
  constexpr double kMaxRelativeError = 0.7;  // Unrelated logits have a relative error of about 1.4.
  const RuntimeConfig& config = runner.runtime_config();
  ProbeInput stepwise =
      ProbeInput::synthetic(runner.model().config, config.context, kPrefill, kDecodeSteps);
  stepwise.first_wanted = std::ssize(stepwise.tokens) - 1;
  const auto last_logits = [&](const ProbeInput& input, int64_t kept) {
    runner.kv_slots().truncate(0, kept);
    feed(runner, input, config.chunk_tokens, [](Range /*positions*/) { return true; });
    return runner.logits(0);
  };
  const std::span<const float> prefilled =
      last_logits({stepwise.tokens, std::ssize(stepwise.tokens), stepwise.first_wanted}, 0);
  const std::vector<float> expected(prefilled.begin(), prefilled.end());
  const double error = relative_error(
      last_logits(stepwise, std::min(stepwise.prefill, stepwise.first_wanted)), expected);
  runner.kv_slots().truncate(0, 0);
  return error < kMaxRelativeError;
}

std::optional<BlockOutput> first_non_finite_block(
    const std::function<void(const TraceReader&)>& replay) {
  std::optional<BlockOutput> first;
  replay([&](TracedCall call) {
    for (BlockOutput& block : call.blocks) {
      if (is_finite(block.values)) continue;
      first = std::move(block);
      return false;
    }
    return true;
  });
  return first;
}

std::string overflow_message(const std::string& module) {
  return "the model itself leaves values that are not finite in " + module +
         ": a run on the CPU alone does so too, so no device is to blame";
}

}  // namespace shardfit
