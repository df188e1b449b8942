#include "compress/output/output_config.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"
#include "compress/output/transformers_quirks.h"

namespace shardfit {
namespace {

// The release whose layouts are written. It tells readers that 3-bit fields cross word boundaries.
constexpr const char* kCompressedTensorsVersion = "0.20.1";

/// A list without repeats, in the order of first mention.
class UniqueNames {
 public:
  void add(const std::string& name) {
    if (seen_.insert(name).second) list_.emplace_back(name);
  }
  const Json::Array& list() const { return list_; }

 private:
  std::set<std::string> seen_;
  Json::Array list_;
};

std::string regex_escaped(std::string_view name) {
  std::string text;
  for (const char c : name) {
    if (c != '_' && std::ispunct(static_cast<unsigned char>(c)) != 0) text += '\\';
    text += c;
  }
  return text;
}

/// compressed-tensors matches the names that modules have after transformers has loaded them.
/// transformers moves the parts of multimodal models, and adds a prefix to the modules of base
/// models.
bool may_be_renamed(const ModelSource& model, const WeightSelection& selection) {
  return model.config()["text_config"].given() || renames_layers(model.model_type()) ||
         std::ranges::any_of(selection.conversions, [](const TensorConversion& conversion) {
           return conversion.role == TensorRole::tower ||
                  (conversion.role == TensorRole::linear &&
                   !conversion.name.starts_with("model.layers."));
         });
}

/// Adds a module by its name in the checkpoint, and by a pattern that still matches after renaming.
void add_module(const TensorConversion& conversion, bool renamed, UniqueNames& names) {
  const std::string module = conversion.module();
  names.add(module);
  std::string_view tail = module;
  if (conversion.role == TensorRole::tower && !tower_of(module).empty()) {
    names.add(fmt::format(R"(re:(.*\.)?{}(\.|$))", regex_escaped(tower_of(module))));
    return;
  }
  if (const size_t at = tail.find(".block_sparse_moe."); at != std::string_view::npos) {
    names.add(
        fmt::format("{}.mlp.{}", tail.substr(0, at), tail.substr(tail.find('.', at + 1) + 1)));
  }
  if (conversion.role == TensorRole::router) names.add(R"(re:.*\.router$)");
  if (module == "embed_out") names.add("lm_head");  // GPT-NeoX's is renamed while loading.
  if (!renamed) return;
  while (tail.starts_with("model.") || tail.starts_with("language_model.") ||
         tail.starts_with("backbone.")) {
    tail.remove_prefix(tail.find('.') + 1);
  }
  names.add(fmt::format(R"(re:(.*\.)?{}$)", regex_escaped(tail)));
}

const char* format_name(const TensorConversion& conversion) {
  const Matrix matrix = conversion.quantized_matrix();
  const bool is_mx = matrix.scaling.type == ScaleType::e8m0;
  switch (matrix.encoding) {
    case Encoding::e4m3:
      return is_mx ? "mxfp8-quantized" : "float-quantized";
    case Encoding::e2m1:
      return is_mx ? "mxfp4-pack-quantized" : "nvfp4-pack-quantized";
    case Encoding::int8:
      return "int-quantized";
    default:
      return "pack-quantized";
  }
}

Json arguments(int bits, bool is_float, bool symmetric, bool dynamic) {
  return Json::Object{{"num_bits", bits},
                      {"type", is_float ? "float" : "int"},
                      {"symmetric", symmetric},
                      {"dynamic", dynamic},
                      {"group_size", nullptr}};
}

Json weight_arguments(const TensorConversion& conversion) {
  const Matrix matrix = conversion.quantized_matrix();
  const Scaling& scaling = matrix.scaling;
  Json weights = arguments(bits_of(matrix.encoding), matrix.encoding <= Encoding::e2m1,
                           !scaling.zero_points, false);
  if (conversion.layer_recipe.per_tensor_scale) {
    weights.set("strategy", "tensor");
  } else if (conversion.scheme->square_blocks) {
    weights.set("strategy", "block");
    weights.set("block_structure", Json::Array{scaling.block_rows, scaling.group});
  } else if (scaling.group == matrix.columns && scaling.group != conversion.scheme->group) {
    weights.set("strategy", "channel");
  } else {
    weights.set("strategy", scaling.has_global_scale ? "tensor_group" : "group");
    weights.set("group_size", scaling.group);
  }
  if (bytes_of(scaling.type) == 1) {
    weights.set("scale_dtype", scaling.has_global_scale ? "torch.float8_e4m3fn" : "torch.uint8");
  }
  if (scaling.zero_points) weights.set("zp_dtype", "torch.int8");
  return weights;
}

Json input_arguments(const TensorConversion& conversion) {
  using Inputs = Scheme::Inputs;
  const Scheme& scheme = *conversion.scheme;
  if (scheme.inputs == Inputs::exact) return nullptr;
  Json inputs = arguments(8, scheme.inputs != Inputs::int8_per_token, true,
                          !conversion.layer_recipe.static_input_scale);
  if (conversion.layer_recipe.static_input_scale) {
    inputs.set("strategy", "tensor");
    return inputs;
  }
  const int64_t columns = conversion.source_matrix().columns;
  const int64_t group = scheme.input_group(columns);
  const bool grouped =
      scheme.inputs == Inputs::e4m3_per_group && (group < columns || group == scheme.group);
  inputs.set("strategy", grouped ? "group" : "token");
  if (grouped) inputs.set("group_size", group);
  return inputs;
}

bool is_mx_or_nv(const TensorConversion& conversion) {
  return conversion.role != TensorRole::stacked_experts &&
         bytes_of(conversion.quantized_matrix().scaling.type) == 1;
}

/// Sets a key at the top of a config, and in its `text_config` if it has one.
void set_with_text_config(Json& config, std::string_view key, const Json& value) {
  config.set(key, value);
  const Json* text = config.find("text_config");
  if (text == nullptr || text->get_if<Json::Object>() == nullptr) return;
  Json changed = *text;
  changed.set(key, value);
  config.set("text_config", std::move(changed));
}

struct ConfigGroup {
  Json settings;
  std::vector<const TensorConversion*> members;
};

/// The group with MoE experts comes first, because transformers uses the first group's scheme for
/// them. Otherwise the largest group comes first.
std::vector<ConfigGroup> config_groups(const WeightSelection& selection) {
  std::vector<ConfigGroup> groups;
  for (const TensorConversion& conversion : selection.conversions) {
    if (!conversion.scheme) continue;
    const Json settings = group_settings(conversion);
    auto group = std::ranges::find(groups, settings, &ConfigGroup::settings);
    if (group == groups.end()) group = groups.insert(group, {settings});
    group->members.push_back(&conversion);
  }
  std::ranges::stable_sort(groups, std::greater(), [](const ConfigGroup& group) {
    return std::pair(std::ranges::any_of(group.members, &TensorConversion::is_expert),
                     group.members.size());
  });
  return groups;
}

Json compressed_tensors_config(const ModelSource& model, const WeightSelection& selection) {
  const bool renamed = may_be_renamed(model, selection);
  Json::Object groups;
  Json format;
  std::vector<ConfigGroup> all = config_groups(selection);
  for (ConfigGroup& group : all) {
    UniqueNames targets;
    if (groups.empty()) {
      targets.add("Linear");
      // transformers dequantizes experts by the first group that has "experts" in a pattern.
      // Without this pattern, that could be the group of some `shared_experts`.
      if (renamed && all.size() > 1 && selection.quantizes(&TensorConversion::is_expert)) {
        targets.add(R"(re:.*\.experts\.\d+\.)");
      }
      format = *group.settings.find("format");
    } else {
      for (const TensorConversion* member : group.members) add_module(*member, renamed, targets);
      if (format != *group.settings.find("format")) format = "mixed-precision";
    }
    group.settings.set("targets", targets.list());
    groups.emplace_back(fmt::format("group_{}", groups.size()), std::move(group.settings));
  }

  UniqueNames ignore;
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.keep_reason == KeepReason::none || conversion.role == TensorRole::embedding)
      continue;
    add_module(conversion, renamed, ignore);
  }
  if (!selection.quantizes(&TensorConversion::is_lm_head)) {
    ignore.add("lm_head");
    // A tied LM head is not stored and may have any name, so ignore every module outside the
    // numbered blocks.
    if (renamed) ignore.add(R"(re:(?!.*\.\d+\.))");
  }
  return Json::Object{{"quant_method", "compressed-tensors"},
                      {"version", kCompressedTensorsVersion},
                      {"format", format},
                      {"quantization_status", "compressed"},
                      {"config_groups", std::move(groups)},
                      {"ignore", ignore.list()},
                      {"kv_cache_scheme", nullptr}};
}

Json transformers_config(const WeightSelection& selection) {
  UniqueNames kept;
  int64_t block = 0;
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.scheme) block = conversion.scheme->group;
    if (conversion.keep_reason == KeepReason::none) continue;
    kept.add(conversion.module());
    // On a GPU, transformers converts all the experts of a layer as one module.
    if (conversion.is_expert()) kept.add(conversion.experts_module());
  }
  if (!selection.quantizes(&TensorConversion::is_lm_head)) kept.add("lm_head");
  if (selection.format == CompressedFormat::mxfp4) {
    return Json::Object{{"quant_method", "mxfp4"}, {"modules_to_not_convert", kept.list()}};
  }
  return Json::Object{{"quant_method", "fp8"},
                      {"fmt", "e4m3"},
                      {"activation_scheme", "dynamic"},
                      {"weight_block_size", Json::Array{block, block}},
                      {"modules_to_not_convert", kept.list()}};
}

}  // namespace

Json group_settings(const TensorConversion& conversion) {
  return Json::Object{{"format", format_name(conversion)},
                      {"weights", weight_arguments(conversion)},
                      {"input_activations", input_arguments(conversion)},
                      {"output_activations", nullptr}};
}

bool needs_dequantize_on_load(const ModelSource& model, const TensorConversion& conversion) {
  if (!conversion.scheme) return false;
  const Matrix matrix = conversion.quantized_matrix();
  const bool is_packed = matrix.encoding == Encoding::e2m1 || matrix.encoding >= Encoding::uint8;
  return conversion.role == TensorRole::conv1d || matrix.scaling.zero_points ||
         (is_packed && reads_layer_weights(model.model_type()));
}

bool targets_renamed_layers(const ModelSource& model, const WeightSelection& selection) {
  if (selection.format != CompressedFormat::compressed_tensors ||
      !renames_layers(model.model_type())) {
    return false;
  }
  const auto has_layer = [](const ConfigGroup& group) {
    return std::ranges::count(group.members, TensorRole::linear, &TensorConversion::role) > 0;
  };
  return std::ranges::count_if(config_groups(selection), has_layer) > 1 ||
         std::ranges::any_of(selection.conversions, [](const TensorConversion& item) {
           return item.role == TensorRole::linear && !item.scheme;
         });
}

bool dequantizes_on_load(const ModelSource& model, const WeightSelection& selection) {
  // Dequantizing on load lets an MX or NVFP4 model keep its dtype, unless experts are quantized.
  const bool can_keep_dtype = !selection.quantizes(&TensorConversion::is_expert);
  const auto needs_dequantize = [&](const TensorConversion& item) {
    return needs_dequantize_on_load(model, item) ||
           (can_keep_dtype && is_mx_or_nv(item) && item.source_matrix().encoding != Encoding::bf16);
  };
  return (selection.quantizes(needs_dequantize) || targets_renamed_layers(model, selection)) &&
         (selection.format != CompressedFormat::compressed_tensors ||
          config_groups(selection).size() == 1);
}

Json output_config(const ModelSource& model, const WeightSelection& selection) {
  if (!selection.quantizes()) return model.config().json();
  Json quantization = selection.format == CompressedFormat::compressed_tensors
                          ? compressed_tensors_config(model, selection)
                          : transformers_config(selection);
  const bool dequantizes = dequantizes_on_load(model, selection);
  if (dequantizes) quantization.set("dequantize", true);

  Json config = model.config().json();
  if (selection.quantizes(&TensorConversion::is_lm_head))
    set_with_text_config(config, "tie_word_embeddings", false);
  // compressed-tensors decodes the MX and NV formats to bf16, whatever the model's type.
  if (!dequantizes && selection.quantizes(is_mx_or_nv)) {
    if (config.find("torch_dtype") != nullptr)
      set_with_text_config(config, "torch_dtype", "bfloat16");
    set_with_text_config(config, "dtype", "bfloat16");
  }
  config.set("quantization_config", std::move(quantization));
  return config;
}

}  // namespace shardfit
