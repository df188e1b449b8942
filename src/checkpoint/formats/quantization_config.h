// Parses the `quantization_config` of compressed-tensors, FP8, MXFP4, GPTQ and AWQ checkpoints.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/module_names.h"
#include "quant/op_params.h"
#include "quant/scheme.h"

namespace shardfit {

enum class QuantMethod { none, compressed_tensors, fp8, mxfp4, gptq, awq };

/// How a weight is quantized, according to the config.
struct WeightFormat {
  /// A block or group size that spans all rows or all columns.
  static constexpr int64_t kWholeAxis = 0;

  /// Integer formats are always `uintN` here, however the checkpoint stores them.
  Encoding encoding = Encoding::e4m3;
  int64_t block_rows = 1;      ///< Rows that share a scale, or `kWholeAxis`.
  int64_t group = kWholeAxis;  ///< Columns that share a scale, or `kWholeAxis`.
  bool zero_points = false;
  bool act_order = false;
  bool has_global_scale = false;
};

/// How activations are quantized, according to the config.
struct ActivationFormat {
  ActivationQuant quantization;
  /// Why shardfit cannot quantize the activations this way, or empty if it can. This matters only
  /// if the user asks for quantized activations.
  std::string unsupported_reason;

  bool operator==(const ActivationFormat&) const = default;
};

struct ModuleFormat {
  std::optional<WeightFormat> weight;
  std::optional<ActivationFormat> input;
};

/// The `quantization_config` of `config.json`, in one form for all supported methods.
struct QuantizationConfig {
  struct Target {
    ModulePattern pattern;
    ModuleFormat format;
  };

  /// Returns the format of a module. Only compressed-tensors says reliably which modules are
  /// quantized. The skip lists of other methods are often wrong. For those methods, the format
  /// applies to every module whose tensors look quantized.
  ModuleFormat format_of(std::string_view module, std::string_view module_class) const;
  /// Returns the format of a module that has several names. The config may use any of the names.
  ModuleFormat format_of(std::span<const std::string> names, std::string_view module_class) const;

  QuantMethod method = QuantMethod::none;
  ModuleFormat default_format;
  std::vector<Target> targets;  ///< In the order in which they are matched.
  std::vector<ModulePattern> ignored;
  std::optional<ActivationFormat> kv_cache;
  /// True for compressed-tensors before 0.18, which never splits a 3-bit code across 32-bit words.
  bool legacy_packing = false;
  bool gptq_v2 = false;
  /// The config came from `text_config`, so its module names lack the multimodal wrapper's prefix.
  bool in_text_config = false;
};

/// The settings that compressed-tensors uses for weights and activations, in configs and recipes.
struct QuantizationArgs {
  explicit QuantizationArgs(const JsonField& field);

  bool is_float;
  int64_t bits;
  bool symmetric;
  bool dynamic;
  int64_t group;  ///< `WeightFormat::kWholeAxis` unless the strategy has groups.
  std::string strategy;
};

/// Reads a block's rows and columns, written as [128, 128] or "128x128".
std::pair<int64_t, int64_t> read_block_size(const JsonField& field);

/// `config` is the whole of `config.json`. An unsupported setting is rejected by name.
QuantizationConfig read_quantization_config(const JsonField& config);

/// Old GPTQ checkpoints keep their settings in `quantize_config.json` instead of `config.json`.
/// Returns those settings for such a checkpoint, and `config` unchanged for any other.
QuantizationConfig with_legacy_gptq_config(QuantizationConfig config, const Checkpoint& checkpoint);

/// Returns how a scheme quantizes the input of a layer with `columns` inputs. Returns nullopt for a
/// weight-only scheme.
std::optional<ActivationFormat> input_format(const Scheme& scheme, int64_t columns);

}  // namespace shardfit
