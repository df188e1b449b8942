#include "distributed/thread_transport.h"

#include <algorithm>
#include <mutex>

#include "base/spin_wait.h"

namespace shardfit {
namespace {

constexpr int kNoRecipient = -1;

/// The state that one rank shares with the others.
struct Mailbox {
  /// Incremented by any thread that changes something this rank may be waiting for.
  alignas(kCacheLine) std::atomic<uint32_t> wake_counter = 0;

  alignas(kCacheLine) std::atomic<int> recipient = kNoRecipient;
  std::vector<std::byte> outbox = std::vector<std::byte>(Transport::kFragmentBytes);

  // All-reduce inputs are double-buffered. Once every rank has posted an input, every rank has
  // finished reading the previous one.
  alignas(kCacheLine) std::atomic<uint64_t> posted = 0;
  std::vector<float> addends = std::vector<float>(2 * Transport::kFragmentFloats);

  float* addend(uint64_t round) { return &addends[round % 2 * Transport::kFragmentFloats]; }
};

struct SharedState {
  explicit SharedState(int ranks) : mailboxes(ranks) {}

  std::vector<Mailbox> mailboxes;
  std::once_flag raised;
  Failure failure;
  std::atomic<bool> has_failed = false;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<SharedState> shared, int rank)
      : Transport(rank, static_cast<int>(shared->mailboxes.size())),
        shared_(std::move(shared)),
        mailboxes_(shared_->mailboxes),
        own_(mailboxes_[rank]) {}

  void raise(const Failure& failure) override {
    std::call_once(shared_->raised, [&] {
      shared_->failure = failure;
      shared_->has_failed = true;
    });
    for (Mailbox& mailbox : mailboxes_) increment_and_notify(mailbox.wake_counter);
  }

  void check() const override {
    if (shared_->has_failed) shared_->failure.rethrow();
  }

 private:
  template <typename Condition>
  void await(const Condition& is_ready) const {
    for (;;) {
      const uint32_t seen = own_.wake_counter;
      check();
      if (is_ready()) return;
      wait_for_change(own_.wake_counter, seen);
    }
  }

  void send_fragment(int to, std::span<const std::byte> bytes) override {
    await([&] { return own_.recipient == kNoRecipient; });
    std::ranges::copy(bytes, own_.outbox.begin());
    own_.recipient = to;
    increment_and_notify(mailboxes_[to].wake_counter);
  }

  void receive_fragment(int from, std::span<std::byte> bytes) override {
    Mailbox& sender = mailboxes_[from];
    await([&] { return sender.recipient == rank(); });
    std::copy_n(sender.outbox.begin(), bytes.size(), bytes.begin());
    sender.recipient = kNoRecipient;
    increment_and_notify(sender.wake_counter);
  }

  void all_reduce_fragment(Range group, std::span<const float> in, std::span<float> out) override {
    const std::span<Mailbox> members = mailboxes_.subspan(group.begin, group.size());
    const uint64_t round = own_.posted;
    std::ranges::copy(in, own_.addend(round));
    own_.posted = round + 1;
    for (Mailbox& mailbox : members) increment_and_notify(mailbox.wake_counter);
    await([&] {
      return std::ranges::all_of(members,
                                 [&](const Mailbox& mailbox) { return mailbox.posted > round; });
    });
    const float* sum = members.front().addend(round);
    for (Mailbox& mailbox : members.subspan(1)) {
      add_floats(sum, mailbox.addend(round), out);
      sum = out.data();
    }
  }

  std::shared_ptr<SharedState> shared_;
  std::span<Mailbox> mailboxes_;
  Mailbox& own_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> connect_threads(int ranks) {
  const auto shared = std::make_shared<SharedState>(ranks);
  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    transports.push_back(std::make_shared<ThreadTransport>(shared, rank));
  }
  return transports;
}

}  // namespace shardfit
