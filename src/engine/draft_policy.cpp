#include "engine/draft_policy.h"

#include <algorithm>

namespace shardfit {
namespace {

// The acceptance that is assumed before any has been measured.
constexpr std::array<double, Proposal::kLevels> kPriors = {0.15, 0.25, 0.4, 0.5,
                                                           0.6,  0.7,  0.8, 0.95};
constexpr double kOverallPrior = 0.75;
constexpr double kPriorTrials = 3;
constexpr double kFading = 0.98;

}  // namespace

double DraftPolicy::Acceptance::estimate(double prior) const {
  return (hits + kPriorTrials * prior) / (trials + kPriorTrials);
}

void DraftPolicy::Acceptance::fade() {
  hits *= kFading;
  trials *= kFading;
}

void DraftPolicy::begin(int64_t limit, const DraftCosts& costs, bool is_fixed) {
  if (costs.step != costs_.step) past_tokens_ = past_cost_ = 0;  // The batch size has changed.
  costs_ = costs;
  is_fixed_ = is_fixed;
  limit_ = limit;
  kept_ = proposed_ = 0;
  all_accepted_ = expected_tokens_ = 1;
}

double DraftPolicy::tokens_per_cost() const {
  const double cost = costs_.step + static_cast<double>(kept_) * (costs_.draft + costs_.verify);
  return std::max(1 / costs_.step, (past_tokens_ + expected_tokens_) / (past_cost_ + cost));
}

bool DraftPolicy::wants_more() const {
  if (proposed_ > kept_ || kept_ >= limit_) return false;
  return is_fixed_ || costs_.draft == 0 ||
         all_accepted_ * overall_.estimate(kOverallPrior) >
             tokens_per_cost() * (costs_.draft + costs_.verify);
}

bool DraftPolicy::keeps(const Proposal& proposal) {
  proposals_[proposed_++] = proposal;
  const double gain =
      all_accepted_ * by_confidence_[proposal.confidence].estimate(kPriors[proposal.confidence]);
  if (!is_fixed_ && gain <= tokens_per_cost() * costs_.verify) return false;
  all_accepted_ = gain;
  expected_tokens_ += gain;
  ++kept_;
  return true;
}

void DraftPolicy::observe(int confidence, bool is_accepted) {
  by_confidence_[confidence].fade();
  for (Acceptance* acceptance : {&by_confidence_[confidence], &overall_}) {
    acceptance->hits += is_accepted ? 1 : 0;
    acceptance->trials += 1;
  }
}

void DraftPolicy::learn(int64_t verified, int64_t accepted, TokenId next) {
  // This fades even in a step without drafts, so a drafter that was switched off is tried again.
  overall_.fade();
  for (int64_t i = 0; i < accepted; ++i) observe(proposals_[i].confidence, true);
  // A proposal that was not verified can still be compared with the sampled token.
  if (accepted < proposed_)
    observe(proposals_[accepted].confidence, proposals_[accepted].token == next);
  constexpr double kRateFading = 0.9;
  past_tokens_ = kRateFading * past_tokens_ + static_cast<double>(accepted + 1);
  past_cost_ = kRateFading * past_cost_ + costs_.step +
               static_cast<double>(proposed_) * costs_.draft +
               static_cast<double>(verified) * costs_.verify;
}

}  // namespace shardfit
