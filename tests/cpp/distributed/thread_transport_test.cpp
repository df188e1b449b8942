// Tests collectives and failure propagation on the thread transport.

#include "distributed/thread_transport.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>
#include <thread>

#include "base/error.h"

namespace shardfit {
namespace {

using testing::StrEq;
using testing::ThrowsMessage;

void on_ranks(int count, const std::function<void(Transport&)>& work) {
  std::vector<std::thread> threads;
  for (const auto& transport : connect_threads(count)) {
    threads.emplace_back([&work, transport] { work(*transport); });
  }
  for (std::thread& thread : threads) thread.join();
}

std::vector<float> addend(int64_t rank, size_t count) {
  std::mt19937 random(rank + count);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST(ThreadTransport, EachGroupSumsInTheOrderOfItsRanks) {
  on_ranks(6, [](Transport& transport) {
    const Range group = Range{0, 3}.shifted(transport.rank() < 3 ? 0 : 3);
    for (const size_t count : {size_t{0}, size_t{37}, size_t{1}, Transport::kFragmentFloats + 5}) {
      std::vector<float> expected = addend(group.begin, count);
      for (int64_t rank = group.begin + 1; rank < group.end; ++rank) {
        std::ranges::transform(expected, addend(rank, count), expected.begin(), std::plus());
      }
      std::vector<float> values = addend(transport.rank(), count);
      transport.all_reduce(group, values, values);
      EXPECT_TRUE(values == expected);
    }
  });
}

TEST(ThreadTransport, TextsOfAnyLengthArriveWholeAndInOrder) {
  std::string large(2 * Transport::kFragmentBytes + 1, ' ');
  std::iota(large.begin(), large.end(), 0);
  on_ranks(3, [&](Transport& transport) {
    const bool is_rank0 = transport.rank() == 0;
    EXPECT_TRUE(transport.broadcast_text(is_rank0 ? large : "") == large);
    EXPECT_EQ(transport.broadcast_text(is_rank0 ? "" : "ignored"), "");
    const std::vector<std::string> all = transport.gather_text(std::string(transport.rank(), 'x'));
    EXPECT_EQ(all,
              is_rank0 ? std::vector<std::string>({"", "x", "xx"}) : std::vector<std::string>());
    EXPECT_EQ(transport.first_error(std::string(transport.rank(), 'y')), "y");
  });
}

TEST(ThreadTransport, AFailureEndsEveryWaitWithItsClassAndRank) {
  on_ranks(4, [](Transport& transport) {
    float value = 1;
    const auto wait = [&] {
      if (transport.rank() == 0) transport.receive_text(3);
      if (transport.rank() == 1) transport.all_reduce({0, 4}, {&value, 1}, {&value, 1});
      if (transport.rank() == 2) transport.send_text(3, "never taken");
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      fail<IoError>("the disk is full");
    };
    EXPECT_THAT([&] { run_collective(transport, wait); },
                ThrowsMessage<IoError>(StrEq("rank 3: the disk is full")));
  });
}

TEST(Failure, RoundTripsThroughText) {
  const Failure sent = Failure::of(std::make_exception_ptr(DeviceLostError("gone", 5)), 2);
  try {
    Failure::from_text(sent.to_text()).rethrow();
  } catch (const DeviceLostError& error) {
    EXPECT_STREQ(error.what(), "rank 2: gone");
    EXPECT_EQ(error.device(), "cuda:5");
  }
}

}  // namespace
}  // namespace shardfit
