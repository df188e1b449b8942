#include "model/passes/shard.h"

#include <map>
#include <utility>

#include "base/overloaded.h"
#include "model/passes/partition.h"

namespace shardfit {
namespace {

constexpr ActivationId kAbsent = -1;

/// Returns some rows, columns and experts of a parameter as a new parameter. The weights keep
/// exactly the values of the unsharded parameter, even if an edge falls inside a scale block or the
/// weights are quantized on load.
Parameter slice_parameter(Parameter parameter, const ShardSlice& slice) {
  if (slice == parameter.local_slice()) return parameter;
  parameter.shard_slice = slice;
  parameter.matrix = slice.full.slice(slice.rows).slice_columns(slice.columns);
  // A scheme fits its group size to the row length, so keep the group size of the unsharded row.
  if (parameter.scheme) parameter.scheme->group = slice.full.scaling.group;
  return parameter;
}

/// Builds one rank's graph. It tracks which columns of each activation every rank holds, so that
/// all ranks issue their collectives at the same places.
class Sharder {
 public:
  Sharder(const Graph& full, const std::map<int, UnitSharding>& shardings, int rank)
      : full_(full), shardings_(shardings), rank_(rank), local_(full.activations.size()) {
    model().config = full.config;
    model().unused_modules = full.unused_modules;
    model().adapter = full.adapter;
  }

  void add_unit(int index) {
    const PlacementUnit& unit = full_.units[index];
    unit_ = index;
    model().units.push_back({unit.module, {}, unit.children, unit.precedes_blocks});
    for (size_t i = 0; i < unit.nodes.size(); ++i)
      add(unit.nodes[i], shardings_.at(index).splits[i]);
  }

  /// Adds the unit that takes the place of the embedding.
  void receive(std::span<const ActivationId> activations, int from) {
    model().units.emplace_back();
    for (const ActivationId activation : activations)
      local_[activation] = {emit(node::Receive{from}, {}, {}, full_.activations[activation])};
  }

  /// Adds the units that take the place of the final norm and the LM head.
  void send(std::span<const ActivationId> activations, int to) {
    // The all-gathers go into the last block, so that the new unit starts with a `Send`.
    for (const ActivationId activation : activations) all_gather(local_[activation], activation);
    model().units.emplace_back();
    for (const ActivationId activation : activations) {
      emit(node::Send{to}, {all_gather(local_[activation], activation)}, {},
           {"", full_.activations[activation].rows, 0});
    }
    model().units.emplace_back();
  }

  void assign_logits() {
    const ActivationId logits = full_.units.back().output();
    const bool delivers = local_[logits].partition != nullptr || rank_ == 0;
    if (delivers) shard_.logits = columns(local_[logits].partition, logits);
  }

  Shard finish(const LayerConfig& first_layer) {
    shard_.query_heads = query_heads_.value_or(Range{0, first_layer.query_heads});
    shard_.kv_heads = kv_heads_.value_or(Range{0, first_layer.kv_heads});
    shard_.ffn = ffn_.value_or(Range{0, first_layer.ffn});
    shard_.experts = experts_.value_or(Range{0, first_layer.experts});
    fuse(model());
    return std::move(shard_);
  }

 private:
  /// This rank's part of an activation of the unsharded graph.
  struct LocalActivation {
    ActivationId id = kAbsent;
    const Partition* partition = nullptr;  ///< Null if the activation is replicated.
    ActivationId gathered = kAbsent;
  };

  /// How a parameter is sharded. An axis with a null partition stays whole.
  struct ParameterPartitions {
    const Partition* rows = nullptr;  ///< For a vector such as a bias, this splits the elements.
    const Partition* columns = nullptr;
    const Partition* experts = nullptr;
  };

  Graph& model() { return shard_.model; }
  const Partition* partition_of(Axis axis) const { return &shardings_.at(unit_).axes.at(axis); }
  Range part_of(const Partition* partition, int64_t size) const {
    return partition == nullptr ? Range{0, size} : partition->of(rank_, size);
  }
  Range columns(const Partition* partition, ActivationId like) const {
    return part_of(partition, full_.activations[like].width);
  }

  ActivationId emit(const node::Kind& kind, const std::vector<ActivationId>& inputs,
                    const std::vector<ParameterId>& parameters, const Activation& output) {
    return model().add_node({kind, inputs, parameters}, output);
  }

  /// Emits a node that computes this rank's columns of `like`, unless the rank has no columns.
  LocalActivation emit_part(const node::Kind& kind, const std::vector<ActivationId>& inputs,
                            ActivationId like, const Partition* partition,
                            std::vector<ParameterId> parameters,
                            const ParameterPartitions& partitions) {
    Activation output = full_.activations[like];
    output.width = columns(partition, like).size();
    if (output.width == 0) return {kAbsent, partition};
    for (ParameterId& id : parameters) id = shard_parameter(id, partitions);
    return {emit(kind, inputs, parameters, output), partition};
  }

  /// Sums the ranks' partial results. A rank without a result contributes zeros.
  ActivationId all_reduce(ActivationId part, ActivationId like) {
    const Activation& output = full_.activations[like];
    if (part == kAbsent) part = emit(node::Copy{}, {}, {}, {"", output.rows, output.width});
    model().activations[part].name = output.name + ".part";
    return emit(node::AllReduce{}, {part}, {}, output);
  }

  ActivationId all_gather(LocalActivation& local_activation, ActivationId like) {
    if (local_activation.partition == nullptr) return local_activation.id;
    if (local_activation.gathered != kAbsent) return local_activation.gathered;
    // If several ranks hold the same KV head, only the first contributes it.
    const int64_t width = full_.activations[like].width;
    const Range own = columns(local_activation.partition, like);
    Range contributed = own;
    for (int rank = 0; rank < rank_; ++rank) {
      contributed = contributed.intersect({local_activation.partition->of(rank, width).end, width});
    }
    const ActivationId padded =
        contributed.empty() ? kAbsent
                            : emit(node::Copy{contributed.shifted(-own.begin), contributed.begin},
                                   {local_activation.id}, {}, full_.activations[like]);
    return local_activation.gathered = all_reduce(padded, like);
  }

  /// Returns this rank's columns under the partition `wanted`, gathering first if necessary.
  ActivationId input(LocalActivation& local_activation, ActivationId like,
                     const Partition* wanted) {
    if (local_activation.partition == wanted ||
        (local_activation.partition != nullptr && wanted != nullptr &&
         local_activation.partition->splits_like(*wanted, full_.activations[like].width))) {
      return local_activation.id;
    }
    const ActivationId all = all_gather(local_activation, like);
    if (wanted == nullptr) return all;
    return emit_part(node::Copy{columns(wanted, like)}, {all}, like, wanted, {}, {}).id;
  }
  ActivationId input(ActivationId activation, const Partition* wanted) {
    return input(local_[activation], activation, wanted);
  }

  ParameterId shard_parameter(ParameterId id, ParameterPartitions partitions) {
    const Parameter& parameter = full_.parameters[id];
    if (parameter.is_vector()) partitions.columns = std::exchange(partitions.rows, nullptr);
    const Matrix& matrix = parameter.matrix;
    const ShardSlice part{matrix, part_of(partitions.rows, matrix.rows),
                          part_of(partitions.columns, matrix.columns),
                          part_of(partitions.experts, parameter.count())};
    for (const ParameterId earlier : sharded_parameters_[id]) {
      if (model().parameters[earlier].local_slice() == part) return earlier;
    }
    // `input_quant` refers to parameters of the unsharded graph, and only experts still need it.
    model().parameters.emplace_back(slice_parameter(parameter, part)).input_quant.reset();
    return sharded_parameters_[id].emplace_back(model().parameters.size() - 1);
  }

  /// Adds a node that works on each column, or group of columns, independently.
  LocalActivation add_columnwise(const Node& node, const node::Kind& kind,
                                 const Partition* partition) {
    std::vector<ActivationId> inputs = node.inputs;
    for (ActivationId& activation : inputs) activation = input(activation, partition);
    return emit_part(kind, inputs, node.output, partition, node.parameters, {});
  }

  /// Returns an activation's partition if every rank holds whole groups, and otherwise null.
  const Partition* aligned_partition(ActivationId x, int64_t group_size) const {
    const Partition* partition = local_[x].partition;
    if (partition == nullptr) return nullptr;
    return partition->is_aligned(full_.activations[x].width, group_size) ? partition : nullptr;
  }

  /// Like `aligned_partition`, for a node that changes the group size. The partition must then
  /// count in whole groups.
  const Partition* partition_by_groups(ActivationId x, int64_t group_size) const {
    const Partition* partition = local_[x].partition;
    if (partition == nullptr) return nullptr;
    return full_.activations[x].width / group_size % partition->total == 0 ? partition : nullptr;
  }

  void add(const Node& node, Split split) {
    const Partition* input_partition =
        node.inputs.empty() ? nullptr : local_[node.inputs[0]].partition;
    const int64_t width = full_.activations[node.output].width;
    const auto add_in_groups_of = [&](int64_t group_size) {
      return add_columnwise(node, node.kind, aligned_partition(node.inputs[0], group_size));
    };
    local_[node.output] = std::visit(
        Overloaded{
            [&](const node::Embedding& embed) { return add_embedding(node, embed, split); },
            [&](const node::Linear& linear) { return add_linear(node, linear.epilogue, split); },
            [&](const node::Attention& attention) { return add_attention(node, attention); },
            [&](const node::PerHeadMatmul& matmul) { return add_per_head_matmul(node, matmul); },
            [&](const node::CausalConv1d& /*conv*/) { return add_causal_conv1d(node); },
            [&](const node::GatedDeltaNet& delta) { return add_gated_delta_net(node, delta); },
            [&](const node::GroupedTopK& rank) { return add_columnwise(node, rank, nullptr); },
            [&](node::Route route) {
              route.routing.local_experts = local_experts(node);
              return add_columnwise(node, route, nullptr);
            },
            [&](node::RouterWeights router_weights) {
              router_weights.params.local_experts = local_experts(node);
              return add_columnwise(node, router_weights, nullptr);
            },
            [&](const node::MoeFfn& experts) { return add_moe_ffn(node, experts, split); },
            [&](const node::MoeCombine& /*combine*/) { return add_moe_combine(node); },
            [&](const node::Norm& /*norm*/) {
              return add_in_groups_of(full_.parameters[node.parameters[0]].matrix.columns);
            },
            [&](const node::WeightlessRmsNorm& norm) { return add_in_groups_of(norm.group_size); },
            [&](const node::Rope& rope) { return add_in_groups_of(rope.head_dim); },
            [&](const node::Slice& slice) {
              return add_columnwise(node, slice,
                                    partition_by_groups(node.inputs[0], slice.slice.period));
            },
            [&](const node::Concat& concat) {
              return add_columnwise(node, concat,
                                    partition_by_groups(node.inputs[0], concat.widths[0]));
            },
            [&](const node::SigmoidGate& gate) {
              const bool has_one_gate = full_.activations[node.inputs[0]].width != width;
              return add_columnwise(node, gate,
                                    has_one_gate ? nullptr : local_[node.inputs[1]].partition);
            },
            [&](const node::FakeQuant& fake_quant) {
              const bool local =
                  input_partition != nullptr &&
                  can_fake_quantize_locally(fake_quant.params, *input_partition, width);
              return add_columnwise(node, fake_quant, local ? input_partition : nullptr);
            },
            [&](const node::Gate& gate) {
              return combine(gate.function, local_[node.inputs[0]], local_[node.inputs[1]],
                             node.output);
            },
            [&](const node::Add& /*add*/) {
              return combine(Epilogue::add, local_[node.inputs[0]], local_[node.inputs[1]],
                             node.output);
            },
            [&](const auto& /*columnwise*/) {
              return add_columnwise(node, node.kind, input_partition);
            }},
        node.kind);
  }

  // A gate follows the partition of whichever input is sharded. The residual stream stays
  // replicated. So does any sum, unless both inputs have the same partition, as a matmul and its
  // LoRA update do.
  LocalActivation combine(Epilogue epilogue, LocalActivation& other, LocalActivation& x,
                          ActivationId like) {
    const bool adds = epilogue == Epilogue::add;
    const Partition* partition = adds && x.partition != other.partition ? nullptr
                                 : x.partition != nullptr               ? x.partition
                                                                        : other.partition;
    return emit_part(adds ? node::Kind(node::Add{}) : node::Gate{epilogue},
                     {input(other, like, partition), input(x, like, partition)}, like, partition,
                     {}, {});
  }

  LocalActivation add_embedding(const Node& node, node::Embedding embed, Split split) {
    const Parameter& weight = full_.parameters[node.parameters[0]];
    if (split == Split::none || (split == Split::columns && weight.can_slice_columns())) {
      const Partition* partition =
          split == Split::none ? nullptr : partition_of(weight.dimensions[1].axis);
      return emit_part(embed, {}, node.output, partition, node.parameters, {.columns = partition});
    }
    const Partition* partition = partition_of(weight.dimensions[0].axis);
    embed.local_rows = part_of(partition, weight.matrix.rows);
    if (embed.local_rows.empty()) return {all_reduce(kAbsent, node.output)};
    return {all_reduce(emit(embed, {}, {shard_parameter(node.parameters[0], {.rows = partition})},
                            full_.activations[node.output]),
                       node.output)};
  }

  // The epilogue becomes a separate node, and is fused again later where that is still possible.
  LocalActivation add_linear(const Node& node, Epilogue epilogue, Split split) {
    const Parameter& weight = full_.parameters[node.parameters[0]];
    const bool by_columns = split == Split::columns && weight.can_slice_columns();
    const Dimension& along = weight.dimensions[by_columns ? 1 : 0];
    const Partition* partition = split == Split::none ? nullptr : partition_of(along.axis);
    if (along.axis == Axis::ffn && partition != nullptr && !ffn_)
      ffn_ = part_of(partition, along.size);

    LocalActivation result =
        by_columns ? row_parallel_linear(node, partition) : column_parallel_linear(node, partition);
    // Logits are concatenated on the host.
    if (split != Split::rows && full_.activations[node.output].rows != RowKind::logits) {
      result = {all_gather(result, node.output)};
    }
    if (epilogue == Epilogue::none) return result;
    if (result.id != kAbsent) model().activations[result.id].name += ".product";
    return combine(epilogue, local_[node.inputs[1]], result, node.output);
  }

  LocalActivation column_parallel_linear(const Node& node, const Partition* partition) {
    return emit_part(node::Linear{}, {input(node.inputs[0], nullptr)}, node.output, partition,
                     node.parameters, {.rows = partition});
  }

  LocalActivation row_parallel_linear(const Node& node, const Partition* partition) {
    ActivationId part = input(node.inputs[0], partition);
    if (part != kAbsent) {
      std::vector<ParameterId> ids = {shard_parameter(node.parameters[0], {.columns = partition})};
      if (node.parameters.size() > 1 && rank_ == partition->first_holder()) {
        ids.push_back(shard_parameter(node.parameters[1], {}));
      }
      part = emit(node::Linear{}, {part}, ids, full_.activations[node.output]);
    }
    return {all_reduce(part, node.output)};
  }

  // Attention is sharded by whole heads if its queries are sharded, and is otherwise replicated.
  LocalActivation add_attention(const Node& node, node::Attention attention) {
    const Partition* queries = local_[node.inputs[0]].partition;
    const Partition* keys = queries == nullptr ? nullptr : partition_of(Axis::kv_heads);
    const LayerState& state = full_.states[attention.state];
    const Range heads = part_of(keys, state.heads);
    if (!query_heads_) {
      query_heads_ = part_of(queries, full_.activations[node.output].width / state.value_dim());
      kv_heads_ = heads;
    }
    std::vector<ActivationId> inputs;
    for (const ActivationId activation : node.inputs)
      inputs.push_back(input(activation, inputs.empty() ? queries : keys));
    if (heads.empty()) return {kAbsent, queries};

    const auto [first, is_new] =
        caches_.try_emplace(attention.state, heads, std::ssize(model().states));
    const bool is_as_first = first->second.first == heads;
    attention.state = !is_new && is_as_first
                          ? first->second.second
                          : model().add_state({.heads = heads.size(),
                                               .head_dim = state.head_dim,
                                               .window = state.window,
                                               .latent_dim = state.latent_dim,
                                               .is_shared = state.is_shared && is_new});
    return emit_part(attention, inputs, node.output, queries, node.parameters, {.rows = queries});
  }

  LocalActivation add_per_head_matmul(const Node& node, const node::PerHeadMatmul& matmul) {
    const ActivationId x = node.inputs.back();
    const ParameterId weight = node.parameters.front();
    const Partition* partition =
        partition_by_groups(x, matmul.head_rows.inputs(full_.parameters[weight].matrix.columns));
    return emit_part(matmul, {input(x, partition)}, node.output, partition, {weight},
                     {.rows = matmul.head_rows.period > 0 ? partition : nullptr});
  }

  LocalActivation add_causal_conv1d(const Node& node) {
    const LocalActivation x = local_[node.inputs[0]];
    const int64_t width = columns(x.partition, node.output).size();
    if (width == 0) return {kAbsent, x.partition};
    const int64_t kernel_size = full_.parameters[node.parameters.front()].matrix.columns;
    const node::CausalConv1d conv{
        model().add_state({.recurrent_floats = width * (kernel_size - 1)})};
    return emit_part(conv, {x.id}, node.output, x.partition, node.parameters,
                     {.rows = x.partition});
  }

  // A delta-net is sharded if its values are, just as attention follows its queries.
  LocalActivation add_gated_delta_net(const Node& node, node::GatedDeltaNet delta) {
    const bool is_sharded = local_[node.inputs[2]].partition != nullptr;
    const Partition* values = is_sharded ? partition_of(Axis::query_heads) : nullptr;
    const Partition* keys = is_sharded ? partition_of(Axis::kv_heads) : nullptr;
    std::vector<ActivationId> inputs;
    for (const ActivationId activation : node.inputs)
      inputs.push_back(input(activation, inputs.size() < 2 ? keys : values));
    delta.heads.key_heads = part_of(keys, delta.heads.key_heads).size();
    delta.heads.value_heads = part_of(values, delta.heads.value_heads).size();
    if (delta.heads.value_heads > 0)
      delta.state = model().add_state({.recurrent_floats = delta.heads.floats()});
    return emit_part(delta, inputs, node.output, values, node.parameters, {.rows = values});
  }

  /// Returns this rank's experts if `MoeFfn` reads the node's output. No other node renumbers
  /// experts.
  Range local_experts(const Node& node) const {
    const UnitSharding& experts = shardings_.at(unit_ + 1);
    const bool is_last = full_.units[unit_ + 1].nodes.front().inputs[1] == node.output;
    return is_last && experts.splits.front() == Split::experts
               ? experts.axes.at(Axis::expert).parts[rank_]
               : RouterParams().local_experts;
  }

  LocalActivation add_moe_ffn(const Node& node, node::MoeFfn kind, Split split) {
    const Partition* width = split == Split::rows ? partition_of(Axis::ffn) : nullptr;
    const Partition* expert_partition =
        split == Split::experts ? partition_of(Axis::expert) : nullptr;
    const Parameter& down = full_.parameters[kind.projections.back().weight];
    const Range ffn = part_of(width, down.matrix.columns);
    const Range experts = part_of(expert_partition, down.count());
    if (!ffn_) {
      ffn_ = ffn;
      experts_ = experts;
    }
    if (ffn.empty() || experts.empty()) return {};

    std::vector<ParameterId> ids;
    const auto keep = [&](ParameterId id, const Partition* rows, const Partition* columns) {
      return ids.emplace_back(shard_parameter(id, {rows, columns, expert_partition}));
    };
    for (node::MoeFfn::Projection& projection : kind.projections) {
      const bool is_down = &projection == &kind.projections.back();
      std::optional<FakeQuantRule> rule = full_.parameters[projection.weight].input_quant;
      projection.weight =
          keep(projection.weight, is_down ? nullptr : width, is_down ? width : nullptr);
      if (is_down && width != nullptr && rank_ != width->first_holder()) projection.bias.reset();
      if (projection.bias)
        projection.bias = keep(*projection.bias, is_down ? nullptr : width, nullptr);
      if (!projection.quantizes_input || !rule) continue;
      for (ParameterId& id : rule->parameters) id = keep(id, nullptr, nullptr);
      model().parameters[projection.weight].input_quant = std::move(rule);
    }
    return {emit(kind, {local_[node.inputs[0]].id, local_[node.inputs[1]].id}, ids,
                 full_.activations[node.output])};
  }

  // The combination is linear, so it can come before the all-reduce.
  LocalActivation add_moe_combine(const Node& node) {
    ActivationId mixed = local_[node.inputs[0]].id;
    if (mixed != kAbsent) mixed = add_columnwise(node, node.kind, nullptr).id;
    return {shardings_.at(unit_).splits.front() == Split::none ? mixed
                                                               : all_reduce(mixed, node.output)};
  }

  const Graph& full_;
  const std::map<int, UnitSharding>& shardings_;
  int rank_;  // Within the pipeline stage.
  int unit_ = 0;
  std::vector<LocalActivation> local_;
  std::map<ParameterId, std::vector<ParameterId>> sharded_parameters_;
  // For each state of the unsharded graph, the heads and the local state of its first use.
  std::map<int, std::pair<Range, int>> caches_;
  Shard shard_;
  std::optional<Range> query_heads_;
  std::optional<Range> kv_heads_;
  std::optional<Range> ffn_;
  std::optional<Range> experts_;
};

}  // namespace

std::vector<Shard> shard(const Graph& model, const Splits& splits, const PipelineStage& stage) {
  const std::vector<int> starts = layer_starts(model);
  const bool is_first = stage.layers.begin == 0;
  const bool is_last = stage.layers.end == std::ssize(model.config.layers);
  const int first = is_first ? 0 : starts[stage.layers.begin];
  const int end = is_last ? model.lm_head() + 1 : starts[stage.layers.end];
  const std::map<int, UnitSharding> shardings =
      partition_units(model, splits, {first, end}, stage.weights);

  const auto size = static_cast<int>(stage.weights.size());
  const std::vector<std::vector<ActivationId>> live_in = live_in_activations(model);
  std::vector<Shard> shards;
  for (int rank = 0; rank < size; ++rank) {
    Sharder sharder(model, shardings, rank);
    if (!is_first) sharder.receive(live_in[first], (stage.index - 1) * size + rank);
    for (int unit = first; unit < end; ++unit) sharder.add_unit(unit);
    if (is_last) {
      sharder.assign_logits();
    } else {
      sharder.send(live_in[end], (stage.index + 1) * size + rank);
    }
    shards.push_back(sharder.finish(model.config.layers[stage.layers.begin]));
  }
  return shards;
}

}  // namespace shardfit
