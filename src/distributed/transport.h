// Messages and collectives between ranks, on host memory.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/limits.h"
#include "base/numeric.h"
#include "distributed/failure.h"
#include "shardfit/error.h"

namespace shardfit {

/// `T` must be trivially copyable.
template <typename T>
std::span<std::byte> as_message(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

/// One rank's connection to the others. A call may block until its peer makes the matching call,
/// but never forever: once any rank has failed, the call throws that rank's error. Only `raise` and
/// `check` may be called from a second thread. Fixed-size messages allocate nothing.
class Transport {
 public:
  /// Messages are split into fragments and pass through the transport's own buffers. A failure
  /// therefore leaves no pending operation that points into the caller's memory.
  static constexpr uint64_t kFragmentBytes = 256 * kKiB;
  static constexpr uint64_t kFragmentFloats = kFragmentBytes / sizeof(float);

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Both ends pass the same size, which may be zero. Messages between two ranks keep their order.
  void send(int to, std::span<const std::byte> bytes);
  void receive(int from, std::span<std::byte> bytes);
  /// Copies rank 0's bytes to every other rank.
  void broadcast(std::span<std::byte> bytes);
  template <typename T>
  void broadcast_list(std::vector<T>& list) {
    uint64_t size = list.size();
    broadcast(as_message(size));
    list.resize(size);
    broadcast(std::as_writable_bytes(std::span(list)));
  }
  /// Returns the sum over all ranks, added in rank order.
  double all_reduce_scalar(double local);
  /// Sums floats over the ranks in `group`. They are added in rank order, so every rank gets the
  /// same bits on any transport. `out` may alias `in`. A rank must always pass the same group.
  void all_reduce(Range group, std::span<const float> in, std::span<float> out);

  // These functions send strings, whose size only the sender knows.
  void send_text(int to, std::string_view text);
  std::string receive_text(int from);
  std::string broadcast_text(std::string_view text);
  /// Returns every rank's text on rank 0, and an empty list on the other ranks.
  std::vector<std::string> gather_text(std::string_view text);
  /// Every rank gets the first non-empty `text`, in rank order.
  std::string first_error(std::string_view text);

  /// Tells the other ranks that this rank cannot continue. Only the first failure is kept.
  virtual void raise(const Failure& failure) = 0;
  /// Throws the first failure that any rank has raised, if there is one.
  virtual void check() const = 0;

 private:
  virtual void send_fragment(int to, std::span<const std::byte> bytes) = 0;
  virtual void receive_fragment(int from, std::span<std::byte> bytes) = 0;
  virtual void all_reduce_fragment(Range group, std::span<const float> in,
                                   std::span<float> out) = 0;

  int rank_;
  int size_;
};

/// Throws on a rank whose values differ from rank 0's. The error message quotes the key of the
/// differing value, so each key must be a readable phrase.
void check_matches_rank0(const Json::Object& local, Transport& ranks);

/// Runs work that the other ranks take part in. If the work throws, the error also goes to
/// `Transport::raise`, so that no rank is left waiting.
template <typename Work>
auto run_collective(Transport& transport, const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    transport.raise(Failure::of(std::current_exception(), transport.rank()));
    transport.check();  // Throws the first failure, which may have caused this one.
    throw;
  } catch (...) {
    transport.raise(Failure::of(std::current_exception(), transport.rank()));
    throw;
  }
}

/// Calls `visit(first, count)` for consecutive ranges of up to `max_size` that cover [0, total).
template <typename Visit>
void for_each_fragment(uint64_t total, uint64_t max_size, const Visit& visit) {
  for (uint64_t first = 0; first < total; first += max_size)
    visit(first, std::min(max_size, total - first));
}

/// Computes `out = a + b`. `out` may alias either input.
void add_floats(const float* a, const float* b, std::span<float> out);

}  // namespace shardfit
