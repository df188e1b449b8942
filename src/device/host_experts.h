#pragma once

#include "device/host_call.h"

// One expert as plain operations, for the devices that run on the host.

namespace shardfit {

/// Of all tokens, one after another.
inline Choice* host_choices(const Operand& choices) {
  return host_address<Choice>(choices.region);
}

/// Negative if the expert is left out of this run.
inline int64_t slot_of(const op::Experts& experts, int64_t expert) {
  return experts.slots.bytes == 0 ? expert : host_address<int32_t>(experts.slots)[expert];
}

inline std::optional<Weight> weight_at(const std::optional<Stack>& stack, int64_t slot) {
  return stack ? std::optional(stack->at(slot)) : std::nullopt;
}

/// Works in place, which the host's kernels allow.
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
