#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numeric.h"
#include "base/waiting.h"

namespace shardfit {

/// Long-lived threads that all run one job at a time. The caller is worker 0. Waits spin before
/// they sleep, because a decode step meets hundreds of barriers and a wake-up costs more than most
/// of the work between them.
class ThreadPool {
 public:
  class Worker {
   public:
    int index() const { return index_; }
    int count() const { return pool_.size(); }
    /// Waits for all workers. A job that calls it must not throw.
    void barrier() const { pool_.barrier(); }
    /// This worker's even part of [0, total), cut at multiples of `step`.
    Range share(int64_t total, int64_t step = 1) const {
      return even_part(total, step, index_, count());
    }

   private:
    friend class ThreadPool;
    Worker(ThreadPool& pool, int index) : pool_(pool), index_(index) {}
    ThreadPool& pool_;
    int index_;
  };

  /// Each new thread first calls `on_start`, to bind itself.
  explicit ThreadPool(
      int threads, const std::function<void()>& on_start = [] {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return size_; }

  /// Calls `job(const Worker&)` on every worker, without allocating, and rethrows its first error.
  template <typename Job>
  void run(const Job& job) {
    dispatch(&job, [](const void* erased, const Worker& worker) {
      (*static_cast<const Job*>(erased))(worker);
    });
  }

 private:
  using Call = void (*)(const void* job, const Worker& worker);

  void dispatch(const void* job, Call call);
  void serve(int index);
  void work(int index);
  void barrier();
  void stop();

  int size_;
  const void* job_ = nullptr;
  Call call_ = nullptr;  // Null tells the threads to end.
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
  alignas(kCacheLine) std::atomic<uint32_t> jobs_started_ = 0;
  alignas(kCacheLine) std::atomic<int> arrived_ = 0;
  alignas(kCacheLine) std::atomic<uint32_t> barriers_passed_ = 0;
};

}  // namespace shardfit
