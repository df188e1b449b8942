#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardfit::text::bpe {

/// An Oniguruma pattern, as `tokenizers` reads it, in PCRE2's syntax. What would not mean the same
/// is an InputError that completes the sentence "the pattern ...".
std::string translate_oniguruma(std::string_view source);

/// A compiled pattern. Copies share it, and any number of threads may search with it.
class Pattern {
 public:
  /// Its InputError completes the sentence "the pattern ...".
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

 private:
  friend class Matcher;
  struct Code;
  std::shared_ptr<const Code> code_;
};

/// One thread's means of searching for a pattern, which must outlive it.
class Matcher {
 public:
  struct Match {
    bool found;
    size_t begin;  ///< If none was found: no match starts before this, whatever text follows.
    size_t end;
  };

  explicit Matcher(const Pattern& pattern);
  ~Matcher();

  /// The first match from `from` on. Unless `text` is `whole`, only one that no more text can
  /// alter.
  Match find(std::string_view text, size_t from, bool whole);

 private:
  struct Scratch;
  const Pattern::Code& code_;
  std::unique_ptr<Scratch> scratch_;
};

}  // namespace shardfit::text::bpe
