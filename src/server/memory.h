// Accounts for and limits the host memory that the server uses for requests and responses.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

namespace shardfit::server {

/// Counts the bytes that one stage of the server holds. Thread-safe.
class MemoryCounter {
 public:
  /// Adds its bytes to a counter, and subtracts them on destruction.
  class Reservation {
   public:
    explicit Reservation(MemoryCounter& counter, uint64_t bytes = 0) : counter_(&counter) {
      resize(bytes);
    }
    Reservation(Reservation&& other) noexcept
        : counter_(other.counter_), bytes_(std::exchange(other.bytes_, 0)) {}
    Reservation& operator=(Reservation&&) = delete;
    ~Reservation() { resize(0); }

    uint64_t bytes() const { return bytes_; }
    void resize(uint64_t bytes) {
      if (bytes != bytes_) counter_->used_ += bytes - std::exchange(bytes_, bytes);
    }

   private:
    MemoryCounter* counter_;
    uint64_t bytes_ = 0;
  };

  uint64_t used() const { return used_; }

 private:
  std::atomic<uint64_t> used_ = 0;
};

/// The stages that a request passes through. A stage at its limit accepts no more input. This
/// backpressure slows the previous stage, and ultimately the clients.
struct RequestStages {
  MemoryCounter arriving;  ///< Requests that are partly received.
  MemoryCounter unparsed;  ///< Complete bodies that wait to be parsed.
  MemoryCounter queued;    ///< Tokenized prompts, and buffers for the generated choices.
  MemoryCounter unsent;    ///< Output that clients have not yet read.
};

/// The server's memory limits, which all derive from the maximum body size.
class MemoryLimits {
 public:
  static constexpr uint64_t kConnections = 2304;
  /// A connection may always buffer this much, so that `/health` responds under any load.
  static constexpr uint64_t kBytesPerConnection = 1024;
  /// Requests up to this size have a higher limit, so that large requests cannot starve them.
  static constexpr uint64_t kSmallRequestBytes = 32 << 10;
  static constexpr uint64_t kBytesPerLogprob = 8;

  /// By default, the maximum body size is enough for any prompt that fits the context.
  MemoryLimits(std::optional<uint64_t> max_body_size, int64_t context);
  static void check(std::optional<uint64_t> max_body_size);

  uint64_t body_bytes() const { return body_bytes_; }
  /// Maximum number of JSON values in a body.
  int64_t body_values() const;
  /// Returns the limit on `RequestStages::arriving`. `unparsed` has its own limit of the same size.
  uint64_t input_bytes(bool is_small_request) const;
  /// Returns the memory limit for one request. It covers the prompts and the generated choices that
  /// are buffered for the response.
  uint64_t response_bytes() const;
  /// Returns the limit on the sum of `queued` and `unsent`. It is larger than `response_bytes()`,
  /// so one request cannot reach it alone.
  uint64_t queued_bytes() const { return response_bytes() + unit_; }
  uint64_t unsent_bytes() const { return 2 * unit_; }

  /// Returns the server's worst-case host memory, which the plan must include.
  uint64_t peak_bytes(int64_t batch) const;

 private:
  uint64_t body_bytes_;
  // The stage limits scale with this size: the maximum body size, but at least 256 KiB.
  uint64_t unit_;
  int64_t context_;
};

}  // namespace shardfit::server
