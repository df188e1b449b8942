// The decoder stages: ByteLevel, ByteFallback, Fuse, Strip and Metaspace.
#pragma once

#include <optional>
#include <utility>

#include "base/strings.h"
#include "text/bpe/stage.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {

/// A stage that buffers its input and processes one whole piece at a time. In decoding, a piece is
/// a token.
class PieceStage : public Stage {
 public:
  using Stage::Stage;

  void write(std::string_view part, bool ends_piece) final {
    piece_ += part;
    if (!ends_piece) return;
    piece(piece_);
    piece_.clear();
  }

 private:
  virtual void piece(std::string_view text) = 0;

  std::string piece_;
};

class ByteLevelDecoder final : public PieceStage {
 public:
  using PieceStage::PieceStage;

  void finish() override {
    next().write(replace_invalid(bytes_), true);
    Stage::finish();
  }

 private:
  void piece(std::string_view text) override {
    append_byte_level_decoded(bytes_, text);
    const size_t complete = complete_length(bytes_);
    next().write(replace_invalid(std::string_view(bytes_).substr(0, complete)), false);
    bytes_.erase(0, complete);
  }

  std::string bytes_;
};

// Decodes a run of consecutive byte tokens, such as "<0x0A>". If the run is not valid UTF-8, every
// byte in it becomes U+FFFD. Nothing can therefore be written until the run ends.
class ByteFallback final : public PieceStage {
 public:
  using PieceStage::PieceStage;

  void finish() override {
    end_run();
    Stage::finish();
  }

 private:
  void piece(std::string_view text) override {
    if (const std::optional<char> byte = fallback_byte(text)) {
      run_ += *byte;
      return;
    }
    end_run();
    next().write(text, true);
  }

  void end_run() {
    if (!is_utf8(run_)) {
      for (size_t i = 0; i < run_.size(); ++i) next().write(kReplacementCharacter, true);
    } else if (!run_.empty()) {
      next().write(run_, true);
    }
    run_.clear();
  }

  std::string run_;
};

/// Joins all pieces into one, with `separator` between them.
class Fuse final : public Stage {
 public:
  Fuse(Stage* next, std::string_view separator) : Stage(next), separator_(separator) {}

  void write(std::string_view part, bool ends_piece) override {
    if (std::exchange(after_piece_, ends_piece)) next().write(separator_, false);
    next().write(part, false);
  }

  void finish() override {
    next().write("", true);
    Stage::finish();
  }

 private:
  std::string_view separator_;
  bool after_piece_ = false;
};

/// Strips up to `leading` and `trailing` copies of `character` from the ends of each piece.
class Strip final : public Stage {
 public:
  Strip(Stage* next, std::string_view character, size_t leading, size_t trailing)
      : Stage(next), character_(character), leading_(leading), trailing_(trailing) {}

  void write(std::string_view part, bool ends_piece) override {
    while (stripped_ < leading_ && consume(part, character_)) ++stripped_;
    if (!part.empty()) stripped_ = leading_;

    buffer_ += part;
    std::string_view final_part = buffer_;
    for (size_t i = 0; i < trailing_ && final_part.ends_with(character_); ++i) {
      final_part.remove_suffix(character_.size());
    }
    next().write(final_part, ends_piece);
    buffer_.erase(0, ends_piece ? buffer_.size() : final_part.size());
    if (ends_piece) stripped_ = 0;
  }

 private:
  std::string_view character_;
  size_t leading_;
  size_t trailing_;
  size_t stripped_ = 0;
  std::string buffer_;
};

class MetaspaceDecoder final : public Stage {
 public:
  MetaspaceDecoder(Stage* next, std::string_view marker, bool drop_from_first_piece)
      : Stage(next), marker_(marker), dropping_(drop_from_first_piece) {}

  void write(std::string_view part, bool ends_piece) override {
    for (size_t at = 0; (at = part.find(marker_)) != std::string_view::npos;) {
      next().write(part.substr(0, at), false);
      if (!dropping_) next().write(" ", false);
      part.remove_prefix(at + marker_.size());
    }
    next().write(part, ends_piece);
    if (ends_piece) dropping_ = false;
  }

 private:
  std::string_view marker_;
  bool dropping_;
};

}  // namespace shardfit::text::bpe
