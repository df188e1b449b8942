#include "train/trainer.h"

#include <algorithm>
#include <numeric>

#include "train/teacher.h"

namespace shardfit::train {

Trainer::Trainer(Site& site, Learned& learned, Runner* teacher)
    : site_(site),
      learned_(learned),
      teacher_(teacher),
      tape_(tape_of(site.model(), site.sizing())),
      sequences_(site.sizing().batch, site.sizing().context),
      inputs_(site.model().config, site.sizing()) {
  for (const int device : site.runners()) {
    site.fill(device, Aids(site.arena(device), site.model(), site.sizing()).ones, 1);
  }
}

double Trainer::accumulate(std::span<const Example> examples, float scale) {
  std::vector<Example> sequences;
  for (const Example& example : examples)
    std::ranges::move(example.sequences(), std::back_inserter(sequences));
  double loss = 0;
  for (std::span<const Example> rest = sequences; !rest.empty();) {
    const size_t count = std::min(rest.size(), static_cast<size_t>(site_.sizing().batch));
    loss += run_batch(rest.first(count), scale);
    rest = rest.subspan(count);
  }
  return loss;
}

double Trainer::run_batch(std::span<const Example> examples, float scale) {
  send_inputs(examples);
  batch_.loss_scale = scale;
  const int head = site_.model().lm_head();
  for (int unit = 0; unit < head; ++unit) {
    run_unit(unit, tape_.units[unit].forward, false);
    for (const ActivationId value : tape_.units[unit + 1].live_in) hand_over(value, unit, unit + 1);
  }
  const double loss = run_head(examples);
  for (int unit = head - 1; unit >= 0 && !tape_.units[unit].gradients.empty(); --unit) {
    for (const ActivationId value : tape_.units[unit].gradients) hand_over(value, unit + 1, unit);
    run_unit(unit, tape_.units[unit].backward, true);
  }
  site_.settle();
  return loss;
}

void Trainer::send_inputs(std::span<const Example> examples) {
  const Graph& model = site_.model();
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
  for (const int device : site_.runners())
    inputs_.copy_to(site_.queued(device), site_.arena(device));

  for (size_t rotary = 0; rotary < model.config.rotaries.size(); ++rotary) {
    const auto width = static_cast<size_t>(model.config.rotaries[rotary].width());
    std::vector<float> opposite(inputs_.rope_angles(rotary).begin(),
                                inputs_.rope_angles(rotary).end());
    for (size_t i = 0; i < opposite.size(); ++i) {
      if (i % width >= width / 2) opposite[i] = -opposite[i];  // Negates the sines.
    }
    for (const int device : site_.runners()) {
      site_.upload(device, std::span(opposite),
                   Aids(site_.arena(device), model, site_.sizing()).angles[rotary]);
    }
  }
}

void Trainer::hand_over(ActivationId value, int from_unit, int to_unit) {
  const CheckedCopier::DevicePair way{site_.device_of(from_unit), site_.device_of(to_unit)};
  if (way.first == way.second) return;
  const Tape::BufferInfo& slot = tape_.buffers[value];
  const Range filled{0, inputs_.launch().count(slot.rows) * slot.width};
  site_.transfer(way, room_of(site_, tape_, value, way.first).words(filled),
                 room_of(site_, tape_, value, way.second).words(filled));
}

void Trainer::run_unit(int unit, const std::vector<Tape::TapeNode>& moves, bool is_backward) {
  learned_.enter(unit, is_backward);
  Mover mover(site_, learned_, tape_, batch_, unit);
  for (const Tape::TapeNode& move : moves) mover.run(move);
  if (is_backward) learned_.leave(unit);
}

// The LM head and loss run forward and backward on one window of rows at a time, so the full logits
// are never held in memory.
double Trainer::run_head(std::span<const Example> examples) {
  const int unit = site_.model().lm_head();
  const int device = site_.device_of(unit);
  const Aids aids(site_.arena(device), site_.model(), site_.sizing());
  const Tape::UnitPasses& pass = tape_.units[unit];
  std::vector<TokenId> targets;
  for (const Example& example : examples)
    std::ranges::copy(example.targets(), std::back_inserter(targets));
  site_.upload(device, std::span(targets), aids.targets);
  std::optional<Lesson> lesson;
  if (teacher_ != nullptr) lesson.emplace(*teacher_, examples);

  learned_.enter(unit, true);
  Mover mover(site_, learned_, tape_, batch_, unit);
  mover.run(pass.forward.front());
  const int64_t windows = ceil_div(batch_.outputs, site_.sizing().logit_rows);
  for (int64_t window = 0; window < windows; ++window) {
    batch_.window = even_part(batch_.outputs, 1, window, windows);
    for (int64_t row = 0; lesson && row < batch_.window.size(); ++row) {
      const std::span<const float> logits = lesson->next();
      site_.upload(device, logits,
                   room_of(site_, tape_, pass.backward.front().scratch, device)
                       .words_from(row * std::ssize(logits)));
    }
    for (const Tape::TapeNode& move : std::span(pass.forward).subspan(1)) mover.run(move);
    for (const Tape::TapeNode& move : pass.backward) mover.run(move);
  }
  learned_.leave(unit);
  std::vector<float> losses(batch_.outputs);
  site_.download(device, aids.losses, std::span(losses));
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace shardfit::train
