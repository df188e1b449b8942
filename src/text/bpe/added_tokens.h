#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/stage.h"
#include "text/bpe/vocabulary.h"

namespace shardfit::text::bpe {

struct AddedToken {
  std::string content;
  bool single_word = false;
  bool strips_left = false;
  bool strips_right = false;
  bool normalized = false;
  bool special = false;

  // `AddedTokens` sets these.
  TokenId id = kAbsent;
  std::string text;  ///< What is searched for and decoded: the content, normalized if so marked.
};

/// The tokens that are cut out of a text before the model sees it.
class AddedTokens {
 public:
  AddedTokens() = default;
  /// As in `tokenizers`, a token has the model's id, or else the next free one. `where` names the
  /// file in errors.
  AddedTokens(std::vector<AddedToken> tokens, const Vocabulary& vocabulary,
              std::span<const Step> normalizer, std::string_view where);
  AddedTokens(AddedTokens&&) = default;
  AddedTokens& operator=(AddedTokens&&) = default;

  const AddedToken* with_id(TokenId id) const;
  const AddedToken* with_content(std::string_view content) const;
  uint64_t bytes() const;

  /// Appends the step, if any is needed, that finds the tokens in raw or in normalized text.
  void add_step(std::vector<Step>& steps, bool normalized) const;

 private:
  std::vector<AddedToken> tokens_;  // Sorted by id.
  std::vector<const AddedToken*> by_content_;
};

}  // namespace shardfit::text::bpe
