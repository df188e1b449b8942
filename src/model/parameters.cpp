#include "model/parameters.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::string module_of(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

std::string axes_text(const std::vector<Dimension>& dimensions) {
  constexpr std::array kNames = {"hidden", "query heads", "KV heads", "head", "ffn", "vocabulary"};
  std::vector<std::string> names;
  names.reserve(dimensions.size());
  for (const Dimension& dimension : dimensions) {
    names.emplace_back(kNames[static_cast<size_t>(dimension.axis)]);
  }
  return join(names, " by ");
}

}  // namespace

ParameterBinder::ParameterBinder(const Checkpoint& checkpoint, const QuantizationConfig& config,
                                 std::vector<Parameter>& parameters)
    : checkpoint_(checkpoint),
      config_(with_side_file(config, checkpoint)),
      parameters_(parameters) {}

// A model saved without its head class has no prefix.
std::string ParameterBinder::stored_name(const std::string& name) const {
  constexpr std::string_view kPrefix = "model.";
  if (is_stored(checkpoint_, name) || !name.starts_with(kPrefix)) return name;
  return name.substr(kPrefix.size());
}

const TensorInfo& ParameterBinder::require(const std::string& name) const {
  if (const TensorInfo* tensor = checkpoint_.find(stored_name(name))) return *tensor;
  fail("{} lacks the tensor {}, which its config.json calls for", checkpoint_.folder(),
       quote(name));
}

StoredWeight ParameterBinder::find_weight(const std::string& name,
                                          const std::vector<Dimension>& dimensions,
                                          std::string_view module_class) const {
  std::vector<int64_t> shape(dimensions.size());
  std::ranges::transform(dimensions, shape.begin(), &Dimension::size);
  if (!module_class.empty()) {
    const std::string stored = stored_name(name);
    const ModuleFormat format = config_.format_of(module_of(stored), module_class);
    if (auto weight = find_quantized_weight(checkpoint_, config_, stored, format, shape)) {
      return std::move(*weight);
    }
  }
  const TensorInfo& tensor = require(name);
  if (tensor.shape != shape) {
    fail("{}: tensor {} has the shape {}, but config.json calls for {} ({})",
         checkpoint_.file_of(tensor), quote(name), shape_text(tensor.shape), shape_text(shape),
         axes_text(dimensions));
  }
  if (!encoding_of_dtype(tensor.dtype)) {
    fail("{}: tensor {} is {}, but only BF16, F16 and F32 are supported there",
         checkpoint_.file_of(tensor), quote(name), tensor.dtype);
  }
  return plain_weight(tensor);
}

ParameterId ParameterBinder::add(const std::string& name, std::vector<Dimension> dimensions,
                                 StoredWeight weight) {
  for (const TensorInfo* tensor : weight.all_tensors())
    used_.insert(checkpoint_.find(tensor->name));
  const Matrix matrix = weight.matrix;
  parameters_.push_back({name, std::move(dimensions), matrix, std::move(weight)});
  return static_cast<ParameterId>(parameters_.size()) - 1;
}

ParameterId ParameterBinder::bind(const std::string& name, std::vector<Dimension> dimensions,
                                  std::string_view module_class) {
  StoredWeight weight = find_weight(name, dimensions, module_class);
  return add(name, std::move(dimensions), std::move(weight));
}

RoundingRule ParameterBinder::bind_rule(const ActivationFormat& format, const std::string& stem) {
  RoundingRule rule{format};
  if (!format.refusal.empty()) {
    for (const char* ending : {"_scale", "_zero_point", "_global_scale"}) {
      used_.insert(checkpoint_.find(stored_name(stem + ending)));
    }
    return rule;
  }
  const auto bind_number = [&](const std::string& name, bool is_integer) {
    const TensorInfo& tensor = require(name);
    const bool fits = encoding_of_dtype(tensor.dtype) || (is_integer && tensor.dtype == "I8");
    if (!fits || std::ranges::count(tensor.shape, 1) != std::ssize(tensor.shape)) {
      fail("{}: tensor {} is {} of the shape {}, but config.json calls for a single {}",
           checkpoint_.file_of(tensor), quote(name), tensor.dtype, shape_text(tensor.shape),
           is_integer ? "I8" : "float");
    }
    rule.parameters.push_back(add(name, {}, plain_weight(tensor)));
  };
  if (format.rounding.scope == InputRounding::Scope::fixed) {
    bind_number(stem + "_scale", false);
    if (!format.rounding.symmetric) bind_number(stem + "_zero_point", true);
  }
  return rule;
}

void ParameterBinder::bind_input(const std::string& module, ParameterId weight) {
  const ModuleFormat format =
      config_.format_of(module_of(stored_name(module + ".weight")), "Linear");
  if (!format.input || (format.weight && !is_quantized(parameters_[weight].matrix.encoding)))
    return;
  const char* stem = config_.method == QuantMethod::fp8 ? ".activation" : ".input";
  RoundingRule rule = bind_rule(*format.input, module + stem);
  parameters_[weight].input = std::move(rule);
}

std::optional<RoundingRule> ParameterBinder::bind_cache(const std::string& attention,
                                                        const std::string& which) {
  if (!config_.cache) return std::nullopt;
  return bind_rule(*config_.cache, attention + "." + which);
}

bool ParameterBinder::has_added_bias(const std::string& module) const {
  return config_.method == QuantMethod::gptq && has(module + ".bias");
}

bool ParameterBinder::skip_copy(const std::string& name, const Parameter& table) {
  const StoredWeight copy = find_weight(name, table.dimensions, "Linear");
  const std::vector<const TensorInfo*> tensors = copy.all_tensors();
  const auto equal = [&](const TensorInfo* first, const TensorInfo* second) {
    return checkpoint_.equal(*first, *second);
  };
  if (!std::ranges::equal(tensors, table.source.all_tensors(), equal)) return false;
  for (const TensorInfo* tensor : tensors) used_.insert(checkpoint_.find(tensor->name));
  return true;
}

void ParameterBinder::check_all_used(const std::string& family) const {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    // Old checkpoints store this buffer; transformers computes it anew, as we do.
    if (used_.contains(&tensor) || name.ends_with("rotary_emb.inv_freq")) continue;
    fail("{}: tensor {} has no place in the {} model that config.json describes",
         checkpoint_.file_of(tensor), quote(name), family);
  }
}

}  // namespace shardfit
