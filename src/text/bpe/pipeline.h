#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/added_tokens.h"
#include "text/bpe/components.h"
#include "text/bpe/merge_model.h"
#include "text/bpe/stage.h"
#include "text/tokenizer.h"

namespace shardfit::text {

struct Tokenizer::Pipeline {
  /// Reads the text of a `tokenizer.json`.
  Pipeline(std::string json, std::string_view where, const TokenizerConfig* config);

  bpe::MergeModel model;
  bpe::AddedTokens added_tokens;
  std::vector<bpe::Step> encoder;  ///< All that comes before the model.
  bpe::Frame frame;
  std::vector<bpe::Step> decoder;
  uint64_t parser_bytes = 0;  ///< What reading took besides the tables.
};

}  // namespace shardfit::text
