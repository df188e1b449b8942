// Parses the small components of `tokenizer.json`: all but the vocabulary and the merges. An
// unsupported component throws an InputError that names it.
#pragma once

#include <vector>

#include "base/json.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/bpe_model.h"
#include "text/bpe/stage.h"

namespace shardfit::text::bpe {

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

}  // namespace shardfit::text::bpe
