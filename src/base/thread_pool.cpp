#include "base/thread_pool.h"

#include <utility>

namespace shardfit {

ThreadPool::ThreadPool(int threads, const std::function<void()>& on_start) : size_(threads) {
  try {
    for (int index = 1; index < threads; ++index) {
      threads_.emplace_back([this, index, on_start] {
        on_start();
        serve(index);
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
  advance(jobs_started_);
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::dispatch(const void* job, Call call) {
  job_ = job;
  call_ = call;
  advance(jobs_started_);
  work(0);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::serve(int index) {
  for (uint32_t seen = 0;; ++seen) {
    await_change(jobs_started_, seen);
    if (call_ == nullptr) return;
    work(index);
  }
}

void ThreadPool::work(int index) {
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
    advance(barriers_passed_);
  } else {
    await_change(barriers_passed_, passed);
  }
}

}  // namespace shardfit
