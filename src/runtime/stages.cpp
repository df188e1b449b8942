#include "runtime/stages.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/overloaded.h"
#include "plan/memory/lifetimes.h"
#include "runtime/expert_stream.h"
#include "runtime/simple_ops.h"

namespace shardfit {
namespace {

class Lowering {
 public:
  Lowering(const Graph& model, const Placement& placement, Phase phase,
           const MemoryProfile& footprint, const std::vector<Arena>& arenas,
           const WeightFiles& files)
      : model_(model),
        placement_(placement),
        phase_(phase),
        footprint_(footprint),
        arenas_(arenas),
        files_(files),
        last_uses_(last_uses(model)),
        carried_(live_in_activations(model)),
        next_slots_(arenas.size()) {}

  std::vector<Stage> run(const std::set<ActivationId>& tapped) {
    for (size_t unit = 0; unit < model_.units.size(); ++unit) {
      enter(unit);
      for (const Node& step : model_.units[unit].nodes) {
        const RowKind rows = model_.activations[step.output].rows;
        if (rows != open_.rows) close();
        open_.rows = rows;
        add(step);
        discard_inputs(step);
        if (tapped.contains(step.output)) {
          open_.tapped = {step.output, operand(step.output)};
          close();
        }
      }
    }
    close();
    return std::move(stages_);
  }

 private:
  const Arena& arena() const { return arenas_[open_.device]; }
  uint64_t slot_bytes() const { return arena().slots.front().bytes; }
  Operand operand(ActivationId value) const {
    return operand_of(value, model_, footprint_, arena());
  }

  void enter(size_t unit) {
    unit_ = static_cast<int>(unit);
    home_ = placement_.units[unit];
    const int source = open_.device;
    const int runner = home_.device_for(phase_);
    const int store = model_.units[unit].is_experts() ? runner : home_.stored_on();
    if (runner != source || store != open_.store) close();
    open_.device = runner;
    open_.store = store;
    streamed_ = store != runner;
    if (runner == source) return;
    const PlacementUnit& entered = model_.units[unit];
    for (const ActivationId value : carried_[unit]) {
      const bool is_choices = entered.is_experts() && value == entered.nodes.front().inputs[1];
      stages_.push_back({.device = runner,
                         .rows = model_.activations[value].rows,
                         .transfer = Stage::Transfer{
                             source, operand_of(value, model_, footprint_, arenas_[source]),
                             operand(value), is_choices ? expert_count(model_, entered) : 0}});
    }
  }

  void close() {
    if (open_.ops.empty() && !open_.exchange && !open_.tapped) return;
    if (!open_.reads.empty()) {
      open_.ops.emplace_back(op::Discard{arena().slots[open_.slot]});
      next_slots_[open_.device] = (open_.slot + 1) % static_cast<int>(arena().slots.size());
    }
    stages_.push_back(std::exchange(open_, Stage{open_.device, open_.rows, open_.store}));
    slot_used_ = 0;
  }

  // Ends the segment unless its ring slot still has room for `bytes`.
  void make_room(uint64_t bytes) {
    if (streamed_ && slot_used_ + bytes > slot_bytes()) close();
  }

  void make_room_for(const Node& step) {
    uint64_t bytes = 0;
    for (const ParameterId id : step.parameters) bytes += stride_of(model_.parameters[id]);
    make_room(bytes);
  }

  Region take_from_slot(uint64_t bytes) {
    open_.slot = next_slots_[open_.device];
    const Region to = arena().slots[open_.slot].part(slot_used_, bytes);
    slot_used_ += aligned(bytes);
    return to;
  }

  StoredRange source_of(ParameterId id, Plane plane, Range bytes) const {
    const StoredRange whole = home_.streamed
                                  ? files_.find(id, plane)
                                  : StoredRange{0, arenas_[open_.store].weights.at(id).offset +
                                                       model_.parameters[id].matrix.offset(plane)};
    return {whole.shard, whole.offset + bytes.begin, static_cast<uint64_t>(bytes.size())};
  }

  // Also makes room for the node's weights, so that the cache and the weights share a segment.
  Region cache_of(const Node& step) {
    make_room_for(step);
    const int index = step.state().value();
    const LayerState& state = model_.states[index];
    const uint64_t page = page_bytes(state, placement_.config);
    Region own = arenas_[home_.device].caches.at(index);
    if (state.recurrent_floats > 0) own.bytes = placement_.config.batch * page;
    if (home_.device == open_.device) return own;
    if (open_.cache_loan) close();
    open_.cache_loan = {own, arena().borrowed_cache.part(0, own.bytes), page,
                        ring_pages(state, placement_.config)};
    return open_.cache_loan->borrowed;
  }

  // Binds a parameter. `part` selects rows of a matrix or elements of a vector, and applies only to
  // streamed weights.
  Weight weight(ParameterId id, std::optional<Range> part = std::nullopt) {
    const Parameter& parameter = model_.parameters[id];
    const Matrix& whole = parameter.matrix;
    if (!streamed_) return {arena().weights.at(id), whole};
    const bool cuts_vector = part && parameter.dimensions.size() == 1;
    const Range rows = part && !cuts_vector ? *part : Range{0, whole.rows};
    Matrix matrix = whole.slice(rows);
    if (cuts_vector) matrix.columns = part->size();
    const Region to = take_from_slot(matrix.bytes());
    for (const Plane plane : kPlanes) {
      if (matrix.bytes(plane) == 0) continue;
      const auto each = static_cast<int64_t>(whole.element_bytes());
      const Range bytes =
          cuts_vector ? Range{part->begin * each, part->end * each} : whole.extent(plane, rows);
      open_.reads.push_back(
          {source_of(id, plane, bytes), to.part(matrix.offset(plane), bytes.size())});
    }
    return {to, matrix};
  }

  std::optional<Weight> weight_if_any(const Node& step, size_t index) {
    if (index >= step.parameters.size()) return std::nullopt;
    return weight(step.parameters[index]);
  }

  void add(const Node& step) {
    const auto in = [&](size_t index) { return operand(step.inputs[index]); };
    const Operand out = operand(step.output);
    const auto emit = [&](const Op& operation) { open_.ops.push_back(operation); };
    std::visit(
        Overloaded{[&](const node::Embedding& embed) { add_embed(step, embed); },
                   [&](const node::Linear& linear) { add_linear(step, linear.epilogue); },
                   [&](const node::Attention& attention) { add_attention(step, attention); },
                   [&](const node::MoeFfn& experts) { add_experts(step, experts); },
                   [&](const node::CausalConv1d& /*convolution*/) {
                     const Region history = cache_of(step);
                     emit(op::CausalConv1d{in(0), weight(step.parameters[0]), history, out});
                   },
                   [&](const node::GatedDeltaNet& delta) {
                     const Region states = cache_of(step);
                     emit(op::GatedDeltaNet{in(0), in(1), in(2), in(3), in(4),
                                            weight(step.parameters[0]), weight(step.parameters[1]),
                                            delta.heads, states, out});
                   },
                   [&](const node::Norm& norm) {
                     make_room_for(step);
                     emit(op::Norm{in(0), weight(step.parameters[0]), norm.params, out,
                                   weight_if_any(step, 1)});
                   },
                   [&](const node::FakeQuant& round) {
                     make_room_for(step);
                     emit(op::FakeQuant{in(0), round.params, weight_if_any(step, 0),
                                        weight_if_any(step, 1), out});
                   },
                   [&](const node::GatherRows& /*select*/) {
                     emit(op::GatherRows{in(0), out});
                   },
                   [&](const node::Copy& copy) {
                     emit(op::CopyColumns{step.inputs.empty() ? Operand{.rows = out.rows} : in(0),
                                          copy.columns, copy.first_column, out});
                   },
                   [&](const node::AllReduce& /*sum*/) {
                     exchange({in(0), out});
                   },
                   [&](const node::Send& send) {
                     exchange({in(0), std::nullopt, send.to});
                   },
                   [&](const node::Receive& receive) {
                     exchange({std::nullopt, out, receive.from});
                   },
                   [&](const auto& /*simple*/) {
                     make_room_for(step);
                     const Operands operands{in(0), in(step.inputs.size() - 1), out,
                                             weight_if_any(step, 0)};
                     std::ranges::for_each(
                         simple_ops(step.kind, operands, model_.config, arena().angles), emit);
                   }},
        step.kind);
  }

  void exchange(const Stage::Exchange& what) {
    open_.exchange = what;
    close();
  }

  void add_embed(const Node& step, const node::Embedding& kind) {
    op::Embedding embed{.gathered = streamed_,
                        .out = operand(step.output),
                        .by_position = kind.by_position,
                        .scale = kind.scale,
                        .local_rows = kind.local_rows};
    if (streamed_) close();  // A segment that gathers reads nothing else.
    embed.weight = streamed_ ? gather(step.parameters[0]) : weight(step.parameters[0]);
    if (streamed_) open_.gathers = kind.by_position ? &TokenRecord::position : &TokenRecord::id;
    open_.held = kind.local_rows;
    open_.ops.emplace_back(embed);
  }

  Weight gather(ParameterId id) {
    const Matrix& table = model_.parameters[id].matrix;
    const Matrix rows = gathered_rows(table, placement_.config.chunk_tokens);
    const Region gathered = take_from_slot(rows.bytes());
    for (const Plane plane : kPlanes) {
      if (rows.bytes(plane) == 0) continue;
      open_.reads.push_back({source_of(id, plane, table.extent(plane, {0, 1})),
                             gathered.part(rows.offset(plane), rows.bytes(plane)),
                             plane == Plane::codes        ? 1
                             : plane < Plane::permutation ? table.scaling.block_rows
                                                          : 0,
                             plane == Plane::codes ? 0 : table.scaling.skipped_rows});
    }
    slot_used_ = slot_bytes();
    return {gathered, rows};
  }

  void add_attention(const Node& step, const node::Attention& kind) {
    const LayerState& state = model_.states[kind.state];
    const KvLayout layout = kv_layout(state, placement_.config);
    const int32_t ring = ring_pages(state, placement_.config);
    const Region cache = cache_of(step);
    open_.ops.emplace_back(op::Attention{operand(step.inputs[0]), operand(step.inputs[1]),
                                         operand(step.inputs.back()), cache, layout, state.window,
                                         kind.scale, operand(step.output), ring, kind.soft_cap,
                                         weight_if_any(step, 0)});
  }

  void add_experts(const Node& step, const node::MoeFfn& kind) {
    const bool cached = home_.stored_on() != open_.device;
    const auto stack = [&](ParameterId id) -> StackedWeight {
      const Parameter& parameter = model_.parameters[id];
      if (!cached) return {arena().weights.at(id), parameter.matrix, stride_of(parameter)};
      const Region& cache = arena().expert_cache;
      const uint64_t stride = arena().expert_slot_bytes;
      return {cache.part(offset_in_slot(model_, step, id),
                         cache.bytes - stride + parameter.matrix.bytes()),
              parameter.matrix, stride};
    };
    const auto projection = [&](const node::MoeFfn::Projection& given) {
      op::MoeFfn::Projection bound{stack(given.weight)};
      if (given.bias) bound.bias = stack(*given.bias);
      if (const auto& rule = model_.parameters[given.weight].input_quant;
          rule && given.quantizes_input) {
        bound.input_quant = rule->format.quantization;
        if (!rule->parameters.empty()) bound.scale = stack(rule->parameters[0]);
        if (rule->parameters.size() > 1) bound.zero_point = stack(rule->parameters[1]);
      }
      return bound;
    };
    op::MoeFfn experts{.in = operand(step.inputs[0]),
                       .routed = operand(step.inputs[1]),
                       .num_experts = expert_count(model_, model_.units[unit_]),
                       .gate = projection(kind.projections.front()),
                       .down = projection(kind.projections.back()),
                       .gating = kind.gating,
                       .out = operand(step.output),
                       .quantize_activations = placement_.config.quantize_activations};
    if (kind.projections.size() == 3) experts.up = projection(kind.projections[1]);
    if (cached) {
      close();
      experts.slots = arena().expert_slots.part(0, experts.num_experts * sizeof(int32_t));
      open_.experts = {unit_, experts.routed};
    }
    open_.ops.emplace_back(experts);
    if (cached) close();
  }

  void add_linear(const Node& step, Epilogue epilogue) {
    const Matrix& matrix = model_.parameters[step.parameters[0]].matrix;
    const bool biased = step.parameters.size() > 1;
    const uint64_t bias_bytes =
        biased ? model_.parameters[step.parameters[1]].matrix.element_bytes() : 0;
    const auto bytes_of = [&](Range rows) {
      return aligned(matrix.slice(rows).bytes()) + aligned(rows.size() * bias_bytes);
    };
    int64_t piece_rows = matrix.rows;
    if (streamed_ && bytes_of({0, piece_rows}) > slot_bytes()) {
      constexpr int64_t kWholeTiles = 64;
      piece_rows = std::min(piece_rows, static_cast<int64_t>(slot_bytes() / matrix.row_bytes()));
      while (aligned(max_slice_bytes(matrix, piece_rows)) + aligned(piece_rows * bias_bytes) >
             slot_bytes()) {
        --piece_rows;
      }
      if (piece_rows > kWholeTiles) piece_rows -= piece_rows % kWholeTiles;
    }

    for (int64_t first = 0; first < matrix.rows; first += piece_rows) {
      const Range rows{first, std::min(first + piece_rows, matrix.rows)};
      make_room(bytes_of(rows));
      op::Linear linear{.in = operand(step.inputs[0]),
                        .weight = weight(step.parameters[0], rows),
                        .first_column = first,
                        .epilogue = epilogue,
                        .out = operand(step.output),
                        .quantize_activations = placement_.config.quantize_activations};
      if (biased) linear.bias = weight(step.parameters[1], rows);
      if (epilogue != Epilogue::none) linear.other = operand(step.inputs[1]);
      open_.ops.emplace_back(linear);
    }
  }

  void discard_inputs(const Node& step) {
    for (const ActivationId input : step.inputs) {
      if (last_uses_[input] == &step) open_.ops.emplace_back(op::Discard{operand(input).region});
    }
  }

  const Graph& model_;
  const Placement& placement_;
  Phase phase_;
  const MemoryProfile& footprint_;
  const std::vector<Arena>& arenas_;
  const WeightFiles& files_;
  std::vector<const Node*> last_uses_;
  std::vector<std::vector<ActivationId>> carried_;
  std::vector<int> next_slots_;

  std::vector<Stage> stages_;
  Stage open_;
  int unit_ = 0;
  UnitPlacement home_;
  bool streamed_ = false;  // The current unit's weights pass through the ring buffer.
  uint64_t slot_used_ = 0;
};

}  // namespace

std::vector<Stage> lower(const Graph& model, const Placement& placement, Phase phase,
                         const MemoryProfile& footprint, const std::vector<Arena>& arenas,
                         const WeightFiles& files, const std::set<ActivationId>& tapped) {
  return Lowering(model, placement, phase, footprint, arenas, files).run(tapped);
}

Operand operand_of(ActivationId value, const Graph& model, const MemoryProfile& footprint,
                   const Arena& arena) {
  const Activation& shape = model.activations[value];
  const uint64_t bytes = footprint.config.max_rows(shape.rows) * shape.width * sizeof(float);
  return {arena.activations.part(footprint.activation_offsets[value], bytes), shape.rows,
          shape.width};
}

}  // namespace shardfit
