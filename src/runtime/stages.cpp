#include "runtime/stages.h"

#include <algorithm>
#include <utility>

#include "base/overloaded.h"
#include "plan/lifetimes.h"

namespace shardfit {
namespace {

class Lowering {
 public:
  Lowering(const Description& model, const Placement& placement, Phase phase,
           const Footprint& footprint, const std::vector<Arena>& arenas, const WeightFiles& files)
      : model_(model),
        placement_(placement),
        phase_(phase),
        footprint_(footprint),
        arenas_(arenas),
        files_(files),
        last_uses_(last_uses(model)),
        next_slots_(arenas.size()) {}

  std::vector<Stage> run(const std::set<ValueId>& tapped) {
    for (size_t unit = 0; unit < model_.units.size(); ++unit) {
      enter(unit);
      for (const Step& step : model_.units[unit].steps) {
        const Rows rows = model_.values[step.output].rows;
        if (rows != open_.rows) close();
        open_.rows = rows;
        add(step);
        // The head's input serves every window of logits.
        if (rows != Rows::logits) discard_inputs(step);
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
  Operand operand(ValueId value) const { return operand_of(value, model_, footprint_, arena()); }

  void enter(size_t unit) {
    home_ = placement_.homes[unit];
    const int source = open_.device;
    const int runner = home_.runner(phase_);
    if (runner != source || home_.store() != open_.store) close();
    open_.device = runner;
    open_.store = home_.store();
    streamed_ = open_.store != runner;
    if (unit == 0 || runner == source) return;
    const ValueId carried = model_.units[unit - 1].output();
    stages_.push_back(
        {.device = runner,
         .rows = model_.values[carried].rows,
         .transfer = Stage::Transfer{
             source, operand_of(carried, model_, footprint_, arenas_[source]), operand(carried)}});
  }

  void close() {
    if (open_.ops.empty()) return;
    if (!open_.reads.empty()) {
      open_.ops.emplace_back(op::Discard{arena().slots[open_.slot]});
      next_slots_[open_.device] = (open_.slot + 1) % static_cast<int>(arena().slots.size());
    }
    stages_.push_back(std::exchange(open_, Stage{open_.device, open_.rows, open_.store}));
    slot_used_ = 0;
  }

  // Ends the stage unless its slot still has room for `bytes`.
  void make_room(uint64_t bytes) {
    if (streamed_ && slot_used_ + bytes > slot_bytes()) close();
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

  Region cache_of(int state, const KvLayout& layout) {
    const Region& own = arenas_[home_.device].caches.at(state);
    if (home_.device == open_.device) return own;
    if (open_.cache_loan) close();
    open_.cache_loan = {own, arena().borrowed_cache.part(0, own.bytes), layout.page_bytes()};
    return open_.cache_loan->borrowed;
  }

  // Some of a parameter's rows, or some of a vector's elements. Only streamed ones come in parts.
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

  void add(const Step& step) {
    const auto in = [&](size_t index) { return operand(step.inputs[index]); };
    const Operand out = operand(step.output);
    const auto emit = [&](const Op& operation) { open_.ops.push_back(operation); };
    std::visit(
        Overloaded{[&](const step::Embed& /*embed*/) { add_embed(step); },
                   [&](const step::Linear& linear) { add_linear(step, linear.epilogue); },
                   [&](const step::Norm& norm) {
                     make_room(aligned(model_.parameters[step.parameters[0]].matrix.bytes()));
                     emit(op::Norm{in(0), weight(step.parameters[0]), norm.epsilon, out});
                   },
                   [&](const step::Round& round) { add_round(step, round.rounding); },
                   [&](const step::Rope& /*rope*/) {
                     emit(op::Rope{in(0), model_.spec.head_dim, out});
                   },
                   [&](const step::Attention& attention) {
                     const KvState& state = model_.states[attention.state];
                     const KvLayout layout = kv_layout(state, placement_.sizing);
                     emit(op::Attention{in(0), in(1), in(2), cache_of(attention.state, layout),
                                        layout, state.window, attention.scale, out});
                   },
                   [&](const step::SiluGate& /*gate*/) {
                     emit(op::Combine{Epilogue::silu_gate, in(0), in(1), out});
                   },
                   [&](const step::Add& /*add*/) {
                     emit(op::Combine{Epilogue::add, in(0), in(1), out});
                   },
                   [&](const step::Select& /*select*/) {
                     emit(op::Select{in(0), out});
                   }},
        step.kind);
  }

  void add_embed(const Step& step) {
    if (!streamed_) {
      open_.ops.emplace_back(op::Embed{weight(step.parameters[0]), false, operand(step.output)});
      return;
    }
    const Matrix& table = model_.parameters[step.parameters[0]].matrix;
    const Matrix rows = gathered_rows(table, placement_.sizing.chunk_tokens);
    const Region gathered = take_from_slot(rows.bytes());
    for (const Plane plane : kPlanes) {
      if (rows.bytes(plane) == 0) continue;
      open_.reads.push_back({source_of(step.parameters[0], plane, table.extent(plane, {0, 1})),
                             gathered.part(rows.offset(plane), rows.bytes(plane)),
                             plane == Plane::codes  ? 1
                             : plane < Plane::order ? table.scaling.block_rows
                                                    : 0});
    }
    open_.gathers = true;
    open_.ops.emplace_back(op::Embed{{gathered, rows}, true, operand(step.output)});
    slot_used_ = slot_bytes();  // A stage that gathers reads nothing else.
  }

  void add_round(const Step& step, const InputRounding& rounding) {
    const std::vector<ParameterId>& numbers = step.parameters;
    make_room(numbers.size() * kAlignment);
    op::Round round{
        .in = operand(step.inputs[0]), .rounding = rounding, .out = operand(step.output)};
    if (!numbers.empty()) round.scale = weight(numbers[0]);
    if (numbers.size() > 1) round.zero_point = weight(numbers[1]);
    open_.ops.emplace_back(round);
  }

  void add_linear(const Step& step, Epilogue epilogue) {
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
      while (aligned(most_bytes(matrix, piece_rows)) + aligned(piece_rows * bias_bytes) >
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
                        .may_round = placement_.sizing.may_round};
      if (biased) linear.bias = weight(step.parameters[1], rows);
      if (epilogue != Epilogue::none) linear.other = operand(step.inputs[1]);
      open_.ops.emplace_back(linear);
    }
  }

  void discard_inputs(const Step& step) {
    for (const ValueId input : step.inputs) {
      if (last_uses_[input] == &step) open_.ops.emplace_back(op::Discard{operand(input).region});
    }
  }

  const Description& model_;
  const Placement& placement_;
  Phase phase_;
  const Footprint& footprint_;
  const std::vector<Arena>& arenas_;
  const WeightFiles& files_;
  std::vector<const Step*> last_uses_;
  std::vector<int> next_slots_;

  std::vector<Stage> stages_;
  Stage open_;
  Home home_;
  bool streamed_ = false;  // Its weights pass through the ring.
  uint64_t slot_used_ = 0;
};

}  // namespace

std::vector<Stage> lower(const Description& model, const Placement& placement, Phase phase,
                         const Footprint& footprint, const std::vector<Arena>& arenas,
                         const WeightFiles& files, const std::set<ValueId>& tapped) {
  return Lowering(model, placement, phase, footprint, arenas, files).run(tapped);
}

Operand operand_of(ValueId value, const Description& model, const Footprint& footprint,
                   const Arena& arena) {
  const Value& shape = model.values[value];
  const uint64_t bytes = footprint.sizing.most_rows(shape.rows) * shape.width * sizeof(float);
  return {arena.activations.part(footprint.value_offsets[value], bytes), shape.rows, shape.width};
}

}  // namespace shardfit
