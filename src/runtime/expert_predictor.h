// Predicts an MoE layer's experts from those of the layer before, so that their reads start early.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace shardfit {

/// Counts how often each expert follows each expert of the previous layer, for the same token.
class ExpertPredictor {
 public:
  ExpertPredictor(int64_t previous_experts, int64_t experts)
      : experts_(experts), tokens_(previous_experts), together_(previous_experts * experts) {}

  /// Learns from the experts that one token used in the two layers.
  void learn(std::span<const int32_t> previous, std::span<const int32_t> used) {
    for (const int32_t earlier : previous) {
      const std::span<uint8_t> counts = std::span(together_).subspan(earlier * experts_, experts_);
      if (tokens_[earlier] == UINT8_MAX) {
        tokens_[earlier] /= 2;
        for (uint8_t& count : counts) count /= 2;
      }
      ++tokens_[earlier];
      for (const int32_t expert : used) ++counts[expert];
    }
  }

  /// Returns whether a token with those previous experts will probably use `expert`. A wrong guess
  /// takes as much of the disk's time as a right one can save, so it must be likelier than not.
  bool is_likely(std::span<const int32_t> previous, int32_t expert) const {
    constexpr int kUnseenMisses = 4;  // This keeps a few observations from counting as a rule.
    return std::ranges::any_of(previous, [&](int32_t earlier) {
      return 2 * together_[earlier * experts_ + expert] > tokens_[earlier] + kUnseenMisses;
    });
  }

 private:
  int64_t experts_;
  std::vector<uint8_t> tokens_;    // By previous expert.
  std::vector<uint8_t> together_;  // By previous expert, then by expert.
};

}  // namespace shardfit
