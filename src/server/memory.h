#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

namespace shardfit::server {

/// Counts the bytes that one stage of the server holds. Any thread may use it.
class MemoryPool {
 public:
  /// One holder's part of the count.
  class Share {
   public:
    Share() = default;
    explicit Share(MemoryPool& pool, uint64_t bytes = 0) : pool_(&pool) { resize(bytes); }
    Share(Share&& other) noexcept : pool_(other.pool_), bytes_(std::exchange(other.bytes_, 0)) {}
    Share& operator=(Share&&) = delete;
    ~Share() { resize(0); }

    uint64_t bytes() const { return bytes_; }
    void resize(uint64_t bytes) {
      if (bytes != bytes_) pool_->used_ += bytes - std::exchange(bytes_, bytes);
    }

   private:
    MemoryPool* pool_ = nullptr;
    uint64_t bytes_ = 0;
  };

  uint64_t used() const { return used_; }

 private:
  std::atomic<uint64_t> used_ = 0;
};

/// A request passes through these stages. Each stage stops taking more at its limit, which slows
/// down the one before it, and in the end the clients.
struct Stages {
  MemoryPool arriving;  ///< Requests that are partly received.
  MemoryPool unparsed;  ///< Whole bodies.
  MemoryPool queued;    ///< Prompts, and room for the choices that an answer collects.
  MemoryPool unsent;    ///< Output that clients have not yet read.
};

/// The server's limits on memory. All follow from the size of the largest body.
class MemoryLimits {
 public:
  static constexpr uint64_t kConnections = 2304;
  /// A connection may always hold this much, so that `/health` answers under any load.
  static constexpr uint64_t kBytesPerConnection = 1024;
  /// Larger requests cannot take all the room that those up to this size have.
  static constexpr uint64_t kSmallRequestBytes = 32 << 10;

  /// Without `max_body_size`, a body has room for any prompt that fits the context.
  MemoryLimits(std::optional<uint64_t> max_body_size, int64_t context);
  static void check(std::optional<uint64_t> max_body_size);

  uint64_t body_bytes() const { return body_bytes_; }
  int64_t body_values() const;
  /// For `arriving`, and again for `unparsed`.
  uint64_t input_bytes(bool is_small_request) const;
  /// For the prompts of one request and the choices that its answer collects.
  uint64_t answer_bytes() const;
  /// For `queued` and `unsent` together. One answer alone does not reach it.
  uint64_t queued_bytes() const { return answer_bytes() + unit_; }
  uint64_t unsent_bytes() const { return 2 * unit_; }

  /// What a plan must count for a server with these limits.
  uint64_t peak_bytes(int64_t batch) const;

 private:
  uint64_t body_bytes_;
  uint64_t unit_;  // The stages are multiples of this. It is the largest body, unless that is tiny.
  int64_t context_;
};

}  // namespace shardfit::server
