#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace shardfit::text::bpe {

/// A link in a chain that text flows down, to encode or to decode. Whole texts and streams take the
/// same path, so they cannot disagree.
///
/// Text travels as *pieces*, which no stage looks across: at first the runs between added tokens,
/// later words, and tokens when decoding. A piece arrives in any number of *parts*, each UTF-8.
class Stage {
 public:
  /// The last stage has no `next`.
  explicit Stage(Stage* next) : next_(next) {}
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  virtual void write(std::string_view part, bool ends_piece) = 0;
  /// An added token, between two pieces.
  virtual void token(TokenId id) { next_->token(id); }
  /// The first character of the input was removed, so nothing counts as its start any more.
  virtual void lose_start() {
    if (next_ != nullptr) next_->lose_start();
  }
  /// No more pieces follow.
  virtual void finish() {
    if (next_ != nullptr) next_->finish();
  }

 protected:
  Stage& next() const { return *next_; }

 private:
  Stage* next_;
};

/// A stage that cannot always tell what to do with text before it has seen what follows.
class LookaheadStage : public Stage {
 public:
  /// How far `scan` may look back.
  static constexpr size_t kContextBytes = 256;

  using Stage::Stage;
  void write(std::string_view part, bool ends_piece) final;

 private:
  /// Handles `text` from `from` on, and returns the offset up to which it is settled. The rest
  /// comes again, with more behind it. `from` is 0 only at the start of a piece.
  virtual size_t scan(std::string_view text, size_t from, bool ends_piece) = 0;

  std::string held_;
  size_t from_ = 0;
  size_t unsettled_ = 0;
};

/// A stage's settings, which threads share. It makes a stage for each text.
using Step = std::function<std::unique_ptr<Stage>(Stage* next)>;

/// The stages may keep references to `settings`.
template <typename Kind, typename... Settings>
Step make_step(Settings... settings) {
  return [... kept = std::move(settings)](Stage* next) -> std::unique_ptr<Stage> {
    return std::make_unique<Kind>(next, kept...);
  };
}

/// The stages of `steps`, which must outlive it, and then `last`.
class Chain {
 public:
  Chain(std::span<const Step> steps, std::unique_ptr<Stage> last);
  Stage* operator->() const { return stages_.back().get(); }

 private:
  std::vector<std::unique_ptr<Stage>> stages_;  // From last to first.
};

/// A last stage that appends all text to `output`.
std::unique_ptr<Stage> collect_text(std::string& output);

}  // namespace shardfit::text::bpe
