#include "compress/calibration/samples.h"

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "engine/engine.h"
#include "text/dataset.h"
#include "train/dataset.h"

namespace shardfit {

int64_t count_tokens(const Samples& samples) {
  int64_t tokens = 0;
  for (const std::vector<TokenId>& sample : samples) tokens += std::ssize(sample);
  return tokens;
}

int64_t max_sample_length(const Samples& samples) {
  int64_t longest = 1;
  for (const std::vector<TokenId>& sample : samples)
    longest = std::max(longest, std::ssize(sample));
  return longest;
}

Samples truncate_samples(const Samples& samples, int64_t length, int64_t tokens) {
  Samples first;
  for (auto sample = samples.begin(); sample != samples.end() && tokens > 0; ++sample) {
    const int64_t count = std::min({std::ssize(*sample), length, tokens});
    first.emplace_back(sample->begin(), sample->begin() + count);
    tokens -= count;
  }
  return first;
}

// Without a data set the model generates its own text. That is slow, so the defaults are smaller.
SampleSpec::SampleSpec(const CompressOptions& options, const ModelConfig& config)
    : count(check_in_range(
          "--num-calibration-samples",
          options.num_calibration_samples.value_or(options.dataset.empty() ? 64 : 128), 1,
          1 << 24)),
      length(train::sample_length(options.max_seq_length, config,
                                  options.dataset.empty() ? 256 : 2048)) {}

CalibrationData read_calibration_data(const CompressOptions& options, const ModelConfig& config,
                                      text::PromptEncoder& prompt_encoder,
                                      const Reporter& reporter) {
  constexpr int64_t kHeldOutSamples = 8;
  const SampleSpec sample_spec(options, config);
  const auto max_samples = static_cast<size_t>(sample_spec.count + kHeldOutSamples);
  const auto reader =
      text::open_dataset(options.dataset, prompt_encoder, sample_spec.length, reporter);
  std::mt19937_64 random(options.seed);
  Samples drawn;
  for (uint64_t seen = 0; options.shuffle || drawn.size() < max_samples;) {
    std::optional<text::Sample> sample = reader->next();
    if (!sample) break;
    if (sample->ids.empty()) continue;
    check_tokens(sample->ids, config.vocabulary, sample->where);
    // `drawn` is the prefix of a Fisher-Yates shuffle of all samples read so far.
    const uint64_t slot = options.shuffle ? random() % ++seen : drawn.size();
    drawn.push_back(std::move(sample->ids));
    if (slot < drawn.size()) std::swap(drawn[slot], drawn.back());
    drawn.resize(std::min(drawn.size(), max_samples));
  }
  if (drawn.empty()) fail("{} has no sample with any token", printable(options.dataset.string()));
  if (std::ssize(drawn) < sample_spec.count && options.num_calibration_samples) {
    reporter.warn(fmt::format("the data set has only {} of the {} samples that were asked for",
                              drawn.size(), sample_spec.count));
  }
  const auto end = drawn.begin() + std::min(sample_spec.count, std::ssize(drawn));
  Samples held_out =
      truncate_samples({end, drawn.end()}, SampleSpec::kHeldOutLength, SampleSpec::kHeldOutTokens);
  drawn.erase(end, drawn.end());
  return {std::move(drawn), std::move(held_out)};
}

void broadcast(Samples& samples, Transport& ranks) {
  uint64_t count = samples.size();
  ranks.broadcast(std::as_writable_bytes(std::span(&count, 1)));
  samples.resize(count);
  for (std::vector<TokenId>& sample : samples) ranks.broadcast_list(sample);
}

Samples samples_of_rank(const Samples& samples, int rank, int ranks) {
  Samples own;
  for (size_t index = rank; index < samples.size(); index += ranks) own.push_back(samples[index]);
  return own;
}

}  // namespace shardfit
