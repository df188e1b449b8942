#pragma once

#include <functional>
#include <span>
#include <vector>

#include "verify/model_source.h"

namespace shardfit {

/// Tokens to run from an empty context: the first `prefill` in chunks, and the rest one at a time.
struct Passage {
  /// Ids from all over the vocabulary, as many as asked for and as `context` holds.
  static Passage made_up(const Spec& spec, int64_t context, int64_t prefill, int64_t steps,
                         uint64_t seed = 1);

  std::vector<TokenId> tokens;
  int64_t prefill = 0;
  int64_t first_wanted = 0;  ///< The logits of earlier tokens are not computed.
};

/// Feeds what sequence 0 lacks of the passage. After each call, `go_on` gets its positions.
void feed(Runner& runner, const Passage& passage, int64_t chunk_tokens,
          const std::function<bool(Range)>& go_on);

/// What one forward call has left in every block, and then in the head. That has the logits of the
/// call's last token, from the last of the prefill on.
struct TracedCall {
  Range positions;
  std::vector<BlockOutput> blocks;
};
using TraceReader = std::function<bool(TracedCall)>;

// Both load the model, run the passage in the same calls until `go_on` says no, and unload it.
void replay_placed(ModelSource& source, const Plan& plan, Rig rig, const Passage& passage,
                   const TraceReader& go_on);
/// With the plan's arithmetic, but on the CPU alone and with all weights streamed. So it has no
/// link to go wrong, and needs little memory.
void replay_alone(ModelSource& source, const Plan& plan, const cpu::Kernels& kernels,
                  const Passage& passage, const TraceReader& go_on);

bool is_finite(std::span<const float> values);

}  // namespace shardfit
