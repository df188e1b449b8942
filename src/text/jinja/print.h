// Converts template values to text as Python does: `str`, `json.dumps` and string formatting.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace shardfit::text::jinja {

/// Python's `str`. A string is returned unchanged, so `Markup` stays `Markup`.
Value to_string(Sandbox& sandbox, const Value& value);
Value escape_html(Sandbox& sandbox, const Value& value);

/// The options of Python's `json.dumps`.
struct JsonOptions {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};
std::string_view to_json(Sandbox& sandbox, const Value& value, const JsonOptions& options);

/// Python's `pattern % values`.
std::string_view format_with_percent(Sandbox& sandbox, std::string_view pattern,
                                     const Value& values);
/// Python's `pattern.format(arguments)`.
std::string_view format_with_braces(Sandbox& sandbox, std::string_view pattern,
                                    const Arguments& arguments);

}  // namespace shardfit::text::jinja
