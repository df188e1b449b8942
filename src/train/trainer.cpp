#include "train/trainer.h"

#include <algorithm>
#include <numeric>

#include "train/teacher.h"

namespace shardfit::train {

Trainer::Trainer(TrainExecutor& executor, OptimizerState& optimizer, Runner* teacher)
    : executor_(executor),
      optimizer_(optimizer),
      teacher_(teacher),
      tape_(tape_of(executor.model(), executor.runtime_config())),
      sequences_(executor.runtime_config().batch, executor.runtime_config().context),
      inputs_(executor.model().config, executor.runtime_config()) {
  for (const int device : executor.compute_devices()) {
    executor.fill(
        device,
        TrainBuffers(executor.arena(device), executor.model(), executor.runtime_config()).ones, 1);
  }
}

double Trainer::accumulate(std::span<const Example> examples, float scale) {
  std::vector<Example> sequences;
  for (const Example& example : examples)
    std::ranges::move(example.sequences(), std::back_inserter(sequences));
  double loss = 0;
  for (std::span<const Example> rest = sequences; !rest.empty();) {
    const size_t count =
        std::min(rest.size(), static_cast<size_t>(executor_.runtime_config().batch));
    loss += run_batch(rest.first(count), scale);
    rest = rest.subspan(count);
  }
  return loss;
}

double Trainer::run_batch(std::span<const Example> examples, float scale) {
  send_inputs(examples);
  batch_.loss_scale = scale;
  const int head = executor_.model().lm_head();
  for (int unit = 0; unit < head; ++unit) {
    run_unit(unit, tape_.units[unit].forward, false);
    for (const ActivationId activation : tape_.units[unit + 1].live_in)
      transfer_activation(activation, unit, unit + 1);
  }
  const double loss = run_lm_head(examples);
  for (int unit = head - 1; unit >= 0 && !tape_.units[unit].gradients.empty(); --unit) {
    for (const ActivationId activation : tape_.units[unit].gradients)
      transfer_activation(activation, unit + 1, unit);
    run_unit(unit, tape_.units[unit].backward, true);
  }
  executor_.synchronize();
  return loss;
}

void Trainer::send_inputs(std::span<const Example> examples) {
  const Graph& model = executor_.model();
  std::vector<BatchToken> tokens;
  batch_.sequences.clear();
  for (SlotId id = 0; id < std::ssize(examples); ++id) {
    sequences_.truncate(id, 0);
    const int64_t first = std::ssize(tokens);
    std::ranges::copy(examples[id].inputs(id), std::back_inserter(tokens));
    batch_.sequences.push_back({first, std::ssize(tokens)});
  }
  inputs_.set(tokens, sequences_);
  batch_.tokens = inputs_.records();
  batch_.outputs = inputs_.launch().outputs;
  for (const int device : executor_.compute_devices())
    inputs_.copy_to(executor_.flushed_device(device), executor_.arena(device));

  for (size_t rotary = 0; rotary < model.config.rotaries.size(); ++rotary) {
    const auto width = static_cast<size_t>(model.config.rotaries[rotary].width());
    std::vector<float> inverse(inputs_.rope_angles(rotary).begin(),
                               inputs_.rope_angles(rotary).end());
    for (size_t i = 0; i < inverse.size(); ++i) {
      if (i % width >= width / 2) inverse[i] = -inverse[i];  // Negates the sines.
    }
    for (const int device : executor_.compute_devices()) {
      executor_.upload(device, std::span(inverse),
                       TrainBuffers(executor_.arena(device), model, executor_.runtime_config())
                           .inverse_angles[rotary]);
    }
  }
}

void Trainer::transfer_activation(ActivationId activation, int from_unit, int to_unit) {
  const CheckedCopier::DevicePair device_pair{executor_.device_of(from_unit),
                                              executor_.device_of(to_unit)};
  if (device_pair.first == device_pair.second) return;
  const Tape::BufferInfo& slot = tape_.buffers[activation];
  const Range filled{0, inputs_.launch().count(slot.rows) * slot.width};
  executor_.transfer(device_pair,
                     region_of(executor_, tape_, activation, device_pair.first).words(filled),
                     region_of(executor_, tape_, activation, device_pair.second).words(filled));
}

void Trainer::run_unit(int unit, const std::vector<Tape::TapeNode>& tape_nodes, bool is_backward) {
  optimizer_.all_gather_unit(unit, is_backward);
  TapeLowering lowering(executor_, optimizer_, tape_, batch_, unit);
  for (const Tape::TapeNode& tape_node : tape_nodes) lowering.run(tape_node);
  if (is_backward) optimizer_.reduce_scatter_unit(unit);
}

// The LM head and loss run forward and backward on one window of rows at a time, so the full logits
// are never held in memory.
double Trainer::run_lm_head(std::span<const Example> examples) {
  const int unit = executor_.model().lm_head();
  const int device = executor_.device_of(unit);
  const TrainBuffers buffers(executor_.arena(device), executor_.model(),
                             executor_.runtime_config());
  const Tape::UnitPasses& pass = tape_.units[unit];
  std::vector<TokenId> targets;
  for (const Example& example : examples)
    std::ranges::copy(example.targets(), std::back_inserter(targets));
  executor_.upload(device, std::span(targets), buffers.targets);
  std::optional<TeacherLogits> teacher_logits;
  if (teacher_ != nullptr) teacher_logits.emplace(*teacher_, examples);

  optimizer_.all_gather_unit(unit, true);
  TapeLowering lowering(executor_, optimizer_, tape_, batch_, unit);
  lowering.run(pass.forward.front());
  const int64_t windows = ceil_div(batch_.outputs, executor_.runtime_config().logit_rows);
  for (int64_t window = 0; window < windows; ++window) {
    batch_.logit_window = even_part(batch_.outputs, 1, window, windows);
    for (int64_t row = 0; teacher_logits && row < batch_.logit_window.size(); ++row) {
      const std::span<const float> logits = teacher_logits->next();
      executor_.upload(device, logits,
                       region_of(executor_, tape_, pass.backward.front().scratch, device)
                           .words_from(row * std::ssize(logits)));
    }
    for (const Tape::TapeNode& tape_node : std::span(pass.forward).subspan(1))
      lowering.run(tape_node);
    for (const Tape::TapeNode& tape_node : pass.backward) lowering.run(tape_node);
  }
  optimizer_.reduce_scatter_unit(unit);
  std::vector<float> losses(batch_.outputs);
  executor_.download(device, buffers.losses, std::span(losses));
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace shardfit::train
