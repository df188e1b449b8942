#include "plan/training.h"

#include <algorithm>

#include "base/error.h"
#include "plan/lifetimes.h"
#include "quant/training_shapes.h"

namespace shardfit {
namespace {

/// The activations that one tape node reads or writes. A unit also has an access for all the
/// activations that it receives.
struct Touch {
  int unit = 0;
  std::vector<ActivationId> values;
};

std::vector<Touch> touches_of(const Tape& tape) {
  const int head = static_cast<int>(tape.units.size()) - 1;
  std::vector<Touch> touches;
  const auto add = [&](int unit, const std::vector<Tape::TapeNode>& moves) {
    for (const Tape::TapeNode& move : moves) {
      // The LM head's nodes repeat for each window of logits, so their activations are all live at
      // once.
      if (unit != head) touches.push_back({unit});
      std::ranges::copy(move.buffers(), std::back_inserter(touches.back().values));
    }
  };
  for (int unit = 0; unit <= head; ++unit) {
    touches.push_back({unit, tape.units[unit].live_in});
    add(unit, tape.units[unit].forward);
  }
  for (int unit = head; unit >= 0; --unit) {
    if (unit != head) touches.push_back({unit, tape.units[unit].gradients});
    add(unit, tape.units[unit].backward);
  }
  return touches;
}

void place_values(const Tape& tape, Footprint& footprint) {
  std::vector<uint64_t> bytes;
  bytes.reserve(tape.buffers.size());
  for (const Tape::BufferInfo& slot : tape.buffers)
    bytes.push_back(aligned(bytes_of(slot, footprint.sizing)));
  std::vector<Touch> touches = touches_of(tape);
  std::vector<const Touch*> last(tape.buffers.size());
  for (Touch& touch : touches) {
    std::erase_if(touch.values,
                  [&](ActivationId value) { return tape.buffers[value].saved_by >= 0; });
    for (const ActivationId value : touch.values) last[value] = &touch;
  }

  FirstFit memory(bytes);
  std::vector<bool> is_placed(tape.buffers.size());
  for (const Touch& touch : touches) {
    uint64_t& end = footprint.units[touch.unit].activations;
    for (const ActivationId value : touch.values) {
      if (!is_placed[value]) memory.place(value);
      is_placed[value] = true;
      end = std::max(end, memory.offsets()[value] + bytes[value]);
    }
    for (const ActivationId value : touch.values) {
      if (last[value] == &touch) memory.release(value);
    }
  }
  footprint.value_offsets = memory.offsets();
  for (size_t value = 0; value < bytes.size(); ++value) {
    if (tape.buffers[value].saved_by < 0) continue;
    uint64_t& kept = footprint.units[tape.buffers[value].saved_by].kept;
    footprint.value_offsets[value] = kept;
    kept += bytes[value];
  }
}

UnitNeeds weights_needs(const Graph& model, const PlacementUnit& unit, const Sizing& sizing) {
  const int sharers = sizing.training.value().sharers;
  UnitNeeds needs;
  for (const ParameterId id : parameters_of(unit.nodes)) {
    const Parameter& parameter = model.parameters[id];
    if (!parameter.requires_grad) {
      needs.weights += parameter.bytes();
      needs.aligned_weights += parameter.count() * stride_of(parameter);
      continue;
    }
    const LearnedShape shape(parameter, sharers);
    needs.trained_weights += shape.part(0).size() * sizeof(float);
    needs.learned += shape.bytes();
    if (sharers > 1) needs.gathered += 2 * aligned(parameter.bytes());
  }
  needs.least_slot = needs.aligned_weights;
  if (const std::optional<ParameterId> id = frozen_table(model, unit)) {
    const Parameter& table = model.parameters[*id];
    needs.least_slot += aligned(gathered_rows(table.matrix, sizing.chunk_tokens).bytes());
    needs.least_slot -= stride_of(table);
  }
  needs.useful_slot = needs.least_slot;
  return needs;
}

}  // namespace

std::vector<Sizing> training_sizings(Sizing sizing) {
  sizing.chunk_tokens = sizing.context * sizing.batch;
  if (sizing.chunk_tokens > limits::kChunkTokens) {
    fail(
        "a batch of {} rows of {} tokens is above the limit of {} tokens; lower --batch, and raise "
        "--grad-accum",
        sizing.batch, sizing.context, limits::kChunkTokens);
  }
  Training training = sizing.training.value();
  const bool must_recompute = training.recomputes;
  std::vector<Sizing> sizings;
  for (const bool recomputes : {false, true}) {
    if (must_recompute && !recomputes) continue;
    training.recomputes = recomputes;
    sizing.training = training;
    // Multiples of the CPU matmul's tile height.
    for (const int64_t rows : {264, 48, 6}) {
      sizing.logit_rows = std::min(rows, sizing.chunk_tokens);
      sizings.push_back(sizing);
    }
  }
  return sizings;
}

LearnedShape::LearnedShape(const Parameter& parameter, int sharers)
    : elements(parameter.elements()),
      floats(round_up(ceil_div(elements, sharers), kAlignment / sizeof(float))) {}

uint64_t LearnedShape::sum_bytes() const {
  return aligned(ceil_div(floats, kElementwiseChunk) * sizeof(float));
}

TrainingInputs::TrainingInputs(const Graph& model, const Sizing& sizing) {
  const ModelConfig& spec = model.config;
  const auto words = [](int64_t count) { return aligned(count * sizeof(float)); };
  for (const LayerState& state : model.states) {
    cache = std::max(cache, aligned(sizing.pages() * kv_layout(state, sizing).page_bytes()));
  }
  for (const Rotary& rotary : spec.rotaries) angles += angle_bytes(rotary, sizing);
  // A norm's gradient is summed over all the groups in a row, such as heads. There is one attention
  // sink per query head.
  int64_t runs = std::ranges::max(spec.layers, {}, &LayerConfig::query_heads).query_heads;
  int64_t longest = runs;
  for (const PlacementUnit& unit : model.units) {
    for (const Node& step : unit.nodes) {
      if (!step.is<node::Norm>()) continue;
      const int64_t length = model.parameters[step.parameters.front()].matrix.columns;
      longest = std::max(longest, length);
      runs = std::max(runs, model.activations[step.output].width / length);
    }
  }
  ones = words(sizing.chunk_tokens * runs);
  vector = words(longest);
  indices = words(sizing.chunk_tokens * spec.routing.top_k);
  targets = words(sizing.chunk_tokens);
}

std::optional<ParameterId> frozen_table(const Graph& model, const PlacementUnit& unit) {
  if (!unit.is_embedding()) return std::nullopt;
  const ParameterId id = unit.nodes.front().parameters.front();
  return model.parameters[id].requires_grad ? std::nullopt : std::optional(id);
}

Tape tape_of(const Graph& model, const Sizing& sizing) {
  return {model, sizing.training.value().recomputes, sizing.training.value().has_teacher};
}

uint64_t bytes_of(const Tape::BufferInfo& slot, const Sizing& sizing) {
  return sizing.most_rows(slot.rows) * slot.width * sizeof(float);
}

void count_training(const Graph& model, Footprint& footprint) {
  const Sizing& sizing = footprint.sizing;
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    footprint.units[unit] = weights_needs(model, model.units[unit], sizing);
  }
  place_values(tape_of(model, sizing), footprint);
  footprint.units.back().kept += sizing.training.value().teacher_bytes;
  footprint.inputs.training = TrainingInputs(model, sizing).total();
}

}  // namespace shardfit
