#include "compress/output/compatibility.h"

#include <map>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "compress/output/output_config.h"
#include "compress/output/transformers_quirks.h"

namespace shardfit {
namespace {

/// Reports each message once, with the first module that it concerns and a count of the others.
class GroupedWarnings {
 public:
  void add(const TensorConversion& conversion, std::string text) {
    std::vector<std::string>& modules = modules_[text];
    if (modules.empty()) order_.push_back(std::move(text));
    if (modules.empty() || modules.back() != conversion.module()) {
      modules.push_back(conversion.module());
    }
  }

  void append_to(std::vector<std::string>& lines) const {
    for (const std::string& text : order_) {
      const std::vector<std::string>& modules = modules_.at(text);
      const std::string more =
          modules.size() > 1 ? fmt::format(" and {} more", modules.size() - 1) : "";
      lines.push_back(fmt::format("{}{}: {}", printable(modules.front()), more, text));
    }
  }

 private:
  std::vector<std::string> order_;
  std::map<std::string, std::vector<std::string>> modules_;
};

void check_unquantized(const ModelSource& model, const WeightSelection& selection,
                       const TensorConversion& kept, GroupedWarnings& warnings) {
  if (kept.role == TensorRole::stacked_experts && kept.keep_reason != KeepReason::ignored) {
    warnings.add(kept,
                 model.model_type() == "gpt_oss"
                     ? "stacked experts stay as they are; --format mxfp4 quantizes them"
                     : "stacked experts stay as they are, as this format has no place for them");
  }
  const bool is_wanted = kept.role <= TensorRole::conv1d ||
                         (kept.is_lm_head() && kept.keep_reason != KeepReason::lm_head);
  if (is_wanted && kept.keep_reason != KeepReason::ignored &&
      selection.format != CompressedFormat::mxfp4) {
    warnings.add(kept, "left as it is: " + kept.keep_reason_text());
  }
}

void check_groups(const TensorConversion& conversion, CompressedFormat format,
                  GroupedWarnings& warnings) {
  Scheme requested = *conversion.scheme;
  requested.group = conversion.requested_group;
  const Matrix matrix = conversion.quantized_matrix();
  const int64_t group = matrix.scaling.group;
  const int64_t columns = matrix.columns;
  if (!requested.square_blocks) {
    if (requested.group == kWholeRow || group == requested.group) return;
    const std::string used = group == columns && group != conversion.scheme->group
                                 ? "one scale for each row"
                                 : fmt::format("group size {}", group);
    warnings.add(conversion, columns % requested.group == 0
                                 ? fmt::format("using {}, as the other layers do", used)
                                 : fmt::format("group size {} does not divide {} inputs; using {}",
                                               requested.group, columns, used));
    return;
  }
  if (group != requested.group) {
    warnings.add(conversion, fmt::format("using blocks of {}, as {} does not divide all layers; "
                                         "vLLM's FP8 kernels expect 128",
                                         group, requested.group));
  }
  if (format == CompressedFormat::compressed_tensors && columns % group != 0) {
    warnings.add(
        conversion,
        fmt::format("group size {} does not divide {} inputs; its last blocks are partial, "
                    "and activations are quantized in groups of {}",
                    group, columns, requested.input_group(columns)));
  }
  if (conversion.has_partial_blocks(group)) {
    warnings.add(conversion,
                 fmt::format("vLLM refuses a layer that blocks of {} do not divide; it loads "
                             "FP8_DYNAMIC",
                             group));
  }
}

void check_loaders(const TensorConversion& conversion, GroupedWarnings& warnings) {
  const Matrix matrix = conversion.quantized_matrix();
  const Scaling& scaling = matrix.scaling;
  if (conversion.role == TensorRole::conv1d) {
    warnings.add(
        conversion,
        "no loader runs a Conv1D compressed; transformers and shardfit dequantize it on load");
  }
  if (conversion.is_lm_head() && conversion.name != conversion.source->name) {
    warnings.add(conversion,
                 "untied from the embedding, which transformers cannot load quantized; the model "
                 "grows by this LM head");
  }
  if (matrix.encoding >= Encoding::uint8 && scaling.group != matrix.columns &&
      scaling.group != 32 && scaling.group != 64 && scaling.group != 128) {
    warnings.add(conversion, "vLLM's Marlin kernels take only group sizes 32, 64 and 128");
  }
}

/// vLLM fuses some layers, so they must be quantized the same way.
void check_fused_layers(const WeightSelection& selection, GroupedWarnings& warnings) {
  std::map<std::string, Encoding> fused;
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.scheme) fused.emplace(conversion.fused_name(), conversion.scheme->encoding);
  }
  for (const TensorConversion& conversion : selection.conversions) {
    const auto first = fused.find(conversion.fused_name());
    if (conversion.role != TensorRole::linear || first == fused.end()) continue;
    if (!conversion.scheme) {
      warnings.add(conversion, "vLLM fuses it with a layer that is quantized, and refuses the mix");
    } else if (conversion.scheme->encoding != first->second) {
      warnings.add(conversion, "vLLM fuses it with a layer of another scheme, and refuses the mix");
    }
  }
}

bool has_fp8_codes(const TensorConversion& conversion) {
  return conversion.scheme->encoding == Encoding::e4m3;
}

bool is_fp8_per_channel(const TensorConversion& conversion) {
  return has_fp8_codes(conversion) && conversion.scheme->group == kWholeRow;
}

/// transformers dequantizes compressed-tensors experts without zero points or global scales. It
/// accepts unpacked codes only if they are FP8 with per-channel float scales.
bool transformers_loads_expert(const TensorConversion& conversion) {
  if (has_fp8_codes(conversion)) return is_fp8_per_channel(conversion);
  const Matrix matrix = conversion.quantized_matrix();
  return !matrix.scaling.zero_points && !matrix.scaling.has_global_scale &&
         matrix.encoding != Encoding::int8;
}

/// transformers joins the experts of each layer into stacks while it loads them.
void check_experts(const ModelSource& model, const WeightSelection& selection,
                   GroupedWarnings& problems) {
  const bool is_compressed_tensors = selection.format == CompressedFormat::compressed_tensors;
  std::optional<Json> settings;
  std::set<std::string> quantized_layers;
  bool experts_are_fp8 = true;
  bool all_is_fp8 = true;
  for (const TensorConversion& conversion : selection.conversions) {
    if (!conversion.scheme) continue;
    all_is_fp8 &= has_fp8_codes(conversion);
    if (!conversion.is_expert()) continue;
    experts_are_fp8 &= has_fp8_codes(conversion);
    quantized_layers.insert(conversion.experts_module());
    if (model.model_type().starts_with("gemma4")) {
      problems.add(conversion,
                   "transformers takes Gemma 4's experts only unquantized; --ignore experts keeps "
                   "them so");
    }
    if (!is_compressed_tensors) continue;
    if (!transformers_loads_expert(conversion)) {
      problems.add(conversion,
                   fmt::format("transformers refuses or misreads experts in {}; it loads W4A16, "
                               "W8A16, MXFP4A16, FP8_DYNAMIC and --format fp8",
                               conversion.scheme->name));
    }
    if (!settings) settings = group_settings(conversion);
    if (*settings != group_settings(conversion)) {
      problems.add(conversion,
                   "transformers dequantizes all experts with the same settings; give them one "
                   "scheme, and a group size that divides their inputs");
    }
  }
  // Only transformers' FP8 dequantizer accepts unquantized experts.
  const bool allows_unquantized_experts =
      !is_compressed_tensors || (settings ? experts_are_fp8 : all_is_fp8);
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.scheme || !conversion.is_expert()) continue;
    if (quantized_layers.contains(conversion.experts_module())) {
      problems.add(conversion,
                   fmt::format("it is not quantized ({}), but transformers needs all of a layer's "
                               "experts quantized, or none",
                               conversion.keep_reason_text()));
    } else if (!allows_unquantized_experts) {
      problems.add(conversion,
                   fmt::format("it is not quantized ({}), and transformers loads such experts only "
                               "beside FP8; quantize all experts, or use FP8_DYNAMIC",
                               conversion.keep_reason_text()));
    }
  }
}

/// Lists the layers that transformers would reject, or load with wrong weights.
GroupedWarnings transformers_problems(const ModelSource& model, const WeightSelection& selection) {
  GroupedWarnings problems;
  if (!selection.quantizes()) return problems;
  check_experts(model, selection, problems);
  const bool dequantizes = dequantizes_on_load(model, selection);
  const bool is_misnamed = targets_renamed_layers(model, selection);
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.role == TensorRole::stacked_experts &&
        model.model_type().starts_with("llama4") &&
        selection.format == CompressedFormat::compressed_tensors) {
      problems.add(conversion,
                   "transformers will not find Llama 4's stacked experts; use --format fp8");
    }
    if (!conversion.scheme) continue;
    if (misreads_unquantized_tensors(model.model_type())) {
      problems.add(conversion,
                   fmt::format("transformers misreads a quantized {}", model.model_type()));
    }
    if (splits_layers(model.model_type()) && (dequantizes || !is_fp8_per_channel(conversion) ||
                                              conversion.layer_recipe.per_tensor_scale)) {
      problems.add(
          conversion,
          fmt::format("transformers splits the fused layers of {} while it loads them, and "
                      "can only if all layers are in FP8_DYNAMIC",
                      model.model_type()));
    }
    const int64_t group = conversion.scheme->group;
    if (selection.format == CompressedFormat::fp8 && conversion.has_partial_blocks(group)) {
      problems.add(
          conversion,
          fmt::format("blocks of {} do not divide it, and transformers refuses or misreads "
                      "that wherever it dequantizes FP8, as on a CPU; give a --group-size that "
                      "divides all layers, or use --scheme FP8_BLOCK without --format",
                      group));
    }
    if ((is_misnamed || needs_dequantize_on_load(model, conversion)) && !dequantizes) {
      problems.add(conversion,
                   "transformers must dequantize it on load, and can only if all layers have one "
                   "scheme and group size");
    }
  }
  return problems;
}

}  // namespace

void check_transformers_loads(const ModelSource& model, const WeightSelection& selection) {
  std::vector<std::string> lines;
  transformers_problems(model, selection).append_to(lines);
  if (lines.empty()) return;
  fail("{}. Pass --force to write it anyway, for another loader", lines.front());
}

std::vector<std::string> warnings_for(const ModelSource& model, bool quantize_head_requested,
                                      const WeightSelection& selection) {
  std::vector<std::string> lines;
  for (const IgnoreMatches& matches : selection.ignored) {
    if (!matches.modules.empty()) continue;
    lines.push_back(
        fmt::format("--ignore {} matches no module with a matrix", quote(matches.pattern)));
  }
  if (quantize_head_requested && !selection.quantizes(&TensorConversion::is_lm_head)) {
    lines.emplace_back(
        "--quantize-head has no effect, as the LM head is ignored or has no such groups");
  }
  if (!selection.quantizes()) return lines;
  transformers_problems(model, selection).append_to(lines);
  GroupedWarnings warnings;
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.scheme) {
      check_groups(conversion, selection.format, warnings);
      check_loaders(conversion, warnings);
    } else if (conversion.keep_reason != KeepReason::none) {
      check_unquantized(model, selection, conversion, warnings);
    }
  }
  check_fused_layers(selection, warnings);
  warnings.append_to(lines);
  return lines;
}

}  // namespace shardfit
