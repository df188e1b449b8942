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
           const Footprint& footprint, const std::vector<Arena>& arenas)
      : model_(model),
        placement_(placement),
        phase_(phase),
        footprint_(footprint),
        arenas_(arenas),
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

  Region read_into_slot(const StoredRange& from, uint64_t bytes) {
    open_.slot = next_slots_[open_.device];
    const Region to = arena().slots[open_.slot].part(slot_used_, bytes);
    slot_used_ += aligned(bytes);
    open_.reads.push_back({from, to});
    return to;
  }

  StoredRange source_of(ParameterId id) const {
    if (home_.streamed) return model_.parameters[id].source;
    const Region& lent = arenas_[open_.store].weights.at(id);
    return {0, lent.offset, lent.bytes};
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
    Matrix matrix = parameter.matrix;
    if (!streamed_) return {arena().weights.at(id), matrix};
    uint64_t skipped = 0;
    if (part) {
      int64_t& cut = parameter.dimensions.size() == 1 ? matrix.columns : matrix.rows;
      skipped = matrix.bytes() / cut * part->begin;
      cut = part->size();
    }
    const StoredRange whole = source_of(id);
    const StoredRange from{whole.shard, whole.offset + skipped, matrix.bytes()};
    return {read_into_slot(from, from.bytes), matrix};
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
    const Parameter& table = model_.parameters[step.parameters[0]];
    const Matrix rows{table.matrix.encoding, placement_.sizing.chunk_tokens, table.matrix.columns};
    const StoredRange whole = source_of(step.parameters[0]);
    const Region gathered =
        read_into_slot({whole.shard, whole.offset, rows.row_bytes()}, rows.bytes());
    open_.gathers = true;
    open_.ops.emplace_back(op::Embed{{gathered, rows}, true, operand(step.output)});
    slot_used_ = slot_bytes();  // A stage that gathers reads nothing else.
  }

  void add_linear(const Step& step, Epilogue epilogue) {
    const Matrix& matrix = model_.parameters[step.parameters[0]].matrix;
    const bool biased = step.parameters.size() > 1;
    const uint64_t bias_bytes =
        biased ? model_.parameters[step.parameters[1]].matrix.element_bytes() : 0;
    const auto bytes_of = [&](int64_t rows) {
      return aligned(rows * matrix.row_bytes()) + aligned(rows * bias_bytes);
    };
    int64_t piece_rows = matrix.rows;
    if (streamed_ && bytes_of(piece_rows) > slot_bytes()) {
      constexpr int64_t kWholeTiles = 64;
      piece_rows = static_cast<int64_t>(slot_bytes() / matrix.row_bytes());
      while (bytes_of(piece_rows) > slot_bytes()) --piece_rows;
      if (piece_rows > kWholeTiles) piece_rows -= piece_rows % kWholeTiles;
    }

    for (int64_t first = 0; first < matrix.rows; first += piece_rows) {
      const Range rows{first, std::min(first + piece_rows, matrix.rows)};
      make_room(bytes_of(rows.size()));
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
                         const std::set<ValueId>& tapped) {
  return Lowering(model, placement, phase, footprint, arenas).run(tapped);
}

Operand operand_of(ValueId value, const Description& model, const Footprint& footprint,
                   const Arena& arena) {
  const Value& shape = model.values[value];
  const uint64_t bytes = footprint.sizing.most_rows(shape.rows) * shape.width * sizeof(float);
  return {arena.activations.part(footprint.value_offsets[value], bytes), shape.rows, shape.width};
}

}  // namespace shardfit
