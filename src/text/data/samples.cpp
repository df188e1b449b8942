#include "text/data/samples.h"

#include <algorithm>

#include "text/data/token_rows.h"

namespace shardfit::text {
namespace {

int64_t common_prefix_ids(std::span<const TokenId> a, std::span<const TokenId> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

}  // namespace

std::vector<TokenId> encode_with_special_tokens(const Tokenizer& tokenizer, std::string_view text,
                                                std::optional<TokenId> eos) {
  std::vector<TokenId> ids = tokenizer.encode(text, SpecialTokens::without);
  const auto end_with = [&](std::span<const TokenId> end) {
    if (ids.size() < end.size() || !std::ranges::equal(std::span(ids).last(end.size()), end))
      ids.insert(ids.end(), end.begin(), end.end());
  };
  const std::span<const TokenId> start = tokenizer.ids_before();
  const bool has_start = common_prefix_ids(ids, start) == std::ssize(start);
  if (eos) end_with({&*eos, 1});
  end_with(tokenizer.ids_after());
  if (!has_start) ids.insert(ids.begin(), start.begin(), start.end());
  return ids;
}

Sample plain_sample(const Tokenizer& tokenizer, std::string_view context, std::string_view answer,
                    std::optional<TokenId> eos) {
  Sample sample{
      .ids = encode_with_special_tokens(tokenizer, std::string(context).append(answer), eos)};
  if (eos) sample.end_tokens = {*eos};
  if (context.empty()) return sample;
  // The tokens that the post-processor puts after the context are not in the whole text.
  const std::vector<TokenId> before = encode_with_special_tokens(tokenizer, context);
  const size_t own = before.size() - std::min(before.size(), tokenizer.ids_after().size());
  sample.loss_mask.resize(common_prefix_ids(sample.ids, std::span(before).first(own)), false);
  sample.loss_mask.resize(sample.ids.size(), true);
  return sample;
}

// The template writes the special tokens itself; adding them again would double the BOS.
Sample transcript_sample(const Tokenizer& tokenizer, const Transcript& transcript) {
  const std::string_view text = transcript.text;
  Sample sample{.ids = tokenizer.encode(text, SpecialTokens::without),
                .is_truncated = transcript.is_truncated};
  sample.loss_mask.resize(sample.ids.size());
  // The token at a span's edge is found by encoding the text up to that edge. Encoding starts at
  // the last special token that ended an answer, since no merge crosses a special token.
  int64_t start_byte = 0;
  int64_t start_token = 0;
  const auto tokens_up_to = [&](int64_t edge) {
    const std::vector<TokenId> ids =
        tokenizer.encode(text.substr(start_byte, edge - start_byte), SpecialTokens::without);
    const int64_t whole = common_prefix_ids(std::span(sample.ids).subspan(start_token), ids);
    return Range{
        start_token + whole,
        std::min(start_token + whole + (whole < std::ssize(ids) ? 1 : 0), std::ssize(sample.ids))};
  };
  for (const Range answer : transcript.assistant_spans) {
    // A token that straddles an edge of the answer is part of it.
    const int64_t first = tokens_up_to(answer.begin).begin;
    const int64_t end = tokens_up_to(answer.end).end;
    if (first >= end) continue;
    std::fill(sample.loss_mask.begin() + first, sample.loss_mask.begin() + end, true);
    const TokenId last = sample.ids[end - 1];
    if (!tokenizer.is_special(last)) continue;
    sample.end_tokens.push_back(last);
    const std::string token_text = tokenizer.decode({&last, 1}, SpecialTokens::with);
    if (!text.substr(0, answer.end).ends_with(token_text) ||
        tokenizer.encode(token_text, SpecialTokens::without) != std::vector{last})
      continue;
    start_byte = answer.end - std::ssize(token_text);
    start_token = end - 1;
  }
  return sample;
}

std::vector<Sample> token_samples(const Row& row, RowUse use) {
  const auto& ids = std::get<Row::Ids>(row.content);
  const std::vector<bool> targets =
      use == RowUse::train ? read_loss_mask(row) : std::vector<bool>();
  std::vector<Sample> samples;
  for (const auto [begin, end] : packed_sequences(row)) {
    Sample& sample = samples.emplace_back(Sample{.ids = {ids.begin() + begin, ids.begin() + end}});
    if (!targets.empty()) sample.loss_mask.assign(targets.begin() + begin, targets.begin() + end);
  }
  return samples;
}

}  // namespace shardfit::text
