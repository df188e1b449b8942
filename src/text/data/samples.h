#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/codec.h"
#include "text/data/answers.h"

// From texts and ids to samples, which are not yet cut to their length.
namespace shardfit::text {

/// The ids of a text with the tokenizer's special tokens, less those that the text has itself.
/// With `eos`, the text ends with that token.
std::vector<TokenId> encode_framed(const Tokenizer& tokenizer, std::string_view text,
                                   std::optional<TokenId> eos = std::nullopt);

/// A text without a template. The tokens after `context` are the targets.
Sample plain_sample(const Tokenizer& tokenizer, std::string_view context, std::string_view answer,
                    std::optional<TokenId> eos);

Sample transcript_sample(const Tokenizer& tokenizer, const Transcript& transcript);

/// One for each sequence that is packed into a row of `input_ids`.
std::vector<Sample> token_samples(const Row& row, RowUse use);

}  // namespace shardfit::text
