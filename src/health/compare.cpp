#include "health/compare.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/faults.h"
#include "base/topology.h"
#include "health/replay.h"
#include "runtime/guard/canary.h"

namespace shardfit {
namespace {

// This many prefill tokens reach the large-batch matmul kernels of every device.
constexpr int64_t kComparedPrefill = 26;
constexpr int64_t kComparedDecodeSteps = 4;

// A different summation order causes far smaller errors. A deep model may magnify those errors, but
// only gradually.
constexpr double kMinDivergence = 1e-3;
constexpr double kMaxErrorGrowth = 20;

/// Returns `prefill + decode_steps` pseudo-random token ids, or fewer if `context` is smaller.
ProbeInput synthetic_input(const ModelConfig& model_config, int64_t context, int64_t prefill,
                           int64_t decode_steps, uint64_t seed = 1) {
  const int64_t length = std::min(context, prefill + decode_steps);
  ProbeInput input{std::vector<TokenId>(length), std::max<int64_t>(length - decode_steps, 1)};
  for (int64_t at = 0; at < length; ++at) {
    input.tokens[at] = static_cast<TokenId>(hash_bits(seed, at + 1) % model_config.vocabulary);
  }
  return input;
}

/// Returns the L2 norm of `actual - expected`, divided by that of `expected`. The result is
/// infinite if `actual` has NaN or infinity.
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

/// Compares the placed run's forward calls, one at a time, with those of the CPU-only run.
class Comparison {
 public:
  /// A call of one token cannot show whether a divergence in an MoE block is a fault or a near tie
  /// in routing. `allows_decode_ties` treats it as a tie.
  Comparison(std::span<const TracedCall> expected, bool allows_decode_ties)
      : expected_(expected),
        allows_decode_ties_(allows_decode_ties),
        end_(expected.back().positions.end) {}

  bool add(const TracedCall& call) {
    const std::vector<BlockOutput>& blocks = expected_[calls_++].blocks;
    for (const BlockOutput& reference : blocks) {
      const double bound = std::max(kMinDivergence, kMaxErrorGrowth * worst_);
      const bool is_lm_head = &reference == &blocks.back();
      const Range positions{is_lm_head ? call.positions.end - 1 : call.positions.begin,
                            call.positions.end};
      if (reference.values.empty()) continue;
      // All ranks have the same all-reduce results, so none stands out. The last rank is blamed,
      // because recovery drops that rank first.
      std::for_each(call.blocks.rbegin(), call.blocks.rend(), [&](const BlockOutput& actual) {
        if (actual.module != reference.module) return;
        add_block(positions, actual, reference, bound);
        if (is_lm_head && positions.end <= end_) add_logits(actual, reference);
      });
    }
    return call.positions.end < end_;
  }

  Verification result() && {
    result_.tokens = end_;
    return std::move(result_);
  }

 private:
  int64_t rows_compared(Range positions) const { return positions.intersect({0, end_}).size(); }

  void add_block(Range positions, const BlockOutput& actual, const BlockOutput& reference,
                 double bound) {
    const size_t width = reference.values.size() / positions.size();
    std::vector<double> errors(rows_compared(positions));
    for (size_t row = 0; row < errors.size(); ++row) {
      errors[row] = relative_error(std::span(actual.values).subspan(row * width, width),
                                   std::span(reference.values).subspan(row * width, width));
    }
    // Two correct runs may route a token differently when experts nearly tie. From that token on,
    // the runs have different inputs and cannot be compared.
    const auto diverges = [&](double error) { return error > bound; };
    const auto first = std::ranges::find_if(errors, diverges);
    const int64_t position = positions.begin + (first - errors.begin());
    if (reference.has_experts && (allows_decode_ties_ || positions.size() > 1) &&
        std::ranges::count_if(errors, diverges) == 1 && std::isfinite(*first) && position > 0 &&
        !result_.first_divergence) {
      end_ = position;
      errors.erase(first, errors.end());
    }
    if (errors.empty()) return;

    const BlockError block{actual.module, actual.device, std::ranges::max(errors)};
    record(block);
    if (result_.first_divergence) return;
    if (diverges(block.error)) result_.first_divergence = block;
    worst_ = std::max(worst_, block.error);
  }

  void add_logits(const BlockOutput& actual, const BlockOutput& reference) {
    double largest = result_.max_logit_error.value_or(0);
    for (size_t i = 0; i < reference.values.size(); ++i) {
      const double error = std::abs(double{actual.values[i]} - reference.values[i]);
      largest = std::isnan(error) ? HUGE_VAL : std::max(largest, error);
    }
    result_.max_logit_error = largest;
  }

  // Keeps one entry for each module, with the largest error among its devices.
  void record(const BlockError& block) {
    const auto known = std::ranges::find(result_.blocks, block.module, &BlockError::module);
    if (known == result_.blocks.end()) return result_.blocks.push_back(block);
    if (block.error > known->error) *known = block;
  }

  std::span<const TracedCall> expected_;
  bool allows_decode_ties_;
  int64_t end_;  // End of the positions that can be compared.
  size_t calls_ = 0;
  double worst_ = 0;
  Verification result_;
};

Verification compare_input(ModelLoader& loader, const ExecutionPlan& plan, const RuntimeEnv& env,
                           const ProbeInput& input, bool allows_decode_ties) {
  std::vector<TracedCall> expected;
  replay_on_cpu(loader, plan, *env.kernels, input, [&](TracedCall call) {
    return !expected.emplace_back(std::move(call)).first_non_finite();
  });
  if (const std::optional<BlockOutput> overflow = expected.back().first_non_finite())
    return {.symptoms = {overflow_message(overflow->module)}};

  const auto compared = [&](const RuntimeEnv& run_env) {
    Comparison comparison(expected, allows_decode_ties);
    replay_as_planned(loader, plan, run_env, input,
                      [&](const TracedCall& call) { return comparison.add(call); });
    return std::move(comparison).result();
  };
  Verification result;
  try {
    result = compared(env);
  } catch (const FaultError& error) {
    // A run without checks shows what the fault does to the model, if the model runs at all.
    try {
      result =
          compared({env.kernels, {.staged_links = env.checks.staged_links}, env.fault_injector});
    } catch (const FaultError&) {
      result = {};
    }
    result.faults = error.faults();
    result.symptoms = {error.what()};
  }
  if (std::optional<BlockError>& block = result.first_divergence) {
    if (result.faults.empty()) result.faults = {miscompute(block->device)};
    const Fault& cause = result.faults.front();
    if (plan.report.tp > 1)
      block->device = cause.kind == Fault::Kind::bad_link ? cause.to : cause.device;
    result.symptoms.push_back(
        fmt::format("the run first diverges from one on the CPU alone at {}, on {}", block->module,
                    block->device));
  }
  return result;
}

}  // namespace

bool passes_probe(Runner& runner) {
  constexpr int64_t kPrefill = 2;
  constexpr int64_t kDecodeSteps = 3;
  constexpr double kMaxRelativeError = 0.7;  // Unrelated logits have a relative error of about 1.4.
  const RuntimeConfig& config = runner.runtime_config();
  ProbeInput stepwise =
      synthetic_input(runner.model().config, config.context, kPrefill, kDecodeSteps);
  stepwise.first_wanted = std::ssize(stepwise.tokens) - 1;
  const auto last_logits = [&](const ProbeInput& input, int64_t kept) {
    runner.kv_pool().rollback(0, kept);
    feed(runner, input, config.chunk_tokens, [](Range /*positions*/) { return true; });
    return runner.logits(0);
  };
  const std::span<const float> prefilled =
      last_logits({stepwise.tokens, std::ssize(stepwise.tokens), stepwise.first_wanted}, 0);
  const std::vector<float> expected(prefilled.begin(), prefilled.end());
  const double error = relative_error(
      last_logits(stepwise, std::min(stepwise.prefill, stepwise.first_wanted)), expected);
  runner.kv_pool().free(0);
  return error < kMaxRelativeError;
}

Verification compare_with_cpu(ModelLoader& loader, Plan plan, const RuntimeEnv& env) {
  plan.activations = Activations::float32;
  plan.kv_cache = KvCache::f32;
  plan.context = std::min(plan.context, kComparedPrefill + kComparedDecodeSteps);
  plan.batch = 1;
  const ExecutionPlan exact = loader.resolve(plan);
  const auto make_input = [&](uint64_t seed) {
    return synthetic_input(exact.graph->config, plan.context, kComparedPrefill,
                           kComparedDecodeSteps, seed);
  };
  Verification result = compare_input(loader, exact, env, make_input(1), true);
  // A near tie depends on the tokens and a fault does not, so a second input tells them apart.
  if (!result.ok() || result.tokens == std::ssize(make_input(1).tokens)) return result;
  return compare_input(loader, exact, env, make_input(2), plan.chunk_tokens == 1);
}

uint64_t comparison_bytes(const Graph& model, int ranks) {
  const ModelConfig& model_config = model.config;
  const RuntimeConfig cpu_config{.context = kComparedPrefill + kComparedDecodeSteps,
                                 .threads = usable_cores(),
                                 .chunk_tokens = kComparedPrefill};
  const Placement streamed = streamed_on_cpu(model, cpu_config);
  const uint64_t trace = cpu_config.context * model_config.hidden * model.units.size() +
                         (kComparedDecodeSteps + 2) * model_config.vocabulary;
  return (ranks + 1) * trace * sizeof(float) +
         streamed.arena_layouts(MemoryProfile(model, cpu_config)).front().total();
}

}  // namespace shardfit
