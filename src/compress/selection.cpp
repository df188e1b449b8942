#include "compress/selection.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/names.h"

namespace shardfit {
namespace {

constexpr std::string_view kHead = "lm_head";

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
    scheme.multiplies = true;
  }
  return scheme;
}

void check_source(const AnyModel& model, CompressedFormat format) {
  const JsonField config = model.config();
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (config[key].given()) {
      config[key].reject("says that the model is compressed already; start from its original");
    }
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
  if (format == CompressedFormat::mxfp4 && model.type() != "gpt_oss") {
    fail(
        "--format mxfp4 holds only the experts of gpt_oss, but model_type is {}; use --scheme "
        "MXFP4A16 without --format",
        quote(model.type()));
  }
}

/// The head of a model that stores only its embedding.
std::optional<Conversion> tied_head(const AnyModel& model, const std::vector<Conversion>& stored) {
  if (model.embedding() == nullptr ||
      std::ranges::count(stored, Role::head, &Conversion::role) > 0) {
    return std::nullopt;
  }
  const std::string& embedding = model.embedding()->name;
  if (!embedding.starts_with("model.") && !embedding.starts_with("transformer.") &&
      !embedding.starts_with("language_model.model.")) {
    return std::nullopt;  // Its name cannot be told.
  }
  const std::string prefix = embedding.starts_with("language_model.") ? "language_model." : "";
  return Conversion{model.embedding(), prefix + std::string(kHead) + ".weight", Role::head};
}

/// A name also matches where it is a run of whole segments, so a block takes all that is in it.
bool ignores(const ModulePattern& pattern, const Conversion& conversion) {
  const std::string module = conversion.module();
  if (pattern.is_regex()) return pattern.matches_name(module);
  return ("." + module + ".").find("." + pattern.text() + ".") != std::string::npos;
}

bool is_matrix(const Conversion& conversion) {
  return conversion.role != Role::other && conversion.role != Role::buffer;
}

std::vector<IgnoreMatches> apply_ignore(const std::vector<std::string>& patterns,
                                        std::vector<Conversion>& conversions) {
  std::vector<IgnoreMatches> ignored;
  for (const std::string& text : patterns) {
    const ModulePattern pattern(text, "--ignore");
    std::vector<std::string>& modules = ignored.emplace_back(IgnoreMatches{text}).modules;
    for (Conversion& conversion : conversions) {
      if (!is_matrix(conversion) || !ignores(pattern, conversion)) continue;
      conversion.reason = "ignored";
      if (modules.empty() || modules.back() != conversion.module()) {
        modules.push_back(conversion.module());
      }
    }
  }
  return ignored;
}

/// Empty for a role that is quantized.
std::string_view reason_to_keep(Role role, const Schemes& schemes, CompressedFormat format) {
  const bool only_experts = format == CompressedFormat::mxfp4;
  switch (role) {
    case Role::stacked_experts:
      return only_experts ? "" : "stacked experts";
    case Role::head:
      return schemes.head ? "" : "head";
    case Role::embedding:
      return "embedding";
    case Role::router:
      return "router";
    case Role::tower:
      return "tower";
    case Role::unplaced:
      return "no layer of a block";
    default:
      return only_experts ? "no expert" : "";
  }
}

void choose(Conversion& conversion, const Schemes& schemes, CompressedFormat format) {
  if (!is_matrix(conversion) || !conversion.reason.empty()) return;
  conversion.reason = reason_to_keep(conversion.role, schemes, format);
  if (!conversion.reason.empty()) return;
  if (conversion.source->bytes == 0 || !encoding_of_dtype(conversion.source->dtype)) {
    conversion.reason = "no F32, F16 or BF16 weights";
    return;
  }
  conversion.scheme = conversion.role == Role::head ? schemes.head : schemes.blocks;
  if (is_quantized(conversion.quantized().encoding)) return;
  if (conversion.role == Role::stacked_experts) {
    fail("--format mxfp4 needs a multiple of {} inputs, but tensor {} has {}", schemes.blocks.group,
         quote(conversion.name), conversion.plain().columns);
  }
  conversion.reason = fmt::format("its inputs are no multiple of {}", conversion.scheme->group);
  conversion.scheme.reset();
}

void share_group_size(std::vector<Conversion>& conversions, Scheme blocks) {
  const auto is_in_block = [](const Conversion& conversion) {
    return conversion.scheme && conversion.role != Role::head;
  };
  for (const Conversion& conversion : conversions) {
    if (is_in_block(conversion)) blocks = blocks.narrowed_for(conversion.plain().columns);
  }
  for (Conversion& conversion : conversions) {
    if (is_in_block(conversion)) conversion.scheme = blocks;
  }
}

}  // namespace

Schemes::Schemes(const CompressOptions& options)
    : blocks(scheme_for(options, options.scheme, options.group_size.value_or(0), "--scheme")) {
  if (options.group_size == 0)
    fail("--group-size is 0, but must be positive, or -1 for whole rows");
  if (options.quantize_head.empty()) return;
  if (options.format == CompressedFormat::mxfp4) {
    fail("--format mxfp4 holds only experts; leave out --quantize-head");
  }
  head = scheme_for(options, options.quantize_head, 0, "--quantize-head");
  // A size that was given for the blocks does not regroup a head of whole rows or fixed groups.
  const bool has_groups = head->encoding >= Encoding::int8 && head->group != kWholeRow;
  if (options.group_size && (has_groups || options.format == CompressedFormat::fp8)) {
    head = scheme_for(options, options.quantize_head, *options.group_size, "--quantize-head");
  }
}

std::string Conversion::fused_name() const {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kFusedInto = {
      {{"k_proj", "q_proj"},
       {"v_proj", "q_proj"},
       {"up_proj", "gate_proj"},
       {"w3", "w1"},
       {"kv_a_proj_with_mqa", "q_a_proj"}}};
  const std::string_view layer = parent_of(name);
  for (const auto& [part, first] : kFusedInto) {
    if (leaf_of(layer) == part) return fmt::format("{}.{}", parent_of(layer), first);
  }
  return module();
}

Matrix Conversion::plain() const {
  const Encoding encoding = encoding_of_dtype(source->dtype).value();
  const std::vector<int64_t>& shape = source->shape;
  if (role == Role::stacked_experts) return {encoding, shape[0] * shape[2], shape[1]};
  return {encoding, shape[0], shape[1]};
}

Selection select_weights(const AnyModel& model, const Schemes& schemes,
                         const CompressOptions& options) {
  check_source(model, options.format);
  std::vector<Conversion> conversions;
  for (const TensorInfo* tensor : model.tensors()) {
    conversions.push_back({tensor, tensor->name, model.role_of(*tensor)});
  }
  // It takes part in the choice, so that --ignore finds it, but is written only if quantized.
  const std::optional<Conversion> head = tied_head(model, conversions);
  if (head) conversions.insert(conversions.begin(), *head);
  if (schemes.head && std::ranges::count(conversions, Role::head, &Conversion::role) == 0) {
    fail("--quantize-head: {} has no head that is known by its name; leave out the flag",
         model.checkpoint().folder());
  }

  std::vector<IgnoreMatches> ignored = apply_ignore(options.ignore, conversions);
  for (Conversion& conversion : conversions) choose(conversion, schemes, options.format);
  if (head && !conversions.front().scheme) conversions.erase(conversions.begin());
  share_group_size(conversions, schemes.blocks);

  if (std::ranges::none_of(conversions, [](const Conversion& c) { return c.scheme.has_value(); })) {
    const auto last = std::ranges::find_if(conversions.rbegin(), conversions.rend(), is_matrix);
    fail("{} has no layer left for {}{}; check --scheme and --ignore", model.checkpoint().folder(),
         schemes.blocks.name,
         last == conversions.rend()
             ? ""
             : fmt::format(" ({}: {})", quote(last->module()), last->reason));
  }
  return {options.format, std::move(conversions), std::move(ignored)};
}

}  // namespace shardfit
