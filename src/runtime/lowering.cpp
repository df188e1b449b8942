#include "runtime/lowering.h"

#include <algorithm>
#include <utility>

#include "model/passes/substitute.h"
#include "plan/memory/lifetimes.h"
#include "runtime/expert_stream.h"

namespace shardfit {
namespace {

class Lowering {
 public:
  Lowering(const Graph& model, const Placement& placement, Phase phase,
           const MemoryProfile& profile, const DeviceSet& devices, const WeightStore& weights)
      : model_(model),
        placement_(placement),
        phase_(phase),
        profile_(profile),
        devices_(devices),
        weights_(weights),
        next_slots_(placement.devices.size()),
        current_{placement.units.front().device_for(phase)} {}

  std::vector<Segment> lower_forward(const std::set<ActivationId>& outputs) {
    for (const ActivationId input : model_.inputs) {
      segments_.push_back({current_.device, operand(input).rows, std::pair(input, operand(input))});
    }
    const std::vector<const Node*> last = last_uses(model_);
    const std::vector<std::vector<ActivationId>> live_in = live_in_activations(model_);
    for (int unit = 0; unit <= model_.lm_head(); ++unit) {
      begin_unit(unit, live_in[unit]);
      for (const Node& node : model_.units[unit].nodes) {
        const RowKind rows = model_.activations[node.output].rows;
        if (rows != current_.rows) end_segment();
        current_.rows = rows;
        add_node(node);
        for (const ActivationId input : node.inputs) {
          if (last[input] == &node) current_.ops.emplace_back(op::Discard{operand(input).region});
        }
        if (outputs.contains(node.output)) {
          current_.output = {node.output, operand(node.output)};
          end_segment();
        }
      }
    }
    end_segment();
    return std::move(segments_);
  }

  std::vector<Segment> lower_training(const Tape& tape) {
    const int lm_head = model_.lm_head();
    for (int unit = 0; unit <= lm_head; ++unit)
      add_pass(unit, unit == lm_head, tape.units[unit].live_in);
    for (int unit = lm_head - 1; unit >= 0 && !tape.units[unit].gradients.empty(); --unit)
      add_pass(unit, true, tape.units[unit].gradients);
    return std::move(segments_);
  }

 private:
  const Arena& arena() const { return devices_.arena(current_.device); }
  const UnitPlacement& placed() const { return placement_.units[unit_]; }
  uint64_t slot_bytes() const { return arena().stream_slots.front().bytes; }
  Operand operand(ActivationId activation) const {
    return operand_of(activation, model_, profile_, arena());
  }
  bool is_substituted() const {
    return phase_ == Phase::draft && profile_.has_substitute(unit_, placed());
  }
  // Whether the unit's weights pass through the ring buffer. Experts use their cache instead.
  bool is_streamed() const { return current_.streamed_weights.storage_device != current_.device; }
  bool is_gathered(const Node& node) const { return is_streamed() && node.is<node::Embedding>(); }
  bool uses_expert_cache(const Node& node) const {
    return node.is<node::MoeFfn>() && profile_.units[unit_].experts > 0 &&
           placed().stored_on() != current_.device && !is_substituted();
  }
  Region expert_slots(const Node& node) const {
    if (!uses_expert_cache(node)) return {};
    return arena().expert_slots.part(0, profile_.units[unit_].experts * sizeof(int32_t));
  }

  // `received` are the activations or gradients that come from the previous unit's device.
  void begin_unit(int unit, std::span<const ActivationId> received) {
    unit_ = unit;
    const PlacementUnit& entered = model_.units[unit];
    const int source = current_.device;
    const int device = placed().device_for(phase_);
    const int storage_device =
        entered.is_experts() || is_substituted() ? device : placed().stored_on();
    if (device != source || storage_device != current_.streamed_weights.storage_device)
      end_segment();
    current_.device = device;
    current_.streamed_weights.storage_device = storage_device;
    if (device == source) return;
    for (const ActivationId activation : received) {
      const bool is_routing = entered.is_experts() && activation == entered.nodes.front().inputs[1];
      const Operand to = operand(activation);
      segments_.push_back(
          {.device = device,
           .rows = to.rows,
           .transfer = Segment::Transfer{
               source, operand_of(activation, model_, profile_, devices_.arena(source)), to,
               is_routing ? expert_count(model_, entered) : 0}});
    }
  }

  void end_segment() {
    if (current_.ops.empty() && !current_.communication && !current_.output && !current_.pass)
      return;
    const SlotFill& fill = current_.streamed_weights;
    if (!fill.reads.empty()) {
      current_.ops.emplace_back(op::Discard{arena().stream_slots[fill.slot]});
      next_slots_[current_.device] =
          (fill.slot + 1) % static_cast<int>(arena().stream_slots.size());
    }
    Segment next{.device = current_.device,
                 .rows = current_.rows,
                 .streamed_weights = {fill.storage_device}};
    segments_.push_back(std::exchange(current_, std::move(next)));
    slot_used_ = 0;
  }

  // Ends the segment unless its ring slot still has room for `bytes`.
  void make_room(uint64_t bytes) {
    if (is_streamed() && slot_used_ + bytes > slot_bytes()) end_segment();
  }

  Region take_from_slot(uint64_t bytes) {
    current_.streamed_weights.slot = next_slots_[current_.device];
    const Region to = arena().stream_slots[current_.streamed_weights.slot].part(slot_used_, bytes);
    slot_used_ += aligned(bytes);
    return to;
  }

  StoredRange source_of(ParameterId id, Plane plane, Range bytes) const {
    const StoredRange whole =
        placed().streamed
            ? weights_.find(id, plane)
            : StoredRange{0, devices_.arena(placed().stored_on()).weights.at(id).offset +
                                 model_.parameters[id].matrix.offset(plane)};
    return {whole.shard, whole.offset + bytes.begin, static_cast<uint64_t>(bytes.size())};
  }

  // Returns where the device has a parameter while the current segment runs. `part` selects rows of
  // a matrix or elements of a vector, and applies only to streamed weights.
  StackedWeight bind(const Node& node, ParameterId id, std::optional<Range> part = std::nullopt) {
    const Parameter& parameter = model_.parameters[id];
    if (uses_expert_cache(node)) {
      const Region& cache = arena().expert_cache;
      const uint64_t stride = arena().expert_slot_bytes;
      return {cache.part(offset_in_slot(model_, node, id),
                         cache.bytes - stride + parameter.matrix.bytes()),
              parameter.matrix, stride};
    }
    if (is_substituted() && arena().substitutes.contains(id)) {
      const Matrix matrix = substitute_matrix(parameter);
      return {arena().substitutes.at(id), matrix, aligned(matrix.bytes())};
    }
    if (!is_streamed()) return {arena().weights.at(id), parameter.matrix, stride_of(parameter)};
    return is_gathered(node) ? gather(std::get<node::Embedding>(node.kind), id) : stream(id, part);
  }

  StackedWeight stream(ParameterId id, std::optional<Range> part) {
    const Parameter& parameter = model_.parameters[id];
    const Matrix& whole = parameter.matrix;
    const bool cuts_vector = part && parameter.is_vector();
    const Range rows = part && !cuts_vector ? *part : Range{0, whole.rows};
    Matrix matrix = whole.slice(rows);
    if (cuts_vector) matrix.columns = part->size();
    const Region to = take_from_slot(matrix.bytes());
    for (const Plane plane : kPlanes) {
      if (matrix.bytes(plane) == 0) continue;
      const Range bytes = cuts_vector ? part->scaled(static_cast<int64_t>(whole.element_bytes()))
                                      : whole.extent(plane, rows);
      current_.streamed_weights.reads.push_back(
          {source_of(id, plane, bytes), to.part(matrix.offset(plane), bytes.size())});
    }
    return {to, matrix};
  }

  // A segment that gathers reads nothing else.
  StackedWeight gather(const node::Embedding& kind, ParameterId id) {
    SlotFill& fill = current_.streamed_weights;
    fill.gather_by = kind.by_position ? &TokenRecord::position : &TokenRecord::id;
    fill.local_rows = kind.local_rows;
    const Matrix& embedding = model_.parameters[id].matrix;
    const Matrix rows = gathered_rows(embedding, placement_.config.chunk_tokens);
    const Region gathered = take_from_slot(rows.bytes());
    for (const Plane plane : kPlanes) {
      if (rows.bytes(plane) == 0) continue;
      fill.reads.push_back({source_of(id, plane, embedding.extent(plane, {0, 1})),
                            gathered.part(rows.offset(plane), rows.bytes(plane)),
                            plane == Plane::codes        ? 1
                            : plane < Plane::permutation ? embedding.scaling.block_rows
                                                         : 0,
                            plane == Plane::codes ? 0 : embedding.scaling.skipped_rows});
    }
    slot_used_ = slot_bytes();
    return {gathered, rows};
  }

  Region bind_state(int index) {
    const LayerState& state = model_.states[index];
    const uint64_t page = page_bytes(state, placement_.config);
    Region own = devices_.arena(placed().device).caches.at(index);
    if (state.recurrent_floats > 0) own.bytes = placement_.config.batch * page;
    if (placed().device == current_.device) return own;
    if (current_.kv_offload) end_segment();
    current_.kv_offload = {own, arena().streamed_kv.part(0, own.bytes), page,
                           ring_pages(state, placement_.config)};
    return current_.kv_offload->device_copy;
  }

  void add_node(const Node& node) {
    const auto in = [&] { return operand(node.inputs[0]); };
    const auto communicate = [&](const Segment::Communication& communication) {
      current_.communication = communication;
      end_segment();
    };
    if (node.is<node::AllReduce>()) return communicate({in(), operand(node.output)});
    if (const auto* send = std::get_if<node::Send>(&node.kind))
      return communicate({in(), std::nullopt, send->to});
    if (const auto* receive = std::get_if<node::Receive>(&node.kind))
      return communicate({std::nullopt, operand(node.output), receive->from});
    if (node.is<node::Linear>() && is_streamed()) return add_streamed_linear(node);

    uint64_t bytes = 0;
    for (const ParameterId id : node.parameters) bytes += stride_of(model_.parameters[id]);
    is_gathered(node) || uses_expert_cache(node) ? end_segment() : make_room(bytes);
    add_ops(node);
    if (!uses_expert_cache(node)) return;
    current_.streamed_experts = {unit_, operand(node.inputs[1])};
    end_segment();
  }

  // A weight that is larger than a ring slot is streamed in blocks of rows.
  void add_streamed_linear(const Node& node) {
    const Matrix& matrix = model_.parameters[node.parameters[0]].matrix;
    const uint64_t bias_bytes = node.parameters.size() > 1
                                    ? model_.parameters[node.parameters[1]].matrix.element_bytes()
                                    : 0;
    const auto bytes_of = [&](Range rows) {
      return aligned(matrix.slice(rows).bytes()) + aligned(rows.size() * bias_bytes);
    };
    int64_t block_rows = matrix.rows;
    if (bytes_of({0, block_rows}) > slot_bytes()) {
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
      add_ops(node, rows);
    }
  }

  void add_ops(const Node& node, std::optional<Range> rows = std::nullopt) {
    NodeBinding binding{.out = operand(node.output),
                        .weight = [&](ParameterId id) { return bind(node, id, rows); },
                        .rope_angles = arena().rope_angles,
                        .expert_slots = expert_slots(node),
                        .first_column = rows ? rows->begin : 0,
                        .is_gathered = is_gathered(node)};
    for (const ActivationId input : node.inputs) binding.inputs.push_back(operand(input));
    if (const std::optional<int> state = node.state()) binding.state = bind_state(*state);
    std::ranges::move(lower_node(node, binding, model_, placement_.config),
                      std::back_inserter(current_.ops));
  }

  void add_pass(int unit, bool is_backward, std::span<const ActivationId> received) {
    begin_unit(unit, received);
    const std::vector<Node>& nodes = model_.units[unit].nodes;
    UnitPass pass{unit, current_.device, is_backward, {}, expert_slots(nodes.front())};
    for (const Node& node : nodes) {
      for (const ParameterId id : node.parameters) {
        if (model_.parameters[id].requires_grad || pass.frozen_weights.contains(id)) continue;
        pass.frozen_weights[id] = bind(node, id);
      }
    }
    pass.is_gathered = current_.streamed_weights.gather_by != nullptr;
    current_.pass = std::move(pass);
    end_segment();
  }

  const Graph& model_;
  const Placement& placement_;
  Phase phase_;
  const MemoryProfile& profile_;
  const DeviceSet& devices_;
  const WeightStore& weights_;

  std::vector<int> next_slots_;
  std::vector<Segment> segments_;
  Segment current_;
  int unit_ = 0;
  uint64_t slot_used_ = 0;
};

}  // namespace

std::vector<Segment> lower(const Graph& model, const Placement& placement, Phase phase,
                           const MemoryProfile& profile, const DeviceSet& devices,
                           const WeightStore& weights, const std::set<ActivationId>& outputs) {
  Lowering lowering(model, placement, phase, profile, devices, weights);
  return profile.tape ? lowering.lower_training(*profile.tape) : lowering.lower_forward(outputs);
}

Operand operand_of(ActivationId activation, const Graph& model, const MemoryProfile& profile,
                   const Arena& arena) {
  const Tape::BufferInfo info = profile.tape
                                    ? profile.tape->buffers[activation]
                                    : Tape::BufferInfo{model.activations[activation].rows,
                                                       model.activations[activation].width};
  const Region& section =
      info.saved_by < 0 ? arena.activations : arena.saved_activations.at(info.saved_by);
  const uint64_t bytes = profile.config.max_rows(info.rows) * info.width * sizeof(float);
  return {section.part(profile.activation_offsets[activation], bytes), info.rows, info.width};
}

}  // namespace shardfit
