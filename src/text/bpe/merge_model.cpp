#include "text/bpe/merge_model.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "base/error.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

constexpr int kSeamBits = 20;

uint64_t hash_pair(uint32_t left, uint32_t right) {
  return (uint64_t{left} << 24 ^ right) * 0x9E3779B97F4A7C15;
}

size_t seam(char32_t left, char32_t right) {
  return hash_pair(left, right) >> (64 - kSeamBits);
}

}  // namespace

MergeModel::MergeModel(Vocabulary vocabulary, Options options, size_t merges)
    : vocabulary_(std::move(vocabulary)),
      options_(std::move(options)),
      ranks_(merges),
      seams_(size_t{1} << kSeamBits),
      merges_to_itself_(vocabulary_.id_limit()) {
  merges_.reserve(merges);
  for (char32_t code = 0; code < low_character_ids_.size(); ++code) {
    std::string character;
    append_character(character, code);
    low_character_ids_[code] = vocabulary_.find(character);
  }
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] =
        options_.byte_fallback ? vocabulary_.find(fmt::format("<0x{:02X}>", byte)) : kAbsent;
  }
}

bool MergeModel::add_merge(std::string_view left, std::string_view right) {
  joined_.assign(left).append(right);
  const Merge merge{vocabulary_.find(left), vocabulary_.find(right), vocabulary_.find(joined_)};
  if (merge.left == kAbsent || merge.right == kAbsent || merge.result == kAbsent) return false;
  // A repeated pair takes its last rank.
  ranks_.slot(hash_pair(merge.left, merge.right), [&](int32_t rank) {
    return merges_[rank].left == merge.left && merges_[rank].right == merge.right;
  }) = static_cast<int32_t>(merges_.size());
  merges_.push_back(merge);
  seams_[seam(code_point(last_character(left)), code_point(first_character(right)))] = true;
  return true;
}

uint64_t MergeModel::bytes() const {
  return vocabulary_.bytes() + merges_.size() * sizeof(Merge) + ranks_.bytes() + seams_.size() / 8 +
         merges_to_itself_.size();
}

int32_t MergeModel::rank_of(TokenId left, TokenId right) const {
  return ranks_.find(hash_pair(left, right), [&](int32_t rank) {
    return merges_[rank].left == left && merges_[rank].right == right;
  });
}

TokenId MergeModel::id_of_character(std::string_view character) const {
  const char32_t code = code_point(character);
  return code < low_character_ids_.size() ? low_character_ids_[code] : vocabulary_.find(character);
}

bool MergeModel::has_bytes_of(std::string_view character) const {
  return std::all_of(character.begin(), character.end(),
                     [&](unsigned char byte) { return byte_ids_[byte] != kAbsent; });
}

class MergeModel::Encoder final : public LookaheadStage {
 public:
  Encoder(const MergeModel& model, std::vector<TokenId>& ids)
      : LookaheadStage(nullptr), model_(model), ids_(ids) {}

  void token(TokenId id) override { ids_.push_back(id); }

 private:
  // A node of a linked list. One that was merged into its predecessor has no id.
  struct Symbol {
    TokenId id;
    int32_t previous;
    int32_t next;
  };

  size_t scan(std::string_view text, size_t from, bool ends_word) override {
    if (from == 0 && text.size() <= model_.vocabulary_.longest()) {
      if (text.empty() || !ends_word) return 0;
      const TokenId id = model_.vocabulary_.find(text);
      if (id != kAbsent && (model_.options_.ignore_merges || is_cached(id))) {
        ids_.push_back(id);
        return text.size();
      }
    }
    while (from < text.size()) {
      const std::string_view chunk = first_chunk(text.substr(from));
      if (from + chunk.size() == text.size() && !ends_word) break;
      encode_chunk(chunk);
      from += chunk.size();
    }
    return from;
  }

  bool is_cached(TokenId id) const {
    return model_.merges_to_itself_[id].load(std::memory_order_relaxed);
  }

  // Up to the first place that no merge can span. Without a pre-tokenizer, this finds the words.
  std::string_view first_chunk(std::string_view text) const {
    char32_t left = 0;
    bool may_cut = false;
    for (size_t at = 0; at < text.size(); at += character_size(text[at])) {
      const std::string_view character = first_character(text.substr(at));
      const bool known = model_.id_of_character(character) != kAbsent;
      if (!known && !model_.has_bytes_of(character)) {
        may_cut = false;  // What an unknown character becomes is open until the next known one.
        continue;
      }
      const char32_t code = code_point(character);
      if (may_cut && !model_.seams_[seam(left, known ? code : '<')]) return text.substr(0, at);
      left = known ? code : '>';  // Byte tokens read <0xNN>.
      may_cut = may_cut || known || at == 0;
    }
    return text;
  }

  void encode_chunk(std::string_view chunk) {
    const TokenId whole = model_.vocabulary_.find(chunk);
    if (whole != kAbsent && is_cached(whole)) {
      ids_.push_back(whole);
      return;
    }
    split_into_symbols(chunk);
    merge_symbols();
    const size_t start = ids_.size();
    for (const Symbol& symbol : symbols_) {
      if (symbol.id != kAbsent) ids_.push_back(symbol.id);
    }
    if (ids_.size() == start + 1 && ids_.back() == whole) {
      model_.merges_to_itself_[whole].store(true, std::memory_order_relaxed);
    }
  }

  void split_into_symbols(std::string_view chunk) {
    symbols_.clear();
    // As in `tokenizers`, an unknown token waits for the next known character, even past bytes.
    bool unknown_waits = false;
    for (size_t at = 0; at < chunk.size(); at += character_size(chunk[at])) {
      const std::string_view character = first_character(chunk.substr(at));
      if (const TokenId id = model_.id_of_character(character); id != kAbsent) {
        if (std::exchange(unknown_waits, false)) add_unknown();
        add_symbol(id);
      } else if (model_.has_bytes_of(character)) {
        for (const unsigned char byte : character) add_symbol(model_.byte_ids_[byte]);
      } else if (std::exchange(unknown_waits, true) && !model_.options_.fuse_unknown) {
        add_unknown();
      }
    }
    if (unknown_waits) add_unknown();
  }

  void add_symbol(TokenId id) {
    const auto at = static_cast<int32_t>(symbols_.size());
    if (at > 0) symbols_.back().next = at;
    symbols_.push_back({id, at - 1, kAbsent});
  }

  void add_unknown() {
    const std::optional<std::string>& token = model_.options_.unknown_token;
    if (!token) return;
    const TokenId id = model_.vocabulary_.find(*token);
    if (id == kAbsent) {
      fail("the text needs the tokenizer's unk_token {}, which its vocabulary lacks",
           quote(*token));
    }
    add_symbol(id);
  }

  // Always the lowest rank first, and the leftmost of equals.
  void merge_symbols() {
    for (int32_t at = 0; at < std::ssize(symbols_); ++at) offer_pair(at);
    while (!offers_.empty()) {
      const Merge& merge = model_.merges_[offers_.top() >> 32];
      const auto at = static_cast<int32_t>(offers_.top());
      offers_.pop();
      Symbol& left = symbols_[at];
      if (left.id != merge.left || left.next == kAbsent) continue;
      Symbol& right = symbols_[left.next];
      if (right.id != merge.right) continue;

      left.id = merge.result;
      left.next = right.next;
      right.id = kAbsent;
      if (left.next != kAbsent) symbols_[left.next].previous = at;
      if (left.previous != kAbsent) offer_pair(left.previous);
      offer_pair(at);
    }
  }

  void offer_pair(int32_t at) {
    const Symbol& left = symbols_[at];
    if (left.next == kAbsent) return;
    const int32_t rank = model_.rank_of(left.id, symbols_[left.next].id);
    if (rank != kAbsent) offers_.push(int64_t{rank} << 32 | at);
  }

  const MergeModel& model_;
  std::vector<TokenId>& ids_;
  std::vector<Symbol> symbols_;
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> offers_;  // Rank, then place.
};

std::unique_ptr<Stage> MergeModel::collect_ids(std::vector<TokenId>& ids) const {
  return std::make_unique<Encoder>(*this, ids);
}

}  // namespace shardfit::text::bpe
