#include "compress/output_config.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "compress/transformers_quirks.h"

namespace shardfit {
namespace {

// The release whose layouts are written. It tells readers that 3-bit fields cross word boundaries.
constexpr const char* kCompressedTensorsVersion = "0.20.1";

bool quantizes(const Selection& selection, TensorRole role) {
  return std::ranges::any_of(selection.conversions, [&](const Conversion& conversion) {
    return conversion.scheme && conversion.role == role;
  });
}

/// A list without repeats, in the order of first mention.
class Names {
 public:
  void add(const std::string& name) {
    if (seen_.insert(name).second) list_.emplace_back(name);
  }
  const Json::Array& list() const { return list_; }

 private:
  std::set<std::string> seen_;
  Json::Array list_;
};

std::string escaped(std::string_view name) {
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
bool may_be_renamed(const ModelSource& model, const Selection& selection) {
  return model.config()["text_config"].given() || renames_layers(model.model_type()) ||
         std::ranges::any_of(selection.conversions, [](const Conversion& conversion) {
           return conversion.role == TensorRole::tower ||
                  (conversion.role == TensorRole::linear &&
                   !conversion.name.starts_with("model.layers."));
         });
}

/// Adds a module by its name in the checkpoint, and by a pattern that still matches after renaming.
void add_module(const Conversion& conversion, bool renamed, Names& names) {
  const std::string module = conversion.module();
  names.add(module);
  std::string_view tail = module;
  if (conversion.role == TensorRole::tower && !tower_of(module).empty()) {
    names.add(fmt::format(R"(re:(.*\.)?{}(\.|$))", escaped(tower_of(module))));
    return;
  }
  if (const size_t at = tail.find(".block_sparse_moe."); at != std::string_view::npos) {
    names.add(
        fmt::format("{}.mlp.{}", tail.substr(0, at), tail.substr(tail.find('.', at + 1) + 1)));
  }
  if (conversion.role == TensorRole::router) names.add(R"(re:.*\.router$)");
  if (!renamed) return;
  while (tail.starts_with("model.") || tail.starts_with("language_model.") ||
         tail.starts_with("backbone.")) {
    tail.remove_prefix(tail.find('.') + 1);
  }
  names.add(fmt::format(R"(re:(.*\.)?{}$)", escaped(tail)));
}

const char* format_name(const Conversion& conversion) {
  const Matrix matrix = conversion.quantized();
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

Json weight_arguments(const Conversion& conversion) {
  const Matrix matrix = conversion.quantized();
  const Scaling& scaling = matrix.scaling;
  Json weights = arguments(bits_of(matrix.encoding), matrix.encoding <= Encoding::e2m1,
                           !scaling.zero_points, false);
  if (conversion.treatment.one_scale) {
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

Json input_arguments(const Conversion& conversion) {
  using Inputs = Scheme::Inputs;
  const Scheme& scheme = *conversion.scheme;
  if (scheme.inputs == Inputs::exact) return nullptr;
  Json inputs = arguments(8, scheme.inputs != Inputs::int8_per_token, true,
                          !conversion.treatment.static_inputs);
  if (conversion.treatment.static_inputs) {
    inputs.set("strategy", "tensor");
    return inputs;
  }
  const int64_t columns = conversion.plain().columns;
  const int64_t group = scheme.input_group(columns);
  const bool grouped =
      scheme.inputs == Inputs::e4m3_per_group && (group < columns || group == scheme.group);
  inputs.set("strategy", grouped ? "group" : "token");
  if (grouped) inputs.set("group_size", group);
  return inputs;
}

bool is_mx_or_nv(const Conversion& conversion) {
  return conversion.scheme && conversion.role != TensorRole::stacked_experts &&
         bytes_of(conversion.quantized().scaling.type) == 1;
}

bool quantizes_experts(const Selection& selection) {
  return std::ranges::any_of(selection.conversions, [](const Conversion& conversion) {
    return conversion.scheme && conversion.is_expert();
  });
}

/// Sets a key at the top of a config, and in its `text_config` if it has one.
void set_for_text(Json& config, std::string_view key, const Json& value) {
  config.set(key, value);
  const Json* text = config.find("text_config");
  if (text == nullptr || text->get_if<Json::Object>() == nullptr) return;
  Json changed = *text;
  changed.set(key, value);
  config.set("text_config", std::move(changed));
}

struct ConfigGroup {
  Json settings;
  std::vector<const Conversion*> members;
};

/// The group with MoE experts comes first, because transformers uses the first group's scheme for
/// them. Otherwise the largest group comes first.
std::vector<ConfigGroup> config_groups(const Selection& selection) {
  std::vector<ConfigGroup> groups;
  for (const Conversion& conversion : selection.conversions) {
    if (!conversion.scheme) continue;
    const Json settings = group_settings(conversion);
    auto group = std::ranges::find(groups, settings, &ConfigGroup::settings);
    if (group == groups.end()) group = groups.insert(group, {settings});
    group->members.push_back(&conversion);
  }
  std::ranges::stable_sort(groups, std::greater(), [](const ConfigGroup& group) {
    return std::pair(std::ranges::any_of(group.members, &Conversion::is_expert),
                     group.members.size());
  });
  return groups;
}

Json compressed_tensors_config(const ModelSource& model, const Selection& selection) {
  const bool renamed = may_be_renamed(model, selection);
  Json::Object groups;
  Json format;
  std::vector<ConfigGroup> all = config_groups(selection);
  for (ConfigGroup& group : all) {
    Names targets;
    if (groups.empty()) {
      targets.add("Linear");
      // transformers dequantizes experts by the first group that has "experts" in a pattern.
      // Without this pattern, that could be the group of some `shared_experts`.
      if (renamed && all.size() > 1 && quantizes_experts(selection)) {
        targets.add(R"(re:.*\.experts\.\d+\.)");
      }
      format = *group.settings.find("format");
    } else {
      for (const Conversion* member : group.members) add_module(*member, renamed, targets);
      if (format != *group.settings.find("format")) format = "mixed-precision";
    }
    group.settings.set("targets", targets.list());
    groups.emplace_back(fmt::format("group_{}", groups.size()), std::move(group.settings));
  }

  Names ignore;
  for (const Conversion& conversion : selection.conversions) {
    if (conversion.reason.empty() || conversion.role == TensorRole::embedding) continue;
    add_module(conversion, renamed, ignore);
  }
  if (!quantizes(selection, TensorRole::lm_head)) {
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

Json transformers_config(const Selection& selection) {
  Names kept;
  int64_t block = 0;
  for (const Conversion& conversion : selection.conversions) {
    if (conversion.scheme) block = conversion.scheme->group;
    if (conversion.reason.empty()) continue;
    kept.add(conversion.module());
    // On a GPU, transformers converts all the experts of a layer as one module.
    if (conversion.is_expert()) kept.add(conversion.experts_module());
  }
  if (!quantizes(selection, TensorRole::lm_head)) kept.add("lm_head");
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

Json group_settings(const Conversion& conversion) {
  return Json::Object{{"format", format_name(conversion)},
                      {"weights", weight_arguments(conversion)},
                      {"input_activations", input_arguments(conversion)},
                      {"output_activations", nullptr}};
}

bool loads_only_expanded(const ModelSource& model, const Conversion& conversion) {
  if (!conversion.scheme) return false;
  const Matrix matrix = conversion.quantized();
  const bool is_packed = matrix.encoding == Encoding::e2m1 || matrix.encoding >= Encoding::uint8;
  return conversion.role == TensorRole::conv1d || matrix.scaling.zero_points ||
         (is_packed && reads_layer_weights(model.model_type()));
}

bool names_renamed_layers(const ModelSource& model, const Selection& selection) {
  if (selection.format != CompressedFormat::compressed_tensors ||
      !renames_layers(model.model_type())) {
    return false;
  }
  const auto is_layer = [](const Conversion& some) { return some.role == TensorRole::linear; };
  const auto has_layer = [&](const ConfigGroup& group) {
    return std::ranges::any_of(group.members, [&](const auto* some) { return is_layer(*some); });
  };
  return std::ranges::count_if(config_groups(selection), has_layer) > 1 ||
         std::ranges::any_of(selection.conversions, [&](const Conversion& some) {
           return is_layer(some) && !some.scheme;
         });
}

bool asks_to_expand(const ModelSource& model, const Selection& selection) {
  // Dequantizing on load lets an MX or NVFP4 model keep its dtype, unless experts are quantized.
  const bool keeps_type = !quantizes_experts(selection);
  const auto needs_it = [&](const Conversion& some) {
    return loads_only_expanded(model, some) ||
           (keeps_type && is_mx_or_nv(some) && some.plain().encoding != Encoding::bf16);
  };
  return (std::ranges::any_of(selection.conversions, needs_it) ||
          names_renamed_layers(model, selection)) &&
         (selection.format != CompressedFormat::compressed_tensors ||
          config_groups(selection).size() == 1);
}

Json output_config(const ModelSource& model, const Selection& selection) {
  if (!selection.quantizes()) return model.config().json();
  Json quantization = selection.format == CompressedFormat::compressed_tensors
                          ? compressed_tensors_config(model, selection)
                          : transformers_config(selection);
  const bool expands = asks_to_expand(model, selection);
  if (expands) quantization.set("dequantize", true);

  Json config = model.config().json();
  if (quantizes(selection, TensorRole::lm_head)) set_for_text(config, "tie_word_embeddings", false);
  // compressed-tensors decodes the MX and NV formats to bf16, whatever the model's type.
  if (!expands && std::ranges::any_of(selection.conversions, is_mx_or_nv)) {
    if (config.find("torch_dtype") != nullptr) set_for_text(config, "torch_dtype", "bfloat16");
    set_for_text(config, "dtype", "bfloat16");
  }
  config.set("quantization_config", std::move(quantization));
  return config;
}

}  // namespace shardfit
