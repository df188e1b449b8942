// Builds samples and their loss masks from texts and token ids. The caller truncates the samples.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/data/transcript.h"
#include "text/prompt_encoder.h"

namespace shardfit::text {

/// Encodes a text and adds the post-processor's special tokens, unless the text already has them.
/// If `eos` is given, the text is made to end with that token.
std::vector<TokenId> encode_with_special_tokens(const Tokenizer& tokenizer, std::string_view text,
                                                std::optional<TokenId> eos = std::nullopt);

/// Builds a sample without a chat template. The tokens after `context` are the targets.
Sample plain_sample(const Tokenizer& tokenizer, std::string_view context, std::string_view answer,
                    std::optional<TokenId> eos);

Sample transcript_sample(const Tokenizer& tokenizer, const Transcript& transcript);

/// Returns one sample for each sequence that is packed into a row of `input_ids`.
std::vector<Sample> token_samples(const Row& row, RowUse use);

}  // namespace shardfit::text
