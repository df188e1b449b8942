#include "runtime/lowering.h"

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
           const MemoryProfile& profile, const std::vector<Arena>& arenas, const WeightFiles& files)
      : model_(model),
        placement_(placement),
        phase_(phase),
        profile_(profile),
        arenas_(arenas),
        files_(files),
        last_uses_(last_uses(model)),
        live_activations_(live_in_activations(model)),
        next_slots_(arenas.size()) {}

  std::vector<Segment> run(const std::set<ActivationId>& tapped) {
    for (size_t unit = 0; unit < model_.units.size(); ++unit) {
      begin_unit(unit);
      for (const Node& node : model_.units[unit].nodes) {
        const RowKind rows = model_.activations[node.output].rows;
        if (rows != current_.rows) end_segment();
        current_.rows = rows;
        lower_node(node);
        discard_inputs(node);
        if (tapped.contains(node.output)) {
          current_.tapped = {node.output, operand(node.output)};
          end_segment();
        }
      }
    }
    end_segment();
    return std::move(segments_);
  }

 private:
  const Arena& arena() const { return arenas_[current_.device]; }
  uint64_t slot_bytes() const { return arena().stream_slots.front().bytes; }
  Operand operand(ActivationId activation) const {
    return operand_of(activation, model_, profile_, arena());
  }

  void begin_unit(size_t unit) {
    unit_ = static_cast<int>(unit);
    unit_placement_ = placement_.units[unit];
    const int source = current_.device;
    const int compute_device = unit_placement_.device_for(phase_);
    const int storage_device =
        model_.units[unit].is_experts() ? compute_device : unit_placement_.stored_on();
    if (compute_device != source || storage_device != current_.storage_device) end_segment();
    current_.device = compute_device;
    current_.storage_device = storage_device;
    streamed_ = storage_device != compute_device;
    if (compute_device == source) return;
    const PlacementUnit& entered = model_.units[unit];
    for (const ActivationId activation : live_activations_[unit]) {
      const bool is_routing = entered.is_experts() && activation == entered.nodes.front().inputs[1];
      segments_.push_back(
          {.device = compute_device,
           .rows = model_.activations[activation].rows,
           .transfer = Segment::Transfer{
               source, operand_of(activation, model_, profile_, arenas_[source]),
               operand(activation), is_routing ? expert_count(model_, entered) : 0}});
    }
  }

  void end_segment() {
    if (current_.ops.empty() && !current_.communication && !current_.tapped) return;
    if (!current_.reads.empty()) {
      current_.ops.emplace_back(op::Discard{arena().stream_slots[current_.stream_slot]});
      next_slots_[current_.device] =
          (current_.stream_slot + 1) % static_cast<int>(arena().stream_slots.size());
    }
    segments_.push_back(
        std::exchange(current_, Segment{current_.device, current_.rows, current_.storage_device}));
    slot_used_ = 0;
  }

  // Ends the segment unless its ring slot still has room for `bytes`.
  void make_room(uint64_t bytes) {
    if (streamed_ && slot_used_ + bytes > slot_bytes()) end_segment();
  }

  void make_room_for(const Node& node) {
    uint64_t bytes = 0;
    for (const ParameterId id : node.parameters) bytes += stride_of(model_.parameters[id]);
    make_room(bytes);
  }

  Region take_from_slot(uint64_t bytes) {
    current_.stream_slot = next_slots_[current_.device];
    const Region to = arena().stream_slots[current_.stream_slot].part(slot_used_, bytes);
    slot_used_ += aligned(bytes);
    return to;
  }

  StoredRange source_of(ParameterId id, Plane plane, Range bytes) const {
    const StoredRange whole =
        unit_placement_.streamed
            ? files_.find(id, plane)
            : StoredRange{0, arenas_[current_.storage_device].weights.at(id).offset +
                                 model_.parameters[id].matrix.offset(plane)};
    return {whole.shard, whole.offset + bytes.begin, static_cast<uint64_t>(bytes.size())};
  }

  // Also makes room for the node's weights, so that the cache and the weights share a segment.
  Region cache_of(const Node& node) {
    make_room_for(node);
    const int index = node.state().value();
    const LayerState& state = model_.states[index];
    const uint64_t page = page_bytes(state, placement_.config);
    Region own = arenas_[unit_placement_.device].caches.at(index);
    if (state.recurrent_floats > 0) own.bytes = placement_.config.batch * page;
    if (unit_placement_.device == current_.device) return own;
    if (current_.kv_offload) end_segment();
    current_.kv_offload = {own, arena().streamed_kv.part(0, own.bytes), page,
                           ring_pages(state, placement_.config)};
    return current_.kv_offload->device_copy;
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
      const auto element_bytes = static_cast<int64_t>(whole.element_bytes());
      const Range bytes = cuts_vector
                              ? Range{part->begin * element_bytes, part->end * element_bytes}
                              : whole.extent(plane, rows);
      current_.reads.push_back(
          {source_of(id, plane, bytes), to.part(matrix.offset(plane), bytes.size())});
    }
    return {to, matrix};
  }

  std::optional<Weight> weight_if_any(const Node& node, size_t index) {
    if (index >= node.parameters.size()) return std::nullopt;
    return weight(node.parameters[index]);
  }

  void lower_node(const Node& node) {
    const auto in = [&](size_t index) { return operand(node.inputs[index]); };
    const Operand out = operand(node.output);
    const auto emit = [&](const Op& operation) { current_.ops.push_back(operation); };
    std::visit(
        Overloaded{[&](const node::Embedding& embed) { add_embed(node, embed); },
                   [&](const node::Linear& linear) { add_linear(node, linear.epilogue); },
                   [&](const node::Attention& attention) { add_attention(node, attention); },
                   [&](const node::MoeFfn& experts) { add_moe_ffn(node, experts); },
                   [&](const node::CausalConv1d& /*convolution*/) {
                     const Region history = cache_of(node);
                     emit(op::CausalConv1d{in(0), weight(node.parameters[0]), history, out});
                   },
                   [&](const node::GatedDeltaNet& delta) {
                     const Region states = cache_of(node);
                     emit(op::GatedDeltaNet{in(0), in(1), in(2), in(3), in(4),
                                            weight(node.parameters[0]), weight(node.parameters[1]),
                                            delta.heads, states, out});
                   },
                   [&](const node::Norm& norm) {
                     make_room_for(node);
                     emit(op::Norm{in(0), weight(node.parameters[0]), norm.params, out,
                                   weight_if_any(node, 1)});
                   },
                   [&](const node::FakeQuant& fake_quant) {
                     make_room_for(node);
                     emit(op::FakeQuant{in(0), fake_quant.params, weight_if_any(node, 0),
                                        weight_if_any(node, 1), out});
                   },
                   [&](const node::GatherRows& /*select*/) {
                     emit(op::GatherRows{in(0), out});
                   },
                   [&](const node::Copy& copy) {
                     emit(op::CopyColumns{node.inputs.empty() ? Operand{.rows = out.rows} : in(0),
                                          copy.columns, copy.first_column, out});
                   },
                   [&](const node::AllReduce& /*sum*/) {
                     add_communication({in(0), out});
                   },
                   [&](const node::Send& send) {
                     add_communication({in(0), std::nullopt, send.to});
                   },
                   [&](const node::Receive& receive) {
                     add_communication({std::nullopt, out, receive.from});
                   },
                   [&](const auto& /*simple*/) {
                     make_room_for(node);
                     const Operands operands{in(0), in(node.inputs.size() - 1), out,
                                             weight_if_any(node, 0)};
                     std::ranges::for_each(
                         simple_ops(node.kind, operands, model_.config, arena().rope_angles), emit);
                   }},
        node.kind);
  }

  void add_communication(const Segment::Communication& communication) {
    current_.communication = communication;
    end_segment();
  }

  void add_embed(const Node& node, const node::Embedding& kind) {
    op::Embedding embed{.gathered = streamed_,
                        .out = operand(node.output),
                        .by_position = kind.by_position,
                        .scale = kind.scale,
                        .local_rows = kind.local_rows};
    if (streamed_) end_segment();  // A segment that gathers reads nothing else.
    embed.weight = streamed_ ? gather(node.parameters[0]) : weight(node.parameters[0]);
    if (streamed_)
      current_.gather_by = kind.by_position ? &TokenRecord::position : &TokenRecord::id;
    current_.local_rows = kind.local_rows;
    current_.ops.emplace_back(embed);
  }

  Weight gather(ParameterId id) {
    const Matrix& embedding = model_.parameters[id].matrix;
    const Matrix rows = gathered_rows(embedding, placement_.config.chunk_tokens);
    const Region gathered = take_from_slot(rows.bytes());
    for (const Plane plane : kPlanes) {
      if (rows.bytes(plane) == 0) continue;
      current_.reads.push_back({source_of(id, plane, embedding.extent(plane, {0, 1})),
                                gathered.part(rows.offset(plane), rows.bytes(plane)),
                                plane == Plane::codes        ? 1
                                : plane < Plane::permutation ? embedding.scaling.block_rows
                                                             : 0,
                                plane == Plane::codes ? 0 : embedding.scaling.skipped_rows});
    }
    slot_used_ = slot_bytes();
    return {gathered, rows};
  }

  void add_attention(const Node& node, const node::Attention& kind) {
    const LayerState& state = model_.states[kind.state];
    const KvLayout layout = kv_layout(state, placement_.config);
    const int32_t ring = ring_pages(state, placement_.config);
    const Region cache = cache_of(node);
    current_.ops.emplace_back(op::Attention{operand(node.inputs[0]), operand(node.inputs[1]),
                                            operand(node.inputs.back()), cache, layout,
                                            state.window, kind.scale, operand(node.output), ring,
                                            kind.soft_cap, weight_if_any(node, 0)});
  }

  void add_moe_ffn(const Node& node, const node::MoeFfn& kind) {
    const bool cached = unit_placement_.stored_on() != current_.device;
    const auto stack = [&](ParameterId id) -> StackedWeight {
      const Parameter& parameter = model_.parameters[id];
      if (!cached) return {arena().weights.at(id), parameter.matrix, stride_of(parameter)};
      const Region& cache = arena().expert_cache;
      const uint64_t stride = arena().expert_slot_bytes;
      return {cache.part(offset_in_slot(model_, node, id),
                         cache.bytes - stride + parameter.matrix.bytes()),
              parameter.matrix, stride};
    };
    const auto projection = [&](const node::MoeFfn::Projection& source) {
      op::MoeFfn::Projection bound{stack(source.weight)};
      if (source.bias) bound.bias = stack(*source.bias);
      if (const auto& input_quant = model_.parameters[source.weight].input_quant;
          input_quant && source.quantizes_input) {
        bound.input_quant = input_quant->format.quantization;
        if (!input_quant->parameters.empty()) bound.scale = stack(input_quant->parameters[0]);
        if (input_quant->parameters.size() > 1)
          bound.zero_point = stack(input_quant->parameters[1]);
      }
      return bound;
    };
    op::MoeFfn experts{.in = operand(node.inputs[0]),
                       .routed = operand(node.inputs[1]),
                       .num_experts = expert_count(model_, model_.units[unit_]),
                       .gate = projection(kind.projections.front()),
                       .down = projection(kind.projections.back()),
                       .gating = kind.gating,
                       .out = operand(node.output),
                       .quantize_activations = placement_.config.quantize_activations};
    if (kind.projections.size() == 3) experts.up = projection(kind.projections[1]);
    if (cached) {
      end_segment();
      experts.slots = arena().expert_slots.part(0, experts.num_experts * sizeof(int32_t));
      current_.streamed_experts = {unit_, experts.routed};
    }
    current_.ops.emplace_back(experts);
    if (cached) end_segment();
  }

  void add_linear(const Node& node, Epilogue epilogue) {
    const Matrix& matrix = model_.parameters[node.parameters[0]].matrix;
    const bool biased = node.parameters.size() > 1;
    const uint64_t bias_bytes =
        biased ? model_.parameters[node.parameters[1]].matrix.element_bytes() : 0;
    const auto bytes_of = [&](Range rows) {
      return aligned(matrix.slice(rows).bytes()) + aligned(rows.size() * bias_bytes);
    };
    int64_t block_rows = matrix.rows;
    if (streamed_ && bytes_of({0, block_rows}) > slot_bytes()) {
      constexpr int64_t kTileRows = 64;
      block_rows = std::min(block_rows, static_cast<int64_t>(slot_bytes() / matrix.row_bytes()));
      while (aligned(max_slice_bytes(matrix, block_rows)) + aligned(block_rows * bias_bytes) >
             slot_bytes()) {
        --block_rows;
      }
      if (block_rows > kTileRows) block_rows -= block_rows % kTileRows;
    }

    for (int64_t first = 0; first < matrix.rows; first += block_rows) {
      const Range rows{first, std::min(first + block_rows, matrix.rows)};
      make_room(bytes_of(rows));
      op::Linear linear{.in = operand(node.inputs[0]),
                        .weight = weight(node.parameters[0], rows),
                        .first_column = first,
                        .epilogue = epilogue,
                        .out = operand(node.output),
                        .quantize_activations = placement_.config.quantize_activations};
      if (biased) linear.bias = weight(node.parameters[1], rows);
      if (epilogue != Epilogue::none) linear.other = operand(node.inputs[1]);
      current_.ops.emplace_back(linear);
    }
  }

  void discard_inputs(const Node& node) {
    for (const ActivationId input : node.inputs) {
      if (last_uses_[input] == &node) current_.ops.emplace_back(op::Discard{operand(input).region});
    }
  }

  const Graph& model_;
  const Placement& placement_;
  Phase phase_;
  const MemoryProfile& profile_;
  const std::vector<Arena>& arenas_;
  const WeightFiles& files_;
  std::vector<const Node*> last_uses_;
  std::vector<std::vector<ActivationId>> live_activations_;
  std::vector<int> next_slots_;

  std::vector<Segment> segments_;
  Segment current_;
  int unit_ = 0;
  UnitPlacement unit_placement_;
  bool streamed_ = false;  // The current unit's weights pass through the ring buffer.
  uint64_t slot_used_ = 0;
};

}  // namespace

std::vector<Segment> lower(const Graph& model, const Placement& placement, Phase phase,
                           const MemoryProfile& profile, const std::vector<Arena>& arenas,
                           const WeightFiles& files, const std::set<ActivationId>& tapped) {
  return Lowering(model, placement, phase, profile, arenas, files).run(tapped);
}

Operand operand_of(ActivationId activation, const Graph& model, const MemoryProfile& profile,
                   const Arena& arena) {
  const Activation& shape = model.activations[activation];
  const uint64_t bytes = profile.config.max_rows(shape.rows) * shape.width * sizeof(float);
  return {arena.activations.part(profile.activation_offsets[activation], bytes), shape.rows,
          shape.width};
}

}  // namespace shardfit
