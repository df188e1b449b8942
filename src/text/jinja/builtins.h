#pragma once

#include <array>
#include <span>
#include <string_view>

#include "text/jinja/unicode.h"
#include "text/jinja/value.h"

namespace shardfit::text::jinja {

struct Call;

/// A filter, test, method or global function.
struct Builtin {
  /// For `required`: the builtin checks its arguments itself.
  static constexpr int kVariadic = -1;

  std::string_view name;
  Value (*run)(const Call&) = nullptr;
  int required = 0;
  std::array<std::string_view, 4> parameters;
};

struct Call {
  Sandbox& box;
  const Builtin& builtin;
  /// What is filtered or tested, or whose method this is.
  const Value& self;
  const Arguments& arguments;

  /// The argument for a parameter, whether given by place or by name.
  Value get(size_t index, const Value& fallback = None()) const;
};

Value invoke(Sandbox& box, const Builtin& builtin, const Value& self, const Arguments& arguments);
/// The builtin as a value that can be called.
Value bind(Sandbox& box, const Builtin& builtin, const Value& self);

// Each of these gives null for a name that it does not know.
const Builtin* find_in(std::span<const Builtin> table, std::string_view name);
const Builtin* find_function(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_sequence_filter(std::string_view name);
/// A method that would change its owner has no `run`: the sandbox of transformers hides those.
const Builtin* find_method(const Value& owner, std::string_view name);

/// `*found`, or an error that refuses the `kind` (filter, test) by name.
const Builtin& supported(const Builtin* found, std::string_view kind, std::string_view name);
void set_attribute(Namespace& space, const Value& name, const Value& value);

// What filters share with the methods of strings.
Value with_case(Sandbox& box, const Value& string, Case wanted);
Value strip(Sandbox& box, const Value& string, const Value& characters, bool left, bool right);
Values split_lines(Sandbox& box, const Value& string, bool keep_ends);
/// A negative `count` replaces all.
std::string_view replace(Sandbox& box, std::string_view text, std::string_view old,
                         std::string_view replacement, int64_t count);

}  // namespace shardfit::text::jinja
