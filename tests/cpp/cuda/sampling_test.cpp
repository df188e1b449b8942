// Compares the GPU sampler with the host's.

#include <cmath>

#include "base/limits.h"
#include "engine/sampler.h"
#include "gpus.h"

namespace shardfit::test {
namespace {

constexpr int64_t kVocabulary = 128'256;

class CudaSampling : public testing::Test {
 protected:
  SampleResult on_gpu(const std::vector<float>& scores, const Sampling& sampling, double uniform) {
    const Region used = row.part(0, scores.size() * sizeof(float));
    device->upload(std::as_bytes(std::span(scores)), used);
    return device->sampler()->sample(used, workspace, sampling, history, uniform);
  }

  std::unique_ptr<Device> device = open_gpu();
  Region row{device->allocate(kVocabulary * sizeof(float), 0), 0, kVocabulary * sizeof(float)};
  Region workspace{device->allocate(kKiB, 0), 0, kKiB};
  std::vector<TokenId> history;
};

TEST_F(CudaSampling, ASeedPicksTheSameTokensAsOnTheHost) {
  const Sampling settings[] = {
      {},
      {.repetition_penalty = 3},
      {.temperature = 1},
      {.temperature = 1e-40},
      {.temperature = 1e300},
      {.temperature = 0.7, .top_k = 40},
      {.temperature = 1, .top_k = 2499},
      {.temperature = 1, .top_p = 0},
      {.temperature = 2, .top_p = 0.6},
      {.temperature = 1, .min_p = 0.2},
      {.repetition_penalty = 1.3, .temperature = 1.5, .top_k = 300, .top_p = 0.8, .min_p = 0.05},
  };
  std::mt19937_64 random(2);
  for (int round = 0; round < 4; ++round) {
    std::vector<float> scores(round == 0 ? 5 : round == 3 ? kVocabulary : 2500);
    for (float& score : scores) {
      score = std::normal_distribution<float>(-1, 2)(random);
      if (round == 1) score = std::round(score);  // Ties go to the lower id.
    }
    Sampler host(cpu::choose_kernels({}), std::ssize(scores));
    history = {static_cast<TokenId>(std::ranges::max_element(scores) - scores.begin())};
    for (const Sampling& sampling : settings) {
      std::vector<float> changed = scores;
      const double uniform = draw_uniform(random);
      EXPECT_THAT(on_gpu(scores, sampling, uniform),
                  testing::FieldsAre(host.sample(changed, sampling, history, uniform), true))
          << "round " << round << ", settings " << &sampling - settings;
    }
  }
}

TEST_F(CudaSampling, SeesEveryScoreThatIsNotFinite) {
  for (const float bad : {std::nanf(""), -std::nanf(""), INFINITY, -INFINITY}) {
    for (const int64_t at : {int64_t{0}, kVocabulary - 1}) {
      std::vector<float> scores(kVocabulary);
      scores[at] = bad;
      EXPECT_FALSE(on_gpu(scores, {.temperature = 1}, 0.5).all_finite);
    }
  }
}

}  // namespace
}  // namespace shardfit::test
