#include "compress/calibration/solver.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>
#include <thread>

#include "device/cpu/isa.h"
#include "distributed/thread_transport.h"
#include "quant/downcast.h"
#include "quant/quantize.h"

namespace shardfit {
namespace {

using testing::FloatNear;
using testing::Pointwise;

// The sizes span more than one Cholesky tile and more than one panel of rows.
constexpr int64_t kInputs = 160;
constexpr int64_t kOutputs = 70;
constexpr int64_t kTokens = 300;

/// Returns random rows whose adjacent values are correlated.
std::vector<float> random_rows(int64_t count, uint32_t seed, float correlation) {
  std::mt19937 random(seed);
  std::vector<float> rows(count * kInputs);
  float last = 0;
  for (float& value : rows)
    last = value = correlation * last + std::normal_distribution<float>()(random);
  return rows;
}

const std::vector<float> kSamples = random_rows(kTokens, 1, 0.9F);
const std::vector<float> kWeight = random_rows(kOutputs, 2, 0);

/// Distributes the tokens round-robin, runs `work` on the statistics, and returns rank 0's result.
template <typename Work>
std::vector<float> on_ranks(int count, int64_t tokens, const Work& work) {
  const RuntimeEnv env{&cpu::choose_kernels({})};
  const auto transports = connect_threads(count);
  std::vector<std::vector<float>> results(count);
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadPool pool(count == 1 ? 2 : 1);
      DeviceOpener opener(env, 1);
      const CalibrationContext ctx{*transports[rank], pool, opener, env, {}, {32, 48}};
      InputObserver observer(kInputs, true, ctx);
      for (int64_t token = rank; token < tokens; token += count) {
        observer.add(std::span(kSamples).subspan(token * kInputs, kInputs), std::vector{1.0F});
      }
      InputStatistics stats = observer.finish("the layer");
      results[rank] = work(stats, ctx);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return results.front();
}

/// Rebuilds the Hessian's off-diagonal entries from its Cholesky factor.
std::vector<float> from_factor(InputStatistics& stats, const CalibrationContext& ctx) {
  Hessian& hessian = *stats.hessian;
  hessian.factorize(true, stats.tokens < kInputs ? 0.1 : 0, ctx);
  std::vector<float> square(kInputs * kInputs);
  for (int64_t a = 0; a < kInputs; ++a) {
    for (int64_t b = 0; b < a; ++b) {
      float sum = 0;
      for (int64_t k = 0; k <= b; ++k) {
        sum += *hessian.lower().at(a, k) * *hessian.lower().at(b, k) * hessian.pivot(k) *
               hessian.pivot(k);
      }
      square[hessian.permutation()[a] * kInputs + hessian.permutation()[b]] = sum;
      square[hessian.permutation()[b] * kInputs + hessian.permutation()[a]] = sum;
    }
  }
  return square;
}

TEST(Hessian, IsTheSumOverAllTokensOnAnyNumberOfRanks) {
  for (const auto& [ranks, tokens] : {std::pair(1, kTokens), {2, kTokens}, {3, kTokens}, {2, 1}}) {
    std::vector<float> expected(kInputs * kInputs);
    for (int64_t token = 0; token < tokens; ++token) {
      const float* row = &kSamples[token * kInputs];
      for (int64_t i = 0; i < kInputs * kInputs; ++i) {
        if (i / kInputs != i % kInputs) expected[i] += row[i / kInputs] * row[i % kInputs];
      }
    }
    EXPECT_THAT(on_ranks(ranks, tokens, from_factor), Pointwise(FloatNear(0.02F), expected))
        << ranks;
  }
}

double output_error(std::span<const float> weight) {
  double sum = 0;
  for (int64_t token = 0; token < kTokens; token += 3) {
    for (int64_t output = 0; output < kOutputs; ++output) {
      double change = 0;
      for (int64_t i = 0; i < kInputs; ++i) {
        change += (weight[output * kInputs + i] - kWeight[output * kInputs + i]) *
                  kSamples[token * kInputs + i];
      }
      sum += change * change;
    }
  }
  return sum;
}

TEST(Solver, MatchesRoundToNearestAndGptqHalvesTheError) {
  for (const char* name : {"W3A16", "W4A16_ASYM", "W8A8", "MXFP4A16", "MXFP8A16"}) {
    const Scheme scheme = find_scheme(name, 0, "the test");
    const FloatRows plain{{Encoding::f32, kOutputs, kInputs},
                          std::as_bytes(std::span(kWeight)).data()};
    const Matrix matrix = scheme.matrix_for(plain.matrix);
    std::vector<std::byte> rounded(matrix.bytes());
    ThreadPool single_thread(1);
    quantize(scheme, plain, rounded.data(), single_thread);
    const auto decoded = [&](const std::vector<std::byte>& packed) {
      std::vector<float> weight(kWeight.size());
      decode_tile(matrix, packed.data(), {0, kOutputs}, {0, kInputs}, weight.data());
      return weight;
    };
    const auto solved = [&](bool gptq) {
      return on_ranks(2, kTokens, [&](InputStatistics& stats, const CalibrationContext& ctx) {
        stats.hessian->factorize(true, 0.01, ctx);
        std::vector<std::byte> packed = rounded;
        const QuantGrid grid(matrix, packed.data(), false);
        std::vector<float> levels = kWeight;
        round_to_grid(levels, std::vector<float>(kInputs, 1), grid,
                      {gptq ? &*stats.hessian : nullptr}, false, ctx);
        grid.pack(levels, packed.data());
        return decoded(packed);
      });
    };
    EXPECT_EQ(solved(false), decoded(rounded)) << name;
    EXPECT_LT(output_error(solved(true)), output_error(decoded(rounded)) / 2) << name;
  }
}

TEST(Solver, OutputHessianLowersTheWeightedError) {
  // The weight is square and spans three panels. The input Hessian doubles as the output Hessian.
  const std::vector<float> weight = random_rows(kInputs, 3, 0);
  const Scheme scheme = find_scheme("W8A16", 32, "the test");
  const FloatRows plain{{Encoding::f32, kInputs, kInputs}, std::as_bytes(std::span(weight)).data()};
  const Matrix matrix = scheme.matrix_for(plain.matrix);
  const auto solved = [&](int ranks, bool weighs_outputs) {
    return on_ranks(ranks, kTokens, [&](InputStatistics& stats, const CalibrationContext& ctx) {
      const Hessian* hessian = &*stats.hessian;
      stats.hessian->factorize(true, 0.01, ctx);
      std::vector<std::byte> packed(matrix.bytes());
      quantize(scheme, plain, packed.data(), ctx.pool);
      const QuantGrid grid(matrix, packed.data(), false);
      std::vector<float> values = weight;
      round_to_grid(values, std::vector<float>(kInputs, 1), grid,
                    {hessian, weighs_outputs ? hessian : nullptr}, false, ctx);
      grid.pack(values, packed.data());
      decode_tile(matrix, packed.data(), {0, kInputs}, {0, kInputs}, values.data());
      return values;
    });
  };
  const auto cost = [&](std::vector<float> errors) {
    for (size_t i = 0; i < errors.size(); ++i) errors[i] -= weight[i];
    std::vector<float> half(kTokens * kInputs);
    std::vector<float> whole(kTokens * kTokens);
    blas::add_gemm_nt({kTokens, kInputs, kInputs}, 1, {kSamples.data(), kInputs},
                      {errors.data(), kInputs}, {half.data(), kInputs});
    blas::add_gemm_nt({kTokens, kTokens, kInputs}, 1, {kSamples.data(), kInputs},
                      {half.data(), kInputs}, {whole.data(), kTokens});
    return std::inner_product(whole.begin(), whole.end(), whole.begin(), 0.0);
  };
  for (const int ranks : {1, 2})
    EXPECT_LT(cost(solved(ranks, true)), 0.7 * cost(solved(ranks, false)));
}

TEST(Solver, SparseGptHasTheZerosAskedForAndHalfOfWandasError) {
  for (Pruning pruning : {Pruning{0.3}, Pruning{0.5, 4}, Pruning{0.4, 5}}) {
    const auto pruned = [&](PruneMethod method) {
      pruning.method = method;
      const std::vector<float> found =
          on_ranks(1, kTokens, [&](InputStatistics& stats, const CalibrationContext& ctx) {
            stats.hessian->factorize(false, 0.01, ctx);
            std::vector<float> weight = kWeight;
            prune(weight, pruning, stats, ctx);
            return weight;
          });
      EXPECT_EQ(std::ranges::count(found, 0.0F),
                std::llround(pruning.sparsity * kInputs) * kOutputs);
      return output_error(found);
    };
    EXPECT_LT(pruned(PruneMethod::sparsegpt), pruned(PruneMethod::wanda) / 2);
  }
}

TEST(Downcast, EveryF16RoundTripsAndTiesGoToEven) {
  for (uint16_t bits = 0; bits < 0x7bff; ++bits) {
    ASSERT_EQ(to_f16(-from_f16(bits)), bits | 0x8000);
    ASSERT_EQ(to_f16((from_f16(bits) + from_f16(bits + 1)) / 2), bits + bits % 2);
  }
}

}  // namespace
}  // namespace shardfit
