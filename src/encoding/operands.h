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

/// One token of a forward call, as a device holds it.
struct TokenRecord {
  int32_t id = 0;
  int32_t position = 0;
  int32_t page_table = 0;  ///< Where its sequence's page numbers start, among all of the call's.
};

}  // namespace shardfit
