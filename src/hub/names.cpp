#include "hub/names.h"

#include <algorithm>

#include "base/strings.h"

namespace shardfit::hub {
namespace {

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

bool is_repo_id_part(std::string_view part) {
  constexpr size_t kMaxLength = 96;
  const auto allowed = [](char c) { return is_word_character(c) || c == '-' || c == '.'; };
  return !part.empty() && part.size() <= kMaxLength && is_word_character(part.front()) &&
         is_word_character(part.back()) && std::ranges::all_of(part, allowed);
}

}  // namespace

bool is_repo_id(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, '/');
  return parts.size() <= 2 && std::ranges::all_of(parts, is_repo_id_part) &&
         text.find("--") == text.npos && text.find("..") == text.npos && !text.ends_with(".git");
}

bool is_hash(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) &&
         text.find_first_not_of("0123456789abcdef") == text.npos;
}

bool is_safe_relative_path(std::string_view text) {
  // A server may take a backslash for a separator.
  const auto forbidden = [](unsigned char c) { return c < ' ' || c == '\\'; };
  const auto leaves = [](std::string_view part) {
    return part.empty() || part == "." || part == "..";
  };
  return std::ranges::none_of(text, forbidden) && std::ranges::none_of(split(text, '/'), leaves);
}

}  // namespace shardfit::hub
