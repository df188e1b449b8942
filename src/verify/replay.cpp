#include "verify/replay.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/topology.h"
#include "runtime/executor.h"
#include "runtime/guard/pattern.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

// The chunk is capped because a trace holds every block's output for each token of a call.
int64_t traced_chunk(const Plan& plan) {
  return std::min<int64_t>(plan.chunk_tokens, 32);
}

// Groups the outputs by module, because every rank of a pipeline stage lists all of its blocks.
void sort_by_module(std::vector<BlockOutput>& blocks) {
  std::map<std::string, size_t> places;
  for (const BlockOutput& block : blocks) places.emplace(block.module, places.size());
  std::ranges::stable_sort(blocks, {},
                           [&](const BlockOutput& block) { return places[block.module]; });
}

void replay(Runner& runner, const Plan& plan, const Passage& passage, const TraceReader& go_on) {
  feed(runner, passage, traced_chunk(plan), [&](Range positions) {
    BlockOutput head{plan.placements.back().module, plan.placements.back().decode};
    const Range wanted = positions.intersect({passage.first_wanted, positions.end});
    if (!wanted.empty() && positions.end >= passage.prefill) {
      const std::span<const float> row = runner.logits(wanted.size() - 1);
      head.values.assign(row.begin(), row.end());
    }
    TracedCall call{positions, runner.take_trace()};
    call.blocks.push_back(std::move(head));
    sort_by_module(call.blocks);
    return go_on(std::move(call));
  });
}

}  // namespace

Passage Passage::made_up(const ModelConfig& spec, int64_t context, int64_t prefill, int64_t steps,
                         uint64_t seed) {
  const int64_t length = std::min(context, prefill + steps);
  Passage passage{std::vector<TokenId>(length), std::max<int64_t>(length - steps, 1)};
  for (int64_t at = 0; at < length; ++at) {
    passage.tokens[at] = static_cast<TokenId>(hash_bits(seed, at + 1) % spec.vocabulary);
  }
  return passage;
}

void feed(Runner& runner, const Passage& passage, int64_t chunk_tokens,
          const std::function<bool(Range)>& go_on) {
  std::vector<BatchToken> batch;
  for (int64_t first = runner.kv_slots().length(0); first < std::ssize(passage.tokens);) {
    const int64_t known = std::max(passage.prefill, first + 1);
    const Range positions{first, std::min(known, first + chunk_tokens)};
    batch.clear();
    for (; first < positions.end; ++first) {
      batch.push_back({passage.tokens[first], 0, first, known, first >= passage.first_wanted});
    }
    runner.forward(batch);
    if (!go_on(positions)) return;
  }
}

void replay_placed(ModelSource& source, const Plan& plan, RuntimeEnv rig, const Passage& passage,
                   const TraceReader& go_on) {
  rig.checks.record_traces = true;
  replay(*source.load(plan, rig), plan, passage, [&](TracedCall call) {
    rig.fault_injector->tokens += call.positions.size();
    return go_on(std::move(call));
  });
}

void replay_alone(ModelSource& source, const Plan& plan, const cpu::Kernels& kernels,
                  const Passage& passage, const TraceReader& go_on) {
  const std::shared_ptr<const Graph> model = source.description(plan);
  Placement placement{
      runtime_config_of(plan, model->config),
      {{{DeviceKind::cpu}}},
      Assignment(model->units.size(), UnitPlacement{.device = 0, .streamed = true})};
  RuntimeConfig& sizing = placement.config;
  sizing.context = std::ssize(passage.tokens);
  sizing.batch = 1;
  sizing.threads = std::min(sizing.threads, usable_cores());
  sizing.chunk_tokens = traced_chunk(plan);
  sizing.logit_rows = 1;
  sizing.piece_bytes = kMiB;
  const RuntimeEnv rig{&kernels, {.enabled = true, .record_traces = true}};
  Executor executor(model, placement, open_devices(*model, placement, rig), source.open_shards(),
                    source.reporter(), rig.checks);
  replay(executor, plan, passage, go_on);
}

bool is_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace shardfit
