// A fork-join thread pool with barriers, for CPU kernels and other parallel loops.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numeric.h"
#include "base/spin_wait.h"

namespace shardfit {

/// Persistent threads that all run the same job, one job at a time. The calling thread is worker 0.
/// Waits spin before they sleep, because a decode step has hundreds of barriers and a wake-up
/// usually costs more than the work between two barriers.
class ThreadPool {
 public:
  class Worker {
   public:
    int index() const { return index_; }
    int count() const { return pool_.size(); }
    /// Waits until all workers arrive. A job that uses barriers must not throw.
    void barrier() const { pool_.barrier(); }
    /// Splits [0, total) evenly at multiples of `step`, and returns this worker's range.
    Range share(int64_t total, int64_t step = 1) const {
      return even_part(total, step, index_, count());
    }

   private:
    friend class ThreadPool;
    Worker(ThreadPool& pool, int index) : pool_(pool), index_(index) {}
    ThreadPool& pool_;
    int index_;
  };

  /// Each new thread first calls `on_start`, which can set the thread's CPU affinity.
  explicit ThreadPool(
      int threads, const std::function<void()>& on_start = [] {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return size_; }

  /// Calls `job(const Worker&)` on every worker and waits for all of them. Does not allocate.
  /// Rethrows the first exception that a worker threw.
  template <typename Job>
  void run(const Job& job) {
    dispatch(&job, [](const void* erased, const Worker& worker) {
      (*static_cast<const Job*>(erased))(worker);
    });
  }

 private:
  using Call = void (*)(const void* job, const Worker& worker);

  void dispatch(const void* job, Call call);
  void worker_loop(int index);
  void run_job(int index);
  void barrier();
  void stop();

  int size_;
  const void* job_ = nullptr;
  Call call_ = nullptr;  // Null tells the threads to exit.
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
  alignas(kCacheLine) std::atomic<uint32_t> jobs_started_ = 0;
  alignas(kCacheLine) std::atomic<int> arrived_ = 0;
  alignas(kCacheLine) std::atomic<uint32_t> barriers_passed_ = 0;
};

}  // namespace shardfit
