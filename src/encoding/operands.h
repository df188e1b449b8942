#pragma once

#include <cstdint>

// What the model's steps and the devices' operations must agree on, though neither sees the other.

namespace shardfit {

/// What a value has one row of floats for.
enum class Rows {
  tokens,   ///< Each token of a forward call.
  outputs,  ///< Each token whose logits are wanted.
  logits,   ///< Each of a window of those outputs: logits are too wide to hold for all at once.
};

/// What a linear step does with its product and a second input, once fused.
enum class Epilogue {
  none,
  add,        ///< input + product
  silu_gate,  ///< silu(input) * product
};

/// How a checkpoint's config rounds the input of a linear layer. A value x becomes (q - z) * s,
/// where q is the code nearest to x / s + z.
struct InputRounding {
  enum class Codes { e4m3, int8 };
  /// The values that share s and z, and from whose extremes both are found.
  enum class Scope {
    group,     ///< Of a token's values. The last may be ragged.
    token,     ///< All of one token's.
    sequence,  ///< All that one sequence has in the call: upstream's dynamic "tensor".
    fixed,     ///< All there are, with s and z from the checkpoint: upstream's static "tensor".
  };

  Codes codes = Codes::e4m3;
  Scope scope = Scope::token;
  int64_t group = 0;
  bool symmetric = true;      ///< A z that is found is zero.
  bool power_of_two = false;  ///< An s that is found is rounded up to one (ue8m0).

  bool operator==(const InputRounding&) const = default;
};

/// One token of a forward call, as a device holds it.
struct TokenRecord {
  int32_t id = 0;
  int32_t position = 0;
  int32_t page_table = 0;  ///< Where its sequence's page numbers start, among all of the call's.
};

}  // namespace shardfit
