#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compress/any_model.h"
#include "encoding/scheme.h"
#include "shardfit/compress.h"

namespace shardfit {

/// The schemes that the options name, checked against the format.
struct Schemes {
  explicit Schemes(const CompressOptions& options);

  Scheme blocks;
  std::optional<Scheme> head;
};

/// What becomes of one tensor. A tied embedding has a second one, which makes the head.
struct Conversion {
  const TensorInfo* source = nullptr;
  std::string name;  ///< In the output, were it not quantized.
  Role role = Role::other;
  std::optional<Scheme> scheme;  ///< Without one it is copied.
  std::string reason;            ///< Why a matrix is copied.

  std::string module() const { return std::string(parent_of(name)); }
  /// The same for layers that vLLM fuses into one, such as a block's queries, keys and values.
  std::string fused_name() const;
  /// The weight as it is quantized. Stacked experts are transposed, and follow one another.
  Matrix plain() const;
  Matrix quantized() const { return scheme->matrix_for(plain()); }
};

struct Selection {
  CompressedFormat format = CompressedFormat::compressed_tensors;
  std::vector<Conversion> conversions;
  std::vector<IgnoreMatches> ignored;
};

/// Decides from the headers alone. A model with nothing to quantize is an InputError.
Selection select_weights(const AnyModel& model, const Schemes& schemes,
                         const CompressOptions& options);

}  // namespace shardfit
