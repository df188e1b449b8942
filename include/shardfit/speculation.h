// The settings and results of speculative decoding.
#pragma once

#include <cstdint>
#include <memory>

namespace shardfit {

struct Plan;

/// The value of `--speculate`.
enum class Speculate { automatic, off, ngram, substitute, mtp };

/// Where drafted tokens come from.
enum class DraftMethod {
  ngram,       ///< The prompt and the earlier output.
  substitute,  ///< The model itself, with 4-bit copies of some of its weights.
  draft_model,
  mtp,  ///< The checkpoint's multi-token prediction head.
};

/// The modules that have a resident 4-bit copy.
enum class Substitutes { none, offloaded, all };

/// The costs are predicted times, in units of one decode step. Draft lengths follow from them.
struct SpeculationPlan {
  DraftMethod method = DraftMethod::ngram;
  double draft_cost = 0;   ///< Drafting one token.
  double verify_cost = 0;  ///< Each further token in a forward call.
  /// The plan of the draft model or the MTP head. Its memory counts as part of the host overhead.
  std::shared_ptr<const Plan> draft_plan;
};

/// What speculative decoding did for one answer.
struct SpeculationResult {
  DraftMethod method = DraftMethod::ngram;
  int64_t drafted = 0;
  int64_t accepted = 0;
};

}  // namespace shardfit
