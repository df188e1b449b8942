#include "plan/footprint.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "encoding/cpu_workspace.h"
#include "encoding/gpu_workspace.h"
#include "plan/lifetimes.h"

namespace shardfit {
namespace {

// A linear step is streamed by rows, each with its bias; an embedding by the rows of the call's
// tokens; any other step whole.
uint64_t least_slot(const Description& model, const Step& step, const Sizing& sizing) {
  uint64_t bytes = 0;
  for (const ParameterId id : step.parameters) {
    const Matrix& matrix = model.parameters[id].matrix;
    if (std::holds_alternative<step::Embed>(step.kind)) {
      bytes += aligned(gathered_rows(matrix, sizing.chunk_tokens).bytes());
    } else if (std::holds_alternative<step::Linear>(step.kind)) {
      bytes += id == step.parameters.front() ? aligned(most_bytes(matrix, 1)) : kAlignment;
    } else {
      bytes += aligned(matrix.bytes());
    }
  }
  return bytes;
}

void check_cache_size(const Description& model, const Sizing& sizing) {
  uint64_t page_bytes = 0;
  for (const KvState& state : model.states) page_bytes += kv_layout(state, sizing).page_bytes();
  if (page_bytes <= limits::kMemoryBytes / sizing.pages()) return;
  fail("a cache of {} sequences of {} tokens is above the limit of 8192 TiB", sizing.batch,
       sizing.context);
}

}  // namespace

uint64_t most_bytes(const Matrix& matrix, int64_t rows) {
  const int64_t first = matrix.scaling.block_rows - 1;
  return matrix.slice({first, first + rows}).bytes();
}

Matrix gathered_rows(const Matrix& table, int64_t tokens) {
  Matrix rows = table;
  rows.rows = tokens;
  rows.scaling.block_rows = 1;
  return rows;
}

KvLayout kv_layout(const KvState& state, const Sizing& sizing) {
  return {sizing.kv, state.heads, state.head_dim};
}

Footprint::Footprint(const Description& model, const Sizing& settings)
    : sizing(settings), tied(model.tied()) {
  check_cache_size(model, sizing);
  std::vector<uint64_t> value_bytes;
  value_bytes.reserve(model.values.size());
  for (const Value& value : model.values) {
    value_bytes.push_back(aligned(sizing.most_rows(value.rows) * value.width * sizeof(float)));
  }
  value_offsets = assign_offsets(model, value_bytes);

  int64_t widest_input = 0;
  uint64_t staged_inputs = 0;
  for (const Unit& unit : model.units) {
    UnitNeeds& needs = units.emplace_back();
    const auto touch = [&](ValueId value) {
      needs.activations = std::max(needs.activations, value_offsets[value] + value_bytes[value]);
    };
    for (const Step& step : unit.steps) {
      std::ranges::for_each(step.inputs, touch);
      touch(step.output);
      for (const ParameterId id : step.parameters) {
        const Matrix& matrix = model.parameters[id].matrix;
        needs.weights += matrix.bytes();
        needs.aligned_weights += aligned(matrix.bytes());
        widest_input = std::max(widest_input, matrix.columns);
      }
      if (std::holds_alternative<step::Linear>(step.kind)) {
        const Matrix& matrix = model.parameters[step.parameters.front()].matrix;
        staged_inputs =
            std::max(staged_inputs, sizing.most_rows(model.values[step.output].rows) *
                                        cpu::staged_row_bytes(matrix, sizing.may_round));
      }
      needs.least_slot = std::max(needs.least_slot, least_slot(model, step, sizing));
      if (const auto* attention = std::get_if<step::Attention>(&step.kind)) {
        needs.kv += sizing.pages() * kv_layout(model.states[attention->state], sizing).page_bytes();
      }
    }
    needs.useful_slot = needs.aligned_weights;
  }
  units.front().useful_slot = units.front().least_slot;

  inputs = {.tokens = aligned(sizing.chunk_tokens * sizeof(TokenRecord)),
            .outputs = aligned(sizing.chunk_tokens * sizeof(int32_t)),
            .angles = aligned(sizing.chunk_tokens * model.spec.head_dim * sizeof(float)),
            .page_tables = aligned(sizing.pages() * sizeof(int32_t))};
  cpu_workspace =
      sizing.threads * cpu::thread_workspace_bytes(sizing.chunk_tokens, widest_input,
                                                   model.spec.head_dim, sizing.context) +
      aligned(staged_inputs);
}

uint64_t useful_gpu_workspace(const Description& model, const Sizing& sizing) {
  uint64_t bytes = gpu::sampling_workspace_bytes(std::min(sizing.context, model.spec.vocabulary));
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      const Value& out = model.values[step.output];
      const int64_t rows = sizing.most_rows(out.rows);
      if (std::holds_alternative<step::Linear>(step.kind)) {
        const Matrix& weights = model.parameters[step.parameters.front()].matrix;
        bytes = std::max(bytes, gpu::product_workspace_bytes(rows, weights, sizing.may_round));
      } else if (const auto* attention = std::get_if<step::Attention>(&step.kind)) {
        const int64_t head_dim = model.states[attention->state].head_dim;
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

  if (home.store() != self) {
    const uint64_t piece = std::min(aligned(footprint.sizing.piece_bytes), needs.useful_slot);
    slot = std::max({slot, piece, needs.least_slot});
  }
  if (home.device == self) {
    kv += needs.kv;
  } else {
    borrowed_kv = std::max(borrowed_kv, needs.kv);
  }
  activations = std::max(activations, needs.activations);
  if (kind == DeviceKind::cpu) workspace = footprint.cpu_workspace;
  if (kind == DeviceKind::cuda) workspace = aligned(footprint.sizing.gpu_workspace);
}

}  // namespace shardfit
