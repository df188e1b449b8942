#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/names.h"
#include "encoding/operands.h"
#include "encoding/scheme.h"

namespace shardfit {

enum class QuantMethod { none, compressed_tensors, fp8, mxfp4, gptq, awq };

/// What a config says of a quantized weight.
struct WeightFormat {
  static constexpr int64_t kAll = 0;

  Encoding encoding = Encoding::e4m3;  ///< Integers are `uintN`, however they are stored.
  int64_t block_rows = 1;              ///< Or `kAll`.
  int64_t group = kAll;
  bool zero_points = false;
  bool reordered = false;
  bool divided = false;
};

/// What a config says of some activations.
struct ActivationFormat {
  InputRounding rounding;
  /// Why they cannot be rounded so. It matters only to someone who asks for that.
  std::string refusal;

  bool operator==(const ActivationFormat&) const = default;
};

struct ModuleFormat {
  std::optional<WeightFormat> weight;
  std::optional<ActivationFormat> input;
};

/// `quantization_config` of `config.json`, for every method that can be read.
struct QuantizationConfig {
  struct Target {
    ModulePattern pattern;
    ModuleFormat format;
  };

  /// Only compressed-tensors says which modules are quantized. For the other methods this is the
  /// format of those whose tensors show it, as their skip lists are often wrong.
  ModuleFormat format_of(std::string_view module, std::string_view module_class) const;
  /// Of a module that has several names, of which a config may use any.
  ModuleFormat format_of(std::span<const std::string> names, std::string_view module_class) const;

  QuantMethod method = QuantMethod::none;
  ModuleFormat common;
  std::vector<Target> targets;  ///< In the order in which their names are tried.
  std::vector<ModulePattern> ignored;
  std::optional<ActivationFormat> cache;
  bool whole_fields = false;  ///< By its version, compressed-tensors did not let fields straddle.
  bool gptq_v2 = false;
  bool in_text_config = false;  ///< It names modules as if there were no wrapper around them.
};

/// From the whole of `config.json`. What cannot be read is refused by name.
QuantizationConfig read_quantization_config(const JsonField& config);

/// `config`, or else what an old GPTQ checkpoint keeps in `quantize_config.json`.
QuantizationConfig with_side_file(QuantizationConfig config, const Checkpoint& checkpoint);

/// How a preset rounds the input of a layer of that many columns, if it does.
std::optional<ActivationFormat> input_format(const Scheme& scheme, int64_t columns);

}  // namespace shardfit
