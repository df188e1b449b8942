// Python's operators, attribute access, indexing and slicing on template values.
#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace shardfit::text::jinja {

enum class Operator {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply_operator(Sandbox& sandbox, Operator op, const Value& left, const Value& right);
Value negate(const Value& number);
int64_t length(Sandbox& sandbox, const Value& value);

/// Evaluates `receiver.name`. A method takes priority over a key of the same name.
Value get_attribute(Sandbox& sandbox, const Value& receiver, std::string_view name);
/// Evaluates `receiver[key]`. A key takes priority over a method of the same name.
Value get_item(Sandbox& sandbox, const Value& receiver, const Value& key);
/// Evaluates `receiver[start:stop:step]`. Pass `None` for an omitted part.
Value get_slice(Sandbox& sandbox, const Value& receiver, const Value& start, const Value& stop,
                const Value& step);

/// Returns the byte offset of the first `part` at or after `start`, or `npos`. Takes linear time.
size_t search(Sandbox& sandbox, std::string_view text, std::string_view part, size_t start = 0);

}  // namespace shardfit::text::jinja
