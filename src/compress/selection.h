// Decides which tensors of a model are quantized, with which scheme, and which are copied.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/model_source.h"
#include "compress/recipe/layer_recipe.h"

namespace shardfit {

/// Why a matrix is not quantized.
enum class KeepReason {
  none,
  ignored,  ///< The user left it out.
  lm_head,  ///< The user did not ask for the LM head.
  stacked_experts,
  embedding,
  router,
  tower,  ///< A vision or audio encoder, or an MTP layer.
  outside_blocks,
  not_an_expert,
  dtype,
  group_size,
};

/// What happens to one tensor. A tied embedding can have a second conversion, which produces a
/// separate LM head.
struct TensorConversion {
  const TensorInfo* source = nullptr;
  std::string name;  ///< Output name, before any suffix such as `_packed`.
  TensorRole role = TensorRole::other_parameter;
  std::optional<Scheme> scheme;  ///< Without a scheme, the tensor is not quantized.
  KeepReason keep_reason = KeepReason::none;
  LayerRecipe layer_recipe;
  /// The group size that the user asked for. `scheme` may use a smaller one that divides the row
  /// length.
  int64_t requested_group = 0;

  /// Returns `keep_reason` as it appears in reports, including the JSON report.
  std::string keep_reason_text() const;
  std::string module() const { return std::string(parent_of(name)); }
  bool is_lm_head() const { return role == TensorRole::lm_head; }
  /// Whether this is a linear layer or an expert stack of a decoder block.
  bool is_in_block() const { return role <= TensorRole::stacked_experts; }
  bool is_expert() const {
    return role == TensorRole::linear && name.find(".experts.") != std::string::npos;
  }
  /// Returns the module that holds all MoE experts of this expert's layer.
  std::string experts_module() const { return name.substr(0, name.find(".experts.")) + ".experts"; }
  /// Returns a name that is shared by the layers that vLLM fuses, such as `q_proj`, `k_proj` and
  /// `v_proj`.
  std::string fused_name() const;
  /// Returns the weight as the quantizer sees it. Stacked experts are transposed and concatenated
  /// by rows.
  Matrix source_matrix() const;
  Matrix quantized_matrix() const { return scheme->matrix_for(source_matrix()); }
  /// Whether square blocks of this size would leave a smaller last block along either axis.
  bool has_partial_blocks(int64_t block) const;
};

struct WeightSelection {
  /// Whether any tensor that satisfies `predicate` has a scheme.
  bool quantizes(const std::function<bool(const TensorConversion&)>& predicate) const;
  bool quantizes() const;
  /// Whether some MoE experts stay unquantized only because they are stacked.
  bool skips_stacked_experts() const;
  /// Returns the names of the expert stacks that the user excluded from quantization.
  std::set<std::string> ignored_stacks() const;

  CompressedFormat format = CompressedFormat::compressed_tensors;
  std::vector<TensorConversion> conversions;
  std::vector<IgnoreMatches> ignored;
};

/// Sets the scheme and layer recipe of a linear layer, an expert stack or the LM head. It may also
/// leave them unset.
using SchemeChooser = std::function<void(TensorConversion&)>;

/// Makes the selection from the tensor headers alone. It reads only the options `format`,
/// `group_size`, `ignore` and `quantize_head`.
WeightSelection select_weights(const ModelSource& model, const CompressOptions& options,
                               const SchemeChooser& choose);

}  // namespace shardfit
