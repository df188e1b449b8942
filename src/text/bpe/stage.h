// The streaming interface that normalizers, pre-tokenizers, the BPE model and decoders implement.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace shardfit::text::bpe {

/// One stage of an encoding or decoding chain. Whole texts and streams go through the same stages,
/// so their results cannot differ.
///
/// Text travels as *pieces*, and a stage processes each piece separately. In encoding, a piece is
/// at first the text between added tokens, and later a word. In decoding, a piece is a token. A
/// piece arrives in any number of *parts*, each of which is valid UTF-8.
class Stage {
 public:
  /// The last stage has no `next`.
  explicit Stage(Stage* next) : next_(next) {}
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  virtual void write(std::string_view part, bool ends_piece) = 0;
  /// Passes on an added token, which lies between two pieces.
  virtual void token(TokenId id) { next_->token(id); }
  /// Signals that the input's first character was removed, so the next stages must not treat the
  /// text that follows as the start of the input.
  virtual void note_start_removed() {
    if (next_ != nullptr) next_->note_start_removed();
  }
  /// Signals that no more pieces follow.
  virtual void finish() {
    if (next_ != nullptr) next_->finish();
  }

 protected:
  Stage& next() const { return *next_; }

 private:
  Stage* next_;
};

/// A stage that buffers text until it has seen enough of what follows.
class LookaheadStage : public Stage {
 public:
  /// Number of bytes before `from` that `scan` may read.
  static constexpr size_t kContextBytes = 256;

  using Stage::Stage;
  void write(std::string_view part, bool ends_piece) final;

 private:
  /// Processes `text` starting at `from`, and returns the offset up to which it was consumed. The
  /// rest is passed again with more text appended. `from` is 0 only at the start of a piece.
  virtual size_t scan(std::string_view text, size_t from, bool ends_piece) = 0;

  std::string buffer_;
  size_t from_ = 0;
  size_t unconsumed_ = 0;
};

/// Creates a new stage for each text. The factory holds the settings, and threads may share it.
using StageFactory = std::function<std::unique_ptr<Stage>(Stage* next)>;

/// Returns a factory for stages of type `Kind`. The stages may keep references to the factory's
/// copy of `settings`.
template <typename Kind, typename... Settings>
StageFactory factory_of(Settings... settings) {
  return [... kept = std::move(settings)](Stage* next) -> std::unique_ptr<Stage> {
    return std::make_unique<Kind>(next, kept...);
  };
}

/// Links one stage from each factory, followed by `last`. The factories must outlive the chain.
class Chain {
 public:
  Chain(std::span<const StageFactory> factories, std::unique_ptr<Stage> last);
  Stage* operator->() const { return stages_.back().get(); }

 private:
  std::vector<std::unique_ptr<Stage>> stages_;  // From last to first.
};

/// Returns a last stage that appends all text to `output`.
std::unique_ptr<Stage> collect_text(std::string& output);

}  // namespace shardfit::text::bpe
