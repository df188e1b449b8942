#include "text/bpe/added_tokens.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "base/error.h"
#include "base/limits.h"
#include "text/bpe/pattern.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

// This limit bounds the search time, as a token may be compared at every byte of a text.
constexpr size_t kMaxTokenBytes = kKiB;

bool is_word_character(std::string_view character) {
  static const Pattern word = Pattern::regex(R"([\w\u200c\u200d])");
  return Matcher(word).find(character, 0, true).found;
}

std::string normalize(std::string_view content, std::span<const StageFactory> normalizer) {
  std::string text;
  Chain(normalizer, collect_text(text))->write(content, true);
  return text;
}

// Tokens sorted by their text. The sorted list serves as a trie.
struct TokenSet {
  std::vector<const AddedToken*> sorted;
  std::array<bool, 256> first_bytes{};
  size_t longest = 0;
  bool any_lstrip = false;

  const AddedToken* longest_at_start(std::string_view text) const {
    const AddedToken* found = nullptr;
    auto first = sorted.begin();
    auto last = sorted.end();
    for (size_t depth = 0; depth < text.size() && first != last; ++depth) {
      const auto byte = static_cast<unsigned char>(text[depth]);
      const auto byte_of = [&](const AddedToken* token) -> unsigned char {
        return token->text[depth];
      };
      first = std::partition_point(first, last, [&](auto* token) { return byte_of(token) < byte; });
      last = std::partition_point(first, last, [&](auto* token) { return byte_of(token) == byte; });
      while (first != last && (*first)->text.size() == depth + 1) found = *first++;
    }
    return found;
  }
};

class FindTokens final : public LookaheadStage {
 public:
  FindTokens(Stage* next, const TokenSet& tokens) : LookaheadStage(next), tokens_(tokens) {}

 private:
  size_t scan(std::string_view text, size_t from, bool ends_piece) override {
    // A token that starts before `decided` lies in the text, and so does the character after it.
    const size_t decided = character_start(
        text, text.size() - (ends_piece ? 0 : std::min(text.size(), tokens_.longest)));
    size_t at = from + searched_;
    while (at < decided) {
      const AddedToken* token = tokens_.first_bytes[static_cast<unsigned char>(text[at])]
                                    ? tokens_.longest_at_start(text.substr(at))
                                    : nullptr;
      if (token == nullptr) {
        ++at;
        continue;
      }
      const size_t end = at + token->text.size();
      if (!token->single_word || !(is_word_character(last_character(text.substr(0, at))) ||
                                   is_word_character(first_character(text.substr(end))))) {
        write_token(text.substr(from, at - from), *token);
        from = end;
      }
      at = end;
    }

    std::string_view gap = text.substr(from, at - from);
    if (!ends_piece && tokens_.any_lstrip) gap = without_trailing_space(gap);
    from += gap.size();
    searched_ = at - from;
    next().write(after_stripping(gap), ends_piece);
    if (ends_piece) stripping_ = false;
    return from;
  }

  void write_token(std::string_view gap, const AddedToken& token) {
    gap = after_stripping(gap);
    next().write(token.lstrip ? without_trailing_space(gap) : gap, true);
    // The previous token's `rstrip` has consumed all of this token.
    if (stripping_ && token.lstrip && without_leading_space(token.text).empty()) return;
    next().token(token.id);
    stripping_ = token.rstrip;
  }

  std::string_view after_stripping(std::string_view gap) {
    if (stripping_) gap = without_leading_space(gap);
    if (!gap.empty()) stripping_ = false;
    return gap;
  }

  const TokenSet& tokens_;
  size_t searched_ = 0;     // Bytes past the consumed text in which no token starts.
  bool stripping_ = false;  // The last token's `rstrip` is still removing whitespace.
};

// A repeated token keeps its first position and stays special, but takes the later flags.
void merge_repeats(std::vector<AddedToken>& tokens) {
  std::unordered_map<std::string_view, AddedToken*> firsts;
  for (AddedToken& token : tokens) {
    AddedToken& first = *firsts.emplace(token.content, &token).first->second;
    if (&first == &token) continue;
    first.single_word = token.single_word;
    first.lstrip = token.lstrip;
    first.rstrip = token.rstrip;
    first.normalized = token.normalized;
    first.special = first.special || token.special;
    token.content.clear();
  }
  std::erase_if(tokens, [](const AddedToken& token) { return token.content.empty(); });
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens, const Vocabulary& vocabulary,
                         std::span<const StageFactory> normalizer, std::string_view where)
    : tokens_(std::move(tokens)) {
  merge_repeats(tokens_);
  tokens_.shrink_to_fit();
  TokenId next_id = vocabulary.size();
  for (AddedToken& token : tokens_) {
    token.id = vocabulary.find(token.content);
    if (token.id == kAbsent) token.id = next_id++;
    token.text = token.normalized ? normalize(token.content, normalizer) : token.content;
    if (token.text.empty() || token.text.size() > kMaxTokenBytes) {
      fail("{}: the added token {} has {} bytes, outside the limits of 1 to {}", where,
           quote(token.content), token.text.size(), kMaxTokenBytes);
    }
  }
  if (next_id > limits::kVocabulary) {
    fail("{} has more tokens than the limit of {}", where, limits::kVocabulary);
  }
  std::ranges::sort(tokens_, {}, &AddedToken::id);
  const auto clash = std::ranges::adjacent_find(tokens_, {}, &AddedToken::id);
  if (clash != tokens_.end()) {
    fail("{}: the added tokens {} and {} both get id {}; close the gaps in the vocabulary's ids",
         where, quote(clash[0].content), quote(clash[1].content), clash->id);
  }
  by_content_.reserve(tokens_.size());
  for (const AddedToken& token : tokens_) by_content_.push_back(&token);
  std::ranges::sort(by_content_, {}, &AddedToken::content);
}

const AddedToken* AddedTokens::find_by_id(TokenId id) const {
  const auto found = std::ranges::lower_bound(tokens_, id, {}, &AddedToken::id);
  return found != tokens_.end() && found->id == id ? &*found : nullptr;
}

const AddedToken* AddedTokens::find_by_content(std::string_view content) const {
  const auto found = std::ranges::lower_bound(by_content_, content, {}, &AddedToken::content);
  return found != by_content_.end() && (*found)->content == content ? *found : nullptr;
}

uint64_t AddedTokens::bytes() const {
  constexpr uint64_t kIndicesAndHeapHeaders = 64;
  uint64_t total = 0;
  for (const AddedToken& token : tokens_) {
    total += sizeof(token) + token.content.size() + token.text.size() + kIndicesAndHeapHeaders;
  }
  return total;
}

void AddedTokens::add_stage(std::vector<StageFactory>& factories, bool normalized) const {
  TokenSet set;
  for (const AddedToken& token : tokens_) {
    if (token.normalized != normalized) continue;
    set.sorted.push_back(&token);
    set.first_bytes[static_cast<unsigned char>(token.text[0])] = true;
    set.longest = std::max(set.longest, token.text.size());
    set.any_lstrip = set.any_lstrip || token.lstrip;
  }
  if (set.sorted.empty()) return;
  std::ranges::sort(set.sorted, {}, &AddedToken::text);
  factories.push_back(factory_of<FindTokens>(std::move(set)));
}

}  // namespace shardfit::text::bpe
