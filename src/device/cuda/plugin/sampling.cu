// Samples the same token as the host's sampler, in one block and without sorting. The top-k and
// top-p cutoffs and the draw are each found by a radix search over histograms. Probability masses
// are integers, so their sums do not depend on the order of threads, and a seed always gives the
// same tokens.

#include <cmath>

#include "base/limits.h"
#include "device/cuda/plugin/threads.cuh"

namespace shardfit::cuda {
namespace {

using call::Sample;

constexpr int kThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kTokenBits = 25;
constexpr int kKeyBits = 5 * kDigitBits;  // 30 of them rank a weight from 0 to 1.
static_assert(limits::kVocabulary <= int64_t{kBins} * kBins);
constexpr uint64_t kNoKey = ~uint64_t{0};

/// A 64-bit counter in two halves. A 64-bit atomic add on shared memory would be a slow
/// compare-and-swap loop.
struct Bin {
  unsigned low;
  unsigned high;

  __device__ void add(uint64_t amount) {
    if (amount == 0) return;
    const auto lower = static_cast<unsigned>(amount);
    const unsigned carry = atomicAdd(&low, lower) + lower < lower ? 1 : 0;
    const unsigned upper = static_cast<unsigned>(amount >> 32) + carry;
    if (upper != 0) atomicAdd(&high, upper);
  }
  __device__ uint64_t sum() const { return uint64_t{high} << 32 | low; }
};

struct Scratch {
  uint64_t for_reductions[kLanes];
  Bin bins[kBins];
  uint64_t digit;
  uint64_t before;  // The total mass or count of the bins before `digit`.
};

/// Returns the `sort_key` of the best token, or kNoKey if any score is not finite.
__device__ uint64_t find_argmax(const Sample& sample) {
  uint64_t argmax = 0;
  for_each_in_block(sample.count, [&](int token) {
    const float score = sample.scores[token];
    argmax = Max()(argmax, fabsf(score) < INFINITY ? sort_key(score, token) : kNoKey);
  });
  return block_reduce(argmax, Max());
}

// The first warp finds the bin in which the running sum passes `target`.
__device__ void find_bin(Scratch& scratch, uint64_t target) {
  constexpr int kEach = kBins / kLanes;
  const Bin* bins = scratch.bins + lane() * kEach;
  uint64_t own = 0;
  for (int i = 0; i < kEach; ++i)
    own += bins[(i + lane()) % kEach].sum();  // Rotated to avoid bank conflicts.
  uint64_t through = own;
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane() >= distance) through += earlier;
  }
  if (lane() == kLanes - 1 && through <= target) scratch.digit = kNoKey;
  if (through - own > target || through <= target) return;
  uint64_t before = through - own;
  int bin = 0;
  while (before + bins[bin].sum() <= target) before += bins[bin++].sum();
  scratch.digit = lane() * kEach + bin;
  scratch.before = before;
}

/// The tokens that can still be drawn. The scores have become weights, and the best has weight 1.
struct Candidates {
  const Sample& sample;
  bool ranked;  // Sorted by weight and then by id. Otherwise by id alone.
  uint64_t last_key = kNoKey;
  double least_weight = 0;

  __device__ uint64_t key(int token, float weight) const {
    const uint64_t rank = ranked ? __float_as_uint(1.0F) - __float_as_uint(weight) : 0;
    return rank << kTokenBits | token;
  }

  // A warp takes all the ids that share a first digit, so that warps seldom add to one bin.
  template <typename Visit>
  __device__ void for_each(const Visit& visit) const {
    const int warps = static_cast<int>(blockDim.x) / kLanes;
    for (int first = warp_in_block() * kBins; first < sample.count; first += warps * kBins) {
      const int end = min(first + kBins, sample.count);
#pragma unroll 8
      for (int token = first + lane(); token < end; token += kLanes) {
        const float weight = sample.scores[token];
        if (weight > 0 && weight >= least_weight && key(token, weight) <= last_key) {
          visit(key(token, weight), static_cast<uint64_t>(weight * 0x1p40F));
        }
      }
    }
  }

  __device__ double total_mass() const {
    uint64_t total = 0;
    for_each([&](uint64_t /*key*/, uint64_t mass) { total += mass; });
    return static_cast<double>(block_reduce(total, Sum()));
  }

  /// Returns the key of the first candidate at which the cumulative mass, or count, exceeds
  /// `target`.
  __device__ uint64_t first_past(uint64_t target, bool by_count) const {
    Scratch& scratch = *shared_memory<Scratch>();
    uint64_t found = 0;
    for (int shift = (ranked ? kKeyBits : 2 * kDigitBits) - kDigitBits; shift >= 0;
         shift -= kDigitBits) {
      for_each_in_block(kBins, [&](int i) { scratch.bins[i] = {0, 0}; });
      __syncthreads();
      uint64_t bin = 0;
      uint64_t gathered = 0;  // A thread adds to a bin only when it leaves it.
      for_each([&](uint64_t key, uint64_t mass) {
        if (key >> (shift + kDigitBits) != found) return;
        if ((key >> shift) % kBins != bin) {
          scratch.bins[bin].add(gathered);
          bin = (key >> shift) % kBins;
          gathered = 0;
        }
        gathered += by_count ? 1 : mass;
      });
      scratch.bins[bin].add(gathered);
      __syncthreads();
      if (warp_in_block() == 0) find_bin(scratch, target);
      __syncthreads();
      if (scratch.digit == kNoKey) return kNoKey;
      found = found << kDigitBits | scratch.digit;
      target -= scratch.before;
    }
    return found;
  }
};

__device__ TokenId draw(const Sample& sample, TokenId best) {
  const Sampling& sampling = sample.sampling;
  const float max_score = sample.scores[best];
  const float scale = sampling.scale();
  __syncthreads();
  for_each_in_block(sample.count, [&](int token) {
    sample.scores[token] = expf((sample.scores[token] - max_score) * scale);
  });
  __syncthreads();

  const bool by_count = sampling.top_k > 0 && sampling.top_k < sample.count;
  Candidates candidates{sample, by_count || sampling.top_p < 1};
  if (by_count) candidates.last_key = candidates.first_past(sampling.top_k - 1, true);
  if (sampling.top_p < 1) {
    const double wanted = fmax(1.0, ceil(sampling.top_p * candidates.total_mass()));
    const uint64_t key = candidates.first_past(static_cast<uint64_t>(wanted) - 1, false);
    if (key != kNoKey) candidates.last_key = key;
  }
  candidates.least_weight = sampling.min_p;
  const uint64_t key =
      candidates.first_past(static_cast<uint64_t>(sample.uniform * candidates.total_mass()), false);
  return key == kNoKey ? best : static_cast<TokenId>(key % (1 << kTokenBits));
}

__global__ void __launch_bounds__(kThreads) sample_token(const __grid_constant__ Sample sample) {
  uint64_t argmax = find_argmax(sample);
  SampleResult result{0, argmax != kNoKey};
  if (result.all_finite) {
    if (sample.penalized_count > 0) {
      for_each_in_block(sample.penalized_count, [&](int i) {
        float& score = sample.scores[sample.penalized[i]];
        score = sample.sampling.penalized(score);
      });
      __syncthreads();
      argmax = find_argmax(sample);
    }
    result.token = index_of_key(argmax);
    if (sample.sampling.temperature != 0) result.token = draw(sample, result.token);
  }
  if (threadIdx.x == 0) *sample.out = result;
}

}  // namespace

cudaError_t launch(const Sample& sample, cudaStream_t stream) {
  const int threads = std::min(grid_for_rows(1, sample.count).threads, kThreads);
  return start(sample_token, {1, threads, sizeof(Scratch)}, stream, sample);
}

}  // namespace shardfit::cuda
