#include "device/cuda/fusion.h"

#include <algorithm>
#include <span>

#include "base/overloaded.h"
#include "device/cuda/calls.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using Rest = std::span<const Op>;

bool same(const Region& a, const Region& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.bytes == b.bytes;
}

/// Consumes the next op, and the discards before it, if it is a `T` that `fits` accepts.
template <typename T, typename Test>
const T* take(Rest& rest, const Test& fits) {
  const auto next = std::ranges::find_if(
      rest, [](const Op& operation) { return !std::holds_alternative<op::Discard>(operation); });
  const T* found = next == rest.end() ? nullptr : std::get_if<T>(&*next);
  if (found == nullptr || !fits(*found)) return nullptr;
  rest = {next + 1, rest.end()};
  return found;
}

bool is_discarded_next(Rest rest, const Operand& value) {
  for (const Op& operation : rest) {
    const auto* discard = std::get_if<op::Discard>(&operation);
    if (discard == nullptr) break;
    if (same(discard->region, value.region)) return true;
  }
  return false;
}

bool shares_input(const op::Linear& first, const op::Linear& next) {
  return same(first.in.region, next.in.region) && first.out.rows == next.out.rows &&
         first.may_round == next.may_round &&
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
         same(gate.out.region, gated.other.region) && is_whole(gate) && is_whole(gated);
}

Products take_products(const op::Linear& first, Rest& rest) {
  Products products{.linears = {first}};
  Rest after = rest;
  const auto* gated = take<op::Linear>(after, [&](const op::Linear& next) {
    return shares_input(first, next) && gates(first, next);
  });
  if (gated != nullptr && is_discarded_next(after, first.out)) {
    rest = after;
    return {.linears = {first, *gated}, .gated = true};
  }
  const auto can_join = [&](const op::Linear& next) {
    return products.linears.size() < call::Product::kMostParts && shares_input(first, next) &&
           std::ranges::all_of(products.linears,
                               [&](const op::Linear& some) { return are_independent(some, next); });
  };
  while (const auto* next = take<op::Linear>(rest, can_join)) products.linears.push_back(*next);
  return products;
}

Task take_after(const op::Norm& norm, Rest& rest) {
  if (norm.form.is_layer_norm || norm.bias) return norm;
  Rest after = rest;
  const auto* first = take<op::Linear>(after, [&](const op::Linear& next) {
    return same(next.in.region, norm.out.region) && next.out.rows == norm.out.rows &&
           next.weight.matrix.columns == norm.weight.matrix.columns &&
           !next.weight.matrix.scaling.act_order;
  });
  if (first == nullptr) return norm;
  Products products = take_products(*first, after);
  const bool clashes = std::ranges::any_of(products.linears, [&](const op::Linear& linear) {
    return linear.out.region.overlaps(norm.in.region) ||
           linear.other.region.overlaps(norm.out.region);
  });
  if (clashes || !is_discarded_next(after, norm.out)) return norm;
  products.norm = norm;
  rest = after;
  return products;
}

Task take_after(const op::Rope& queries, Rest& rest) {
  Rest after = rest;
  const auto* keys = take<op::Rope>(after, [&](const op::Rope& next) {
    return same(next.angles, queries.angles) && next.rotated == queries.rotated &&
           !next.in.region.overlaps(queries.out.region);
  });
  if (keys == nullptr) return queries;
  const auto* attention = take<op::Attention>(after, [&](const op::Attention& next) {
    return same(next.queries.region, queries.out.region) &&
           same(next.keys.region, keys->out.region) &&
           !next.values.region.overlaps(queries.out.region) &&
           !next.values.region.overlaps(keys->out.region);
  });
  if (attention == nullptr || !is_discarded_next(after, keys->out)) return queries;
  rest = after;
  return RotatedAttention{queries, *keys, *attention};
}

}  // namespace

std::vector<Task> fuse(const std::vector<Op>& ops) {
  std::vector<Task> tasks;
  for (Rest rest = ops; !rest.empty();) {
    const Op& operation = rest.front();
    rest = rest.subspan(1);
    std::visit(Overloaded{[&](const op::Norm& norm) { tasks.push_back(take_after(norm, rest)); },
                          [&](const op::Rope& rope) { tasks.push_back(take_after(rope, rest)); },
                          [&](const op::Linear& linear) {
                            tasks.emplace_back(take_products(linear, rest));
                          },
                          [&](const op::Attention& attention) {
                            tasks.emplace_back(RotatedAttention{.attention = attention});
                          },
                          [](const op::Discard& /*discard*/) {},
                          [&](const auto& alone) { tasks.emplace_back(alone); }},
               operation);
  }
  return tasks;
}

}  // namespace shardfit::cuda
