#include "plan/memory/memory_profile.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "model/passes/substitute.h"
#include "plan/memory/lifetimes.h"
#include "plan/memory/training.h"
#include "quant/cpu_workspace.h"
#include "quant/gpu_workspace.h"

namespace shardfit {
namespace {

// A linear node is streamed by rows, each with its bias. An embedding fetches the rows of the
// call's tokens. Experts are streamed one at a time, and any other node is streamed whole.
uint64_t min_slot(const Graph& model, const Node& node, const RuntimeConfig& config) {
  uint64_t bytes = 0;
  for (const ParameterId id : node.parameters) {
    const Matrix& matrix = model.parameters[id].matrix;
    if (node.is<node::Embedding>()) {
      bytes += aligned(gathered_rows(matrix, config.chunk_tokens).bytes());
    } else if (node.is<node::Linear>()) {
      bytes += id == node.parameters.front() ? aligned(max_slice_bytes(matrix, 1)) : kAlignment;
    } else {
      bytes += aligned(matrix.bytes());
    }
  }
  return bytes;
}

/// Returns the workspace for dequantizing a weight to floats, one tile at a time.
uint64_t dequantize_workspace(const Matrix& matrix) {
  return gpu::kArrayAlignment +
         std::min(Matrix{Encoding::f32, matrix.rows, matrix.columns}.bytes(), gpu::kTileBytes);
}

uint64_t gradient_workspace(const Graph& model, const Node& node) {
  uint64_t bytes = gpu::kArrayAlignment;
  for (const ParameterId id : node.parameters) {
    const Matrix& matrix = model.parameters[id].matrix;
    if (matrix.encoding != Encoding::f32) bytes = std::max(bytes, dequantize_workspace(matrix));
  }
  return bytes;
}

void check_cache_size(const Graph& model, const RuntimeConfig& config) {
  double bytes = 0;
  for (const LayerState& state : model.states) {
    const int64_t pages = state.recurrent_floats > 0 ? config.batch : config.pages();
    bytes += static_cast<double>(pages) * static_cast<double>(page_bytes(state, config));
  }
  if (bytes <= static_cast<double>(limits::kMemoryBytes)) return;
  fail("a KV cache of {} sequences of {} tokens is above the limit of 8192 TiB", config.batch,
       config.context);
}

/// Gives the layout of a parameter, or that of its substitute.
using LayoutOf = Matrix (*)(const Parameter&);

Matrix own_layout(const Parameter& parameter) {
  return parameter.matrix;
}

MoeShape expert_shape_of(const Graph& model, const Node& node, const RuntimeConfig& config,
                         LayoutOf layout = own_layout) {
  const auto& projections = std::get<node::MoeFfn>(node.kind).projections;
  const auto weight = [&](size_t index) -> const Parameter& {
    return model.parameters[projections[index].weight];
  };
  return {weight(0).count(),
          top_k_of(model, node),
          layout(weight(0)),
          projections.size() == 3 ? layout(weight(1)) : Matrix{},
          layout(weight(projections.size() - 1)),
          std::ranges::any_of(projections, &node::MoeFfn::Projection::quantizes_input),
          config.quantize_activations};
}

// Returns the CPU workspace that a node needs in addition to each thread's own.
uint64_t shared_cpu_workspace(const Graph& model, const Node& node, const RuntimeConfig& config,
                              LayoutOf layout) {
  const int64_t rows = config.max_rows(model.activations[node.output].rows);
  if (node.is<node::MoeFfn>())
    return cpu::moe_workspace_bytes(expert_shape_of(model, node, config, layout), rows);
  if (!node.is<node::Linear>()) return 0;
  return rows * cpu::staged_row_bytes(layout(model.parameters[node.parameters.front()]),
                                      may_quantize_input(model, node, config));
}

void count_weights(const Graph& model, const PlacementUnit& unit, const RuntimeConfig& config,
                   UnitMemory& memory) {
  const auto add = [&](std::span<const Node> nodes, uint64_t& bytes, uint64_t& aligned_bytes) {
    for (const ParameterId id : parameters_of(nodes)) {
      const Parameter& parameter = model.parameters[id];
      if (parameter.requires_grad) continue;
      bytes += parameter.bytes();
      aligned_bytes += parameter.count() * stride_of(parameter);
    }
  };
  add(stored_nodes(unit), memory.weights, memory.aligned_weights);
  add(nodes_after_experts(unit), memory.resident, memory.aligned_resident);
  for (const Node& node : stored_nodes(unit))
    memory.min_slot = std::max(memory.min_slot, min_slot(model, node, config));
  memory.full_slot = unit.is_embedding() ? memory.min_slot : memory.aligned_weights;
  if (unit.is_experts() && !unit.trains_experts) memory.experts = expert_count(model, unit);
  if (config.substitutes == Substitutes::none || unit.is_embedding()) return;
  for (const ParameterId id : parameters_of(stored_nodes(unit))) {
    const Parameter& parameter = model.parameters[id];
    memory.substitute += aligned(stack_bytes(parameter, substitute_matrix(parameter)));
  }
}

uint64_t shared_kv_bit(const Graph& model, int state) {
  if (!model.states[state].is_shared) return 0;
  return uint64_t{1} << std::ranges::count_if(std::span(model.states).first(state),
                                              &LayerState::is_shared);
}

}  // namespace

uint64_t max_slice_bytes(const Matrix& matrix, int64_t rows) {
  const int64_t first = matrix.scaling.block_rows - 1 - matrix.scaling.skipped_rows;
  return matrix.slice({first, first + rows}).bytes();
}

Matrix gathered_rows(const Matrix& embedding, int64_t tokens) {
  Matrix rows = embedding;
  rows.rows = tokens;
  rows.scaling.block_rows = 1;
  rows.scaling.skipped_rows = 0;
  return rows;
}

bool may_quantize_input(const Graph& model, const Node& linear, const RuntimeConfig& config) {
  using enum ModelConfig::FloatInputs;
  const bool is_lm_head = model.activations[linear.output].rows == RowKind::logits;
  return config.quantize_activations && model.config.float_inputs != all &&
         !(is_lm_head && model.config.float_inputs == lm_head);
}

KvLayout kv_layout(const LayerState& state, const RuntimeConfig& config) {
  return {config.kv, state.heads, state.head_dim, state.latent_dim};
}

uint64_t page_bytes(const LayerState& state, const RuntimeConfig& config) {
  return state.recurrent_floats > 0 ? state.recurrent_floats * sizeof(float)
                                    : kv_layout(state, config).page_bytes();
}

int32_t ring_pages(const LayerState& state, const RuntimeConfig& config) {
  if (state.recurrent_floats > 0) return 1;
  if (state.window == 0 || config.training) return 0;
  // The ring has room for new tokens beyond the window, so that prefill need not go token by token.
  // A layer that shares the ring needs the window of the call's first token again.
  const int64_t new_tokens = state.is_shared
                                 ? config.chunk_tokens
                                 : std::clamp<int64_t>(state.window / 4, kPageTokens, 128);
  const int64_t pages = ceil_div(state.window - 1 + new_tokens, kPageTokens);
  return pages < config.pages_per_sequence() ? static_cast<int32_t>(pages) : 0;
}

uint64_t cache_bytes(const LayerState& state, const RuntimeConfig& config) {
  const int64_t ring = ring_pages(state, config);
  return aligned((ring > 0 ? config.batch * ring : config.pages()) * page_bytes(state, config));
}

bool has_snapshot(const LayerState& state, const RuntimeConfig& config, Snapshot kind) {
  return kind == Snapshot::prompt ? config.prompt_snapshots && ring_pages(state, config) > 0
                                  : config.max_draft_tokens > 0 && state.recurrent_floats > 0;
}

uint64_t angle_bytes(const Rotary& rotary, const RuntimeConfig& config) {
  return aligned(config.chunk_tokens * rotary.width() * sizeof(float));
}

MemoryProfile::MemoryProfile(const Graph& model, const RuntimeConfig& settings)
    : config(settings),
      tied(model.tied()),
      has_per_layer_embedding(model.config.per_layer_width > 0 && model.units.size() > 3 &&
                              model.units[1].is_embedding()) {
  check_cache_size(model, config);
  std::vector<uint64_t> activation_bytes;
  activation_bytes.reserve(model.activations.size());
  for (const Activation& activation : model.activations) {
    activation_bytes.push_back(
        aligned(config.max_rows(activation.rows) * activation.width * sizeof(float)));
  }
  activation_offsets = assign_offsets(model, activation_bytes);

  int64_t max_input_width = 0;
  int64_t max_value_dim = 0;
  uint64_t shared_workspace = 0;
  const LayoutOf draft_layout =
      config.substitutes == Substitutes::none ? own_layout : substitute_matrix;
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  units.reserve(model.units.size());
  for (const PlacementUnit& unit : model.units) {
    UnitMemory& memory = units.emplace_back();
    const auto touch = [&](ActivationId activation) {
      memory.activations = std::max(memory.activations,
                                    activation_offsets[activation] + activation_bytes[activation]);
    };
    std::ranges::for_each(carried[units.size() - 1], touch);
    for (const Node& node : unit.nodes) {
      touch(node.output);
      for (const ParameterId id : node.parameters) {
        max_input_width = std::max(max_input_width, model.parameters[id].matrix.columns);
      }
      for (const LayoutOf layout : {own_layout, draft_layout}) {
        shared_workspace =
            std::max(shared_workspace, shared_cpu_workspace(model, node, config, layout));
      }
      if (const std::optional<int> state = node.state()) {
        const uint64_t bytes = cache_bytes(model.states[*state], config);
        memory.kv += bytes;
        for (const Snapshot kind : {Snapshot::prompt, Snapshot::draft})
          memory.snapshots += has_snapshot(model.states[*state], config, kind) ? bytes : 0;
        memory.shared_kv_mask = shared_kv_bit(model, *state);
        max_value_dim = std::max(max_value_dim, model.states[*state].value_dim());
      }
    }
    count_weights(model, unit, config, memory);
    inputs.expert_slots = std::max(inputs.expert_slots, aligned(memory.experts * sizeof(int32_t)));
  }

  inputs.tokens = aligned(config.chunk_tokens * sizeof(TokenRecord));
  inputs.outputs = aligned(config.chunk_tokens * sizeof(int32_t));
  inputs.page_tables = aligned(config.max_pages() * sizeof(int32_t));
  for (const Rotary& rotary : model.config.rotaries) inputs.angles += angle_bytes(rotary, config);
  cpu_workspace = config.threads * cpu::thread_workspace_bytes(config.chunk_tokens, max_input_width,
                                                               max_value_dim, config.context) +
                  aligned(shared_workspace);
  if (!config.training) return;
  cpu_workspace = config.threads * cpu::kPanelFloats * sizeof(float) + aligned(shared_workspace);
  count_training(model, *this);
}

uint64_t full_speed_gpu_workspace(const Graph& model, const RuntimeConfig& config) {
  uint64_t bytes = gpu::sampling_workspace_bytes(std::min(config.context, model.config.vocabulary));
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) {
      const Activation& out = model.activations[node.output];
      const int64_t rows = config.max_rows(out.rows);
      if (config.training) bytes = std::max(bytes, gradient_workspace(model, node));
      if (node.is<node::Linear>()) {
        const Matrix& weights = model.parameters[node.parameters.front()].matrix;
        bytes = std::max(bytes, gpu::matmul_workspace_bytes(
                                    rows, weights, may_quantize_input(model, node, config)));
      } else if (node.is<node::MoeFfn>()) {
        bytes =
            std::max(bytes, gpu::moe_workspace_bytes(expert_shape_of(model, node, config), rows));
      } else if (node.is<node::PerHeadMatmul>() && rows > gpu::kMaxGemvRows) {
        bytes =
            std::max(bytes, dequantize_workspace(model.parameters[node.parameters.front()].matrix));
      } else if (const auto* attention = std::get_if<node::Attention>(&node.kind)) {
        const int64_t head_dim = model.states[attention->state].value_dim();
        bytes = std::max(bytes, gpu::attention_workspace_bytes(rows * out.width / head_dim,
                                                               head_dim, config.context));
      }
    }
  }
  return bytes;
}

void ArenaLayout::add(const MemoryProfile& profile, int unit, const UnitPlacement& unit_placement,
                      int self) {
  const UnitMemory& memory = profile.units[unit];
  const bool is_tied = profile.tied && (unit == 0 || unit == profile.lm_head());
  inputs = profile.inputs.total();
  if (unit_placement.stored_on() == self && (!is_tied || !holds_tied)) {
    weights += memory.weights;
    aligned_weights += memory.aligned_weights;
    holds_tied |= is_tied;
  }
  if (!unit_placement.runs_on(self)) return;

  if (!is_tied || !std::exchange(trains_tied, true)) {
    trained_weights += memory.trained_weights;
    optimizer_state += memory.optimizer_state;
  }
  weights += memory.resident;
  aligned_weights += memory.aligned_resident;
  saved_activations += memory.saved_activations;
  all_gathered = std::max(all_gathered, memory.all_gathered);
  if (unit_placement.stored_on() != self && memory.experts > 0) {
    streamed_experts += memory.experts;
    expert_slots = std::min<int64_t>(ring_slots(), streamed_experts);
    expert_slot = std::max(expert_slot, memory.min_slot);
  } else if (unit_placement.stored_on() != self) {
    const uint64_t piece = std::min(aligned(profile.config.piece_bytes), memory.full_slot);
    slot = std::max({slot, piece, memory.min_slot});
  }
  if (unit_placement.device == self) {
    if (profile.has_substitute(unit, unit_placement)) substitutes += memory.substitute;
    if ((shared_kv_mask & memory.shared_kv_mask) == 0) {
      kv += memory.kv;
      snapshots += memory.snapshots;
    }
    shared_kv_mask |= memory.shared_kv_mask;
  } else {
    streamed_kv = std::max(streamed_kv, memory.kv);
  }
  activations = std::max(activations, memory.activations);
  if (kind == DeviceKind::cpu) workspace = profile.cpu_workspace;
  if (kind == DeviceKind::cuda) workspace = aligned(profile.config.gpu_workspace);
}

void ArenaLayout::grow_expert_cache(uint64_t bytes) {
  if (streamed_experts == 0) return;
  expert_slots = std::clamp<uint64_t>(bytes / expert_slot, expert_slots, streamed_experts);
}

}  // namespace shardfit
