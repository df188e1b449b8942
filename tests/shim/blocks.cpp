#include "blocks.h"

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shardfit::cuda {
float4 dynamic_shared[shim::kSharedBytes / sizeof(float4)];
}

namespace shim {
namespace {

namespace context = boost::context;

constexpr unsigned kLanes = 32;

struct Stack {
  const void* bottom = nullptr;
  size_t bytes = 0;
};

// ASan must be told of every change of stack.
void jump(context::fiber& to, const Stack& its_stack) {
  void* saved = nullptr;
  const bool told = __sanitizer_start_switch_fiber != nullptr;
  if (told) __sanitizer_start_switch_fiber(&saved, its_stack.bottom, its_stack.bytes);
  to = std::move(to).resume();
  if (told) __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

const std::function<void()>* running_kernel = nullptr;

/// A fiber that runs the thread with one index in every block. It never exits.
struct Thread {
  Thread() {
    context::protected_fixedsize_stack stacks(256 * 1024);
    const context::stack_context made = stacks.allocate();
    stack = {static_cast<std::byte*>(made.sp) - made.size, made.size};
    fiber =
        context::fiber(std::allocator_arg, context::preallocated(made.sp, made.size, made), stacks,
                       [this](context::fiber&& from) { return serve(std::move(from)); });
  }

  [[noreturn]] context::fiber serve(context::fiber&& from) {
    if (__sanitizer_finish_switch_fiber != nullptr) {
      __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
    }
    scheduler = std::move(from);
    while (true) {
      (*running_kernel)();
      wait_at(Barrier::end);
    }
  }

  Stack stack;
  context::fiber fiber;
  context::fiber scheduler;
  Barrier waits_for = Barrier::end;
  // Shuffles alternate between two slots, because a lane may start the next shuffle before another
  // lane has read the last.
  std::array<uint64_t, 2> shuffled{};
  unsigned shuffles = 0;
};

std::array<Thread*, kMaxThreads> all_threads{};
std::minstd_rand order;  // NOLINT
Stack scheduler_stack;

Stack stack_of_this_thread() {
  pthread_attr_t attributes;
  void* bottom = nullptr;
  size_t bytes = 0;
  ::pthread_getattr_np(::pthread_self(), &attributes);
  ::pthread_attr_getstack(&attributes, &bottom, &bytes);
  ::pthread_attr_destroy(&attributes);
  return {bottom, bytes};
}

Barrier run_warp(unsigned warp) {
  while (true) {
    const unsigned mix = order() % kLanes;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = warp * kLanes + (lane ^ mix);
      jump(all_threads[threadIdx.x]->fiber, all_threads[threadIdx.x]->stack);
    }
    const Thread& first = *all_threads[warp * kLanes];
    for (unsigned lane = 1; lane < kLanes; ++lane) {
      const Thread& other = *all_threads[warp * kLanes + lane];
      if (other.waits_for == first.waits_for && other.shuffles == first.shuffles) continue;
      abort_on_misuse("the lanes of a warp meet at different places");
    }
    if (first.waits_for != Barrier::warp) return first.waits_for;
  }
}

void run_block(std::vector<unsigned>& warps) {
  for (Barrier reached = Barrier::block; reached == Barrier::block;) {
    std::shuffle(warps.begin(), warps.end(), order);
    reached = run_warp(warps.front());
    for (size_t i = 1; i < warps.size(); ++i) {
      if (run_warp(warps[i]) != reached)
        abort_on_misuse("a warp leaves while others wait at a barrier");
    }
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned count, size_t shared_bytes,
              const std::function<void()>& thread) {
  thread_local const Stack own_stack = stack_of_this_thread();
  scheduler_stack = own_stack;
  for (unsigned i = 0; i < count; ++i) {
    if (all_threads[i] == nullptr) all_threads[i] = new Thread;  // Never freed: it never returns.
  }
  std::vector<unsigned> warps(count / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  auto* shared = reinterpret_cast<std::byte*>(shardfit::cuda::dynamic_shared);
  if (__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(shared, kSharedBytes);
    __asan_unpoison_memory_region(shared, shared_bytes);
  }

  running_kernel = &thread;
  gridDim = blocks;
  blockDim = count;
  const bool backwards = order() % 2 == 0;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx = backwards ? blocks - 1 - block : block;
    std::memset(shared, 0xff, shared_bytes);  // NaN
    run_block(warps);
  }
}

void wait_at(Barrier barrier) {
  Thread& thread = *all_threads[threadIdx.x];
  thread.waits_for = barrier;
  jump(thread.scheduler, scheduler_stack);
}

uint64_t exchange_bits(uint64_t bits, unsigned from_lane) {
  Thread& thread = *all_threads[threadIdx.x];
  const unsigned slot = thread.shuffles++ % 2;
  thread.shuffled[slot] = bits;
  wait_at(Barrier::warp);
  return all_threads[threadIdx.x / kLanes * kLanes + from_lane]->shuffled[slot];
}

void abort_on_misuse(const char* what) {
  std::fprintf(stderr, "CUDA shim: %s\n", what);
  std::abort();
}

}  // namespace shim
