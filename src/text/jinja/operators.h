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

Value operate(Sandbox& box, Operator op, const Value& left, const Value& right);
Value negate(const Value& number);
int64_t length(Sandbox& box, const Value& value);

/// `owner.name`: a method comes before a key of that name.
Value get_attribute(Sandbox& box, const Value& owner, std::string_view name);
/// `owner[key]`: a key comes before a method of that name.
Value get_item(Sandbox& box, const Value& owner, const Value& key);
/// `owner[start:stop:step]`, with none for a part that is left out.
Value get_slice(Sandbox& box, const Value& owner, const Value& start, const Value& stop,
                const Value& step);

/// The offset of the first `part` in `text` from `start` on, else `npos`. It takes linear time.
size_t search(Sandbox& box, std::string_view text, std::string_view part, size_t start = 0);

}  // namespace shardfit::text::jinja
