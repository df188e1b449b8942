// The normalizer and pre-tokenizer stages: Replace, Split, Prepend and ByteLevel.

#include <utility>

#include "text/bpe/steps.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

// Splits each piece into segments: the matches of a pattern, and the gaps between them.
class MatchingStage : public LookaheadStage {
 public:
  MatchingStage(Stage* next, const Pattern& pattern) : LookaheadStage(next), matcher_(pattern) {}

 private:
  // Only a gap can come in several parts.
  virtual void segment(std::string_view part, bool matched, bool ends_segment) = 0;
  virtual void scanned(bool ends_piece) = 0;

  size_t scan(std::string_view text, size_t from, bool ends_piece) final {
    size_t search = from;
    while (!text.empty()) {
      const Matcher::Match match = matcher_.find(text, search, ends_piece);
      // An empty match does not count where the last match ended.
      if (match.found && match.end == from && after_match_) {
        if (from == text.size()) break;
        search = from + character_size(text[from]);
        continue;
      }
      const bool ends_gap = match.found || ends_piece;
      if (match.begin > from || (in_gap_ && ends_gap)) {
        segment(text.substr(from, match.begin - from), false, ends_gap);
        in_gap_ = !ends_gap;
        after_match_ = false;
      }
      from = match.begin;
      if (!match.found) break;
      segment(text.substr(from, match.end - from), true, true);
      after_match_ = true;
      search = from = match.end;
      if (from == text.size()) break;
    }
    if (ends_piece) after_match_ = false;
    scanned(ends_piece);
    return from;
  }

  Matcher matcher_;
  bool in_gap_ = false;
  bool after_match_ = false;
};

class Replace final : public MatchingStage {
 public:
  Replace(Stage* next, const Pattern& pattern, std::string_view replacement)
      : MatchingStage(next, pattern), replacement_(replacement) {}

 private:
  void segment(std::string_view part, bool matched, bool /*ends_segment*/) override {
    // A replacement is aligned with the last character that it replaces.
    if (std::exchange(at_start_, false) && matched && !part.empty() &&
        (replacement_.empty() || part != first_character(part))) {
      next().lose_start();
    }
    output_ += matched ? replacement_ : part;
  }

  void scanned(bool ends_piece) override {
    next().write(output_, ends_piece);
    output_.clear();
  }

  std::string_view replacement_;
  std::string output_;
  bool at_start_ = true;
};

class Split final : public MatchingStage {
 public:
  Split(Stage* next, const Pattern& pattern, Delimiter delimiter, bool invert)
      : MatchingStage(next, pattern), delimiter_(delimiter), invert_(invert) {}

 private:
  void segment(std::string_view part, bool matched, bool ends_segment) override {
    const bool is_delimiter = matched != invert_;
    if (std::exchange(at_start_, false) && is_delimiter && delimiter_ == Delimiter::removed &&
        !part.empty()) {
      next().lose_start();
    }
    if (is_delimiter && delimiter_ == Delimiter::removed) return;
    if (!in_segment_ && !joins_previous(is_delimiter)) end_piece();
    // If nothing can join the word, it is written in one part, which saves later stages a copy.
    const bool ends_piece =
        ends_segment && (delimiter_ == Delimiter::isolated || delimiter_ == Delimiter::removed);
    next().write(part, ends_piece);
    in_piece_ = !ends_piece;
    in_segment_ = !ends_segment;
    after_delimiter_ = is_delimiter;
  }

  void scanned(bool ends_piece) override {
    if (ends_piece) end_piece();
  }

  bool joins_previous(bool is_delimiter) const {
    if (is_delimiter == after_delimiter_) return delimiter_ == Delimiter::contiguous;
    return delimiter_ ==
           (is_delimiter ? Delimiter::merged_with_previous : Delimiter::merged_with_next);
  }

  void end_piece() {
    if (std::exchange(in_piece_, false)) next().write("", true);
  }

  Delimiter delimiter_;
  bool invert_;
  bool at_start_ = true;
  bool in_piece_ = false;
  bool in_segment_ = false;
  bool after_delimiter_ = false;
};

class Prefix final : public Stage {
 public:
  Prefix(Stage* next, std::string_view prefix, PrefixWhen when)
      : Stage(next), prefix_(prefix), when_(when) {}

  void write(std::string_view part, bool ends_piece) override {
    if (!part.empty() && !std::exchange(in_piece_, true)) {
      const bool wanted = when_ != PrefixWhen::missing_at_start || at_start_;
      if (when_ == PrefixWhen::always || (wanted && !part.starts_with(prefix_))) {
        next().write(prefix_, false);
      }
      at_start_ = false;
    }
    if (ends_piece) in_piece_ = false;
    next().write(part, ends_piece);
  }

  void token(TokenId id) override {
    at_start_ = false;
    Stage::token(id);
  }

  void lose_start() override {
    at_start_ = false;
    Stage::lose_start();
  }

 private:
  std::string_view prefix_;
  PrefixWhen when_;
  bool at_start_ = true;
  bool in_piece_ = false;
};

class SpellBytes final : public Stage {
 public:
  using Stage::Stage;

  void write(std::string_view part, bool ends_piece) override {
    spelled_.clear();
    append_spelled(spelled_, part);
    next().write(spelled_, ends_piece);
  }

 private:
  std::string spelled_;
};

}  // namespace

Step replace_step(Pattern pattern, std::string replacement) {
  return make_step<Replace>(std::move(pattern), std::move(replacement));
}

Step split_step(Pattern pattern, Delimiter delimiter, bool invert) {
  return make_step<Split>(std::move(pattern), delimiter, invert);
}

Step prefix_step(std::string prefix, PrefixWhen when) {
  return make_step<Prefix>(std::move(prefix), when);
}

Step spell_bytes_step() {
  return make_step<SpellBytes>();
}

}  // namespace shardfit::text::bpe
