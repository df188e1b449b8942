// Added tokens, such as `<|im_end|>`, which are matched in the text before BPE runs.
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
  bool lstrip = false;
  bool rstrip = false;
  bool normalized = false;
  bool special = false;

  // The constructor of `AddedTokens` sets the fields below.
  TokenId id = kAbsent;
  /// The string to match and to decode: `content`, normalized if `normalized` is set.
  std::string text;
};

class AddedTokens {
 public:
  AddedTokens() = default;
  /// Assigns ids as `tokenizers` does. A token that is in the model's vocabulary keeps that id. Any
  /// other token gets the next free id. `where` names the file in errors.
  AddedTokens(std::vector<AddedToken> tokens, const Vocabulary& vocabulary,
              std::span<const StageFactory> normalizer, std::string_view where);
  AddedTokens(AddedTokens&&) = default;
  AddedTokens& operator=(AddedTokens&&) = default;

  const AddedToken* find_by_id(TokenId id) const;
  const AddedToken* find_by_content(std::string_view content) const;
  uint64_t bytes() const;

  /// Appends a stage that matches the tokens whose `normalized` flag equals the argument. Appends
  /// nothing if there are no such tokens.
  void add_stage(std::vector<StageFactory>& factories, bool normalized) const;

 private:
  std::vector<AddedToken> tokens_;  // Sorted by id.
  std::vector<const AddedToken*> by_content_;
};

}  // namespace shardfit::text::bpe
