// Marks a dense model that was trained from quantized weights, and so still lies close to their
// codes. Quantizing it in the same way again would round what was learned back to those codes.
#pragma once

#include <string>

#include "encoding/matrix.h"

namespace shardfit {

/// This key of `config.json` holds the `code_type` of those weights.
constexpr const char* kTrainedFromKey = "shardfit_trained_from";

/// Such as "int4" or "fp8".
inline std::string code_type(Encoding quantized) {
  return (quantized <= Encoding::e2m1 ? "fp" : "int") + std::to_string(bits_of(quantized));
}

/// Whether codes of `encoding` can hold those of `earlier_type`. Wider integers hold narrower ones.
inline bool holds_codes_of(Encoding encoding, const std::string& earlier_type) {
  const std::string type = code_type(encoding);
  return type == earlier_type ||
         (type.starts_with("int") && earlier_type.starts_with("int") && type > earlier_type);
}

}  // namespace shardfit
