// Tests page sharing, rollback, snapshots and the prefix index of `KvPool`.

#include "runtime/kv_pool.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

namespace shardfit {
namespace {

void append_all(KvPool& pool, SlotId id, std::span<const TokenId> tokens) {
  ASSERT_TRUE(pool.reserve(id, pool.length(id) + std::ssize(tokens)));
  for (const TokenId token : tokens) pool.append(id, token, true);
}

// A cache entry is a hash of all tokens up to its position, as a real KV entry depends on them.
TEST(KvPool, RandomUseNeverGivesASlotAWrongEntry) {
  constexpr int kCount = 3;
  constexpr int64_t kContext = 70;
  KvPool pool({.context = kContext, .batch = kCount, .kv_tokens = 160});
  std::vector<uint64_t> cache(160);
  const auto entry = [&](SlotId id, int64_t position) -> uint64_t& {
    return cache.at(pool.pages(id)[position / kPageTokens] * kPageTokens + position % kPageTokens);
  };
  const auto hash_at = [&](SlotId id, int64_t position) {
    return (position == 0 ? 1 : entry(id, position - 1)) * 31 + pool.tokens(id)[position];
  };
  std::mt19937 random(6);
  int64_t shared = 0;
  for (int round = 0; round < 4000; ++round) {
    const auto id = static_cast<SlotId>(random() % kCount);
    std::vector<TokenId> prompt(random() % (kContext + 1));
    for (TokenId& token : prompt) token = random() % 30 == 0 ? 1 : 0;
    if (round % 3 == 0) pool.rollback(id, std::ssize(prompt));
    if (round % 7 == 0) {
      pool.share_prefix(id, prompt);
      shared += pool.length(id);
    }
    if (round % 2 == 0 && pool.reserve(id, std::ssize(prompt))) {
      for (int64_t at = pool.length(id); at < std::ssize(prompt); ++at) {
        pool.append(id, prompt[at], true);
        entry(id, at) = hash_at(id, at);
      }
      if (round % 5 != 0) pool.commit(id);
    }
    for (SlotId each = 0; each < kCount; ++each) {
      for (int64_t at = 0; at < pool.length(each); ++at)
        ASSERT_EQ(entry(each, at), hash_at(each, at));
    }
  }
  EXPECT_GT(shared, 1000);
}

TEST(KvPool, AFreedPrefixIsFoundUntilItsPagesAreNeeded) {
  KvPool pool({.context = 64, .batch = 1});
  const std::vector<TokenId> first(48, 1);
  append_all(pool, 0, first);
  EXPECT_EQ(pool.indexed_prefix(first), 0);
  pool.commit(0);
  pool.free(0);
  append_all(pool, 0, std::vector<TokenId>(16, 2));
  EXPECT_EQ(pool.indexed_prefix(first), 48);
  append_all(pool, 0, std::vector<TokenId>(1, 2));
  EXPECT_EQ(pool.indexed_prefix(first), 32);
}

TEST(KvPool, AReservationIsAllOrNothing) {
  KvPool pool({.context = 64, .batch = 2, .kv_tokens = 80});
  EXPECT_TRUE(pool.reserve(0, 40));
  EXPECT_FALSE(pool.reserve(1, 33));
  EXPECT_FALSE(pool.has_pages(1));
  EXPECT_TRUE(pool.reserve(1, 32));
}

// Each ring entry and each recurrent state holds the position that last wrote it.
TEST(KvPool, ARollbackLeavesTheRingBuffersThatItsLengthNeeds) {
  constexpr WindowRing kRing{.window = 8, .tokens = 32};
  for (const bool is_recurrent : {false, true}) {
    KvPool pool({.context = 200, .prompt_snapshots = true, .max_draft_tokens = 1}, {kRing},
                is_recurrent);
    struct Buffers {
      std::array<int64_t, kRing.tokens> ring{};
      int64_t state = 0;
    } live;
    std::map<Snapshot, Buffers> saved;
    std::mt19937 random(7);
    int resumed = 0;
    for (int round = 0; round < 4000; ++round) {
      pool.rollback(0, std::max<int64_t>(pool.length(0) - static_cast<int64_t>(random() % 40), 0));
      if (round % 3 == 0) pool.save(0, round % 2 == 0 ? Snapshot::prompt : Snapshot::draft);
      std::vector<SnapshotCopy> copies;
      pool.take_copies(copies);
      for (const SnapshotCopy& copy : copies) {
        Buffers& to = copy.restores != 0 ? live : saved[copy.snapshot];
        const Buffers& from = copy.restores != 0 ? saved.at(copy.snapshot) : live;
        to.state = from.state;
        if (copy.snapshot == Snapshot::prompt) to.ring = from.ring;
      }
      const int64_t length = pool.length(0);
      resumed += length > kRing.tokens ? 1 : 0;
      ASSERT_TRUE(!is_recurrent || length == 0 || live.state == length - 1);
      for (int64_t at = std::max<int64_t>(length - kRing.window + 1, 0); at < length; ++at)
        ASSERT_EQ(live.ring[at % kRing.tokens], at);
      for (auto count = random() % 50; count > 0 && pool.length(0) < 200; --count) {
        live.state = live.ring[pool.length(0) % kRing.tokens] = pool.length(0);
        append_all(pool, 0, std::vector{1});
      }
      if (round % 4 == 1) pool.save(0, round % 8 == 1 ? Snapshot::prompt : Snapshot::draft);
      pool.take_copies(copies);
      for (const SnapshotCopy& copy : copies) saved[copy.snapshot] = live;
    }
    EXPECT_GT(resumed, 20) << is_recurrent;
  }
}

TEST(KvPool, OnlyReusableTokensCountAsAPrefix) {
  KvPool pool({.context = 8});
  pool.reserve(0, 4);
  for (const bool reusable : {true, true, false, true}) pool.append(0, 5, reusable);
  EXPECT_EQ(pool.common_prefix(0, std::vector{5, 5, 5, 5}), 2);
  EXPECT_EQ(pool.common_prefix(0, std::vector{5, 6}), 1);
}

}  // namespace
}  // namespace shardfit
