#include "model/adapters.h"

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
};

std::vector<LinearModule> linear_modules(const Description& model) {
  std::vector<LinearModule> modules;
  for (int unit = 0; unit < model.head(); ++unit) {
    for (const Step& step : model.units[unit].steps) {
      if (!step.is_layer()) continue;
      const Parameter& weight = model.parameters[step.parameters.front()];
      if (weight.stays_exact) continue;
      const std::string name =
          weight.aliases.empty() ? std::string(parent_of(weight.name)) : weight.aliases.front();
      if (modules.empty() || modules.back().name != name)
        modules.push_back({name, {}, !model.units[unit].feeds_blocks});
      modules.back().weights.push_back(step.parameters.front());
    }
  }
  return modules;
}

const IdleModule* idle_module_of(const Description& model, const std::string& tensor) {
  const auto found = std::ranges::find_if(model.idle_modules, [&](const IdleModule& idle) {
    return tensor.starts_with(idle.name + ".");
  });
  return found == model.idle_modules.end() ? nullptr : &*found;
}

class AdapterBinder {
 public:
  AdapterBinder(Description& model, const AdapterFiles& adapter)
      : model_(model),
        adapter_(adapter),
        where_(adapter.file ? printable(adapter.file->path().string()) : "") {}

  std::vector<LowRank> bind(const Reporter& reporter) {
    const std::vector<LinearModule> modules = linear_modules(model_);
    refuse_strangers(modules, reporter);
    for (const LinearModule& module : modules) {
      if (adapter_.config.targets_module(module.name) || is_stored(module)) bind(module);
    }
    if (pairs_.empty()) fail("{} has no weights for this model", where_);
    return std::move(pairs_);
  }

 private:
  static std::string down_of(const LinearModule& module) { return module.name + ".lora_A.weight"; }
  static std::string up_of(const LinearModule& module) { return module.name + ".lora_B.weight"; }

  bool is_stored(const LinearModule& module) const {
    if (!adapter_.tensors.contains(down_of(module)) && !adapter_.tensors.contains(up_of(module)))
      return false;
    const JsonField targets = adapter_.config.field("target_modules");
    if (!targets.given()) return true;
    targets.reject(fmt::format("leaves out {}, for which the adapter has weights", module.name));
  }

  void refuse_strangers(const std::vector<LinearModule>& modules, const Reporter& reporter) const {
    std::set<std::string> known;
    for (const LinearModule& module : modules) known.insert({down_of(module), up_of(module)});
    for (const auto& [name, tensor] : adapter_.tensors) {
      if (known.contains(name)) continue;
      if (const IdleModule* tower = idle_module_of(model_, name)) {
        reporter.warn(
            fmt::format("only the text model runs or trains; the adapter's weights for {} are only "
                        "carried along",
                        tower->name));
        continue;
      }
      fail(
          "{}: tensor {} is for no linear layer of this model's blocks; the adapter is for another "
          "model, or adapts what is not supported: an embedding, the head, a router or experts",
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
                                 .stays_exact = true,
                                 .aliases = std::move(aliases)});
    return static_cast<ParameterId>(model_.parameters.size()) - 1;
  }

  void bind(const LinearModule& module) {
    const Dimension rank{Axis::rank, adapter_.config.rank(module.name)};
    const Dimension inputs = model_.parameters[module.weights.front()].dimensions.back();
    int64_t all_outputs = 0;
    for (const ParameterId id : module.weights) all_outputs += model_.parameters[id].matrix.rows;
    const ParameterId down = add(down_of(module), {rank, inputs},
                                 find(down_of(module), {rank.size, inputs.size}), {module.name});
    const StoredWeight ups = find(up_of(module), {all_outputs, rank.size});
    Range rows;
    for (const ParameterId id : module.weights) {
      const Dimension outputs = model_.parameters[id].dimensions.front();
      rows = {rows.end, rows.end + outputs.size};
      const ParameterId up = add(up_of(module), {outputs, rank}, ups.slice(rows),
                                 {model_.parameters[id].name, module.name});
      pairs_.push_back({id, down, up, adapter_.config.scale(module.name)});
    }
  }

  Description& model_;
  const AdapterFiles& adapter_;
  std::string where_;
  std::vector<LowRank> pairs_;
};

void add_low_rank_steps(Description& model, Unit& unit,
                        const std::map<ParameterId, LowRank>& pairs) {
  std::vector<Step> steps;
  std::map<ParameterId, ValueId> narrowed;  // Shared by the parts of a fused module.
  for (Step& step : unit.steps) {
    const auto found = step.is<step::Linear, step::HeadProduct>()
                           ? pairs.find(step.parameters.front())
                           : pairs.end();
    if (found == pairs.end()) {
      steps.push_back(std::move(step));
      continue;
    }
    const LowRank& pair = found->second;
    const Value whole = model.values[step.output];
    const auto emit = [&](Step next, const char* ending, int64_t width) {
      next.output = static_cast<ValueId>(model.values.size());
      model.values.push_back({whole.name + ending, whole.rows, width});
      return steps.emplace_back(std::move(next)).output;
    };
    const Matrix& down = model.parameters[pair.down].matrix;
    const auto narrow = [&](const step::Kind& kind, ParameterId weight, int64_t width) {
      const ValueId low = emit({kind, {step.inputs.back()}, {weight}}, ".lora_A", width);
      return emit({step::Activate{{UnaryOp::Kind::scale, pair.scale}}, {low}}, ".scaled", width);
    };
    if (const auto* own = std::get_if<step::HeadProduct>(&step.kind)) {
      // All heads share `lora_a`, and a transposed matmul applies `lora_a` last.
      std::array halves = {
          std::pair(step::HeadProduct{{0, {0, down.rows}, own->form.transposed}}, pair.down),
          std::pair(*own, pair.up)};
      if (own->form.transposed) std::swap(halves[0], halves[1]);
      const int64_t heads = whole.width / own->form.outputs(down.columns);
      const ValueId low = narrow(halves[0].first, halves[0].second, heads * down.rows);
      const ValueId change =
          emit({halves[1].first, {low}, {halves[1].second}}, ".lora_B", whole.width);
      const ValueId base = emit(step, ".base_layer", whole.width);
      steps.push_back({step::Add{}, {base, change}, {}, step.output});
      continue;
    }
    if (!narrowed.contains(pair.down))
      narrowed[pair.down] = narrow(step::Linear{}, pair.down, down.rows);
    const ValueId base = emit(step, ".base_layer", whole.width);
    steps.push_back(
        {step::Linear{Epilogue::add}, {narrowed[pair.down], base}, {pair.up}, step.output});
  }
  unit.steps = std::move(steps);
}

}  // namespace

AdapterConfig new_adapter(const Description& model, int64_t rank, double alpha,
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
      !model.idle_modules.empty() || std::ranges::any_of(model.units, &Unit::is_experts);
  return {rank, alpha, is_ambiguous ? names : targets, model.spec.conv1d, base_model};
}

std::map<std::string, TensorInfo> idle_adapter_tensors(const Description& model,
                                                       const AdapterFiles& adapter) {
  std::map<std::string, TensorInfo> tensors = adapter.tensors;
  std::erase_if(tensors,
                [&](const auto& entry) { return idle_module_of(model, entry.first) == nullptr; });
  return tensors;
}

std::vector<LowRank> add_adapter(Description& model, const AdapterFiles& adapter,
                                 const Reporter& reporter) {
  std::vector<LowRank> pairs = AdapterBinder(model, adapter).bind(reporter);
  std::map<ParameterId, LowRank> by_weight;
  for (const LowRank& pair : pairs) by_weight[pair.weight] = pair;
  for (Unit& unit : model.units) add_low_rank_steps(model, unit, by_weight);
  model.adapter = adapter.file;
  return pairs;
}

}  // namespace shardfit
