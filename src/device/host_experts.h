// Helpers that express one MoE expert as plain linear and fake-quant ops, for the host devices.
#pragma once

#include "device/host_call.h"

namespace shardfit {

/// Returns the routed experts of all tokens as one flat array.
inline RoutedExpert* host_choices(const Operand& choices) {
  return host_address<RoutedExpert>(choices.region);
}

/// Returns the slot of an expert's weights, or a negative number if this run skips the expert.
inline int64_t slot_of(const op::Experts& experts, int64_t expert) {
  return experts.slots.bytes == 0 ? expert : host_address<int32_t>(experts.slots)[expert];
}

inline std::optional<Weight> weight_at(const std::optional<Stack>& stack, int64_t slot) {
  return stack ? std::optional(stack->at(slot)) : std::nullopt;
}

/// Returns the op that fake-quantizes a projection's input, if it has one. The op works in place,
/// which the host kernels allow.
inline std::optional<op::Round> rounding_of(const op::Experts::Projection& projection, int64_t slot,
                                            const Operand& in) {
  if (!projection.rounding) return std::nullopt;
  return op::Round{in, *projection.rounding, weight_at(projection.scale, slot),
                   weight_at(projection.zero_point, slot), in};
}

inline op::Linear product_of(const op::Experts::Projection& projection, int64_t slot,
                             const Operand& in, const Operand& out, bool may_round) {
  return {.in = in,
          .weight = projection.weight.at(slot),
          .bias = weight_at(projection.bias, slot),
          .out = out,
          .may_round = may_round};
}

}  // namespace shardfit
