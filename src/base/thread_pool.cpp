#include "base/thread_pool.h"

#include <utility>

namespace shardfit {

ThreadPool::ThreadPool(int threads, const std::function<void()>& on_start) : size_(threads) {
  try {
    for (int index = 1; index < threads; ++index) {
      threads_.emplace_back([this, index, on_start] {
        on_start();
        worker_loop(index);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  call_ = nullptr;
  increment_and_notify(jobs_started_);
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::dispatch(const void* job, Call call) {
  job_ = job;
  call_ = call;
  increment_and_notify(jobs_started_);
  run_job(0);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::worker_loop(int index) {
  for (uint32_t seen = 0;; ++seen) {
    wait_for_change(jobs_started_, seen);
    if (call_ == nullptr) return;
    run_job(index);
  }
}

void ThreadPool::run_job(int index) {
  try {
    call_(job_, Worker(*this, index));
  } catch (...) {
    const std::lock_guard lock(error_mutex_);
    if (!error_) error_ = std::current_exception();
  }
  barrier();
}

void ThreadPool::barrier() {
  if (size_ == 1) return;
  const uint32_t passed = barriers_passed_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == size_) {
    arrived_.store(0, std::memory_order_relaxed);
    increment_and_notify(barriers_passed_);
  } else {
    wait_for_change(barriers_passed_, passed);
  }
}

}  // namespace shardfit
