// Measures peak operations per second on a given number of threads, for the multiply-add
// instructions that matmuls with 16-bit, 8-bit and 4-bit weights use. It is compiled for the local
// CPU and prints JSON.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));

/// Keeps a vector in its register, and hides its value from the compiler.
template <typename Vector>
void pin(Vector& vector) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#else
  asm volatile("" : "+w"(vector));
#endif
}

/// `add(sum, factor)` does `products` multiply-adds.
template <typename Vector, typename Add>
double peak(int threads, int products, Add add) {
  constexpr int kSums = 12;  // Enough accumulators to hide the instruction latency.
  constexpr int64_t kRounds = 20'000'000;
  const auto work = [add] {
    Vector sums[kSums] = {};
    Vector factor = {};
    for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        pin(factor);
        sum = add(sum, factor);
        pin(sum);
      }
    }
  };
  double best = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team(threads);
    for (std::thread& thread : team) thread = std::thread(work);
    for (std::thread& thread : team) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * products * kSums * kRounds * threads / taken.count());
  }
  return best;
}

}  // namespace

#if defined(__AVX512BW__)
#define WIDEST(name) _mm512_##name
using Integers = __m512i;
#elif defined(__AVX2__)
#define WIDEST(name) _mm256_##name
using Integers = __m256i;
#endif

int main(int count, char** arguments) {
  const int threads = count > 1 ? std::stoi(arguments[1]) : 1;
#ifdef __AVX512BF16__
  std::printf(R"({"16": %g)", peak<Floats>(threads, kBytes / 2, [](Floats sum, Floats x) {
                asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x));
                return sum;
              }));
#else
  std::printf(R"({"16": %g)",
              peak<Floats>(threads, kBytes / 4, [](Floats sum, Floats x) { return sum + x * x; }));
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  const double vnni = peak<Integers>(
      threads, kBytes, [](Integers sum, Integers x) { return WIDEST(dpbusd_epi32)(sum, x, x); });
  std::printf(R"(, "8": %g, "4": %g)", vnni, vnni);
#elif defined(WIDEST)
  std::printf(R"(, "8": %g)", peak<Integers>(threads, kBytes / 2, [](Integers sum, Integers x) {
                return WIDEST(add_epi32)(sum, WIDEST(madd_epi16)(x, x));
              }));
  std::printf(R"(, "4": %g)", peak<Integers>(threads, kBytes, [](Integers sum, Integers x) {
                return WIDEST(add_epi16)(sum, WIDEST(maddubs_epi16)(x, x));
              }));
#endif
  std::puts("}");
}
