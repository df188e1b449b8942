#include "train/trainer.h"

#include <algorithm>
#include <numeric>

namespace shardfit::train {
namespace {

/// Yields the teacher's logits for each target of the examples in order, computing them on demand.
struct TeacherLogits {
  /// Returns the logits that predict the next target. They are valid until the next call.
  std::span<const float> next() {
    while (outputs.empty()) {
      if (remaining_tokens.empty()) {
        remaining_tokens = tokens = examples.front().inputs(0);
        examples = examples.subspan(1);
        teacher->kv_pool().free(0);
      }
      const auto chunk = remaining_tokens.first(
          std::min(std::ssize(remaining_tokens), teacher->runtime_config().chunk_tokens));
      remaining_tokens = remaining_tokens.subspan(chunk.size());
      teacher->forward(chunk);
      outputs = {0, std::ranges::count(chunk, true, &BatchToken::wants_logits)};
    }
    return teacher->logits(outputs.begin++);
  }

  Runner* teacher;
  std::span<const Example> examples;
  std::vector<BatchToken> tokens;
  std::span<const BatchToken> remaining_tokens;
  Range outputs;  // Outputs of the last forward call that `next` has not returned.
};

}  // namespace

Trainer::Trainer(Executor& executor, OptimizerState& optimizer, Runner* teacher)
    : executor_(executor), optimizer_(optimizer), teacher_(teacher) {
  for (const int device : executor.devices().used())
    executor.devices().fill(device, TrainBuffers(executor, device).ones, 1);
}

double Trainer::accumulate(std::span<const Example> examples, float scale) {
  std::vector<Example> sequences;
  for (const Example& example : examples)
    std::ranges::move(example.sequences(), std::back_inserter(sequences));
  double loss = 0;
  // With FSDP, each pass needs all ranks. Rows may hold different numbers of sequences, so a rank
  // that has none left repeats one with a loss scale of zero.
  for (std::span<const Example> rest = sequences; optimizer_.on_any_shard(!rest.empty());) {
    const int64_t count = std::min(std::ssize(rest), executor_.runtime_config().batch);
    if (count > 0) {
      loss += run_batch(rest.first(count), scale);
    } else {
      run_batch(std::span(sequences).first(1), 0);
    }
    rest = rest.subspan(count);
  }
  return loss;
}

double Trainer::run_batch(std::span<const Example> examples, float scale) {
  set_batch(examples);
  batch_.loss_scale = scale;
  double loss = 0;
  const auto run_pass = [&](const UnitPass& pass) {
    optimizer_.all_gather_unit(pass.unit, pass.is_backward);
    TapeLowering lowering(executor_, optimizer_, batch_, pass);
    const Tape::UnitPasses& nodes = executor_.tape().units[pass.unit];
    if (pass.unit == executor_.model().lm_head()) {
      loss = run_lm_head(pass, lowering, examples);
    } else {
      for (const Tape::TapeNode& node : pass.is_backward ? nodes.backward : nodes.forward)
        lowering.run(node);
    }
    if (pass.is_backward) optimizer_.reduce_scatter_unit(pass.unit);
  };
  executor_.run_batch({.run_pass = run_pass});
  executor_.devices().synchronize();
  return loss;
}

void Trainer::set_batch(std::span<const Example> examples) {
  std::vector<BatchToken> tokens;
  batch_.sequences.clear();
  for (SlotId id = 0; id < std::ssize(examples); ++id) {
    executor_.kv_pool().free(id);
    const int64_t first = std::ssize(tokens);
    std::ranges::copy(examples[id].inputs(id), std::back_inserter(tokens));
    batch_.sequences.push_back({first, std::ssize(tokens)});
  }
  ForwardBatch& inputs = executor_.next_batch();
  inputs.set(tokens, executor_.kv_pool(), WeightSet::exact);
  batch_.tokens = inputs.records();
  batch_.launch = inputs.launch();

  DeviceSet& devices = executor_.devices();
  const std::vector<Rotary>& rotaries = executor_.model().config.rotaries;
  for (size_t rotary = 0; rotary < rotaries.size(); ++rotary) {
    const auto width = static_cast<size_t>(rotaries[rotary].width());
    std::vector<float> inverse(inputs.rope_angles(rotary).begin(),
                               inputs.rope_angles(rotary).end());
    for (size_t i = 0; i < inverse.size(); ++i) {
      if (i % width >= width / 2) inverse[i] = -inverse[i];  // Negates the sines.
    }
    for (const int device : devices.used())
      devices.upload(device, std::span(inverse),
                     TrainBuffers(executor_, device).inverse_angles[rotary]);
  }
}

// The LM head and loss run forward and backward on one window of rows at a time, so the full logits
// are never held in memory.
double Trainer::run_lm_head(const UnitPass& pass, TapeLowering& lowering,
                            std::span<const Example> examples) {
  DeviceSet& devices = executor_.devices();
  const TrainBuffers buffers(executor_, pass.device);
  const Tape::UnitPasses& nodes = executor_.tape().units[pass.unit];
  std::vector<TokenId> targets;
  for (const Example& example : examples)
    std::ranges::copy(example.targets(), std::back_inserter(targets));
  devices.upload(pass.device, std::span(targets), buffers.targets);
  TeacherLogits teacher_logits{teacher_, examples};

  lowering.run(nodes.forward.front());
  Launch& launch = batch_.launch;
  const int64_t windows = ceil_div(launch.outputs, executor_.runtime_config().logit_rows);
  for (int64_t window = 0; window < windows; ++window) {
    launch.logits = even_part(launch.outputs, 1, window, windows);
    for (int64_t row = 0; teacher_ != nullptr && row < launch.logits.size(); ++row) {
      const std::span<const float> logits = teacher_logits.next();
      const Region to = executor_.operand(nodes.backward.front().scratch, pass.device).region;
      devices.upload(pass.device, logits, to.words_from(row * std::ssize(logits)));
    }
    for (const Tape::TapeNode& node : std::span(nodes.forward).subspan(1)) lowering.run(node);
    for (const Tape::TapeNode& node : nodes.backward) lowering.run(node);
  }

  std::vector<float> losses(launch.outputs);
  devices.download(pass.device, buffers.losses, std::span(losses));
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace shardfit::train
