#include "compress/compression_spec.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "compress/output/compatibility.h"

namespace shardfit {
namespace {

Scheme scheme_for(const CompressOptions& options, const std::string& name, int64_t group,
                  std::string_view flag) {
  if (options.format == CompressedFormat::compressed_tensors) {
    if (name.empty()) fail("give --scheme, one of {}", scheme_names());
    return find_scheme(name, group, flag);
  }
  const bool is_fp8 = options.format == CompressedFormat::fp8;
  const std::string_view format = is_fp8 ? "fp8" : "mxfp4";
  const std::string_view only = is_fp8 ? "FP8_BLOCK" : "MXFP4A16";
  const std::string given = ascii_lower(name);
  if (!given.empty() && given != format && given != ascii_lower(only)) {
    fail("--format {} holds only {}, but {} is {}; leave out one of them", format, only, flag,
         quote(name));
  }
  Scheme scheme = find_scheme(only, group, flag);
  if (is_fp8) {
    scheme.scale_type = ScaleType::f32;
    scheme.uses_reciprocal = true;
  }
  return scheme;
}

void check_keeps_training(const ModelSource& model, const WeightSelection& selection) {
  const std::string type = model.config()[kTrainedFromKey].string_or("");
  const auto undoes_training = [&](const TensorConversion& item) {
    // A wider integer type can also represent the old codes.
    const std::string codes = code_type(item.quantized_matrix().encoding);
    return !item.is_lm_head() &&
           (codes == type || (codes.starts_with("int") && type.starts_with("int") && codes > type));
  };
  if (type.empty() || !selection.quantizes(undoes_training)) return;
  fail(
      "{} was trained from {} weights, and this scheme would round much of what it learned back to "
      "those; run the quantized model with an adapter, take a scheme with other codes, such as {}, "
      "or pass --force",
      model.checkpoint().folder(), printable(type), type == "fp8" ? "W8A16" : "FP8_DYNAMIC");
}

}  // namespace

CompressionSpec::CompressionSpec(CompressOptions options) : options_(std::move(options)) {
  check_flags();
  if (!options_.recipe.empty()) {
    recipe_ = read_recipe(options_.recipe);
    smoothing_ = recipe_->smoothing;
    return;
  }
  if (options_.smoothing)
    smoothing_ = Smoothing{checked_fraction("--smoothing", *options_.smoothing)};
  if (!options_.scheme.empty() || options_.fit || options_.sparsity.empty() ||
      options_.format != CompressedFormat::compressed_tensors) {
    read_schemes();
    const auto default_method =
        options_.dataset.empty() ? CompressMethod::rtn : CompressMethod::gptq;
    layer_recipe_.gptq = options_.method.value_or(default_method) == CompressMethod::gptq;
  } else if (options_.method || options_.group_size || !options_.quantize_head.empty()) {
    fail("--method, --group-size and --quantize-head need a --scheme");
  }
  if (options_.dampening)
    layer_recipe_.dampening = checked_fraction("--dampening", *options_.dampening);
  if (options_.sparsity.empty()) return;
  layer_recipe_.pruning = Pruning::parse(options_.sparsity, "--sparsity");
  layer_recipe_.pruning->method = options_.prune_method.value_or(PruneMethod::sparsegpt);
  layer_recipe_.pruning->dampening = layer_recipe_.dampening;
}

void CompressionSpec::check_flags() const {
  const CompressOptions& given = options_;
  if (given.max_shard_size == 0) fail("--max-shard-size must be above 0");
  if (given.group_size == 0) fail("--group-size is 0, but must be positive, or -1 for whole rows");
  if (given.prune_method && given.sparsity.empty()) fail("--prune-method needs --sparsity");
  const bool has_format = given.format != CompressedFormat::compressed_tensors;
  if (given.fit && (!given.scheme.empty() || has_format)) {
    fail("--fit chooses the schemes itself; leave out --scheme and --format");
  }
  const std::pair<const char*, bool> recipe_exclusive_flags[] = {
      {"--scheme", !given.scheme.empty()},
      {"--format", has_format},
      {"--method", given.method.has_value()},
      {"--group-size", given.group_size.has_value()},
      {"--quantize-head", !given.quantize_head.empty()},
      {"--fit", given.fit.has_value()},
      {"--sparsity", !given.sparsity.empty()},
      {"--smoothing", given.smoothing.has_value()},
      {"--dampening", given.dampening.has_value()}};
  for (const auto& [flag, is_given] : recipe_exclusive_flags) {
    if (is_given && !given.recipe.empty())
      fail("{} cannot go with --recipe, which sets that itself", flag);
  }
}

void CompressionSpec::read_schemes() {
  const int64_t group = options_.group_size.value_or(0);
  const bool has_data = !options_.dataset.empty() || options_.method == CompressMethod::gptq;
  if (has_data && options_.format == CompressedFormat::compressed_tensors &&
      !options_.scheme.empty()) {
    std::tie(block_scheme_, layer_recipe_) = find_preset(options_.scheme, group, "--scheme");
  } else {
    block_scheme_ =
        scheme_for(options_, options_.fit ? "W4A16" : options_.scheme, group, "--scheme");
  }
  if (options_.quantize_head.empty()) return;
  if (options_.format == CompressedFormat::mxfp4) {
    fail("--format mxfp4 holds only experts; leave out --quantize-head");
  }
  head_scheme_ = scheme_for(options_, options_.quantize_head, 0, "--quantize-head");
  // `--group-size` does not apply to an LM head whose scheme is per-channel or has a fixed group
  // size.
  const bool has_groups =
      head_scheme_->encoding >= Encoding::int8 && head_scheme_->group != kWholeRow;
  if (group != 0 && (has_groups || options_.format == CompressedFormat::fp8)) {
    head_scheme_ = scheme_for(options_, options_.quantize_head, group, "--quantize-head");
  }
}

bool CompressionSpec::needs_calibration() const {
  return smoothing_ || options_.fit ||
         (recipe_ ? recipe_->needs_data() : layer_recipe_.needs_data());
}

Json CompressionSpec::identity() const {
  std::vector<std::string> ignored = options_.ignore;
  std::ranges::transform(ignored, ignored.begin(), without_wrappers);
  return Json::Array{recipe_ ? recipe_->document : Json(),
                     ascii_lower(options_.scheme),
                     ascii_lower(options_.quantize_head),
                     static_cast<int>(options_.format),
                     Json::or_null(options_.group_size),
                     Json::array_of(ignored),
                     options_.max_shard_size,
                     layer_recipe_.gptq,
                     Json::or_null(options_.dampening),
                     Json::or_null(options_.smoothing),
                     options_.sparsity,
                     options_.prune_method == PruneMethod::wanda,
                     Json::or_null(options_.fit)};
}

WeightSelection CompressionSpec::select(const ModelSource& model,
                                        const std::map<std::string, Scheme>& fitted) const {
  WeightSelection selection = select_weights(model, options_, [&](TensorConversion& conversion) {
    if (recipe_) return recipe_->apply(conversion);
    conversion.scheme = conversion.is_lm_head() ? head_scheme_ : block_scheme_;
    if (!conversion.is_lm_head()) conversion.layer_recipe = layer_recipe_;
    if (const auto found = fitted.find(conversion.name); found != fitted.end()) {
      conversion.scheme = found->second;
    }
  });
  if (recipe_) recipe_->check_targets(selection);
  const std::vector<TensorConversion>& all = selection.conversions;
  const auto is_pruned = [](const TensorConversion& item) {
    return item.layer_recipe.pruning.has_value();
  };
  if (selection.quantizes() ||
      (!block_scheme_ && (smoothing_ || std::ranges::any_of(all, is_pruned)))) {
    if (!options_.force) check_keeps_training(model, selection);
    if (!options_.force) check_transformers_loads(model, selection);
    return selection;
  }
  const auto last = std::find_if(all.rbegin(), all.rend(), [](const TensorConversion& item) {
    return item.keep_reason != KeepReason::none;
  });
  fail("{} has no layer left for {}{}; check {} and --ignore", model.checkpoint().folder(),
       block_scheme_ ? block_scheme_->name
       : recipe_     ? "the recipe"
                     : "pruning",
       last == all.rend()
           ? ""
           : fmt::format(" ({}: {})", quote(last->module()), last->keep_reason_text()),
       recipe_ ? "its targets" : "--scheme");
}

}  // namespace shardfit
