// The built-in filters, tests, methods and global functions of templates, and how they are called.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "text/jinja/print.h"
#include "text/jinja/unicode.h"

namespace shardfit::text::jinja {

struct Call;

/// A filter, test, method or global function.
struct Builtin {
  /// If `required` is `kVariadic`, the builtin checks its own arguments.
  static constexpr int kVariadic = -1;

  std::string_view name;
  Value (*run)(const Call&) = nullptr;
  int required = 0;
  std::array<std::string_view, 4> parameters;
};

struct Call {
  Sandbox& sandbox;
  const Builtin& builtin;
  /// The value that is filtered or tested, or the receiver of a method.
  const Value& self;
  const Arguments& arguments;

  /// Returns the argument for parameter `index`, whether it is positional or a keyword.
  Value argument(size_t index, const Value& fallback = None()) const;
};

Value invoke(Sandbox& sandbox, const Builtin& builtin, const Value& self,
             const Arguments& arguments);
/// Wraps the builtin and `self` as a callable value.
Value bind(Sandbox& sandbox, const Builtin& builtin, const Value& self);

// These lookups return null for an unknown name.
const Builtin* find_in(std::span<const Builtin> table, std::string_view name);
const Builtin* find_function(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_sequence_filter(std::string_view name);
/// A mutating method has a null `run`, because the sandbox of transformers hides such methods.
const Builtin* find_method(const Value& receiver, std::string_view name);

/// Returns `*found`. If it is null, throws an error that names the `kind` (filter or test).
const Builtin& require_supported(const Builtin* found, std::string_view kind,
                                 std::string_view name);
void set_attribute(Namespace& ns, const Value& name, const Value& value);

// Helpers that filters and string methods share.
Value with_case(Sandbox& sandbox, const Value& string, Case wanted);
template <Case kCase>
Value to_case(const Call& call) {
  return with_case(call.sandbox, to_string(call.sandbox, call.self), kCase);
}
Value strip(Sandbox& sandbox, const Value& string, const Value& characters, bool left, bool right);
Values split_lines(Sandbox& sandbox, const Value& string, bool keep_ends);
/// A negative `count` replaces every occurrence.
std::string_view replace(Sandbox& sandbox, std::string_view text, std::string_view old,
                         std::string_view replacement, int64_t count);

}  // namespace shardfit::text::jinja
