// The loaded components of a tokenizer, which all copies of a Tokenizer share.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/added_tokens.h"
#include "text/bpe/bpe_model.h"
#include "text/bpe/components.h"
#include "text/bpe/stage.h"
#include "text/tokenizer.h"

namespace shardfit::text {

struct Tokenizer::Pipeline {
  /// Parses the contents of a `tokenizer.json`.
  Pipeline(std::string json, std::string_view where, const TokenizerConfig* config);

  bpe::BpeModel model;
  bpe::AddedTokens added_tokens;
  /// The stages before the model: added tokens, the normalizer and the pre-tokenizer.
  std::vector<bpe::StageFactory> encoder;
  bpe::PostProcessor post_processor;
  std::vector<bpe::StageFactory> decoder;
  uint64_t parser_bytes = 0;  ///< Memory that parsing used in addition to the tables.
};

}  // namespace shardfit::text
