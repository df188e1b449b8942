// Regex and literal matching on PCRE2, with partial matches for streamed text.
#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace shardfit::text::bpe {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

/// Translates a regex from Oniguruma's syntax, which `tokenizers` uses, to PCRE2's. Throws
/// InputError for a construct that would match differently in PCRE2. The error message is worded to
/// follow "the pattern ".
std::string translate_oniguruma(std::string_view source);

/// A compiled pattern. Copies share it, and any number of threads may search with it.
class Pattern {
 public:
  /// Throws InputError for an invalid regex. The error message is worded to follow "the pattern ".
  static Pattern regex(std::string_view source) { return {source, true}; }
  static Pattern literal(std::string_view text) { return {text, false}; }

 private:
  friend class Matcher;
  Pattern(std::string_view source, bool is_regex);

  std::shared_ptr<const pcre2_real_code_8> code_;
  std::string source_;
};

/// Holds one thread's state for searching. The pattern must outlive the matcher.
class Matcher {
 public:
  struct Match {
    bool found;
    /// If `found` is false, no match can start before this offset, whatever text follows.
    size_t begin;
    size_t end;
  };

  explicit Matcher(const Pattern& pattern);

  /// Returns the first match at or after `from`. `whole` is false if more text may follow. A match
  /// is then returned only if no further text could change the match.
  Match find(std::string_view text, size_t from, bool whole);

 private:
  const Pattern& pattern_;
  Owned<pcre2_real_match_data_8> data_;
  Owned<pcre2_real_match_context_8> context_;
};

}  // namespace shardfit::text::bpe
