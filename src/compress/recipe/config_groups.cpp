// Maps the `config_groups` of a recipe to shardfit's quantization schemes.
#include "base/strings.h"
#include "checkpoint/formats/quantization_config.h"
#include "compress/recipe/fields.h"

namespace shardfit {
namespace {

QuantizationArgs read_recipe_args(const JsonField& field) {
  require_unset(field, {"observer_kwargs"});
  check_observer(field["observer"]);
  return QuantizationArgs(field);
}

Scheme weight_scheme(const JsonField& field, const QuantizationArgs& weights) {
  const auto preset = [&](std::string_view name, int64_t group = 0) {
    return find_scheme(name, group, field.where() + ":");
  };
  const bool has_row_scales = weights.strategy == "channel" || weights.strategy == "tensor";
  if (!weights.is_float && (has_row_scales || weights.strategy == "group") &&
      (weights.symmetric || weights.strategy != "tensor")) {
    Scheme scheme =
        preset(fmt::format("W{}A16", weights.bits), has_row_scales ? kWholeRow : weights.group);
    scheme.zero_points = !weights.symmetric;
    return scheme;
  }
  if (weights.is_float && weights.symmetric) {
    const bool is_mx = weights.strategy == "group" && weights.group == 32 &&
                       field["scale_dtype"].string_or("").ends_with("uint8");
    if (weights.bits == 8 && has_row_scales) return preset("FP8_DYNAMIC");
    if (weights.bits == 8 && weights.strategy == "block") {
      const auto [rows, columns] = read_block_size(field["block_structure"]);
      if (rows != columns) field["block_structure"].reject("must be square, such as [128, 128]");
      return preset("FP8_BLOCK", rows);
    }
    if (is_mx) return preset(fmt::format("MXFP{}A16", weights.bits));
    if (weights.bits == 4 && weights.strategy == "tensor_group" && weights.group == 16) {
      return preset("NVFP4A16");
    }
  }
  field.reject("describe a format that is not supported");
}

void check_types(const JsonField& weights, const Scheme& scheme) {
  const std::string scales = !scheme.scale_type                     ? ""
                             : scheme.scale_type == ScaleType::e8m0 ? "uint8"
                                                                    : "float8_e4m3fn";
  if (const JsonField type = weights["scale_dtype"];
      type.given() && (scales.empty() || !type.string().ends_with(scales))) {
    type.reject("is not supported for these weights");
  }
  if (const JsonField type = weights["zp_dtype"]; type.given() &&
                                                  !type.string().ends_with("int8") &&
                                                  !type.string().ends_with("float8_e4m3fn")) {
    type.reject("is not supported");
  }
}

Scheme::Inputs input_kind(const JsonField& field, const QuantizationArgs& inputs,
                          const Scheme& scheme) {
  const bool is_whole = inputs.strategy == (inputs.dynamic ? "token" : "tensor");
  const bool follows_blocks = inputs.dynamic && inputs.is_float && scheme.square_blocks &&
                              inputs.strategy == "group" && inputs.group == scheme.group;
  if (inputs.bits != 8 || !inputs.symmetric || (!is_whole && !follows_blocks)) {
    field.reject(
        "are not supported; they must be symmetric, of 8 bits, and static by tensor or dynamic by "
        "token");
  }
  if (follows_blocks) return Scheme::Inputs::e4m3_per_group;
  return inputs.is_float ? Scheme::Inputs::e4m3_per_token : Scheme::Inputs::int8_per_token;
}

}  // namespace

void check_observer(const JsonField& observer) {
  const Words kKnown = {"minmax",         "memoryless_minmax", "static_minmax", "mse",
                        "memoryless_mse", "imatrix_mse",       "memoryless"};
  if (is_one_of(observer.string_or("minmax"), kKnown)) return;
  observer.reject("is not a supported observer");
}

bool read_act_order(const JsonField& actorder) {
  if (!actorder.given() || actorder.json() == Json(false)) return false;
  const std::string order = actorder.is<bool>() ? "" : ascii_lower(actorder.string());
  if (order != "static" && order != "weight") actorder.reject("must be static, weight or null");
  return true;
}

std::pair<Scheme, LayerRecipe> read_config_group(const JsonField& group) {
  allow_only(group, {{"targets", "weights", "input_activations", "output_activations", "format"}});
  require_unset(group, {"output_activations"});
  group["format"].string_or("");  // Only checks the type. The format follows from the other fields.
  const QuantizationArgs weights = read_recipe_args(group["weights"]);
  require_unset(group["weights"], {"dynamic"});
  Scheme scheme = weight_scheme(group["weights"], weights);
  LayerRecipe layer_recipe{.act_order = read_act_order(group["weights"]["actorder"]),
                           .per_tensor_scale = weights.strategy == "tensor"};
  check_types(group["weights"], scheme);
  scheme.inputs = Scheme::Inputs::exact;
  if (const JsonField field = group["input_activations"]; field.given()) {
    const QuantizationArgs inputs = read_recipe_args(field);
    scheme.inputs = input_kind(field, inputs, scheme);
    layer_recipe.static_input_scale = !inputs.dynamic;
    if (scheme.encoding == Encoding::uint8 && !scheme.zero_points) scheme.encoding = Encoding::int8;
  }
  return {scheme, layer_recipe};
}

}  // namespace shardfit
