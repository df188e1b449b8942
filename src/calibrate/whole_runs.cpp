#include "calibrate/whole_runs.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/python_json.h"
#include "engine/sampler.h"
#include "health/replay.h"
#include "model/passes/quantize.h"

namespace shardfit {
namespace {

Placement streamed(const Graph& model, int64_t context, int64_t batch, const Strides& strides,
                   DeviceName device, int threads) {
  RuntimeConfig sizing = leg_sizing(context, strides, threads);
  sizing.batch = batch;
  sizing.kv = KvEncoding::bf16;
  sizing.chunk_tokens = std::max(sizing.chunk_tokens, batch);
  sizing.logit_rows = std::min(sizing.chunk_tokens, strides.call_tokens / 4);
  sizing.piece_bytes = device.is_host() ? strides.call_tokens * 4 * kKiB : 32 * kMiB;
  if (!device.is_host()) sizing.gpu_workspace = full_speed_gpu_workspace(model, sizing);
  return {sizing,
          {{device}},
          Assignment(model.units.size(), UnitPlacement{.device = 0, .streamed = true})};
}

Executor load(const Subject& subject, int64_t context, int64_t batch, const Crew& crew) {
  const Placement placement =
      streamed(*subject.model, context, batch, crew.strides, crew.device, crew.pool.size());
  return {subject.model,         placement, open_devices(*subject.model, placement, crew.rig),
          subject.open_shards(), {},        crew.rig.checks};
}

std::span<float> finite_logits(Executor& executor, int64_t output, const Crew& crew) {
  const std::span<float> logits = executor.logits(output);
  if (crew.rig.kernels->argmax(logits).all_finite) return logits;
  executor.check_weights();
  fail<CheckError>(
      "the logits are not finite, though the weights are; `shardfit verify` names the layer");
}

}  // namespace

Subject subject_in(const fs::path& folder) {
  const auto checkpoint =
      std::make_shared<const Checkpoint>(hub::open_source(folder.string(), "", {}));
  const Json config = read_python_json(folder / "config.json", limits::kConfigBytes);
  Graph model = build_graph(read_model_config({config, "config.json"}), *checkpoint, {});
  fuse(model);
  insert_fake_quant(model);
  return {std::make_shared<const Graph>(std::move(model)),
          [checkpoint] { return checkpoint->fetch(); }};
}

std::pair<uint64_t, uint64_t> whole_run_bytes(const Graph& model, int64_t context, int64_t batch,
                                              const Strides& strides, DeviceName device,
                                              int threads) {
  const Placement placement = streamed(model, context, batch, strides, device, threads);
  const ArenaLayout use = placement.arena_layouts(MemoryProfile(model, placement.config)).front();
  // The margins are for the compressed model, which quantizes its activations, and checks or
  // converts each row block as it loads.
  return {use.total() + use.activations, threads * std::min<uint64_t>(2 * kMiB, 2 * use.slot) +
                                             6 * model.config.vocabulary * sizeof(float)};
}

Samples generate_samples(const Subject& subject, int64_t count, int64_t length, int64_t batch,
                         uint64_t seed, const Crew& crew, const Reporter& reporter) {
  const int64_t vocabulary = subject.model->config.vocabulary;
  Executor executor = load(subject, length, batch, crew);
  Sampler sampler(*crew.rig.kernels, vocabulary);
  Samples samples(count);
  Progress progress{"Writing calibration text", 0, static_cast<uint64_t>(count * (length - 1)),
                    Progress::Unit::tokens};
  for (int64_t first = 0; first < count; first += batch) {
    const std::span<std::vector<TokenId>> some =
        std::span(samples).subspan(first, std::min(batch, count - first));
    std::vector<std::mt19937_64> random;
    for (SlotId id = 0; id < std::ssize(some); ++id) {
      std::seed_seq seeds{seed, seed >> 32, static_cast<uint64_t>(first + id)};
      some[id] = {static_cast<TokenId>(random.emplace_back(seeds)() % vocabulary)};
      executor.kv_slots().truncate(id, 0);
    }
    std::vector<BatchToken> tokens(some.size());
    for (int64_t at = 0; at + 1 < length; ++at) {
      for (SlotId id = 0; id < std::ssize(some); ++id)
        tokens[id] = {some[id][at], id, at, at + 1, true};
      executor.forward(tokens);
      for (SlotId id = 0; id < std::ssize(some); ++id) {
        some[id].push_back(sampler.sample(finite_logits(executor, id, crew), {.temperature = 1}, {},
                                          draw_uniform(random[id])));
      }
      progress.done += some.size();
      reporter.progress(progress);
    }
  }
  return samples;
}

Yardstick::Yardstick(const Subject& original, Samples samples, const Crew& crew)
    : samples_(std::move(samples)),
      crew_(crew),
      logits_(count_tokens(samples_), original.model->config.vocabulary, true) {
  score(original, [&](int64_t token, std::span<float> logits) { logits_.write(token, logits); });
}

// Calls `visit(token, log_probabilities)` for each token.
void Yardstick::score(const Subject& subject,
                      const std::function<void(int64_t, std::span<float>)>& take) const {
  const cpu::Kernels& kernels = *crew_.rig.kernels;
  Executor executor = load(subject, longest_of(samples_), 1, crew_);
  int64_t token = 0;
  for (const std::vector<TokenId>& sample : samples_) {
    executor.kv_slots().truncate(0, 0);
    feed(executor, {sample, std::ssize(sample)}, executor.runtime_config().chunk_tokens,
         [&](Range positions) {
           for (int64_t output = 0; output < positions.size(); ++output) {
             const std::span<float> logits = finite_logits(executor, output, crew_);
             const float peak = logits[kernels.argmax(logits).index];
             const auto normalizer = static_cast<float>(
                 peak + std::log(kernels.exponentiate(logits, peak, 1, nullptr)));
             for (float& logit : logits) logit -= normalizer;
             take(token++, logits);
           }
           return true;
         });
  }
}

double Yardstick::divergence(const Subject& other) const {
  std::vector<float> original(logits_.width());
  std::vector<float> likelihoods(logits_.width());
  double sum = 0;
  score(other, [&](int64_t token, std::span<float> found) {
    logits_.read(token, original);
    crew_.rig.kernels->exponentiate(original, 0, 1, likelihoods.data());
    for (size_t i = 0; i < original.size(); ++i) sum += likelihoods[i] * (original[i] - found[i]);
  });
  return std::max(0.0, sum / static_cast<double>(tokens()));
}

}  // namespace shardfit
