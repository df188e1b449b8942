// The server's Prometheus metrics.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <string>

namespace shardfit::server {

using Clock = std::chrono::steady_clock;

/// The values that `/metrics` reports. Thread-safe.
class Metrics {
 public:
  void count_response(int status);
  void time_first_token(Clock::time_point arrival) { add(first_token_, arrival); }
  void time_request(Clock::time_point arrival) { add(request_, arrival); }
  /// Returns all metrics in the Prometheus text format.
  std::string text() const;

  std::atomic<int64_t> prompt_tokens = 0;
  std::atomic<int64_t> cached_tokens = 0;
  std::atomic<int64_t> generated_tokens = 0;
  std::atomic<int64_t> drafted_tokens = 0;
  std::atomic<int64_t> accepted_tokens = 0;
  std::atomic<int64_t> cancelled = 0;
  std::atomic<int64_t> recoveries = 0;
  std::atomic<int64_t> running = 0;
  std::atomic<int64_t> waiting = 0;

 private:
  static constexpr std::array kSeconds = {0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0};
  struct Histogram {
    /// Cumulative counts for each bound in `kSeconds`, followed by the total.
    std::array<int64_t, kSeconds.size() + 1> counts{};
    double sum = 0;
  };

  void add(Histogram& histogram, Clock::time_point arrival);

  mutable std::mutex mutex_;
  std::map<int, int64_t> responses_;
  Histogram first_token_;
  Histogram request_;
};

}  // namespace shardfit::server
