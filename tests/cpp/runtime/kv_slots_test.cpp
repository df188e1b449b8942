// Tests page sharing, truncation and prefix reuse in `KvSlots`.

#include "runtime/kv_slots.h"

#include <gmock/gmock.h>

#include <random>

#include "quant/kv_layout.h"

namespace shardfit {
namespace {

TEST(KvSlots, RandomUseNeverOverwritesASharedPageOrRunsOutOfPages) {
  constexpr int kCount = 3;
  constexpr int64_t kContext = 70;
  KvSlots kv_slots(kCount, kContext);
  std::vector<TokenId> cache(kCount * round_up(kContext, kPageTokens));
  const auto cache_entry = [&](SlotId id, int64_t position) -> TokenId& {
    return cache.at(kv_slots.pages(id)[position / kPageTokens] * kPageTokens +
                    position % kPageTokens);
  };
  std::mt19937 random(6);
  for (int round = 0; round < 2000; ++round) {
    const auto id = static_cast<SlotId>(random() % kCount);
    const auto length = static_cast<int64_t>(random() % (kContext + 1));
    if (round % 3 == 0) kv_slots.truncate(id, length);
    if (round % 7 == 0) kv_slots.share_prefix((id + 1) % kCount, id, length);
    while (round % 2 == 0 && kv_slots.length(id) < length) {
      kv_slots.append(id, static_cast<TokenId>(random() >> 1), true);
      cache_entry(id, kv_slots.length(id) - 1) = kv_slots.tokens(id).back();
    }
    for (SlotId each = 0; each < kCount; ++each) {
      for (int64_t at = 0; at < kv_slots.length(each); ++at)
        ASSERT_EQ(cache_entry(each, at), kv_slots.tokens(each)[at]);
    }
  }
}

TEST(KvSlots, KeepsAPrefixOnlyWhileItsRingHoldsTheWindow) {
  constexpr WindowRing kRing{.window = 8, .tokens = 32};
  KvSlots kv_slots(1, 200, {kRing});
  std::vector<int64_t> ring(kRing.tokens);
  std::mt19937 random(7);
  int resumed = 0;
  for (int round = 0; round < 500; ++round) {
    const auto back = static_cast<int64_t>(random() % 40);
    kv_slots.truncate(0, std::max<int64_t>(kv_slots.length(0) - back, 0));
    const int64_t length = kv_slots.length(0);
    resumed += length > kRing.tokens ? 1 : 0;
    for (int64_t at = std::max<int64_t>(length - kRing.window + 1, 0); at < length; ++at) {
      ASSERT_EQ(ring[at % kRing.tokens], at);
    }
    for (auto count = random() % 50; count > 0 && kv_slots.length(0) < 200; --count) {
      ring[kv_slots.length(0) % kRing.tokens] = kv_slots.length(0);
      kv_slots.append(0, 1, true);
    }
  }
  EXPECT_GT(resumed, 20);
}

TEST(KvSlots, OnlyReusableTokensCountAsAPrefix) {
  KvSlots kv_slots(1, 8);
  for (const bool reusable : {true, true, false, true}) kv_slots.append(0, 5, reusable);
  EXPECT_EQ(kv_slots.common_prefix(0, std::vector{5, 5, 5, 5}), 2);
  EXPECT_EQ(kv_slots.common_prefix(0, std::vector{5, 6}), 1);
}

}  // namespace
}  // namespace shardfit
