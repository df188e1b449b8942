#include "plan/footprint.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "plan/lifetimes.h"
#include "plan/training.h"
#include "quant/cpu_workspace.h"
#include "quant/gpu_workspace.h"

namespace shardfit {
namespace {

// A linear node is streamed by rows, each with its bias. An embedding fetches the rows of the
// call's tokens. Experts are streamed one at a time, and any other node is streamed whole.
uint64_t least_slot(const Graph& model, const Node& step, const Sizing& sizing) {
  uint64_t bytes = 0;
  for (const ParameterId id : step.parameters) {
    const Matrix& matrix = model.parameters[id].matrix;
    if (std::holds_alternative<node::Embedding>(step.kind)) {
      bytes += aligned(gathered_rows(matrix, sizing.chunk_tokens).bytes());
    } else if (std::holds_alternative<node::Linear>(step.kind)) {
      bytes += id == step.parameters.front() ? aligned(most_bytes(matrix, 1)) : kAlignment;
    } else {
      bytes += aligned(matrix.bytes());
    }
  }
  return bytes;
}

/// Returns the workspace for dequantizing a weight to floats, one tile at a time.
uint64_t decoding_workspace(const Matrix& matrix) {
  return gpu::kArrayAlignment +
         std::min(Matrix{Encoding::f32, matrix.rows, matrix.columns}.bytes(), gpu::kTileBytes);
}

uint64_t gradient_workspace(const Graph& model, const Node& step) {
  uint64_t bytes = gpu::kArrayAlignment;
  for (const ParameterId id : step.parameters) {
    const Matrix& matrix = model.parameters[id].matrix;
    if (matrix.encoding != Encoding::f32) bytes = std::max(bytes, decoding_workspace(matrix));
  }
  return bytes;
}

void check_cache_size(const Graph& model, const Sizing& sizing) {
  double bytes = 0;
  for (const LayerState& state : model.states) {
    const int64_t pages = state.recurrent_floats > 0 ? sizing.batch : sizing.pages();
    bytes += static_cast<double>(pages) * static_cast<double>(page_bytes(state, sizing));
  }
  if (bytes <= static_cast<double>(limits::kMemoryBytes)) return;
  fail("a cache of {} sequences of {} tokens is above the limit of 8192 TiB", sizing.batch,
       sizing.context);
}

MoeShape shape_of(const Graph& model, const Node& step, const Sizing& sizing) {
  const auto& projections = std::get<node::MoeFfn>(step.kind).projections;
  const auto weight = [&](size_t index) -> const Parameter& {
    return model.parameters[projections[index].weight];
  };
  return {weight(0).count(),
          chosen_experts(model, step),
          weight(0).matrix,
          projections.size() == 3 ? weight(1).matrix : Matrix{},
          weight(projections.size() - 1).matrix,
          std::ranges::any_of(projections, &node::MoeFfn::Projection::quantizes_input),
          sizing.may_round};
}

// Returns the CPU workspace that a node needs in addition to each thread's own.
uint64_t shared_cpu_workspace(const Graph& model, const Node& step, const Sizing& sizing) {
  const int64_t rows = sizing.most_rows(model.activations[step.output].rows);
  if (std::holds_alternative<node::MoeFfn>(step.kind)) {
    return cpu::moe_workspace_bytes(shape_of(model, step, sizing), rows);
  }
  if (!std::holds_alternative<node::Linear>(step.kind)) return 0;
  return rows *
         cpu::staged_row_bytes(model.parameters[step.parameters.front()].matrix, sizing.may_round);
}

void count_weights(const Graph& model, const PlacementUnit& unit, const Sizing& sizing,
                   UnitNeeds& needs) {
  for (const ParameterId id : parameters_of(stored_nodes(unit))) {
    const Parameter& parameter = model.parameters[id];
    needs.weights += parameter.bytes();
    needs.aligned_weights += parameter.count() * stride_of(parameter);
  }
  for (const ParameterId id : parameters_of(nodes_after_experts(unit))) {
    needs.resident += model.parameters[id].bytes();
    needs.aligned_resident += stride_of(model.parameters[id]);
  }
  for (const Node& step : stored_nodes(unit))
    needs.least_slot = std::max(needs.least_slot, least_slot(model, step, sizing));
  needs.useful_slot = unit.is_embedding() ? needs.least_slot : needs.aligned_weights;
  if (unit.is_experts()) needs.experts = expert_count(model, unit);
}

uint64_t bit_of_shared(const Graph& model, int state) {
  if (!model.states[state].is_shared) return 0;
  return uint64_t{1} << std::ranges::count_if(std::span(model.states).first(state),
                                              &LayerState::is_shared);
}

}  // namespace

uint64_t most_bytes(const Matrix& matrix, int64_t rows) {
  const int64_t first = matrix.scaling.block_rows - 1 - matrix.scaling.skipped_rows;
  return matrix.slice({first, first + rows}).bytes();
}

Matrix gathered_rows(const Matrix& table, int64_t tokens) {
  Matrix rows = table;
  rows.rows = tokens;
  rows.scaling.block_rows = 1;
  rows.scaling.skipped_rows = 0;
  return rows;
}

KvLayout kv_layout(const LayerState& state, const Sizing& sizing) {
  return {sizing.kv, state.heads, state.head_dim, state.latent_dim};
}

uint64_t page_bytes(const LayerState& state, const Sizing& sizing) {
  return state.recurrent_floats > 0 ? state.recurrent_floats * sizeof(float)
                                    : kv_layout(state, sizing).page_bytes();
}

int32_t ring_pages(const LayerState& state, const Sizing& sizing) {
  if (state.recurrent_floats > 0) return 1;
  if (state.window == 0) return 0;
  // The ring has room for new tokens beyond the window, so that prefill need not go token by token.
  // A layer that shares the ring needs the window of the call's first token again.
  const int64_t new_tokens = state.is_shared
                                 ? sizing.chunk_tokens
                                 : std::clamp<int64_t>(state.window / 4, kPageTokens, 128);
  const int64_t pages = ceil_div(state.window - 1 + new_tokens, kPageTokens);
  return pages < sizing.pages_per_sequence() ? static_cast<int32_t>(pages) : 0;
}

uint64_t cache_bytes(const LayerState& state, const Sizing& sizing) {
  const int64_t ring = ring_pages(state, sizing);
  return aligned((ring > 0 ? sizing.batch * ring : sizing.pages()) * page_bytes(state, sizing));
}

uint64_t angle_bytes(const Rotary& rotary, const Sizing& sizing) {
  return aligned(sizing.chunk_tokens * rotary.width() * sizeof(float));
}

Footprint::Footprint(const Graph& model, const Sizing& settings)
    : sizing(settings),
      tied(model.tied()),
      has_second_table(model.config.per_layer_width > 0 && model.units.size() > 3 &&
                       model.units[1].is_embedding()) {
  check_cache_size(model, sizing);
  std::vector<uint64_t> value_bytes;
  value_bytes.reserve(model.activations.size());
  for (const Activation& value : model.activations) {
    value_bytes.push_back(aligned(sizing.most_rows(value.rows) * value.width * sizeof(float)));
  }
  value_offsets = assign_offsets(model, value_bytes);

  int64_t widest_input = 0;
  int64_t widest_value = 0;
  uint64_t shared_workspace = 0;
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  units.reserve(model.units.size());
  for (const PlacementUnit& unit : model.units) {
    UnitNeeds& needs = units.emplace_back();
    const auto touch = [&](ActivationId value) {
      needs.activations = std::max(needs.activations, value_offsets[value] + value_bytes[value]);
    };
    std::ranges::for_each(carried[units.size() - 1], touch);
    for (const Node& step : unit.nodes) {
      touch(step.output);
      for (const ParameterId id : step.parameters) {
        widest_input = std::max(widest_input, model.parameters[id].matrix.columns);
      }
      shared_workspace = std::max(shared_workspace, shared_cpu_workspace(model, step, sizing));
      if (const std::optional<int> state = step.state()) {
        needs.kv += cache_bytes(model.states[*state], sizing);
        needs.shared_cache = bit_of_shared(model, *state);
        widest_value = std::max(widest_value, model.states[*state].value_dim());
      }
    }
    count_weights(model, unit, sizing, needs);
    inputs.expert_slots = std::max(inputs.expert_slots, aligned(needs.experts * sizeof(int32_t)));
  }

  inputs.tokens = aligned(sizing.chunk_tokens * sizeof(TokenRecord));
  inputs.outputs = aligned(sizing.chunk_tokens * sizeof(int32_t));
  inputs.page_tables = aligned(sizing.pages() * sizeof(int32_t));
  for (const Rotary& rotary : model.config.rotaries) inputs.angles += angle_bytes(rotary, sizing);
  cpu_workspace = sizing.threads * cpu::thread_workspace_bytes(sizing.chunk_tokens, widest_input,
                                                               widest_value, sizing.context) +
                  aligned(shared_workspace);
  if (!sizing.training) return;
  cpu_workspace = sizing.threads * cpu::kPanelFloats * sizeof(float) + aligned(shared_workspace);
  count_training(model, *this);
}

uint64_t useful_gpu_workspace(const Graph& model, const Sizing& sizing) {
  uint64_t bytes = gpu::sampling_workspace_bytes(std::min(sizing.context, model.config.vocabulary));
  for (const PlacementUnit& unit : model.units) {
    for (const Node& step : unit.nodes) {
      const Activation& out = model.activations[step.output];
      const int64_t rows = sizing.most_rows(out.rows);
      if (sizing.training) bytes = std::max(bytes, gradient_workspace(model, step));
      if (std::holds_alternative<node::Linear>(step.kind)) {
        const Matrix& weights = model.parameters[step.parameters.front()].matrix;
        bytes = std::max(bytes, gpu::matmul_workspace_bytes(rows, weights, sizing.may_round));
      } else if (std::holds_alternative<node::MoeFfn>(step.kind)) {
        bytes = std::max(bytes, gpu::moe_workspace_bytes(shape_of(model, step, sizing), rows));
      } else if (step.is<node::PerHeadMatmul>() && rows > gpu::kMaxGemvRows) {
        bytes =
            std::max(bytes, decoding_workspace(model.parameters[step.parameters.front()].matrix));
      } else if (const auto* attention = std::get_if<node::Attention>(&step.kind)) {
        const int64_t head_dim = model.states[attention->state].value_dim();
        bytes = std::max(bytes, gpu::attention_workspace_bytes(rows * out.width / head_dim,
                                                               head_dim, sizing.context));
      }
    }
  }
  return bytes;
}

void DeviceUse::add(const Footprint& footprint, int unit, const Home& home, int self) {
  const UnitNeeds& needs = footprint.units[unit];
  const bool is_tied = footprint.tied && (unit == 0 || unit == footprint.head());
  inputs = footprint.inputs.total();
  if (home.store() == self && (!is_tied || !holds_tied)) {
    weights += needs.weights;
    aligned_weights += needs.aligned_weights;
    holds_tied |= is_tied;
  }
  if (!home.runs_on(self)) return;

  if (!is_tied || !std::exchange(trains_tied, true)) {
    trained_weights += needs.trained_weights;
    learned += needs.learned;
  }
  weights += needs.resident;
  aligned_weights += needs.aligned_resident;
  kept += needs.kept;
  gathered = std::max(gathered, needs.gathered);
  if (home.store() != self && needs.experts > 0) {
    streamed_experts += needs.experts;
    expert_slots = std::min<int64_t>(ring_slots(), streamed_experts);
    expert_slot = std::max(expert_slot, needs.least_slot);
  } else if (home.store() != self) {
    const uint64_t piece = std::min(aligned(footprint.sizing.piece_bytes), needs.useful_slot);
    slot = std::max({slot, piece, needs.least_slot});
  }
  if (home.device == self) {
    if ((shared_caches & needs.shared_cache) == 0) kv += needs.kv;
    shared_caches |= needs.shared_cache;
  } else {
    borrowed_kv = std::max(borrowed_kv, needs.kv);
  }
  activations = std::max(activations, needs.activations);
  if (kind == DeviceKind::cpu) workspace = footprint.cpu_workspace;
  if (kind == DeviceKind::cuda) workspace = aligned(footprint.sizing.gpu_workspace);
}

void DeviceUse::grow_expert_cache(uint64_t bytes) {
  if (streamed_experts == 0) return;
  expert_slots = std::clamp<uint64_t>(bytes / expert_slot, expert_slots, streamed_experts);
}

}  // namespace shardfit
