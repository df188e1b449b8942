// Implements Tokenizer, StreamEncoder and StreamDecoder of text/tokenizer.h.

#include "text/tokenizer.h"

#include <malloc.h>

#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/strings.h"
#include "shardfit/size.h"
#include "text/bpe/pipeline.h"
#include "text/bpe/unicode.h"

namespace shardfit::text {
namespace {

// Memory for compiled patterns, small tables, and the code that loading and encoding touch.
constexpr uint64_t kFixedBytes = 2 * kMiB;

// `offset` is the position of `text` in the whole input.
void check_utf8(std::string_view text, uint64_t offset) {
  if (const size_t valid = valid_utf8_length(text); valid < text.size())
    fail("the text is not valid UTF-8 at byte {}; save it as UTF-8", offset + valid);
}

}  // namespace

Tokenizer Tokenizer::load(const std::filesystem::path& tokenizer_json,
                          const TokenizerConfig* config) {
  return parse(read_file(tokenizer_json, limits::kTokenizerBytes),
               printable(tokenizer_json.string()), config);
}

Tokenizer Tokenizer::parse(std::string json, std::string_view where,
                           const TokenizerConfig* config) {
  if (json.size() > limits::kTokenizerBytes) {
    fail("{} is larger than the limit of {}", where, format_size(limits::kTokenizerBytes));
  }
  Tokenizer tokenizer;
  tokenizer.pipeline_ = std::make_shared<const Pipeline>(std::move(json), where, config);
#ifdef __GLIBC__
  malloc_trim(0);  // Otherwise the parser's freed memory stays resident between the tables.
#endif
  return tokenizer;
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, SpecialTokens special) const {
  check_utf8(text, 0);
  std::vector<TokenId> ids;
  if (special == SpecialTokens::with) ids = pipeline_->post_processor.before;
  bpe::Chain(pipeline_->encoder, pipeline_->model.collect_ids(ids))->write(text, true);
  if (special == SpecialTokens::with) ids.insert(ids.end(), ids_after().begin(), ids_after().end());
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, SpecialTokens special) const {
  StreamDecoder decoder(*this, special);
  std::string text;
  for (const TokenId id : ids) text += decoder.push(id);
  return text += decoder.finish();
}

std::optional<TokenId> Tokenizer::first_difference(const Tokenizer& other) const {
  const auto& ours = pipeline_->model.vocabulary();
  for (TokenId id = 0; id < ours.id_limit(); ++id) {
    const std::optional<std::string_view> theirs = other.pipeline_->model.vocabulary().token(id);
    if (theirs && ours.token(id) && theirs != ours.token(id)) return id;
  }
  return std::nullopt;
}

std::string Tokenizer::bytes_of(TokenId id) const {
  StreamDecoder decoder(*this, SpecialTokens::with);
  decoder.continue_text();
  std::string text = decoder.push(id);
  text += decoder.finish();
  const auto token = pipeline_->model.vocabulary().token(id);
  if (!token || !contains(text, bpe::kReplacementCharacter) ||
      contains(*token, bpe::kReplacementCharacter))
    return text;
  if (const std::optional<char> byte = bpe::fallback_byte(*token)) return {*byte};
  text.clear();
  bpe::append_byte_level_decoded(text, *token);
  return text;
}

std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  if (const auto* added = pipeline_->added_tokens.find_by_content(token)) return added->id;
  const TokenId id = pipeline_->model.vocabulary().find(token);
  return id == bpe::kAbsent ? std::nullopt : std::optional(id);
}

bool Tokenizer::is_special(TokenId id) const {
  const bpe::AddedToken* added = pipeline_->added_tokens.find_by_id(id);
  if (added == nullptr) return false;
  // `tokenizers` looks up the normalized text, so it does not skip a special token that
  // normalization changed.
  const bpe::AddedToken* same = pipeline_->added_tokens.find_by_content(added->text);
  return same != nullptr && same->special;
}

std::span<const TokenId> Tokenizer::ids_before() const {
  return pipeline_->post_processor.before;
}

std::span<const TokenId> Tokenizer::ids_after() const {
  return pipeline_->post_processor.after;
}

TokenizerFootprint Tokenizer::footprint() const {
  const uint64_t loaded = kFixedBytes + pipeline_->model.bytes() + pipeline_->added_tokens.bytes();
  return {.loading_bytes = loaded + pipeline_->parser_bytes, .loaded_bytes = loaded};
}

StreamDecoder::StreamDecoder(Tokenizer tokenizer, SpecialTokens special)
    : tokenizer_(std::move(tokenizer)),
      special_(special),
      chain_(tokenizer_.pipeline().decoder, bpe::collect_text(*text_)) {}

void StreamDecoder::continue_text() {
  for (const TokenId id : tokenizer_.encode("a", SpecialTokens::without)) push(id);
}

std::string StreamDecoder::push(TokenId id) {
  const Tokenizer::Pipeline& pipeline = tokenizer_.pipeline();
  if (const bpe::AddedToken* added = pipeline.added_tokens.find_by_id(id)) {
    if (special_ == SpecialTokens::without && tokenizer_.is_special(id)) return "";
    chain_->write(added->text, true);
  } else if (const auto token = pipeline.model.vocabulary().token(id)) {
    chain_->write(*token, true);
  }
  return std::exchange(*text_, {});
}

std::string StreamDecoder::finish() {
  chain_->finish();
  std::string text = std::move(*text_);
  *this = StreamDecoder(tokenizer_, special_);
  return text;
}

StreamEncoder::StreamEncoder(Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)),
      chain_(tokenizer_.pipeline().encoder, tokenizer_.pipeline().model.collect_ids(*ids_)) {}

std::vector<TokenId> StreamEncoder::push(std::string_view bytes) {
  bytes_ += bytes;
  const std::string_view text(bytes_.data(), bpe::complete_length(bytes_));
  check_utf8(text, offset_);
  chain_->write(text, false);
  offset_ += text.size();
  bytes_.erase(0, text.size());
  return std::exchange(*ids_, {});
}

std::vector<TokenId> StreamEncoder::finish() {
  check_utf8(bytes_, offset_);
  chain_->write("", true);
  std::vector<TokenId> ids = std::move(*ids_);
  *this = StreamEncoder(tokenizer_);
  return ids;
}

TokenizerFootprint tokenizer_footprint(uint64_t file_bytes) {
  // The worst case is a compact file of three-letter tokens, with every split of each as a merge.
  return {.loading_bytes = kFixedBytes + file_bytes * 11 / 2,
          .loaded_bytes = kFixedBytes + file_bytes * 9 / 4};
}

}  // namespace shardfit::text
