#pragma once

#include <string>
#include <vector>

#include "support/scratch.h"
#include "text/codec.h"

namespace shardfit::test {

/// A model's text files in a scratch folder. Each byte is a token, and the tokenizer and the
/// template both start a sequence with `<s>`.
class ByteModel {
 public:
  ByteModel();

  /// Ids as the text that they stand for.
  static std::string spell(const std::vector<TokenId>& ids);

  ScratchFolder folder;
  std::vector<std::string> files_sought;
  std::vector<std::string> warnings;
  Reporter reporter{.warn = [this](std::string_view message) { warnings.emplace_back(message); }};
  text::Codec codec;
};

}  // namespace shardfit::test
