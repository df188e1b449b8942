// Runs tokens through a model while recording the output of every block.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "health/model_loader.h"

namespace shardfit {

/// Tokens to run from an empty KV cache. The first `prefill` tokens run in chunks, and the rest run
/// one at a time.
struct ProbeInput {
  std::vector<TokenId> tokens;
  int64_t prefill = 0;
  int64_t first_wanted = 0;  ///< The logits of earlier tokens are not computed.
};

/// Runs the tokens of `input` that are not yet in KV slot 0. After each forward call, `on_call`
/// receives the call's positions, and may return false to stop.
void feed(Runner& runner, const ProbeInput& input, int64_t chunk_tokens,
          const std::function<bool(Range)>& on_call);

/// The output of every block in one forward call. The last entry of `blocks` holds the logits of
/// the call's last token. That entry is empty until the prefill is complete.
struct TracedCall {
  /// Returns the first block output that has NaN or infinity, if there is one.
  std::optional<BlockOutput> first_non_finite() const;

  Range positions;
  std::vector<BlockOutput> blocks;
};
using TraceReader = std::function<bool(TracedCall)>;

// Both functions load the model, run the input, and unload the model. They split the input into the
// same forward calls, and stop early if `on_call` returns false.
void replay_as_planned(ModelLoader& loader, const ExecutionPlan& plan, RuntimeEnv env,
                       const ProbeInput& input, const TraceReader& on_call);
/// Uses the plan's precision, but runs on the CPU alone with all weights streamed from disk. The
/// run therefore needs little memory, and makes no copy between devices that could be corrupted.
void replay_on_cpu(ModelLoader& loader, const ExecutionPlan& plan, const cpu::Kernels& kernels,
                   const ProbeInput& input, const TraceReader& on_call);
/// Returns the message for a module whose output is not finite even in `replay_on_cpu`.
std::string overflow_message(const std::string& module);

/// Returns the placement that `replay_on_cpu` uses.
Placement streamed_on_cpu(const Graph& model, RuntimeConfig config);

bool is_finite(std::span<const float> values);

}  // namespace shardfit
