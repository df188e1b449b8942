#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/any_model.h"
#include "compress/treatment.h"

namespace shardfit {

/// What becomes of one tensor. A tied embedding has a second one, which makes the head.
struct Conversion {
  const TensorInfo* source = nullptr;
  std::string name;  ///< In the output, were it not quantized.
  Role role = Role::other;
  std::optional<Scheme> scheme;  ///< Without one it is copied.
  std::string reason;            ///< Why a matrix is copied.
  Treatment treatment;
  int64_t asked_group = 0;  ///< The scheme's may be smaller, to divide the rows.

  std::string module() const { return std::string(parent_of(name)); }
  bool is_expert() const {
    return role == Role::linear && name.find(".experts.") != std::string::npos;
  }
  /// The module that holds an expert and the others of its layer.
  std::string experts_module() const { return name.substr(0, name.find(".experts.")) + ".experts"; }
  /// The same for layers that vLLM fuses into one, such as a block's queries, keys and values.
  std::string fused_name() const;
  /// The weight as it is quantized. Stacked experts are transposed, and follow one another.
  Matrix plain() const;
  Matrix quantized() const { return scheme->matrix_for(plain()); }
  /// Whether square blocks of that size would end in a smaller one, in either direction.
  bool is_ragged(int64_t block) const;
};

struct Selection {
  bool quantizes() const;
  /// Whether it would quantize experts too, were they not stacked.
  bool leaves_out_stacks() const;
  /// The names of the stacks of experts that are not to be quantized.
  std::set<std::string> ignored_stacks() const;

  CompressedFormat format = CompressedFormat::compressed_tensors;
  std::vector<Conversion> conversions;
  std::vector<IgnoreMatches> ignored;
};

/// Gives a linear layer, a stack of experts or the head its scheme and treatment, or leaves it be.
using Chooser = std::function<void(Conversion&)>;

/// Decides from the headers alone. Of the options it reads `format`, `group_size` and `ignore`.
Selection select_weights(const AnyModel& model, const CompressOptions& options,
                         const Chooser& choose);

}  // namespace shardfit
