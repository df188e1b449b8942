#include "checkpoint/formats/quantization_config.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

using Codes = ActivationQuant::Codes;
using Scope = ActivationQuant::Scope;

constexpr int64_t kMaxBlockSize = int64_t{1} << 30;

/// Returns the field in lower case, which must be one of `names`. The first name is the default.
std::string read_one_of(const JsonField& field, Words names) {
  std::string name = ascii_lower(field.string_or(std::string(*names.begin())));
  if (is_one_of(name, names)) return name;
  field.reject(fmt::format("is {}, which is not supported; those that are: {}",
                           quote(field.string()), join({names.begin(), names.end()}, ", ")));
}

void refuse_if_set(const JsonField& field, std::string_view what) {
  if (is_unset(field)) return;
  field.reject(fmt::format("asks for {}, which is not supported", what));
}

Encoding integer_encoding(const JsonField& field, int64_t fallback) {
  const int64_t bits = field.integer_or(fallback, 1, 64);
  for (const Encoding encoding : {Encoding::uint2, Encoding::uint3, Encoding::uint4,
                                  Encoding::uint5, Encoding::uint6, Encoding::uint8}) {
    if (bits_of(encoding) == bits) return encoding;
  }
  field.reject(fmt::format("is {}, but only integers of 2 to 6 and of 8 bits are supported", bits));
}

int64_t read_group_size(const JsonField& field, int64_t fallback) {
  const int64_t group = field.integer_or(fallback, kWholeRow, kMaxBlockSize);
  if (group == 0) field.reject("must be positive, or -1 for whole rows");
  return group == kWholeRow ? WeightFormat::kWholeAxis : group;
}

WeightFormat read_weights(const JsonField& field) {
  const QuantizationArgs arguments(field);
  read_one_of(field["strategy"], {"tensor", "channel", "group", "block", "tensor_group"});
  if (arguments.dynamic) field["dynamic"].reject("must be false for weights");
  WeightFormat format{.group = arguments.group,
                      .zero_points = !arguments.symmetric,
                      .has_global_scale = arguments.strategy == "tensor_group"};
  if (!arguments.is_float) {
    format.encoding = integer_encoding(field["num_bits"], 8);
  } else if (arguments.bits != 4 && arguments.bits != 8) {
    field["num_bits"].reject(
        fmt::format("is {}, but only floats of 4 and 8 bits are supported", arguments.bits));
  } else if (!arguments.symmetric) {
    field["symmetric"].reject("must be true for floats");
  } else {
    format.encoding = arguments.bits == 4 ? Encoding::e2m1 : Encoding::e4m3;
  }
  if (arguments.strategy == "tensor") format.block_rows = WeightFormat::kWholeAxis;
  if (arguments.strategy == "block")
    std::tie(format.block_rows, format.group) = read_block_size(field["block_structure"]);
  if (const JsonField order = field["actorder"]; order.is<std::string>()) {
    const std::string name = read_one_of(order, {"weight", "static", "group", "dynamic"});
    format.act_order = name == "group" || name == "dynamic";
  } else {
    format.act_order = order.boolean_or(false);
  }
  return format;
}

ActivationFormat read_activations(const JsonField& field) {
  const QuantizationArgs arguments(field);
  ActivationFormat format{{.codes = arguments.is_float ? Codes::e4m3 : Codes::int8,
                           .group = arguments.group,
                           .symmetric = arguments.symmetric}};
  const std::string& strategy = arguments.strategy;
  format.quantization.scope = !arguments.dynamic    ? Scope::fixed
                              : strategy == "token" ? Scope::token
                              : strategy == "group" ? Scope::group
                                                    : Scope::sequence;
  const bool known_scope =
      strategy == "tensor" || (arguments.dynamic && (strategy == "token" || strategy == "group"));
  const bool quantized_scales = field["scale_dtype"].string_or("").find('8') != std::string::npos;
  if (arguments.bits != 8 || !known_scope || quantized_scales ||
      (arguments.is_float && !arguments.symmetric)) {
    format.unsupported_reason = fmt::format(
        "{} asks for {}-bit {}{} activations with {} {}scales by {}", field.where(), arguments.bits,
        arguments.symmetric ? "" : "asymmetric ", arguments.is_float ? "float" : "integer",
        arguments.dynamic ? "dynamic" : "static", quantized_scales ? "8-bit " : "",
        quote(strategy));
  }
  return format;
}

std::string read_layout_name(const JsonField& field) {
  return read_one_of(
      field, {"mixed-precision", "dense", "float-quantized", "naive-quantized", "int-quantized",
              "pack-quantized", "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"});
}

ModuleFormat read_config_group_format(const JsonField& group) {
  read_layout_name(group["format"]);
  refuse_if_set(group["output_activations"], "quantized outputs");
  ModuleFormat format;
  if (group["weights"].given()) format.weight = read_weights(group["weights"]);
  if (group["input_activations"].given())
    format.input = read_activations(group["input_activations"]);
  return format;
}

ModuleFormat preset_format(const std::string& name, const std::string& where) {
  // This preset has static input scales, so no `Scheme` describes it.
  if (ascii_lower(name) == "fp8") {
    return {WeightFormat{.block_rows = WeightFormat::kWholeAxis, .group = WeightFormat::kWholeAxis},
            ActivationFormat{{.scope = Scope::fixed}}};
  }
  const Scheme scheme = find_scheme(name, 0, where + ": the preset");
  const int64_t group = scheme.group == kWholeRow ? WeightFormat::kWholeAxis : scheme.group;
  return {WeightFormat{
              .encoding = scheme.encoding == Encoding::int8 ? Encoding::uint8 : scheme.encoding,
              .block_rows = scheme.square_blocks ? group : 1,
              .group = group,
              .zero_points = scheme.zero_points,
              .has_global_scale = scheme.scale_type == ScaleType::e4m3},
          input_format(scheme, group)};
}

bool uses_legacy_packing(const std::string& version) {
  const std::vector<std::string_view> parts = split(version, '.');
  return parts.size() < 2 || (parts[0] == "0" && parse_integer(parts[1]).value_or(0) < 18);
}

void read_compressed_tensors(const JsonField& field, QuantizationConfig& config) {
  config.method = QuantMethod::compressed_tensors;
  if (field["sparsity_config"].given()) read_one_of(field["sparsity_config"]["format"], {"dense"});
  refuse_if_set(field["transform_config"], "rotations at run time");
  refuse_if_set(field["moe_sparsity_config"], "pruned experts");
  read_layout_name(field["format"]);
  config.legacy_packing = uses_legacy_packing(field["version"].string_or(""));
  if (field["kv_cache_scheme"].given()) {
    config.kv_cache = read_activations(field["kv_cache_scheme"]);
    if (config.kv_cache->quantization.scope != Scope::fixed) {
      config.kv_cache->unsupported_reason =
          field["kv_cache_scheme"].where() + " asks for dynamic scales";
    }
  }
  if (field["ignore"].given()) {
    for (const JsonField& entry : field["ignore"].items()) {
      config.ignored.emplace_back(entry.string(), entry.where());
    }
  }
  if (!field["config_groups"].given()) return;
  for (const auto& [name, group] : field["config_groups"].members()) {
    const bool is_preset = group.is<Json::Array>();
    const ModuleFormat format =
        is_preset ? preset_format(name, field.where()) : read_config_group_format(group);
    for (const JsonField& entry : (is_preset ? group : group["targets"]).items()) {
      config.targets.push_back({ModulePattern(entry.string(), entry.where()), format});
    }
  }
  // If two groups have the same target, the later group wins.
  std::ranges::reverse(config.targets);
  std::ranges::stable_sort(config.targets, {}, [](const QuantizationConfig::Target& target) {
    return std::tuple<bool, std::string_view>(target.pattern.is_regex(), target.pattern.text());
  });
}

void read_fp8(const JsonField& field, QuantizationConfig& config) {
  config.method = QuantMethod::fp8;
  read_one_of(field["fmt"], {"e4m3"});
  read_one_of(field["expert_dtype"], {"fp8"});
  WeightFormat weight{.block_rows = 128, .group = 128};
  if (const JsonField block = field["weight_block_size"]; block.given()) {
    std::tie(weight.block_rows, weight.group) = read_block_size(block);
  } else if (block.present()) {
    weight.block_rows = weight.group = WeightFormat::kWholeAxis;
  }
  ActivationQuant input{
      .scope = weight.group == WeightFormat::kWholeAxis ? Scope::token : Scope::group,
      .group = weight.group,
      .power_of_two = read_one_of(field["scale_fmt"], {"float", "ue8m0"}) == "ue8m0"};
  if (read_one_of(field["activation_scheme"], {"dynamic", "static"}) == "static") {
    input = {.scope = Scope::fixed};
  }
  config.default_format = {weight, ActivationFormat{input}};
}

void read_gptq(const JsonField& field, QuantizationConfig& config) {
  config.method = QuantMethod::gptq;
  const char* key = field["checkpoint_format"].given() ? "checkpoint_format" : "format";
  config.gptq_v2 = read_one_of(field[key], {"gptq", "gptq_v2"}) == "gptq_v2";
  read_one_of(field["pack_dtype"], {"int32"});
  refuse_if_set(field["is_marlin_format"], "Marlin's layout");
  if (field["dynamic"].is<Json::Object>()) {
    // A pattern that starts with `-:` leaves modules unquantized, which their tensors show anyway.
    for (const auto& [pattern, settings] : field["dynamic"].members()) {
      if (!pattern.starts_with("-:")) refuse_if_set(settings, "settings that differ by module");
    }
  } else {
    refuse_if_set(field["dynamic"], "settings that differ by module");
  }
  config.default_format.weight = {.encoding = integer_encoding(field["bits"], 4),
                                  .group = read_group_size(field["group_size"], 128),
                                  .zero_points = !field["sym"].boolean_or(false),
                                  .act_order = field["desc_act"].boolean_or(false)};
}

void read_awq(const JsonField& field, QuantizationConfig& config) {
  config.method = QuantMethod::awq;
  read_one_of(field["version"], {"gemm"});
  read_one_of(field["format"], {"gemm"});
  if (ascii_lower(field["backend"].string_or("")) == "llm-awq") {
    field["backend"].reject("is 'llm-awq', whose layout is not supported");
  }
  if (field["bits"].integer_or(4, 1, 64) != 4) field["bits"].reject("must be 4 for AWQ");
  config.default_format.weight = {.encoding = Encoding::uint4,
                                  .group = read_group_size(field["group_size"], 128),
                                  .zero_points = field["zero_point"].boolean_or(true)};
}

}  // namespace

QuantizationArgs::QuantizationArgs(const JsonField& field)
    : is_float(read_one_of(field["type"], {"int", "float"}) == "float"),
      bits(field["num_bits"].integer_or(8, 1, 64)),
      symmetric(field["symmetric"].boolean_or(true)),
      dynamic(field["dynamic"].is<std::string>() || field["dynamic"].boolean_or(false)),
      group(read_group_size(field["group_size"], kWholeRow)) {
  const Words kKnown = {"num_bits",        "type",           "symmetric", "group_size",  "strategy",
                        "block_structure", "dynamic",        "actorder",  "scale_dtype", "zp_dtype",
                        "observer",        "observer_kwargs"};
  for (const auto& [key, member] : field.members()) {
    if (!is_one_of(key, kKnown)) member.reject("is not a known setting");
  }
  const char* implied = !field["group_size"].given() ? "tensor" : group > 0 ? "group" : "channel";
  strategy = ascii_lower(field["strategy"].string_or(implied));
  if (strategy.ends_with("group") != (group > 0)) {
    field["group_size"].reject(fmt::format("contradicts the strategy {}", quote(strategy)));
  }
}

std::pair<int64_t, int64_t> read_block_size(const JsonField& field) {
  std::vector<int64_t> sizes;
  if (field.is<std::string>()) {
    for (const std::string_view size : split(field.string(), 'x')) {
      sizes.push_back(parse_integer(size).value_or(0));
    }
  } else {
    for (const JsonField& size : field.items()) sizes.push_back(size.integer(1, kMaxBlockSize));
  }
  if (sizes.size() != 2 || std::ranges::min(sizes) < 1 || std::ranges::max(sizes) > kMaxBlockSize) {
    field.reject("must be two positive sizes, such as [128, 128]");
  }
  return {sizes[0], sizes[1]};
}

ModuleFormat QuantizationConfig::format_of(std::string_view module,
                                           std::string_view module_class) const {
  return format_of(std::array{without_ddp_prefix(module)}, module_class);
}

ModuleFormat QuantizationConfig::format_of(std::span<const std::string> names,
                                           std::string_view module_class) const {
  const auto is_named = [&](const ModulePattern& pattern) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return pattern.is_regex() ? pattern.matches_name(name) : pattern.text() == name;
    });
  };
  for (const ModulePattern& pattern : ignored) {
    if (pattern.text() == module_class || is_named(pattern)) return {};
  }
  for (const Target& target : targets) {
    if (is_named(target.pattern)) return target.format;
  }
  for (const Target& target : targets) {
    if (target.pattern.text() == module_class) return target.format;
  }
  return default_format;
}

QuantizationConfig read_quantization_config(const JsonField& config) {
  const bool is_old = !config["quantization_config"].given();
  const JsonField field = config[is_old ? "compression_config" : "quantization_config"];
  QuantizationConfig result;
  if (!field.given()) {
    if (!config["text_config"].is<Json::Object>()) return result;
    result = read_quantization_config(config["text_config"]);
    result.in_text_config = true;
    return result;
  }
  if (!is_old) field["quant_method"].string();  // Throws if `quant_method` is missing.
  const std::string method =
      read_one_of(field["quant_method"], {"compressed-tensors", "fp8", "mxfp4", "gptq", "awq"});
  if (method == "compressed-tensors") read_compressed_tensors(field, result);
  if (method == "fp8") read_fp8(field, result);
  if (method == "gptq") read_gptq(field, result);
  if (method == "awq") read_awq(field, result);
  if (method == "mxfp4") {
    result.method = QuantMethod::mxfp4;
    result.default_format.weight = {.encoding = Encoding::e2m1, .group = 32};
  }
  return result;
}

QuantizationConfig with_legacy_gptq_config(QuantizationConfig config,
                                           const Checkpoint& checkpoint) {
  constexpr const char* kFile = "quantize_config.json";
  const auto is_packed = [](const auto& entry) { return entry.first.ends_with(".qweight"); };
  if (config.method != QuantMethod::none || std::ranges::none_of(checkpoint.tensors(), is_packed)) {
    return config;
  }
  if (const std::optional<Json> json = checkpoint.read_json(kFile)) {
    const JsonField field(*json, checkpoint.display_path(kFile));
    read_one_of(field["quant_method"], {"gptq"});
    read_gptq(field, config);
  }
  return config;
}

std::optional<ActivationFormat> input_format(const Scheme& scheme, int64_t columns) {
  switch (scheme.inputs) {
    case Scheme::Inputs::exact:
      return std::nullopt;
    case Scheme::Inputs::e4m3_per_group:
      return ActivationFormat{{.scope = Scope::group, .group = scheme.input_group(columns)}};
    default:
      return ActivationFormat{
          {.codes = scheme.inputs == Scheme::Inputs::int8_per_token ? Codes::int8 : Codes::e4m3}};
  }
}

}  // namespace shardfit
