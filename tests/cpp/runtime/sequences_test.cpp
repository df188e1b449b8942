// Tests page sharing, truncation and prefix reuse in `KvSlots`.

#include "runtime/sequences.h"

#include <gmock/gmock.h>

#include <random>

#include "quant/kv_layout.h"

namespace shardfit {
namespace {

TEST(KvSlots, RandomUseNeverOverwritesASharedPageOrRunsOutOfPages) {
  constexpr int kCount = 3;
  constexpr int64_t kContext = 70;
  Sequences sequences(kCount, kContext);
  std::vector<TokenId> cache(kCount * round_up(kContext, kPageTokens));
  const auto slot = [&](SequenceId id, int64_t position) -> TokenId& {
    return cache.at(sequences.pages(id)[position / kPageTokens] * kPageTokens +
                    position % kPageTokens);
  };
  std::mt19937 random(6);
  for (int round = 0; round < 2000; ++round) {
    const auto id = static_cast<SequenceId>(random() % kCount);
    const auto length = static_cast<int64_t>(random() % (kContext + 1));
    if (round % 3 == 0) sequences.truncate(id, length);
    if (round % 7 == 0) sequences.share_prefix((id + 1) % kCount, id, length);
    while (round % 2 == 0 && sequences.length(id) < length) {
      sequences.append(id, static_cast<TokenId>(random() >> 1), true);
      slot(id, sequences.length(id) - 1) = sequences.tokens(id).back();
    }
    for (SequenceId each = 0; each < kCount; ++each) {
      for (int64_t at = 0; at < sequences.length(each); ++at)
        ASSERT_EQ(slot(each, at), sequences.tokens(each)[at]);
    }
  }
}

TEST(KvSlots, KeepsAPrefixOnlyWhileItsRingHoldsTheWindow) {
  constexpr WindowRing kRing{.window = 8, .tokens = 32};
  Sequences sequences(1, 200, {kRing});
  std::vector<int64_t> ring(kRing.tokens);
  std::mt19937 random(7);
  int resumed = 0;
  for (int round = 0; round < 500; ++round) {
    const auto back = static_cast<int64_t>(random() % 40);
    sequences.truncate(0, std::max<int64_t>(sequences.length(0) - back, 0));
    const int64_t length = sequences.length(0);
    resumed += length > kRing.tokens ? 1 : 0;
    for (int64_t at = std::max<int64_t>(length - kRing.window + 1, 0); at < length; ++at) {
      ASSERT_EQ(ring[at % kRing.tokens], at);
    }
    for (auto count = random() % 50; count > 0 && sequences.length(0) < 200; --count) {
      ring[sequences.length(0) % kRing.tokens] = sequences.length(0);
      sequences.append(0, 1, true);
    }
  }
  EXPECT_GT(resumed, 20);
}

TEST(KvSlots, OnlyReusableTokensCountAsAPrefix) {
  Sequences sequences(1, 8);
  for (const bool reusable : {true, true, false, true}) sequences.append(0, 5, reusable);
  EXPECT_EQ(sequences.common_prefix(0, std::vector{5, 5, 5, 5}), 2);
  EXPECT_EQ(sequences.common_prefix(0, std::vector{5, 6}), 1);
}

}  // namespace
}  // namespace shardfit
