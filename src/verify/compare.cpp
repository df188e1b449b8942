#include "verify/compare.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/faults.h"
#include "base/topology.h"
#include "verify/probe.h"

namespace shardfit {
namespace {

// This many prefill tokens reach the large-batch matmul kernels of every device.
constexpr int64_t kComparedPrefill = 26;
constexpr int64_t kComparedSteps = 4;

// A different summation order causes far smaller errors. A deep model may magnify those errors, but
// only gradually.
constexpr double kLeastDivergence = 1e-3;
constexpr double kSuddenGrowth = 20;

/// Compares the placed run's forward calls, one at a time, with those of the CPU-only run.
class Comparison {
 public:
  /// A call of one token cannot show whether a divergence in an MoE block is a fault or a near tie
  /// in routing. `allows_decode_ties` treats it as a tie.
  Comparison(std::span<const TracedCall> expected, bool trusts_steps)
      : expected_(expected), trusts_steps_(trusts_steps), end_(expected.back().positions.end) {}

  bool add(const TracedCall& call) {
    const std::vector<BlockOutput>& blocks = expected_[calls_++].blocks;
    for (const BlockOutput& right : blocks) {
      const double bound = std::max(kLeastDivergence, kSuddenGrowth * worst_);
      const bool is_head = &right == &blocks.back();
      const Range positions{is_head ? call.positions.end - 1 : call.positions.begin,
                            call.positions.end};
      if (right.values.empty()) continue;
      // All ranks have the same all-reduce results, so none stands out. The last rank is blamed,
      // because recovery drops that rank first.
      std::for_each(call.blocks.rbegin(), call.blocks.rend(), [&](const BlockOutput& found) {
        if (found.module != right.module) return;
        add_block(positions, found, right, bound);
        if (is_head && positions.end <= end_) add_logits(found, right);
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

  void add_block(Range positions, const BlockOutput& found, const BlockOutput& right,
                 double bound) {
    const size_t width = right.values.size() / positions.size();
    std::vector<double> errors(rows_compared(positions));
    for (size_t row = 0; row < errors.size(); ++row) {
      errors[row] = relative_error(std::span(found.values).subspan(row * width, width),
                                   std::span(right.values).subspan(row * width, width));
    }
    // Two correct runs may route a token differently when experts nearly tie. From that token on,
    // the runs have different inputs and cannot be compared.
    const auto diverges = [&](double error) { return error > bound; };
    const auto first = std::ranges::find_if(errors, diverges);
    const int64_t position = positions.begin + (first - errors.begin());
    if (right.has_experts && (trusts_steps_ || positions.size() > 1) &&
        std::ranges::count_if(errors, diverges) == 1 && std::isfinite(*first) && position > 0 &&
        !result_.first_divergence) {
      end_ = position;
      errors.erase(first, errors.end());
    }
    if (errors.empty()) return;

    const BlockError block{found.module, found.device, std::ranges::max(errors)};
    record(block);
    if (result_.first_divergence) return;
    if (diverges(block.error)) result_.first_divergence = block;
    worst_ = std::max(worst_, block.error);
  }

  void add_logits(const BlockOutput& found, const BlockOutput& right) {
    double largest = result_.max_logit_error.value_or(0);
    for (size_t i = 0; i < right.values.size(); ++i) {
      const double error = std::abs(double{found.values[i]} - right.values[i]);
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
  bool trusts_steps_;
  int64_t end_;  // End of the positions that can be compared.
  size_t calls_ = 0;
  double worst_ = 0;
  Verification result_;
};

Verification compare_passage(ModelSource& source, Plan plan, const RuntimeEnv& rig,
                             const Passage& passage, bool trusts_steps) {
  plan.context = std::ssize(passage.tokens);
  plan.batch = 1;

  std::vector<TracedCall> expected;
  const auto overflow = first_not_finite([&](const TraceReader& is_sound) {
    replay_alone(source, plan, *rig.kernels, passage,
                 [&](TracedCall call) { return is_sound(expected.emplace_back(std::move(call))); });
  });
  if (overflow) return {.symptoms = {blame_for_overflow(overflow->module)}};

  const auto compared = [&](const RuntimeEnv& on) {
    Comparison comparison(expected, trusts_steps);
    replay_placed(source, plan, on, passage,
                  [&](const TracedCall& call) { return comparison.add(call); });
    return std::move(comparison).result();
  };
  Verification found;
  try {
    found = compared(rig);
  } catch (const FaultError& error) {
    // A run without checks shows what the fault does to the model, if the model runs at all.
    try {
      found =
          compared({rig.kernels, {.staged_links = rig.checks.staged_links}, rig.fault_injector});
    } catch (const FaultError&) {
      found = {};
    }
    found.faults = error.faults();
    found.symptoms = {error.what()};
  }
  if (std::optional<BlockError>& block = found.first_divergence) {
    if (found.faults.empty()) found.faults = {miscompute(block->device)};
    const Fault& cause = found.faults.front();
    if (plan.tp > 1) block->device = cause.kind == Fault::Kind::bad_link ? cause.to : cause.device;
    found.symptoms.push_back(
        fmt::format("the run first diverges from one on the CPU alone at {}, on {}", block->module,
                    block->device));
  }
  return found;
}

}  // namespace

Verification compare(ModelSource& source, Plan plan, const RuntimeEnv& rig) {
  plan.activations = Activations::float32;
  plan.kv_cache = KvCache::f32;
  const std::shared_ptr<const Graph> model = source.description(plan);
  const auto passage = [&](uint64_t seed) {
    return Passage::made_up(model->config, plan.context, kComparedPrefill, kComparedSteps, seed);
  };
  Verification found = compare_passage(source, plan, rig, passage(1), true);
  // A near tie depends on the tokens and a fault does not, so a second input tells them apart.
  if (!found.ok() || found.tokens == std::ssize(passage(1).tokens)) return found;
  return compare_passage(source, plan, rig, passage(2), plan.chunk_tokens == 1);
}

uint64_t comparison_bytes(const Graph& model, int ranks) {
  const ModelConfig& spec = model.config;
  const RuntimeConfig alone{.context = kComparedPrefill + kComparedSteps,
                            .threads = usable_cores(),
                            .chunk_tokens = kComparedPrefill,
                            .piece_bytes = kMiB};
  const Placement streamed{
      alone,
      {{{DeviceKind::cpu}}},
      Assignment(model.units.size(), UnitPlacement{.device = 0, .streamed = true})};
  const uint64_t trace =
      alone.context * spec.hidden * model.units.size() + (kComparedSteps + 2) * spec.vocabulary;
  return (ranks + 1) * trace * sizeof(float) +
         streamed.arena_layouts(MemoryProfile(model, alone)).front().total();
}

}  // namespace shardfit
