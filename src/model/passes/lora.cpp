#include "model/passes/lora.h"

#include <map>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

/// A linear module of transformers. A fused module has several weights in the graph.
struct LinearModule {
  std::string name;
  std::vector<ParameterId> weights;
  bool is_in_block = true;

  std::string lora_a() const { return name + ".lora_A.weight"; }
  std::string lora_b() const { return name + ".lora_B.weight"; }
};

std::vector<LinearModule> linear_modules(const Graph& model) {
  std::vector<LinearModule> modules;
  for (int unit = 0; unit < model.lm_head(); ++unit) {
    for (const Node& node : model.units[unit].nodes) {
      if (!node.is_linear_module()) continue;
      const Parameter& weight = model.parameters[node.parameters.front()];
      if (weight.never_quantized) continue;
      const std::string name =
          weight.aliases.empty() ? std::string(parent_of(weight.name)) : weight.aliases.front();
      if (modules.empty() || modules.back().name != name)
        modules.push_back({name, {}, !model.units[unit].precedes_blocks});
      modules.back().weights.push_back(node.parameters.front());
    }
  }
  return modules;
}

const UnusedModule* unused_module_of(const Graph& model, const std::string& tensor) {
  const auto found = std::ranges::find_if(model.unused_modules, [&](const UnusedModule& unused) {
    return tensor.starts_with(unused.name + ".");
  });
  return found == model.unused_modules.end() ? nullptr : &*found;
}

class AdapterBinder {
 public:
  AdapterBinder(Graph& model, const AdapterFiles& adapter)
      : model_(model),
        adapter_(adapter),
        where_(adapter.file ? printable(adapter.file->path().string()) : "") {}

  std::vector<LoraPair> bind(const Reporter& reporter) {
    const std::vector<LinearModule> modules = linear_modules(model_);
    reject_unknown_tensors(modules, reporter);
    for (const LinearModule& module : modules) {
      if (adapter_.config.targets_module(module.name) || is_stored(module)) bind(module);
    }
    if (pairs_.empty()) fail("{} has no weights for this model", where_);
    return std::move(pairs_);
  }

 private:
  bool is_stored(const LinearModule& module) const {
    if (!adapter_.tensors.contains(module.lora_a()) && !adapter_.tensors.contains(module.lora_b()))
      return false;
    const JsonField targets = adapter_.config.field("target_modules");
    if (!targets.given()) return true;
    targets.reject(fmt::format("leaves out {}, for which the adapter has weights", module.name));
  }

  void reject_unknown_tensors(const std::vector<LinearModule>& modules,
                              const Reporter& reporter) const {
    std::set<std::string> known;
    for (const LinearModule& module : modules) known.insert({module.lora_a(), module.lora_b()});
    for (const auto& [name, tensor] : adapter_.tensors) {
      if (known.contains(name)) continue;
      if (const UnusedModule* tower = unused_module_of(model_, name)) {
        reporter.warn(
            fmt::format("only the text model runs or trains; the adapter's weights for {} are "
                        "not used or changed",
                        tower->name));
        continue;
      }
      fail(
          "{}: tensor {} is for no linear layer of this model's blocks; the adapter is for another "
          "model, or adapts what is not supported: an embedding, the LM head, a router or experts",
          where_, quote(tensor.name));
    }
  }

  StoredWeight find(const std::string& name, const std::vector<int64_t>& shape) const {
    if (!adapter_.file)
      return unquantized_weight({name, "F32", shape, 0, 4 * uint64_t(shape[0] * shape[1])});
    const auto found = adapter_.tensors.find(name);
    if (found == adapter_.tensors.end()) {
      fail("{} lacks {}, which its config calls for; the adapter is for another model", where_,
           name);
    }
    const TensorInfo& tensor = found->second;
    if (tensor.shape != shape) {
      fail(
          "{}: tensor {} has the shape {}, where this model and the rank call for {}; the adapter "
          "is for another model",
          where_, quote(tensor.name), shape_text(tensor.shape), shape_text(shape));
    }
    if (!encoding_of_dtype(tensor.dtype)) {
      fail("{}: tensor {} is {}, but must be BF16, F16 or F32", where_, quote(tensor.name),
           tensor.dtype);
    }
    return unquantized_weight(tensor);
  }

  ParameterId add(const std::string& name, const std::vector<Dimension>& dimensions,
                  const StoredWeight& source, std::vector<std::string> aliases) {
    model_.parameters.push_back({.name = name,
                                 .dimensions = dimensions,
                                 .matrix = source.matrix,
                                 .sources = std::make_shared<std::vector<StoredWeight>>(1, source),
                                 .never_quantized = true,
                                 .aliases = std::move(aliases)});
    return static_cast<ParameterId>(model_.parameters.size()) - 1;
  }

  void bind(const LinearModule& module) {
    const Dimension rank{Axis::lora_rank, adapter_.config.rank(module.name)};
    const Dimension inputs = model_.parameters[module.weights.front()].dimensions.back();
    int64_t all_outputs = 0;
    for (const ParameterId id : module.weights) all_outputs += model_.parameters[id].matrix.rows;
    const ParameterId lora_a = add(module.lora_a(), {rank, inputs},
                                   find(module.lora_a(), {rank.size, inputs.size}), {module.name});
    const StoredWeight full_lora_b = find(module.lora_b(), {all_outputs, rank.size});
    Range rows;
    for (const ParameterId id : module.weights) {
      const Dimension outputs = model_.parameters[id].dimensions.front();
      rows = {rows.end, rows.end + outputs.size};
      const ParameterId lora_b = add(module.lora_b(), {outputs, rank}, full_lora_b.slice(rows),
                                     {model_.parameters[id].name, module.name});
      pairs_.push_back({id, lora_a, lora_b, adapter_.config.scale(module.name)});
    }
  }

  Graph& model_;
  const AdapterFiles& adapter_;
  std::string where_;
  std::vector<LoraPair> pairs_;
};

void add_lora_nodes(Graph& model, PlacementUnit& unit,
                    const std::map<ParameterId, LoraPair>& pairs) {
  std::vector<Node> nodes;
  std::map<ParameterId, ActivationId> projected_down;  // Shared by the parts of a fused module.
  for (Node& node : unit.nodes) {
    const auto found = node.is<node::Linear, node::PerHeadMatmul>()
                           ? pairs.find(node.parameters.front())
                           : pairs.end();
    if (found == pairs.end()) {
      nodes.push_back(std::move(node));
      continue;
    }
    const LoraPair& pair = found->second;
    const Activation original = model.activations[node.output];
    const auto emit = [&](Node next, const char* ending, int64_t width) {
      return model.add_node(nodes, std::move(next), {original.name + ending, original.rows, width});
    };
    const Matrix& lora_a = model.parameters[pair.lora_a].matrix;
    const auto project_down = [&](const node::Kind& kind, ParameterId weight, int64_t width) {
      const ActivationId low = emit({kind, {node.inputs.back()}, {weight}}, ".lora_A", width);
      return emit({node::Unary{{UnaryOp::Kind::scale, pair.scale}}, {low}}, ".scaled", width);
    };
    if (const auto* per_head = std::get_if<node::PerHeadMatmul>(&node.kind)) {
      // All heads share `lora_a`, and a transposed matmul applies `lora_a` last.
      std::array halves = {
          std::pair(node::PerHeadMatmul{{0, {0, lora_a.rows}, per_head->head_rows.transposed}},
                    pair.lora_a),
          std::pair(*per_head, pair.lora_b)};
      if (per_head->head_rows.transposed) std::swap(halves[0], halves[1]);
      const int64_t heads = original.width / per_head->head_rows.outputs(lora_a.columns);
      const ActivationId low = project_down(halves[0].first, halves[0].second, heads * lora_a.rows);
      const ActivationId update =
          emit({halves[1].first, {low}, {halves[1].second}}, ".lora_B", original.width);
      const ActivationId base = emit(node, ".base_layer", original.width);
      nodes.push_back({node::Add{}, {base, update}, {}, node.output});
      continue;
    }
    if (!projected_down.contains(pair.lora_a))
      projected_down[pair.lora_a] = project_down(node::Linear{}, pair.lora_a, lora_a.rows);
    const ActivationId base = emit(node, ".base_layer", original.width);
    nodes.push_back({node::Linear{Epilogue::add},
                     {projected_down[pair.lora_a], base},
                     {pair.lora_b},
                     node.output});
  }
  unit.nodes = std::move(nodes);
}

}  // namespace

AdapterConfig new_adapter(const Graph& model, int64_t rank, double alpha,
                          std::vector<std::string> targets, const std::string& base_model) {
  const std::vector<LinearModule> modules = linear_modules(model);
  std::vector<std::string> leaves;
  for (const LinearModule& module : modules) {
    if (module.is_in_block && std::ranges::count(leaves, leaf_of(module.name)) == 0)
      leaves.emplace_back(leaf_of(module.name));
  }
  if (targets.empty() || targets == std::vector<std::string>{"all-linear"}) targets = leaves;
  std::vector<std::string> names;
  for (const std::string& target : targets) {
    const size_t before = names.size();
    for (const LinearModule& module : modules) {
      if (ends_with_segments(module.name, target)) names.push_back(module.name);
    }
    if (names.size() > before) continue;
    fail("--lora-targets: {} names no linear layer of a block; they are {}", quote(target),
         join(leaves, ", "));
  }
  // PEFT would also match a short name in a vision encoder, or among the experts.
  const bool is_ambiguous =
      !model.unused_modules.empty() || std::ranges::any_of(model.units, &PlacementUnit::is_experts);
  return {rank, alpha, is_ambiguous ? names : targets, model.config.conv1d, base_model};
}

std::map<std::string, TensorInfo> unused_adapter_tensors(const Graph& model,
                                                         const AdapterFiles& adapter) {
  std::map<std::string, TensorInfo> tensors = adapter.tensors;
  std::erase_if(tensors,
                [&](const auto& entry) { return unused_module_of(model, entry.first) == nullptr; });
  return tensors;
}

std::vector<LoraPair> add_adapter(Graph& model, const AdapterFiles& adapter,
                                  const Reporter& reporter) {
  std::vector<LoraPair> pairs = AdapterBinder(model, adapter).bind(reporter);
  std::map<ParameterId, LoraPair> by_weight;
  for (const LoraPair& pair : pairs) by_weight[pair.weight] = pair;
  for (PlacementUnit& unit : model.units) add_lora_nodes(model, unit, by_weight);
  model.adapter = adapter.file;
  return pairs;
}

}  // namespace shardfit
