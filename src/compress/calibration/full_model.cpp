#include "compress/calibration/full_model.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/model_source.h"
#include "compress/calibration/calibration_plan.h"
#include "engine/sampler.h"
#include "health/replay.h"
#include "model/passes/quantize.h"
#include "runtime/executor.h"

namespace shardfit {
namespace {

Executor load_full_model(const CalibrationModel& source, const FullModelRun& run,
                         const CalibrationContext& ctx) {
  const Placement placement = ctx.plan->plan_full_model(source.model, run).placement;
  return {source.model,         placement, open_devices(*source.model, placement, ctx.env),
          source.open_shards(), {},        ctx.env.checks};
}

std::span<float> finite_logits(Executor& executor, int64_t output, const CalibrationContext& ctx) {
  const std::span<float> logits = executor.logits(output);
  if (ctx.env.kernels->argmax(logits).all_finite) return logits;
  executor.check_weights();
  fail<CheckError>(
      "the logits are not finite, though the weights are; `shardfit verify` names the layer");
}

}  // namespace

CalibrationModel open_written_model(const fs::path& folder) {
  const auto source = std::make_shared<const ModelSource>(folder.string(), "", Reporter());
  Graph model = build_graph(read_model_config(source->config()), source->checkpoint(), {});
  fuse(model);
  insert_fake_quant(model);
  return {std::make_shared<const Graph>(std::move(model)),
          [source] { return source->checkpoint().fetch(); }};
}

Samples generate_samples(const CalibrationModel& source, int64_t count, int64_t length,
                         int64_t batch, uint64_t seed, const CalibrationContext& ctx,
                         const Reporter& reporter) {
  const int64_t vocabulary = source.model->config.vocabulary;
  Executor executor = load_full_model(source, {length, batch}, ctx);
  Sampler sampler(*ctx.env.kernels, vocabulary);
  Samples samples(count);
  Progress progress{"Generating calibration text", 0, static_cast<uint64_t>(count * (length - 1)),
                    Progress::Unit::tokens};
  for (int64_t first = 0; first < count; first += batch) {
    const std::span<std::vector<TokenId>> some =
        std::span(samples).subspan(first, std::min(batch, count - first));
    std::vector<std::mt19937_64> random;
    for (SlotId id = 0; id < std::ssize(some); ++id) {
      std::seed_seq seeds{seed, seed >> 32, static_cast<uint64_t>(first + id)};
      some[id] = {static_cast<TokenId>(random.emplace_back(seeds)() % vocabulary)};
      executor.kv_pool().free(id);
    }
    std::vector<BatchToken> tokens(some.size());
    for (int64_t at = 0; at + 1 < length; ++at) {
      for (SlotId id = 0; id < std::ssize(some); ++id)
        tokens[id] = {some[id][at], id, at, at + 1, true};
      executor.forward(tokens);
      for (SlotId id = 0; id < std::ssize(some); ++id) {
        some[id].push_back(sampler.sample(finite_logits(executor, id, ctx), {.temperature = 1}, {},
                                          draw_uniform(random[id])));
      }
      progress.done += some.size();
      reporter.progress(progress);
    }
  }
  return samples;
}

KlEvaluator::KlEvaluator(const CalibrationModel& original, Samples samples,
                         const CalibrationContext& ctx)
    : samples_(std::move(samples)),
      ctx_(ctx),
      log_probs_(count_tokens(samples_), original.model->config.vocabulary, true) {
  score(original, [&](int64_t token, std::span<float> logits) { log_probs_.write(token, logits); });
}

// Calls `visit(token, log_probabilities)` for each token.
void KlEvaluator::score(const CalibrationModel& source,
                        const std::function<void(int64_t, std::span<float>)>& visit) const {
  const cpu::Kernels& kernels = *ctx_.env.kernels;
  Executor executor = load_full_model(source, {max_sample_length(samples_), 1, true}, ctx_);
  int64_t token = 0;
  for (const std::vector<TokenId>& sample : samples_) {
    executor.kv_pool().free(0);
    feed(executor, {sample, std::ssize(sample)}, executor.runtime_config().chunk_tokens,
         [&](Range positions) {
           for (int64_t output = 0; output < positions.size(); ++output) {
             const std::span<float> logits = finite_logits(executor, output, ctx_);
             const float max_logit = logits[kernels.argmax(logits).index];
             const auto normalizer = static_cast<float>(
                 max_logit + std::log(kernels.exponentiate(logits, max_logit, 1, nullptr)));
             for (float& logit : logits) logit -= normalizer;
             visit(token++, logits);
           }
           return true;
         });
  }
}

double KlEvaluator::divergence(const CalibrationModel& other) const {
  std::vector<float> original(log_probs_.width());
  std::vector<float> probabilities(log_probs_.width());
  double sum = 0;
  score(other, [&](int64_t token, std::span<float> log_probs) {
    log_probs_.read(token, original);
    ctx_.env.kernels->exponentiate(original, 0, 1, probabilities.data());
    for (size_t i = 0; i < original.size(); ++i)
      sum += probabilities[i] * (original[i] - log_probs[i]);
  });
  return std::max(0.0, sum / static_cast<double>(tokens()));
}

}  // namespace shardfit
