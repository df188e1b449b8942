// Marks an unquantized model that was fine-tuned from quantized weights. Its weights are still
// close to the old codes, so quantizing it the same way again would round away what it learned.
#pragma once

#include <string>

#include "quant/matrix.h"

namespace shardfit {

/// The key of `config.json` that holds the `code_type` of the quantized weights.
constexpr const char* kTrainedFromKey = "shardfit_trained_from";

/// Returns a name such as "int4" or "fp8".
inline std::string code_type(Encoding quantized) {
  return (quantized <= Encoding::e2m1 ? "fp" : "int") + std::to_string(bits_of(quantized));
}

/// Whether `encoding` can represent the codes of `earlier_type`. A wider integer type can represent
/// a narrower one.
inline bool can_represent_codes(Encoding encoding, const std::string& earlier_type) {
  const std::string type = code_type(encoding);
  return type == earlier_type ||
         (type.starts_with("int") && earlier_type.starts_with("int") && type > earlier_type);
}

}  // namespace shardfit
