// Helpers that express one MoE expert as plain linear and fake-quant ops, for the host devices.
#pragma once

#include "device/host_call.h"

namespace shardfit {

/// Returns the routed experts of all tokens as one flat array.
inline RoutedExpert* host_routed(const Operand& routed) {
  return host_address<RoutedExpert>(routed.region);
}

/// Returns the slot of an expert's weights, or a negative number if this run skips the expert.
inline int64_t slot_of(const op::MoeFfn& moe, int64_t expert) {
  return moe.slots.bytes == 0 ? expert : host_address<int32_t>(moe.slots)[expert];
}

inline std::optional<Weight> weight_at(const std::optional<StackedWeight>& stacked, int64_t slot) {
  return stacked ? std::optional(stacked->at(slot)) : std::nullopt;
}

/// Returns the op that fake-quantizes a projection's input, if it has one. The op works in place,
/// which the host kernels allow.
inline std::optional<op::FakeQuant> fake_quant_of(const op::MoeFfn::Projection& projection,
                                                  int64_t slot, const Operand& in) {
  if (!projection.input_quant) return std::nullopt;
  return op::FakeQuant{in, *projection.input_quant, weight_at(projection.scale, slot),
                       weight_at(projection.zero_point, slot), in};
}

inline op::Linear linear_of(const op::MoeFfn::Projection& projection, int64_t slot,
                            const Operand& in, const Operand& out, bool quantize_activations) {
  return {.in = in,
          .weight = projection.weight.at(slot),
          .bias = weight_at(projection.bias, slot),
          .out = out,
          .quantize_activations = quantize_activations};
}

}  // namespace shardfit
