#include "plan/memory/training.h"

#include <algorithm>

#include "base/error.h"
#include "plan/memory/lifetimes.h"
#include "quant/training_shapes.h"

namespace shardfit {
namespace {

/// The activations that one tape node reads or writes. A unit also has an access for all the
/// activations that it receives.
struct Access {
  int unit = 0;
  std::vector<ActivationId> activations;
};

std::vector<Access> accesses_of(const Tape& tape) {
  const int lm_head = static_cast<int>(tape.units.size()) - 1;
  std::vector<Access> accesses;
  const auto add = [&](int unit, const std::vector<Tape::TapeNode>& nodes) {
    for (const Tape::TapeNode& node : nodes) {
      // The LM head's nodes repeat for each window of logits, so their activations are all live at
      // once.
      if (unit != lm_head) accesses.push_back({unit});
      std::ranges::copy(node.buffers(), std::back_inserter(accesses.back().activations));
    }
  };
  for (int unit = 0; unit <= lm_head; ++unit) {
    accesses.push_back({unit, tape.units[unit].live_in});
    add(unit, tape.units[unit].forward);
  }
  for (int unit = lm_head; unit >= 0; --unit) {
    if (unit != lm_head) accesses.push_back({unit, tape.units[unit].gradients});
    add(unit, tape.units[unit].backward);
  }
  return accesses;
}

void place_activations(const Tape& tape, MemoryProfile& profile) {
  std::vector<uint64_t> bytes;
  bytes.reserve(tape.buffers.size());
  for (const Tape::BufferInfo& slot : tape.buffers)
    bytes.push_back(aligned(profile.config.max_rows(slot.rows) * slot.width * sizeof(float)));
  std::vector<Access> accesses = accesses_of(tape);
  std::vector<const Access*> last(tape.buffers.size());
  for (Access& access : accesses) {
    std::erase_if(access.activations,
                  [&](ActivationId activation) { return tape.buffers[activation].saved_by >= 0; });
    for (const ActivationId activation : access.activations) last[activation] = &access;
  }

  FirstFit allocator(bytes);
  std::vector<bool> is_placed(tape.buffers.size());
  for (const Access& access : accesses) {
    uint64_t& end = profile.units[access.unit].activations;
    for (const ActivationId activation : access.activations) {
      if (!is_placed[activation]) allocator.place(activation);
      is_placed[activation] = true;
      end = std::max(end, allocator.offsets()[activation] + bytes[activation]);
    }
    for (const ActivationId activation : access.activations) {
      if (last[activation] == &access) allocator.release(activation);
    }
  }
  profile.activation_offsets = allocator.offsets();
  for (size_t activation = 0; activation < bytes.size(); ++activation) {
    if (tape.buffers[activation].saved_by < 0) continue;
    uint64_t& saved = profile.units[tape.buffers[activation].saved_by].saved_activations;
    profile.activation_offsets[activation] = saved;
    saved += bytes[activation];
  }
}

void count_trained_weights(const Graph& model, const PlacementUnit& unit, int fsdp_world_size,
                           UnitMemory& memory) {
  for (const ParameterId id : parameters_of(unit.nodes)) {
    const Parameter& parameter = model.parameters[id];
    if (!parameter.requires_grad) continue;
    const OptimizerStateLayout shape(parameter, fsdp_world_size);
    memory.trained_weights += shape.shard_range(0).size() * sizeof(float);
    memory.optimizer_state += shape.bytes();
    if (fsdp_world_size > 1) memory.all_gathered += 2 * aligned(parameter.bytes());
  }
}

}  // namespace

std::vector<RuntimeConfig> training_configs(RuntimeConfig config) {
  config.chunk_tokens = config.context * config.batch;
  if (config.chunk_tokens > limits::kChunkTokens) {
    fail(
        "a batch of {} rows of {} tokens is above the limit of {} tokens; lower --batch, and raise "
        "--grad-accum",
        config.batch, config.context, limits::kChunkTokens);
  }
  TrainingConfig training = config.training.value();
  const bool requires_checkpointing = training.gradient_checkpointing;
  std::vector<RuntimeConfig> configs;
  for (const bool gradient_checkpointing : {false, true}) {
    if (requires_checkpointing && !gradient_checkpointing) continue;
    training.gradient_checkpointing = gradient_checkpointing;
    config.training = training;
    // Multiples of the CPU matmul's tile height.
    for (const int64_t rows : {264, 48, 6}) {
      config.logit_rows = std::min(rows, config.chunk_tokens);
      configs.push_back(config);
    }
  }
  return configs;
}

OptimizerStateLayout::OptimizerStateLayout(const Parameter& parameter, int fsdp_world_size)
    : elements(parameter.elements()),
      floats(round_up(ceil_div(elements, fsdp_world_size), kAlignment / sizeof(float))) {}

uint64_t OptimizerStateLayout::sum_bytes() const {
  return aligned(ceil_div(floats, kElementwiseChunk) * sizeof(float));
}

TrainingInputs::TrainingInputs(const Graph& model, const RuntimeConfig& config) {
  const ModelConfig& model_config = model.config;
  const auto words = [](int64_t count) { return aligned(count * sizeof(float)); };
  for (const LayerState& state : model.states) {
    cache = std::max(cache, aligned(config.pages() * kv_layout(state, config).page_bytes()));
  }
  for (const Rotary& rotary : model_config.rotaries) angles += angle_bytes(rotary, config);
  // A norm's gradient is summed over all the groups in a row, such as heads. There is one attention
  // sink per query head.
  int64_t runs = std::ranges::max(model_config.layers, {}, &LayerConfig::query_heads).query_heads;
  int64_t longest = runs;
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) {
      if (!node.is<node::Norm>()) continue;
      const int64_t length = model.parameters[node.parameters.front()].matrix.columns;
      longest = std::max(longest, length);
      runs = std::max(runs, model.activations[node.output].width / length);
    }
  }
  ones = words(config.chunk_tokens * runs);
  vector = words(longest);
  indices = words(config.chunk_tokens * model_config.routing.top_k);
  targets = words(config.chunk_tokens);
}

void count_training(const Graph& model, MemoryProfile& profile) {
  const RuntimeConfig& config = profile.config;
  const TrainingConfig& training = config.training.value();
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    UnitMemory& memory = profile.units[unit];
    count_trained_weights(model, model.units[unit], training.fsdp_world_size, memory);
    memory.kv = memory.shared_kv_mask = memory.activations = 0;
    if (memory.weights == 0) memory.full_slot = 0;
    if (memory.experts == 0) memory.min_slot = memory.full_slot;
  }
  place_activations(
      profile.tape.emplace(model, training.gradient_checkpointing, training.has_teacher), profile);
  profile.inputs.training = TrainingInputs(model, config).total();
}

}  // namespace shardfit
