// A test fixture with a tiny tokenizer and chat template.
#pragma once

#include <string>
#include <vector>

#include "support/scratch.h"
#include "text/prompt_encoder.h"

namespace shardfit::test {

/// Writes a tokenizer and a chat template to a scratch folder. Each byte is a token, and both the
/// tokenizer and the template start a sequence with `<s>`.
class ByteModel {
 public:
  ByteModel();

  /// Returns the text that the ids stand for.
  static std::string to_text(const std::vector<TokenId>& ids);

  ScratchFolder folder;
  std::vector<std::string> files_requested;
  std::vector<std::string> warnings;
  Reporter reporter{.warn = [this](std::string_view message) { warnings.emplace_back(message); }};
  text::PromptEncoder prompt_encoder;
};

}  // namespace shardfit::test
