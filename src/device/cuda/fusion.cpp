#include "device/cuda/fusion.h"

#include <algorithm>
#include <span>

#include "base/overloaded.h"
#include "device/cuda/calls.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using RemainingOps = std::span<const Op>;

/// Consumes the next op, and the discards before it, if it is a `T` that `fits` accepts.
template <typename T, typename Test>
const T* take(RemainingOps& rest, const Test& fits) {
  const auto next = std::ranges::find_if(
      rest, [](const Op& operation) { return !std::holds_alternative<op::Discard>(operation); });
  const T* found = next == rest.end() ? nullptr : std::get_if<T>(&*next);
  if (found == nullptr || !fits(*found)) return nullptr;
  rest = {next + 1, rest.end()};
  return found;
}

bool is_discarded_next(RemainingOps rest, const Operand& value) {
  for (const Op& operation : rest) {
    const auto* discard = std::get_if<op::Discard>(&operation);
    if (discard == nullptr) break;
    if (discard->region == value.region) return true;
  }
  return false;
}

bool shares_input(const op::Linear& first, const op::Linear& next) {
  return first.in.region == next.in.region && first.out.rows == next.out.rows &&
         first.quantize_activations == next.quantize_activations &&
         gpu::can_share_launch(first.weight.matrix, next.weight.matrix);
}

// The linear layers of one kernel run in any order, so none may touch what another writes.
bool are_independent(const op::Linear& a, const op::Linear& b) {
  return !a.out.region.overlaps(b.out.region) && !a.out.region.overlaps(b.other.region) &&
         !b.out.region.overlaps(a.other.region);
}

bool gates(const op::Linear& gate, const op::Linear& gated) {
  const auto is_whole = [](const op::Linear& linear) {
    return linear.weight.matrix.rows == linear.out.width;
  };
  return gate.epilogue == Epilogue::none &&
         (gated.epilogue == Epilogue::silu_gate || gated.epilogue == Epilogue::gelu_gate) &&
         gate.out.region == gated.other.region && is_whole(gate) && is_whole(gated);
}

FusedLinears take_linears(const op::Linear& first, RemainingOps& rest) {
  FusedLinears fused{.linears = {first}};
  RemainingOps after = rest;
  const auto* gated = take<op::Linear>(after, [&](const op::Linear& next) {
    return shares_input(first, next) && gates(first, next);
  });
  if (gated != nullptr && is_discarded_next(after, first.out)) {
    rest = after;
    return {.linears = {first, *gated}, .gated = true};
  }
  const auto can_join = [&](const op::Linear& next) {
    return fused.linears.size() < call::Gemv::kMaxParts && shares_input(first, next) &&
           std::ranges::all_of(fused.linears,
                               [&](const op::Linear& some) { return are_independent(some, next); });
  };
  while (const auto* next = take<op::Linear>(rest, can_join)) fused.linears.push_back(*next);
  return fused;
}

FusedOp fuse_from(const op::Norm& norm, RemainingOps& rest) {
  if (norm.params.is_layer_norm || norm.bias) return norm;
  RemainingOps after = rest;
  const auto* first = take<op::Linear>(after, [&](const op::Linear& next) {
    return next.in.region == norm.out.region && next.out.rows == norm.out.rows &&
           next.weight.matrix.columns == norm.weight.matrix.columns &&
           !next.weight.matrix.scaling.act_order;
  });
  if (first == nullptr) return norm;
  FusedLinears fused = take_linears(*first, after);
  const bool clashes = std::ranges::any_of(fused.linears, [&](const op::Linear& linear) {
    return linear.out.region.overlaps(norm.in.region) ||
           linear.other.region.overlaps(norm.out.region);
  });
  if (clashes || !is_discarded_next(after, norm.out)) return norm;
  fused.norm = norm;
  rest = after;
  return fused;
}

FusedOp fuse_from(const op::Rope& queries, RemainingOps& rest) {
  RemainingOps after = rest;
  const auto* keys = take<op::Rope>(after, [&](const op::Rope& next) {
    return next.cos_sin == queries.cos_sin && next.rotary_dim == queries.rotary_dim &&
           !next.in.region.overlaps(queries.out.region);
  });
  if (keys == nullptr) return queries;
  const auto* attention = take<op::Attention>(after, [&](const op::Attention& next) {
    return next.queries.region == queries.out.region && next.keys.region == keys->out.region &&
           !next.values.region.overlaps(queries.out.region) &&
           !next.values.region.overlaps(keys->out.region);
  });
  if (attention == nullptr || !is_discarded_next(after, keys->out)) return queries;
  rest = after;
  return FusedAttention{queries, *keys, *attention};
}

}  // namespace

std::vector<FusedOp> fuse(const std::vector<Op>& ops) {
  std::vector<FusedOp> fused_ops;
  for (RemainingOps rest = ops; !rest.empty();) {
    const Op& operation = rest.front();
    rest = rest.subspan(1);
    std::visit(Overloaded{[&](const op::Norm& norm) { fused_ops.push_back(fuse_from(norm, rest)); },
                          [&](const op::Rope& rope) { fused_ops.push_back(fuse_from(rope, rest)); },
                          [&](const op::Linear& linear) {
                            fused_ops.emplace_back(take_linears(linear, rest));
                          },
                          [&](const op::Attention& attention) {
                            fused_ops.emplace_back(FusedAttention{.attention = attention});
                          },
                          [](const op::Discard& /*discard*/) {},
                          [&](const auto& alone) { fused_ops.emplace_back(alone); }},
               operation);
  }
  return fused_ops;
}

}  // namespace shardfit::cuda
