#include "health/replay.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/topology.h"
#include "runtime/executor.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

// The chunk is capped because a trace holds every block's output for each token of a call.
int64_t traced_chunk(const Plan& plan) {
  return std::min<int64_t>(plan.chunk_tokens, 32);
}

// Groups the outputs by module, because every rank of a pipeline stage lists all of its blocks.
void sort_by_module(std::vector<BlockOutput>& blocks) {
  std::map<std::string, size_t> first_index;
  for (const BlockOutput& block : blocks) first_index.emplace(block.module, first_index.size());
  std::ranges::stable_sort(blocks, {},
                           [&](const BlockOutput& block) { return first_index[block.module]; });
}

void replay(Runner& runner, const Plan& plan, const ProbeInput& input, const TraceReader& on_call) {
  feed(runner, input, traced_chunk(plan), [&](Range positions) {
    BlockOutput lm_head{plan.placements.back().module, plan.placements.back().decode};
    const Range wanted = positions.intersect({input.first_wanted, positions.end});
    if (!wanted.empty() && positions.end >= input.prefill) {
      const std::span<const float> row = runner.logits(wanted.size() - 1);
      lm_head.values.assign(row.begin(), row.end());
    }
    TracedCall call{positions, runner.take_trace()};
    call.blocks.push_back(std::move(lm_head));
    sort_by_module(call.blocks);
    return on_call(std::move(call));
  });
}

}  // namespace

void feed(Runner& runner, const ProbeInput& input, int64_t chunk_tokens,
          const std::function<bool(Range)>& on_call) {
  std::vector<BatchToken> batch;
  for (int64_t first = runner.kv_pool().length(0); first < std::ssize(input.tokens);) {
    const int64_t known = std::max(input.prefill, first + 1);
    const Range positions{first, std::min(known, first + chunk_tokens)};
    batch.clear();
    for (; first < positions.end; ++first) {
      batch.push_back({input.tokens[first], 0, first, known, first >= input.first_wanted});
    }
    runner.forward(batch);
    if (!on_call(positions)) return;
  }
}

void replay_as_planned(ModelLoader& loader, const ExecutionPlan& plan, RuntimeEnv env,
                       const ProbeInput& input, const TraceReader& on_call) {
  env.checks.record_traces = true;
  replay(*loader.load(plan, env), plan.report, input, [&](TracedCall call) {
    env.fault_injector->tokens += call.positions.size();
    return on_call(std::move(call));
  });
}

Placement streamed_on_cpu(const Graph& model, RuntimeConfig config) {
  config.batch = config.logit_rows = 1;
  config.piece_bytes = kMiB;
  config.substitutes = Substitutes::none;
  return {config,
          {{{DeviceKind::cpu}}},
          Assignment(model.units.size(), {.device = 0, .streamed = true})};
}

void replay_on_cpu(ModelLoader& loader, const ExecutionPlan& plan, const cpu::Kernels& kernels,
                   const ProbeInput& input, const TraceReader& on_call) {
  RuntimeConfig config = plan.placement.config;
  config.context = std::ssize(input.tokens);
  config.threads = std::min(plan.report.threads, usable_cores());
  config.chunk_tokens = traced_chunk(plan.report);
  const Placement placement = streamed_on_cpu(*plan.graph, config);
  const RuntimeEnv env{&kernels, {.enabled = true, .record_traces = true}};
  Executor executor(plan.graph, placement, open_devices(*plan.graph, placement, env),
                    loader.open_shards(), loader.reporter(), env.checks);
  replay(executor, plan.report, input, on_call);
}

std::string overflow_message(const std::string& module) {
  return "the model itself leaves values that are not finite in " + module +
         ": a run on the CPU alone does so too, so no device is to blame";
}

std::optional<BlockOutput> TracedCall::first_non_finite() const {
  const auto found = std::ranges::find_if_not(blocks, is_finite, &BlockOutput::values);
  return found == blocks.end() ? std::nullopt : std::optional(*found);
}

bool is_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace shardfit
