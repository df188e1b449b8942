// The normalizer and pre-tokenizer stages: Replace, Split, Prepend and ByteLevel.
#pragma once

#include <utility>

#include "text/bpe/pattern.h"
#include "text/bpe/stage.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {

/// Returns the stage for NFC, NFD, NFKC or NFKD.
StageFactory normalize_stage(bool composed, bool compatibility);

/// Splits each piece into segments: the matches of a pattern, and the gaps between them.
class MatchingStage : public LookaheadStage {
 public:
  MatchingStage(Stage* next, const Pattern& pattern) : LookaheadStage(next), matcher_(pattern) {}

 private:
  // A match always arrives in one call. A gap between matches may arrive over several calls.
  virtual void segment(std::string_view part, bool matched, bool ends_segment) = 0;
  virtual void scanned(bool ends_piece) = 0;

  size_t scan(std::string_view text, size_t from, bool ends_piece) final {
    size_t search = from;
    while (!text.empty()) {
      const Matcher::Match match = matcher_.find(text, search, ends_piece);
      // An empty match right at the end of the previous match is ignored.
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
      next().note_start_removed();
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

/// What a split does with each delimiter. This is `SplitDelimiterBehavior` in `tokenizers`.
enum class SplitBehavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

/// The delimiters are the matches, or with `invert` the text between the matches.
class Split final : public MatchingStage {
 public:
  Split(Stage* next, const Pattern& pattern, SplitBehavior behavior, bool invert = false)
      : MatchingStage(next, pattern), behavior_(behavior), invert_(invert) {}

 private:
  void segment(std::string_view part, bool matched, bool ends_segment) override {
    const bool is_delimiter = matched != invert_;
    if (std::exchange(at_start_, false) && is_delimiter && behavior_ == SplitBehavior::removed &&
        !part.empty()) {
      next().note_start_removed();
    }
    if (is_delimiter && behavior_ == SplitBehavior::removed) return;
    if (!in_segment_ && !joins_previous(is_delimiter)) end_piece();
    // If nothing can join the word, it is written in one part, which saves later stages a copy.
    const bool ends_piece = ends_segment && (behavior_ == SplitBehavior::isolated ||
                                             behavior_ == SplitBehavior::removed);
    next().write(part, ends_piece);
    in_piece_ = !ends_piece;
    in_segment_ = !ends_segment;
    after_delimiter_ = is_delimiter;
  }

  void scanned(bool ends_piece) override {
    if (ends_piece) end_piece();
  }

  bool joins_previous(bool is_delimiter) const {
    if (is_delimiter == after_delimiter_) return behavior_ == SplitBehavior::contiguous;
    return behavior_ ==
           (is_delimiter ? SplitBehavior::merged_with_previous : SplitBehavior::merged_with_next);
  }

  void end_piece() {
    if (std::exchange(in_piece_, false)) next().write("", true);
  }

  SplitBehavior behavior_;
  bool invert_;
  bool at_start_ = true;
  bool in_piece_ = false;
  bool in_segment_ = false;
  bool after_delimiter_ = false;
};

enum class PrependScheme { always, if_missing, if_missing_at_start };

class Prepend final : public Stage {
 public:
  Prepend(Stage* next, std::string_view prefix, PrependScheme scheme)
      : Stage(next), prefix_(prefix), scheme_(scheme) {}

  void write(std::string_view part, bool ends_piece) override {
    if (!part.empty() && !std::exchange(in_piece_, true)) {
      const bool wanted = scheme_ != PrependScheme::if_missing_at_start || at_start_;
      if (scheme_ == PrependScheme::always || (wanted && !part.starts_with(prefix_))) {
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

  void note_start_removed() override {
    at_start_ = false;
    Stage::note_start_removed();
  }

 private:
  std::string_view prefix_;
  PrependScheme scheme_;
  bool at_start_ = true;
  bool in_piece_ = false;
};

class ByteLevelEncoder final : public Stage {
 public:
  using Stage::Stage;

  void write(std::string_view part, bool ends_piece) override {
    encoded_.clear();
    append_byte_level_encoded(encoded_, part);
    next().write(encoded_, ends_piece);
  }

 private:
  std::string encoded_;
};

}  // namespace shardfit::text::bpe
