// Regex and literal matching on PCRE2, with partial matches for streamed text.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardfit::text::bpe {

/// Translates a regex from Oniguruma's syntax, which `tokenizers` uses, to PCRE2's. A construct
/// that would change its meaning throws an InputError whose message completes "the pattern ...".
std::string translate_oniguruma(std::string_view source);

/// A compiled pattern. Copies share it, and any number of threads may search with it.
class Pattern {
 public:
  /// Throws an InputError whose message completes "the pattern ...".
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

 private:
  friend class Matcher;
  struct Code;
  std::shared_ptr<const Code> code_;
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
  ~Matcher();

  /// Returns the first match at or after `from`. If `whole` is false, more text may follow, and a
  /// match is returned only if that text cannot change it.
  Match find(std::string_view text, size_t from, bool whole);

 private:
  struct Scratch;
  const Pattern::Code& code_;
  std::unique_ptr<Scratch> scratch_;
};

}  // namespace shardfit::text::bpe
