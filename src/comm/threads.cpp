#include "comm/threads.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "base/spin_wait.h"

namespace shardfit {
namespace {

constexpr int kNobody = -1;

/// The state that one rank shares with the others.
struct Desk {
  /// Incremented by any thread that changes something this rank may be waiting for.
  alignas(kCacheLine) std::atomic<uint32_t> bell = 0;

  alignas(kCacheLine) std::atomic<int> addressee = kNobody;
  std::vector<std::byte> outbox = std::vector<std::byte>(Transport::kParcelBytes);

  // All-reduce inputs are double-buffered. Once every rank has posted an input, every rank has
  // finished reading the previous one.
  alignas(kCacheLine) std::atomic<uint64_t> posted = 0;
  std::vector<float> addends = std::vector<float>(2 * Transport::kParcelFloats);

  float* addend(uint64_t turn) { return &addends[turn % 2 * Transport::kParcelFloats]; }
};

struct Room {
  explicit Room(int ranks) : desks(ranks) {}

  std::vector<Desk> desks;
  std::once_flag raised;
  Failure failure;
  std::atomic<bool> has_failed = false;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Room> room, int rank)
      : Transport(rank, static_cast<int>(room->desks.size())),
        room_(std::move(room)),
        desks_(room_->desks),
        own_(desks_[rank]) {}

  void raise(const Failure& failure) override {
    std::call_once(room_->raised, [&] {
      room_->failure = failure;
      room_->has_failed = true;
    });
    for (Desk& desk : desks_) increment_and_notify(desk.bell);
  }

  void check() const override {
    if (room_->has_failed) room_->failure.rethrow();
  }

 private:
  template <typename Condition>
  void await(const Condition& holds) const {
    for (;;) {
      const uint32_t seen = own_.bell;
      check();
      if (holds()) return;
      wait_for_change(own_.bell, seen);
    }
  }

  void send_parcel(int to, std::span<const std::byte> bytes) override {
    await([&] { return own_.addressee == kNobody; });
    std::ranges::copy(bytes, own_.outbox.begin());
    own_.addressee = to;
    increment_and_notify(desks_[to].bell);
  }

  void receive_parcel(int from, std::span<std::byte> bytes) override {
    Desk& sender = desks_[from];
    await([&] { return sender.addressee == rank(); });
    std::copy_n(sender.outbox.begin(), bytes.size(), bytes.begin());
    sender.addressee = kNobody;
    increment_and_notify(sender.bell);
  }

  void add_parcel(Range group, std::span<const float> in, std::span<float> out) override {
    const std::span<Desk> members = desks_.subspan(group.begin, group.size());
    const uint64_t turn = own_.posted;
    std::ranges::copy(in, own_.addend(turn));
    own_.posted = turn + 1;
    for (Desk& desk : members) increment_and_notify(desk.bell);
    await([&] {
      return std::ranges::all_of(members, [&](const Desk& desk) { return desk.posted > turn; });
    });
    const float* sum = members.front().addend(turn);
    for (Desk& desk : members.subspan(1)) {
      add_floats(sum, desk.addend(turn), out);
      sum = out.data();
    }
  }

  std::shared_ptr<Room> room_;
  std::span<Desk> desks_;
  Desk& own_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> connect_threads(int ranks) {
  const auto room = std::make_shared<Room>(ranks);
  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    transports.push_back(std::make_shared<ThreadTransport>(room, rank));
  }
  return transports;
}

}  // namespace shardfit
