// Helpers for std::variant.
#pragma once

#include <variant>

namespace shardfit {

/// A visitor for `std::visit`, made of lambdas.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

template <typename... Alternatives, typename Variant>
constexpr bool holds_any(const Variant& variant) {
  return (std::holds_alternative<Alternatives>(variant) || ...);
}

}  // namespace shardfit
