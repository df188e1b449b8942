#include "model/graph/tensor_finder.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::string axes_text(const Dimensions& dimensions) {
  constexpr std::array kNames = {"hidden",     "query heads", "KV heads",  "head", "ffn",
                                 "vocabulary", "experts",     "positions", "rank", "other"};
  static_assert(kNames.size() == static_cast<size_t>(Axis::other) + 1, "Each Axis needs a name.");
  std::vector<std::string> names;
  names.reserve(dimensions.size());
  for (const Dimension& dimension : dimensions) {
    names.emplace_back(kNames[static_cast<size_t>(dimension.axis)]);
  }
  return join(names, " by ");
}

std::vector<int64_t> shape_of(const Dimensions& dimensions) {
  std::vector<int64_t> shape(dimensions.size());
  std::ranges::transform(dimensions, shape.begin(), &Dimension::size);
  return shape;
}

bool is_stored_quantized(const StoredWeight& weight) {
  return is_quantized(weight.matrix.encoding) || weight.quantized_source;
}

/// If the format quantizes weights, the input of a weight that is stored unquantized stays exact.
bool quantizes_input(const ModuleFormat& format, const StoredWeight& weight) {
  return format.input && (!format.weight || is_stored_quantized(weight));
}

}  // namespace

TensorFinder::TensorFinder(const ModelConfig& config, const Checkpoint& checkpoint)
    : config_(config),
      checkpoint_(checkpoint),
      quantization_(with_legacy_gptq_config(config.quantization, checkpoint)),
      names_(config, checkpoint) {
  used_.reserve(checkpoint.tensors().size());
}

ModuleFormat TensorFinder::format_of(const std::string& module, std::string_view module_class,
                                     const std::string& alias) const {
  if (quantization_.method != QuantMethod::compressed_tensors) return quantization_.default_format;
  std::vector<std::string> spellings = names_.spellings(module);
  if (!alias.empty() && alias != module) {
    for (std::string& name : names_.spellings(alias)) spellings.push_back(std::move(name));
  }
  return quantization_.format_of(spellings, module_class);
}

const TensorInfo& TensorFinder::require(const std::string& name) {
  const TensorInfo* tensor = checkpoint_.find(name);
  if (tensor == nullptr) {
    fail("{} lacks the tensor {}, which its config.json calls for", checkpoint_.folder(),
         quote(name));
  }
  used_.insert(tensor);
  return *tensor;
}

const TensorInfo& TensorFinder::require_plain(const std::string& name,
                                              const Dimensions& dimensions) {
  const TensorInfo& tensor = require(name);
  if (!std::ranges::equal(tensor.shape, dimensions, {}, {}, &Dimension::size)) {
    fail("{}: tensor {} has the shape {}, but config.json calls for {} ({})",
         checkpoint_.file_of(tensor), quote(name), shape_text(tensor.shape),
         shape_text(shape_of(dimensions)), axes_text(dimensions));
  }
  if (!encoding_of_dtype(tensor.dtype)) {
    fail("{}: tensor {} is {}, but only BF16, F16 and F32 are supported there",
         checkpoint_.file_of(tensor), quote(name), tensor.dtype);
  }
  return tensor;
}

void TensorFinder::mark_used(const StoredWeight& found) {
  for (const TensorInfo* tensor : found.all_tensors()) used_.insert(checkpoint_.find(tensor->name));
}

StoredWeight TensorFinder::weight(const std::string& name, const Dimensions& dimensions,
                                  const ModuleFormat& format) {
  auto found =
      find_quantized_weight(checkpoint_, quantization_, name, format, shape_of(dimensions));
  if (!found) return unquantized_weight(require_plain(name, dimensions));
  mark_used(*found);
  return std::move(*found);
}

StoredLinear TensorFinder::linear(const std::string& module, const LinearShape& shape,
                                  const std::string& alias) {
  const std::string prefix = names_.stored(module) + ".";
  const std::string name = prefix + "weight";
  const bool is_conv1d = shape.module_class == LinearShape::Class::conv1d;
  ModuleFormat format = format_of(module, is_conv1d ? "Conv1D" : "Linear", alias);
  const TensorInfo* tensor = checkpoint_.find(name);
  const bool is_plain = tensor != nullptr && encoding_of_dtype(tensor->dtype);
  if (shape.module_class == LinearShape::Class::router && is_plain) format = {};
  // Tools that quantize files directly see no classes, and call every quantized module Linear.
  if (is_conv1d && !is_plain && !format.weight) format = format_of(module, "Linear", alias);
  // GPTQ and AWQ turn a Conv1D into a linear layer before they pack it.
  StoredLinear found{is_conv1d && checkpoint_.find(prefix + "qweight") == nullptr
                         ? weight(name, {shape.inputs, shape.outputs}, format).transposed()
                         : weight(name, {shape.outputs, shape.inputs}, format)};
  // AutoGPTQ gave each layer a bias, whatever the model had.
  if (shape.bias ||
      (quantization_.method == QuantMethod::gptq && checkpoint_.find(prefix + "bias") != nullptr)) {
    found.bias = unquantized_weight(require_plain(prefix + "bias", {shape.outputs}));
  }
  if (quantizes_input(format, found.weight))
    found.input_quant = std::move(rules(*format.input, input_stem(prefix)).front());
  return found;
}

std::vector<StoredWeight> TensorFinder::stacked_weights(const std::string& name,
                                                        const LinearShape& shape,
                                                        ExpertStacking stacking,
                                                        const ModuleFormat& format) {
  const std::vector<int64_t> each = {shape.outputs.size, shape.inputs.size};
  const bool is_transposed = config_.interleaved_experts;
  if (is_transposed && quantization_.method != QuantMethod::mxfp4) {
    const TensorInfo* tensor = checkpoint_.find(name);
    if (is_stored(checkpoint_, name) && (tensor == nullptr || !encoding_of_dtype(tensor->dtype))) {
      fail(
          "{}: the fused experts {} are quantized, which {} supports only with the quant_method "
          "'mxfp4'; store them one by one",
          checkpoint_.folder(), quote(name), config_.family);
    }
  }
  std::vector<StoredWeight> weights =
      find_quantized_stack(checkpoint_, quantization_, name, format, each, stacking);
  if (!weights.empty()) {
    mark_used(weights.front());
    return weights;
  }
  const Dimension experts{Axis::expert, stacking.count};
  const Dimension outputs{shape.outputs.axis, stacking.fused * shape.outputs.size};
  const StoredWeight first =
      is_transposed ? first_of_stack(require_plain(name, {experts, shape.inputs, outputs}),
                                     stacking.count, {each.back(), each.front()})
                          .transposed()
                    : first_of_stack(require_plain(name, {experts, outputs, shape.inputs}),
                                     stacking.weights(), each);
  for (int64_t i = 0; i < stacking.weights(); ++i) weights.push_back(first.in_stack(i));
  return weights;
}

std::vector<StoredLinear> TensorFinder::stacked(const std::string& stack, const LinearShape& shape,
                                                ExpertStacking stacking, const std::string& alias) {
  // The stack is a parameter of the experts module, unless llm-compressor made it a module.
  const std::string stored = names_.stored(stack);
  const bool is_module = is_stored(checkpoint_, stored + ".weight");
  const ModuleFormat format = format_of(stack, "Linear", alias);
  std::vector<StoredLinear> all;
  for (StoredWeight& each :
       stacked_weights(is_module ? stored + ".weight" : stored, shape, stacking, format)) {
    all.push_back({std::move(each)});
  }
  if (shape.bias) {
    const Dimensions dimensions = {{Axis::expert, stacking.count},
                                   {shape.outputs.axis, stacking.fused * shape.outputs.size}};
    const StoredWeight first = first_of_stack(require_plain(stored + "_bias", dimensions),
                                              stacking.weights(), {shape.outputs.size});
    for (int64_t i = 0; i < stacking.weights(); ++i) all[i].bias = first.in_stack(i);
  }
  if (format.input && is_stored_quantized(all.front().weight)) {
    std::vector<StoredFakeQuant> inputs =
        rules(*format.input, input_stem(stored + (is_module ? "." : "_")), stacking);
    for (size_t i = 0; i < all.size(); ++i) all[i].input_quant = std::move(inputs[i]);
  }
  return all;
}

std::string TensorFinder::input_stem(std::string_view prefix) const {
  return std::string(prefix).append(quantization_.method == QuantMethod::fp8 ? "activation"
                                                                             : "input");
}

std::vector<StoredFakeQuant> TensorFinder::rules(const ActivationFormat& format,
                                                 const std::string& stem, ExpertStacking stacking) {
  std::vector<StoredFakeQuant> all(stacking.weights(), {format});
  if (!format.unsupported_reason.empty()) {
    for (const char* ending : {"_scale", "_zero_point", "_global_scale"})
      used_.insert(checkpoint_.find(stem + ending));
    return all;
  }
  const auto add_qparam = [&](const std::string& name, bool is_integer) {
    const TensorInfo& tensor = require(name);
    const bool fits = encoding_of_dtype(tensor.dtype) || (is_integer && tensor.dtype == "I8");
    // The weights that a stack joins, such as gate and up, may share a scale and zero point.
    const bool is_shared = has_squeezed_shape(tensor, {stacking.count});
    if (!fits || !(is_shared || has_squeezed_shape(tensor, {stacking.count, stacking.fused}))) {
      fail("{}: tensor {} is {} of the shape {}, but config.json calls for a single {}{}",
           checkpoint_.file_of(tensor), quote(name), tensor.dtype, shape_text(tensor.shape),
           is_integer ? "I8" : "float", stacking.count > 1 ? " for each expert" : "");
    }
    const int64_t sharers = is_shared ? stacking.fused : 1;
    const StoredWeight first = first_of_stack(tensor, stacking.weights() / sharers, {});
    for (int64_t i = 0; i < stacking.weights(); ++i)
      all[i].qparams.push_back(first.in_stack(i / sharers));
  };
  if (format.quantization.scope == ActivationQuant::Scope::fixed) {
    add_qparam(stem + "_scale", false);
    if (!format.quantization.symmetric) add_qparam(stem + "_zero_point", true);
  }
  return all;
}

StoredLinear TensorFinder::lm_head(const std::string& module, const LinearShape& shape) {
  StoredLinear found{weight(names_.stored(module) + ".weight", {shape.outputs, shape.inputs},
                            format_of(module, "Linear"))};
  found.input_quant = lm_head_input_rule(module, found.weight);
  return found;
}

std::optional<StoredFakeQuant> TensorFinder::lm_head_input_rule(const std::string& module,
                                                                const StoredWeight& used) {
  const ModuleFormat format = format_of(module, "Linear");
  if (!quantizes_input(format, used)) return std::nullopt;
  return rules(*format.input, input_stem(names_.stored(module) + ".")).front();
}

std::optional<StoredFakeQuant> TensorFinder::kv_cache_rule(const std::string& attention,
                                                           const std::string& which) {
  if (!quantization_.kv_cache) return std::nullopt;
  return rules(*quantization_.kv_cache, names_.stored(attention) + "." + which).front();
}

bool TensorFinder::equal(const StoredWeight& first, const StoredWeight& second) const {
  return std::ranges::equal(first.all_tensors(), second.all_tensors(),
                            [&](const TensorInfo* one, const TensorInfo* other) {
                              return checkpoint_.tensors_equal(*one, *other);
                            });
}

void TensorFinder::reject_unlike(const StoredWeight& found, const StoredWeight& first) const {
  const TensorInfo& tensor = found.tensors.at(Plane::codes);
  fail(
      "{}: tensor {} is not stored and quantized as {} is, but the experts of a layer must be "
      "alike",
      checkpoint_.file_of(tensor), quote(tensor.name), quote(first.name));
}

std::vector<UnusedModule> TensorFinder::unused_modules() const {
  std::map<std::string, UnusedModule> modules;
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (used_.contains(&tensor) || names_.is_buffer(name)) continue;
    // llm-compressor leaves this tensor behind. It has data only where experts were pruned.
    if (name.ends_with(".experts.novices") && tensor.bytes == 0) continue;
    const std::optional<UnusedModule> module = names_.unused_module_of(name);
    if (!module) {
      fail("{}: tensor {} has no place in the {} model that config.json describes",
           checkpoint_.file_of(tensor), quote(name), config_.family);
    }
    modules.try_emplace(module->name, *module).first->second.bytes += tensor.bytes;
  }
  std::vector<UnusedModule> unused;
  unused.reserve(modules.size());
  for (const auto& [name, module] : modules) unused.push_back(module);
  return unused;
}

}  // namespace shardfit
