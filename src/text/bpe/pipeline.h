// The loaded components of a tokenizer, which all copies of a Tokenizer share, and their parsers.
#pragma once

#include "base/json.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/bpe_model.h"
#include "text/tokenizer.h"

namespace shardfit::text {
namespace bpe {

// An unsupported component throws an InputError that names it.
std::vector<StageFactory> read_normalizer(const JsonField& field);
std::vector<StageFactory> read_pre_tokenizer(const JsonField& field);
std::vector<StageFactory> read_decoder(const JsonField& field);

/// The ids that the post-processor adds before and after a text, such as the BOS.
struct PostProcessor {
  std::vector<TokenId> before;
  std::vector<TokenId> after;
};
PostProcessor read_post_processor(const JsonField& field);

BpeModel::Options read_model_options(const JsonField& model);
AddedToken read_added_token(const JsonField& field);

}  // namespace bpe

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
