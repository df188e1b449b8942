// String helpers: splitting, UTF-8 checks and escaping for messages.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

/// Removes leading and trailing ASCII white space.
std::string_view trim(std::string_view text);
std::string ascii_lower(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// Parses a decimal integer. Returns nullopt unless all of `text` is the integer.
std::optional<int64_t> parse_integer(std::string_view text);

bool is_utf8(std::string_view text);
std::string_view without_byte_order_mark(std::string_view text);
/// Converts CRLF and CR line endings to LF.
std::string with_line_feeds(std::string_view text);

/// Escapes control characters as `\xNN`. If `text` is not valid UTF-8, non-ASCII bytes are escaped
/// too.
std::string printable(std::string_view text);
/// Like `printable`, but text longer than `bytes` is cut at a character boundary and ends in "...".
std::string excerpt(std::string_view text, size_t bytes);

/// Returns an environment variable, or nullopt if the variable is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace shardfit
