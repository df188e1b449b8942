#include "model/shard.h"

#include <map>

#include "base/overloaded.h"
#include "model/cut.h"
#include "model/shares.h"

namespace shardfit {
namespace {

constexpr ValueId kNothing = -1;

/// Builds one rank's graph. It tracks which columns of each activation every rank holds, so that
/// all ranks issue their collectives at the same places.
class Sharder {
 public:
  Sharder(const Description& whole, const std::map<int, UnitShares>& shares, int rank)
      : whole_(whole), shares_(shares), rank_(rank), held_(whole.values.size()) {
    model().spec = whole.spec;
    model().idle_modules = whole.idle_modules;
    model().adapter = whole.adapter;
  }

  void add_unit(int index) {
    const Unit& unit = whole_.units[index];
    unit_ = index;
    model().units.push_back({unit.module, {}, unit.children});
    for (size_t i = 0; i < unit.steps.size(); ++i) add(unit.steps[i], shares_.at(index).splits[i]);
  }

  /// Adds the unit that takes the place of the embedding.
  void receive(std::span<const ValueId> values, int from) {
    model().units.emplace_back();
    for (const ValueId value : values)
      held_[value] = {emit(step::Receive{from}, {}, {}, whole_.values[value])};
  }

  /// Adds the units that take the place of the final norm and the LM head.
  void send(std::span<const ValueId> values, int to) {
    // The all-gathers go into the last block, so that the new unit starts with a `Send`.
    for (const ValueId value : values) all_of(held_[value], value);
    model().units.emplace_back();
    for (const ValueId value : values) {
      emit(step::Send{to}, {all_of(held_[value], value)}, {}, {"", whole_.values[value].rows, 0});
    }
    model().units.emplace_back();
  }

  void deliver_logits() {
    const ValueId logits = whole_.units.back().output();
    const bool delivers = held_[logits].division != nullptr || rank_ == 0;
    if (delivers) shard_.logits = columns(held_[logits].division, logits);
  }

  Shard finish(const LayerSpec& first_layer) {
    shard_.query_heads = query_heads_.value_or(Range{0, first_layer.query_heads});
    shard_.kv_heads = kv_heads_.value_or(Range{0, first_layer.kv_heads});
    shard_.ffn = ffn_.value_or(Range{0, first_layer.ffn});
    shard_.experts = experts_.value_or(Range{0, first_layer.experts});
    fuse(model());
    return std::move(shard_);
  }

 private:
  /// This rank's part of an activation of the unsharded graph.
  struct Held {
    ValueId value = kNothing;
    const Division* division = nullptr;  ///< Null if the activation is replicated.
    ValueId gathered = kNothing;
  };

  Description& model() { return shard_.model; }
  const Division* division(Axis axis) const { return &shares_.at(unit_).axes.at(axis); }
  Range part_of(const Division* by, int64_t size) const {
    return by == nullptr ? Range{0, size} : by->of(rank_, size);
  }
  Range columns(const Division* by, ValueId like) const {
    return part_of(by, whole_.values[like].width);
  }

  ValueId emit(const step::Kind& kind, const std::vector<ValueId>& inputs,
               const std::vector<ParameterId>& parameters, const Value& output) {
    const auto id = static_cast<ValueId>(model().values.size());
    model().values.push_back(output);
    model().units.back().steps.push_back({kind, inputs, parameters, id});
    return id;
  }

  /// Emits a node that computes this rank's columns of `like`, unless the rank has no columns.
  template <typename Parameters>
  Held emit_part(const step::Kind& kind, const std::vector<ValueId>& inputs,
                 const Parameters& parameters, ValueId like, const Division* by) {
    Value output = whole_.values[like];
    output.width = columns(by, like).size();
    return {output.width == 0 ? kNothing : emit(kind, inputs, parameters(), output), by};
  }

  /// Sums the ranks' partial results. A rank without a result contributes zeros.
  ValueId sum(ValueId part, ValueId like) {
    const Value& output = whole_.values[like];
    if (part == kNothing) part = emit(step::Copy{}, {}, {}, {"", output.rows, output.width});
    model().values[part].name = output.name + ".part";
    return emit(step::Sum{}, {part}, {}, output);
  }

  ValueId all_of(Held& held, ValueId like) {
    if (held.division == nullptr) return held.value;
    if (held.gathered != kNothing) return held.gathered;
    // If several ranks hold the same KV head, only the first contributes it.
    const int64_t width = whole_.values[like].width;
    const Range own = columns(held.division, like);
    Range spoken = own;
    for (int rank = 0; rank < rank_; ++rank) {
      spoken = spoken.intersect({held.division->of(rank, width).end, width});
    }
    const ValueId padded = spoken.empty()
                               ? kNothing
                               : emit(step::Copy{spoken.shifted(-own.begin), spoken.begin},
                                      {held.value}, {}, whole_.values[like]);
    return held.gathered = sum(padded, like);
  }

  /// Returns this rank's columns under the partition `wanted`, gathering first if necessary.
  ValueId input(Held& held, ValueId like, const Division* wanted) {
    if (held.division == wanted || (held.division != nullptr && wanted != nullptr &&
                                    held.division->cuts_like(*wanted, whole_.values[like].width))) {
      return held.value;
    }
    const ValueId all = all_of(held, like);
    if (wanted == nullptr) return all;
    return emit_part(step::Copy{columns(wanted, like)}, {all}, none, like, wanted).value;
  }
  ValueId input(ValueId value, const Division* wanted) {
    return input(held_[value], value, wanted);
  }

  static std::vector<ParameterId> none() { return {}; }

  /// How a parameter is sharded. An axis with a null partition stays whole.
  struct Cuts {
    const Division* rows = nullptr;
    const Division* columns = nullptr;
    const Division* experts = nullptr;
  };

  ParameterId take(ParameterId id, const Cuts& cuts) {
    const Parameter& parameter = whole_.parameters[id];
    const Matrix& matrix = parameter.matrix;
    const Excerpt part{matrix, part_of(cuts.rows, matrix.rows),
                       part_of(cuts.columns, matrix.columns),
                       part_of(cuts.experts, parameter.count())};
    for (const ParameterId earlier : taken_[id]) {
      if (model().parameters[earlier].part() == part) return earlier;
    }
    // `input_quant` refers to parameters of the unsharded graph, and only experts still need it.
    model().parameters.emplace_back(cut(parameter, part)).input.reset();
    return taken_[id].emplace_back(model().parameters.size() - 1);
  }

  auto taking(const Step& step, const Division* by = nullptr) {
    return [this, &step, by] {
      std::vector<ParameterId> ids;
      ids.reserve(step.parameters.size());
      for (const ParameterId id : step.parameters) ids.push_back(take(id, {.columns = by}));
      return ids;
    };
  }

  /// Adds a node that works on each column, or group of columns, independently.
  Held map(const Step& step, const step::Kind& kind, const Division* by) {
    std::vector<ValueId> inputs;
    inputs.reserve(step.inputs.size());
    for (const ValueId value : step.inputs) inputs.push_back(input(value, by));
    return emit_part(kind, inputs, taking(step), step.output, by);
  }

  /// Returns an activation's partition if every rank holds whole groups, and otherwise null.
  const Division* in_whole_runs(ValueId value, int64_t run) const {
    const Division* by = held_[value].division;
    return by != nullptr && by->is_aligned(whole_.values[value].width, run) ? by : nullptr;
  }

  /// Like `aligned_partition`, for a node that changes the group size. The partition must then
  /// count in whole groups.
  const Division* by_runs(ValueId value, int64_t run) const {
    const Division* by = held_[value].division;
    return by != nullptr && whole_.values[value].width / run % by->total == 0 ? by : nullptr;
  }

  void add(const Step& step, Split split) {
    const Division* given = step.inputs.empty() ? nullptr : held_[step.inputs[0]].division;
    const int64_t width = whole_.values[step.output].width;
    const auto in_runs_of = [&](int64_t run) {
      return map(step, step.kind, in_whole_runs(step.inputs[0], run));
    };
    held_[step.output] = std::visit(
        Overloaded{
            [&](const step::Embed& embed) { return add_embed(step, embed, split); },
            [&](const step::Linear& linear) { return add_linear(step, linear.epilogue, split); },
            [&](const step::Attention& attention) { return add_attention(step, attention); },
            [&](const step::HeadProduct& product) { return add_head_product(step, product); },
            [&](const step::Convolve& /*convolution*/) { return add_convolve(step, given); },
            [&](const step::Delta& delta) { return add_delta(step, delta); },
            [&](const step::RankExperts& rank) { return map(step, rank, nullptr); },
            [&](step::Route route) {
              route.routing.local_experts = held_experts(step);
              return map(step, route, nullptr);
            },
            [&](step::Reweigh reweigh) {
              reweigh.form.local_experts = held_experts(step);
              return map(step, reweigh, nullptr);
            },
            [&](const step::Experts& experts) { return add_experts(step, experts, split); },
            [&](const step::Mix& /*mix*/) { return add_mix(step); },
            [&](const step::Norm& /*norm*/) {
              return in_runs_of(whole_.parameters[step.parameters[0]].matrix.columns);
            },
            [&](const step::Normalize& norm) { return in_runs_of(norm.run); },
            [&](const step::Rope& rope) { return in_runs_of(rope.head_dim); },
            [&](const step::Take& some) {
              return map(step, some, by_runs(step.inputs[0], some.stripes.period));
            },
            [&](const step::Join& join) {
              return map(step, join, by_runs(step.inputs[0], join.runs[0]));
            },
            [&](const step::SigmoidGate& gate) {
              const bool has_one_gate = whole_.values[step.inputs[0]].width != width;
              return map(step, gate, has_one_gate ? nullptr : held_[step.inputs[1]].division);
            },
            [&](const step::Round& round) {
              const bool local = given != nullptr && rounds_locally(round.rounding, *given, width);
              return map(step, round, local ? given : nullptr);
            },
            [&](const step::Gate& gate) {
              return combine(gate.function, held_[step.inputs[0]], held_[step.inputs[1]],
                             step.output);
            },
            [&](const step::Add& /*add*/) {
              return combine(Epilogue::add, held_[step.inputs[0]], held_[step.inputs[1]],
                             step.output);
            },
            [&](const auto& /*columnwise*/) { return map(step, step.kind, given); }},
        step.kind);
  }

  // A gate follows the partition of whichever input is sharded. The residual stream stays
  // replicated. So does any sum, unless both inputs have the same partition, as a matmul and its
  // LoRA update do.
  Held combine(Epilogue epilogue, Held& other, Held& x, ValueId like) {
    const bool adds = epilogue == Epilogue::add;
    const Division* by = adds && x.division != other.division ? nullptr
                         : x.division != nullptr              ? x.division
                                                              : other.division;
    return emit_part(adds ? step::Kind(step::Add{}) : step::Gate{epilogue},
                     {input(other, like, by), input(x, like, by)}, none, like, by);
  }

  Held add_embed(const Step& step, step::Embed embed, Split split) {
    const Parameter& table = whole_.parameters[step.parameters[0]];
    if (split == Split::none || (split == Split::columns && can_cut_columns(table))) {
      const Division* by = split == Split::none ? nullptr : division(table.dimensions[1].axis);
      return emit_part(embed, {}, taking(step, by), step.output, by);
    }
    const Division* by = division(table.dimensions[0].axis);
    embed.held = part_of(by, table.matrix.rows);
    if (embed.held.empty()) return {sum(kNothing, step.output)};
    return {
        sum(emit(embed, {}, {take(step.parameters[0], {.rows = by})}, whole_.values[step.output]),
            step.output)};
  }

  // The epilogue becomes a separate node, and is fused again later where that is still possible.
  Held add_linear(const Step& step, Epilogue epilogue, Split split) {
    const Parameter& weight = whole_.parameters[step.parameters[0]];
    const bool by_columns = split == Split::columns && can_cut_columns(weight);
    const Dimension& along = weight.dimensions[by_columns ? 1 : 0];
    const Division* by = split == Split::none ? nullptr : division(along.axis);
    if (along.axis == Axis::ffn && by != nullptr && !ffn_) ffn_ = part_of(by, along.size);

    Held product = by_columns ? sum_over_columns(step, by) : product_of_rows(step, by);
    // Logits are concatenated on the host.
    if (split != Split::rows && whole_.values[step.output].rows != RowKind::logits) {
      product = {all_of(product, step.output)};
    }
    if (epilogue == Epilogue::none) return product;
    if (product.value != kNothing) model().values[product.value].name += ".product";
    return combine(epilogue, held_[step.inputs[1]], product, step.output);
  }

  Held product_of_rows(const Step& step, const Division* by) {
    const auto parameters = [&] {
      std::vector<ParameterId> ids = {take(step.parameters[0], {.rows = by})};
      if (step.parameters.size() > 1) ids.push_back(take(step.parameters[1], {.columns = by}));
      return ids;
    };
    return emit_part(step::Linear{}, {input(step.inputs[0], nullptr)}, parameters, step.output, by);
  }

  Held sum_over_columns(const Step& step, const Division* by) {
    ValueId part = input(step.inputs[0], by);
    if (part != kNothing) {
      std::vector<ParameterId> ids = {take(step.parameters[0], {.columns = by})};
      if (step.parameters.size() > 1 && rank_ == by->first_holder()) {
        ids.push_back(take(step.parameters[1], {}));
      }
      part = emit(step::Linear{}, {part}, ids, whole_.values[step.output]);
    }
    return {sum(part, step.output)};
  }

  // Attention is sharded by whole heads if its queries are sharded, and is otherwise replicated.
  Held add_attention(const Step& step, step::Attention attention) {
    const Division* queries = held_[step.inputs[0]].division;
    const Division* keys = queries == nullptr ? nullptr : division(Axis::kv_heads);
    const LayerState& state = whole_.states[attention.state];
    const Range heads = part_of(keys, state.heads);
    if (!query_heads_) {
      query_heads_ = part_of(queries, whole_.values[step.output].width / state.value_dim());
      kv_heads_ = heads;
    }
    std::vector<ValueId> inputs;
    for (const ValueId value : step.inputs)
      inputs.push_back(input(value, inputs.empty() ? queries : keys));
    if (heads.empty()) return {kNothing, queries};

    const auto [first, is_new] =
        caches_.try_emplace(attention.state, heads, std::ssize(model().states));
    const bool is_as_first = first->second.first == heads;
    attention.state = !is_new && is_as_first ? first->second.second
                                             : add_state({.heads = heads.size(),
                                                          .head_dim = state.head_dim,
                                                          .window = state.window,
                                                          .latent = state.latent,
                                                          .is_shared = state.is_shared && is_new});
    return emit_part(attention, inputs, taking(step, queries), step.output, queries);
  }

  int add_state(const LayerState& state) {
    model().states.push_back(state);
    return static_cast<int>(model().states.size()) - 1;
  }

  Held add_head_product(const Step& step, const step::HeadProduct& product) {
    const ValueId x = step.inputs.back();
    const ParameterId weight = step.parameters.front();
    const Division* by = by_runs(x, product.form.inputs(whole_.parameters[weight].matrix.columns));
    const auto rows = [&] {
      return std::vector{take(weight, {.rows = product.form.period > 0 ? by : nullptr})};
    };
    return emit_part(product, {input(x, by)}, rows, step.output, by);
  }

  Held add_convolve(const Step& step, const Division* by) {
    const int64_t width = columns(by, step.output).size();
    if (width == 0) return {kNothing, by};
    const ParameterId taps = take(step.parameters.front(), {.rows = by});
    const int state =
        add_state({.fixed_floats = width * (model().parameters[taps].matrix.columns - 1)});
    return emit_part(
        step::Convolve{state}, {held_[step.inputs[0]].value}, [&] { return std::vector{taps}; },
        step.output, by);
  }

  // A delta-net is sharded if its values are, just as attention follows its queries.
  Held add_delta(const Step& step, step::Delta delta) {
    const bool is_cut = held_[step.inputs[2]].division != nullptr;
    const Division* values = is_cut ? division(Axis::query_heads) : nullptr;
    const Division* keys = is_cut ? division(Axis::kv_heads) : nullptr;
    std::vector<ValueId> inputs;
    for (const ValueId value : step.inputs)
      inputs.push_back(input(value, inputs.size() < 2 ? keys : values));
    delta.heads.key_heads = part_of(keys, delta.heads.key_heads).size();
    delta.heads.value_heads = part_of(values, delta.heads.value_heads).size();
    if (delta.heads.value_heads > 0)
      delta.state = add_state({.fixed_floats = delta.heads.floats()});
    return emit_part(delta, inputs, taking(step, values), step.output, values);
  }

  /// Returns this rank's experts if `MoeFfn` reads the node's output. No other node renumbers
  /// experts.
  Range held_experts(const Step& step) const {
    const UnitShares& experts = shares_.at(unit_ + 1);
    const bool is_last = whole_.units[unit_ + 1].steps.front().inputs[1] == step.output;
    return is_last && experts.splits.front() == Split::experts
               ? experts.axes.at(Axis::expert).parts[rank_]
               : RouterParams().local_experts;
  }

  Held add_experts(const Step& step, step::Experts kind, Split split) {
    const Division* width = split == Split::rows ? division(Axis::ffn) : nullptr;
    const Division* dealt = split == Split::experts ? division(Axis::expert) : nullptr;
    const Parameter& down = whole_.parameters[kind.projections.back().weight];
    const Range ffn = part_of(width, down.matrix.columns);
    const Range experts = part_of(dealt, down.count());
    if (!ffn_) {
      ffn_ = ffn;
      experts_ = experts;
    }
    if (ffn.empty() || experts.empty()) return {};

    std::vector<ParameterId> ids;
    const auto keep = [&](ParameterId id, const Division* rows, const Division* columns) {
      return ids.emplace_back(take(id, {rows, columns, dealt}));
    };
    for (step::Experts::Projection& projection : kind.projections) {
      const bool is_down = &projection == &kind.projections.back();
      std::optional<RoundingRule> rule = whole_.parameters[projection.weight].input;
      projection.weight =
          keep(projection.weight, is_down ? nullptr : width, is_down ? width : nullptr);
      if (is_down && width != nullptr && rank_ != width->first_holder()) projection.bias.reset();
      if (projection.bias)
        projection.bias = keep(*projection.bias, nullptr, is_down ? nullptr : width);
      if (!projection.rounds || !rule) continue;
      for (ParameterId& id : rule->parameters) id = keep(id, nullptr, nullptr);
      model().parameters[projection.weight].input = std::move(rule);
    }
    return {emit(kind, {held_[step.inputs[0]].value, held_[step.inputs[1]].value}, ids,
                 whole_.values[step.output])};
  }

  // The combination is linear, so it can come before the all-reduce.
  Held add_mix(const Step& step) {
    ValueId mixed = held_[step.inputs[0]].value;
    if (mixed != kNothing) mixed = map(step, step.kind, nullptr).value;
    return {shares_.at(unit_).splits.front() == Split::none ? mixed : sum(mixed, step.output)};
  }

  const Description& whole_;
  const std::map<int, UnitShares>& shares_;
  int rank_;  // Within the pipeline stage.
  int unit_ = 0;
  std::vector<Held> held_;
  std::map<ParameterId, std::vector<ParameterId>> taken_;
  // For each state of the unsharded graph, the heads and the local state of its first use.
  std::map<int, std::pair<Range, int>> caches_;
  Shard shard_;
  std::optional<Range> query_heads_;
  std::optional<Range> kv_heads_;
  std::optional<Range> ffn_;
  std::optional<Range> experts_;
};

}  // namespace

std::vector<Shard> shard(const Description& model, const Splits& splits,
                         const PipelineStage& stage) {
  const std::vector<int> starts = layer_starts(model);
  const bool is_first = stage.layers.begin == 0;
  const bool is_last = stage.layers.end == std::ssize(model.spec.layers);
  const int first = is_first ? 0 : starts[stage.layers.begin];
  const int end = is_last ? model.head() + 1 : starts[stage.layers.end];
  const std::map<int, UnitShares> shares = share_out(model, splits, {first, end}, stage.weights);

  const auto size = static_cast<int>(stage.weights.size());
  const std::vector<std::vector<ValueId>> carried = carried_values(model);
  std::vector<Shard> shards;
  for (int rank = 0; rank < size; ++rank) {
    Sharder sharder(model, shares, rank);
    if (!is_first) sharder.receive(carried[first], (stage.index - 1) * size + rank);
    for (int unit = first; unit < end; ++unit) sharder.add_unit(unit);
    if (is_last) {
      sharder.deliver_logits();
    } else {
      sharder.send(carried[end], (stage.index + 1) * size + rank);
    }
    shards.push_back(sharder.finish(model.spec.layers[stage.layers.begin]));
  }
  return shards;
}

}  // namespace shardfit
