#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/limits.h"
#include "base/numeric.h"
#include "comm/failure.h"
#include "shardfit/error.h"

namespace shardfit {

/// How one rank reaches the others. A call may block until its partner makes the matching one, but
/// never for good: once any rank has failed, it throws that rank's error. Only `raise` and `check`
/// may be called from a second thread. Messages of a fixed size allocate nothing.
class Transport {
 public:
  /// Messages travel in parcels, through buffers of the transport's own. So a failure leaves
  /// nothing that points into the caller's memory.
  static constexpr uint64_t kParcelBytes = 256 * kKiB;
  static constexpr uint64_t kParcelFloats = kParcelBytes / sizeof(float);

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Both ends pass the same size, which may be zero. Messages between two ranks keep their order.
  void send(int to, std::span<const std::byte> bytes);
  void receive(int from, std::span<std::byte> bytes);
  /// From rank 0 to all.
  void broadcast(std::span<std::byte> bytes);
  template <typename T>
  void broadcast_list(std::vector<T>& list) {
    uint64_t size = list.size();
    broadcast(std::as_writable_bytes(std::span(&size, 1)));
    list.resize(size);
    broadcast(std::as_writable_bytes(std::span(list)));
  }
  /// Over all ranks, in their order.
  double total(double own);
  /// Adds the floats of a run of ranks in their order, so that each gets the same bits, whatever
  /// the transport. `out` may be `in`. A rank is always in the same group.
  void add_up(Range group, std::span<const float> in, std::span<float> out);

  // For texts, whose size only the sender knows.
  void send_text(int to, std::string_view text);
  std::string receive_text(int from);
  std::string broadcast_text(std::string_view text);
  /// Rank 0 gets every rank's, and the others nothing.
  std::vector<std::string> gather_text(std::string_view text);
  /// Gives every rank the first of their texts that is not empty.
  std::string first_objection(std::string_view text);

  /// Tells the others that this rank cannot go on. Only the first failure is kept.
  virtual void raise(const Failure& failure) = 0;
  /// Throws it, if there is one.
  virtual void check() const = 0;

 private:
  virtual void send_parcel(int to, std::span<const std::byte> bytes) = 0;
  virtual void receive_parcel(int from, std::span<std::byte> bytes) = 0;
  virtual void add_parcel(Range group, std::span<const float> in, std::span<float> out) = 0;

  int rank_;
  int size_;
};

/// Refuses a rank whose values are not rank 0's. Each key says what such a rank has.
void agree_with_first(const Json::Object& own, Transport& ranks);

/// Does work that the other ranks take part in. They must not be left waiting.
template <typename Work>
auto together(Transport& transport, const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    transport.raise(Failure::of(std::current_exception(), transport.rank()));
    transport.check();  // The first error, of which this may be only an effect.
    throw;
  } catch (...) {
    transport.raise(Failure::of(std::current_exception(), transport.rank()));
    throw;
  }
}

/// Calls `take(first, count)` for each run of up to `most` in [0, total).
template <typename Take>
void in_parcels(uint64_t total, uint64_t most, const Take& take) {
  for (uint64_t first = 0; first < total; first += most) take(first, std::min(most, total - first));
}

/// `out` is `a` plus `b`, and may be either.
void add_floats(const float* a, const float* b, std::span<float> out);

}  // namespace shardfit
