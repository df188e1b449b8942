// Decides how many tokens to draft for a request, from how often its earlier drafts were accepted.
#pragma once

#include <array>

#include "base/numeric.h"
#include "plan/memory/memory_profile.h"

namespace shardfit {

/// One request's share of the time of a step. The unit is a decode step of one token. The costs
/// come from the plan and never from a clock, so a rerun drafts the same tokens.
struct DraftCosts {
  double step = 1;    ///< The step without drafts.
  double draft = 0;   ///< Proposing one token.
  double verify = 0;  ///< Adding one token to the model's forward call.
};

/// A drafted token, and its drafter's confidence on a scale from 0 to `kLevels - 1`.
struct Proposal {
  static constexpr int kLevels = 8;

  TokenId token = 0;
  int confidence = 0;
};

/// A token is drafted if it is expected to raise the request's tokens per second.
class DraftPolicy {
 public:
  /// Starts a step of at most `limit` drafts. With `is_fixed`, every proposal is kept.
  void begin(int64_t limit, const DraftCosts& costs, bool is_fixed);
  /// Returns whether it is worth asking the drafter for another token.
  bool wants_more() const;
  /// Returns whether the model should verify this proposal. If not, the step drafts no more.
  bool keeps(const Proposal& proposal);
  /// Ends a step in which the model verified `verified` drafts, accepted `accepted` of them, and
  /// then sampled `next`.
  void learn(int64_t verified, int64_t accepted, TokenId next);

 private:
  /// A running average in which older observations count less.
  struct Acceptance {
    double hits = 0;
    double trials = 0;

    double estimate(double prior) const;
    void fade();
  };

  double tokens_per_cost() const;
  void observe(int confidence, bool is_accepted);

  std::array<Acceptance, Proposal::kLevels> by_confidence_;
  Acceptance overall_;
  double past_tokens_ = 0;
  double past_cost_ = 0;

  // The state of the current step.
  DraftCosts costs_;
  bool is_fixed_ = false;
  int64_t limit_ = 0;
  int64_t kept_ = 0;
  int64_t proposed_ = 0;
  std::array<Proposal, kMaxDraftTokens> proposals_;
  double all_accepted_ = 1;  // The probability that all kept drafts are accepted.
  double expected_tokens_ = 1;
};

}  // namespace shardfit
