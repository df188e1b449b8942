#include "compress/selection.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/module_names.h"

namespace shardfit {
namespace {

void check_source(const ModelSource& model, CompressedFormat format) {
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (const JsonField field = section_with(model.config(), key)[key]; field.given())
      field.reject("says that the model is compressed already; start from its original");
  }
  for (const auto& [name, tensor] : model.checkpoint().tensors()) {
    const std::string_view leaf = leaf_of(name);
    const bool has_codes =
        leaf == "weight" && (tensor.dtype.starts_with("F8") || tensor.dtype == "I8");
    if (has_codes || leaf == "qweight" || leaf == "weight_packed" ||
        leaf.starts_with("weight_scale")) {
      fail("{}: tensor {} shows that the model is quantized already; start from its original",
           model.checkpoint().file_of(tensor), quote(name));
    }
  }
  if (format == CompressedFormat::mxfp4 && model.model_type() != "gpt_oss") {
    fail(
        "--format mxfp4 holds only the experts of gpt_oss, but model_type is {}; use --scheme "
        "MXFP4A16 without --format",
        quote(model.model_type()));
  }
}

/// Returns the conversion that makes an LM head for a model that stores only its embedding.
std::optional<TensorConversion> tied_lm_head(const ModelSource& model,
                                             const std::vector<TensorConversion>& stored) {
  const TensorInfo* tensor = model.embedding();
  if (tensor == nullptr || std::ranges::any_of(stored, &TensorConversion::is_lm_head))
    return std::nullopt;
  const std::string& embedding = tensor->name;
  if (!embedding.starts_with("model.") && !embedding.starts_with("transformer.") &&
      !embedding.starts_with("language_model.model.")) {
    return std::nullopt;  // The LM head's name cannot be inferred.
  }
  const std::string prefix = embedding.starts_with("language_model.") ? "language_model." : "";
  return TensorConversion{tensor, prefix + "lm_head.weight", TensorRole::lm_head};
}

/// A name matches any run of whole segments, so naming a block ignores everything in that block.
bool ignores(const ModulePattern& pattern, const TensorConversion& conversion) {
  const std::string module = conversion.module();
  if (pattern.is_regex()) return pattern.matches_name(module);
  return ("." + module + ".").find("." + pattern.text() + ".") != std::string::npos;
}

bool is_matrix(const TensorConversion& conversion) {
  return conversion.role != TensorRole::other_parameter && conversion.role != TensorRole::buffer;
}

std::vector<IgnoreMatches> apply_ignore(const std::vector<std::string>& patterns,
                                        std::vector<TensorConversion>& conversions) {
  std::vector<IgnoreMatches> ignored;
  for (const std::string& text : patterns) {
    const ModulePattern pattern(text, "--ignore");
    std::vector<std::string>& modules = ignored.emplace_back(IgnoreMatches{text}).modules;
    for (TensorConversion& conversion : conversions) {
      if (!is_matrix(conversion) || !ignores(pattern, conversion)) continue;
      conversion.keep_reason = KeepReason::ignored;
      if (modules.empty() || modules.back() != conversion.module()) {
        modules.push_back(conversion.module());
      }
    }
  }
  return ignored;
}

KeepReason reason_to_keep(const TensorConversion& conversion, CompressedFormat format,
                          bool is_unquantized) {
  const TensorRole role = conversion.role;
  const bool only_experts = format == CompressedFormat::mxfp4;
  if (role == TensorRole::embedding) return KeepReason::embedding;
  if (role == TensorRole::router) return KeepReason::router;
  if (role == TensorRole::tower) return KeepReason::tower;
  if (role == TensorRole::other_matrix) return KeepReason::outside_blocks;
  if (role == TensorRole::stacked_experts && !only_experts) return KeepReason::stacked_experts;
  if (role <= TensorRole::conv1d && only_experts) return KeepReason::not_an_expert;
  if (!conversion.scheme)
    return conversion.is_lm_head() ? KeepReason::lm_head : KeepReason::ignored;
  if (!is_unquantized) return KeepReason::dtype;
  if (is_quantized(conversion.quantized_matrix().encoding)) return KeepReason::none;
  if (role != TensorRole::stacked_experts) return KeepReason::group_size;
  fail("--format mxfp4 needs a multiple of {} inputs, but tensor {} has {}",
       conversion.scheme->group, quote(conversion.name), conversion.source_matrix().columns);
}

void choose_conversion(TensorConversion& conversion, const SchemeChooser& choose,
                       CompressedFormat format) {
  if (!is_matrix(conversion) || conversion.keep_reason != KeepReason::none) return;
  const bool is_unquantized =
      conversion.source->bytes > 0 && encoding_of_dtype(conversion.source->dtype);
  if (conversion.is_in_block() || conversion.is_lm_head()) choose(conversion);
  if (conversion.scheme) conversion.requested_group = conversion.scheme->group;
  conversion.keep_reason = reason_to_keep(conversion, format, is_unquantized);
  if (conversion.keep_reason == KeepReason::none) return;
  conversion.scheme.reset();
  conversion.layer_recipe = {.pruning =
                                 is_unquantized ? conversion.layer_recipe.pruning : std::nullopt};
}

// Gives all layers with the same scheme a common group size, reduced where needed to divide their
// rows.
void share_group_size(std::vector<TensorConversion>& conversions) {
  std::map<std::pair<std::string_view, int64_t>, Scheme> shared;
  for (const bool is_final : {false, true}) {
    for (TensorConversion& conversion : conversions) {
      if (!conversion.scheme || conversion.is_lm_head()) continue;
      Scheme& scheme = *conversion.scheme;
      Scheme& common = shared.try_emplace({scheme.name, scheme.group}, scheme).first->second;
      if (is_final) {
        scheme.group = common.group;
      } else {
        common = common.fitted_to(conversion.source_matrix().columns);
      }
    }
  }
}

// transformers' FP8 format has one block size, and is misread where that does not divide a layer.
void share_block_size(std::vector<TensorConversion>& conversions) {
  for (const int64_t block : {128, 64, 32}) {
    const auto has_partial_blocks = [&](const TensorConversion& item) {
      return item.scheme && item.has_partial_blocks(block);
    };
    if (std::ranges::any_of(conversions, has_partial_blocks)) continue;
    for (TensorConversion& conversion : conversions) {
      if (conversion.scheme) conversion.scheme->group = block;
    }
    return;
  }
}

}  // namespace

bool WeightSelection::quantizes(
    const std::function<bool(const TensorConversion&)>& predicate) const {
  return std::ranges::any_of(conversions,
                             [&](const auto& item) { return item.scheme && predicate(item); });
}

bool WeightSelection::quantizes() const {
  return quantizes([](const TensorConversion& /*any*/) { return true; });
}

bool WeightSelection::skips_stacked_experts() const {
  return quantizes() && std::ranges::any_of(conversions, [](const TensorConversion& item) {
           return item.role == TensorRole::stacked_experts && !item.scheme &&
                  item.keep_reason != KeepReason::ignored;
         });
}

std::set<std::string> WeightSelection::ignored_stacks() const {
  std::set<std::string> names;
  for (const TensorConversion& conversion : conversions) {
    if (conversion.role == TensorRole::stacked_experts &&
        conversion.keep_reason == KeepReason::ignored) {
      names.insert(conversion.name);
    }
  }
  return names;
}

std::string TensorConversion::keep_reason_text() const {
  if (keep_reason == KeepReason::group_size)
    return fmt::format("its inputs are no multiple of {}", requested_group);
  // In the order of `KeepReason`.
  constexpr std::array kTexts = {"",          "ignored",
                                 "head",      "stacked experts",
                                 "embedding", "router",
                                 "tower",     "no layer of a block",
                                 "no expert", "no F32, F16 or BF16 weights"};
  return kTexts.at(static_cast<size_t>(keep_reason));
}

std::string TensorConversion::fused_name() const {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kFusedInto = {
      {{"k_proj", "q_proj"},
       {"v_proj", "q_proj"},
       {"up_proj", "gate_proj"},
       {"w3", "w1"},
       {"in_proj_z", "in_proj_qkv"},
       {"in_proj_a", "in_proj_b"},
       {"kv_a_proj_with_mqa", "q_a_proj"}}};
  const std::string_view layer = parent_of(name);
  for (const auto& [part, first] : kFusedInto) {
    if (leaf_of(layer) == part) return fmt::format("{}.{}", parent_of(layer), first);
  }
  return module();
}

Matrix TensorConversion::source_matrix() const {
  const Encoding encoding = encoding_of_dtype(source->dtype).value();
  const std::vector<int64_t>& shape = source->shape;
  if (role == TensorRole::stacked_experts) return {encoding, shape[0] * shape[2], shape[1]};
  return {encoding, shape[0], shape[1]};
}

bool TensorConversion::has_partial_blocks(int64_t block) const {
  const auto has_remainder = [&](int64_t size) { return size > block && size % block != 0; };
  return has_remainder(source_matrix().rows) || has_remainder(source_matrix().columns);
}

WeightSelection select_weights(const ModelSource& model, const CompressOptions& options,
                               const SchemeChooser& choose) {
  check_source(model, options.format);
  std::vector<TensorConversion> conversions;
  for (const TensorInfo* tensor : model.tensors()) {
    conversions.push_back({tensor, tensor->name, model.role_of(*tensor)});
  }
  // A tied LM head is added so that --ignore can match it, but is written only if quantized.
  const std::optional<TensorConversion> head = tied_lm_head(model, conversions);
  if (head) conversions.insert(conversions.begin(), *head);
  if (!options.quantize_head.empty() &&
      std::ranges::none_of(conversions, &TensorConversion::is_lm_head)) {
    fail("--quantize-head: {} has no LM head under a known name; leave out the flag",
         model.checkpoint().folder());
  }

  std::vector<IgnoreMatches> ignored = apply_ignore(options.ignore, conversions);
  for (TensorConversion& conversion : conversions)
    choose_conversion(conversion, choose, options.format);
  if (head && !conversions.front().scheme) conversions.erase(conversions.begin());
  share_group_size(conversions);
  if (options.format == CompressedFormat::fp8 && !options.group_size) share_block_size(conversions);
  return {options.format, std::move(conversions), std::move(ignored)};
}

}  // namespace shardfit
