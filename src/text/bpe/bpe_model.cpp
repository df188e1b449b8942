#include "text/bpe/bpe_model.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

constexpr int kBoundaryHashBits = 20;
// The time of `encode_stable_prefix` is quadratic in the length of the longest token.
constexpr size_t kLongChunkBytes = 256 * kKiB;
constexpr size_t kLongChunkMaxTokenBytes = kKiB;

uint64_t hash_pair(uint32_t left, uint32_t right) {
  return (uint64_t{left} << 24 ^ right) * 0x9E3779B97F4A7C15;
}

size_t boundary_hash(char32_t left, char32_t right) {
  return hash_pair(left, right) >> (64 - kBoundaryHashBits);
}

}  // namespace

BpeModel::BpeModel(Vocabulary vocabulary, Options options, size_t merges)
    : vocabulary_(std::move(vocabulary)),
      options_(std::move(options)),
      ranks_(merges),
      mergeable_boundaries_(size_t{1} << kBoundaryHashBits),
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

const BpeModel::Pair* BpeModel::add_merges(std::span<const Pair> pairs) {
  std::array<std::array<Vocabulary::Key, 2>, kLookupBatch> keys;
  for (size_t i = 0; i < pairs.size(); ++i) {
    keys[i] = {vocabulary_.prefetch(pairs[i][0]), vocabulary_.prefetch(pairs[i][1])};
    mergeable_boundaries_[boundary_hash(code_point(last_character(pairs[i][0])),
                                        code_point(first_character(pairs[i][1])))] = true;
  }
  const auto first_rank = static_cast<int32_t>(merges_.size());
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Merge merge{vocabulary_.find(keys[i][0]), vocabulary_.find(keys[i][1]),
                      id_of_joined(pairs[i])};
    if (merge.left == kAbsent || merge.right == kAbsent || merge.result == kAbsent)
      return &pairs[i];
    merges_.push_back(merge);
    ranks_.prefetch(hash_pair(merge.left, merge.right));
  }
  for (int32_t rank = first_rank; rank < std::ssize(merges_); ++rank) {
    const Merge& merge = merges_[rank];
    // A repeated pair takes its last rank.
    ranks_.put(
        hash_pair(merge.left, merge.right),
        [&](int32_t other) { return merges_[other].joins(merge.left, merge.right); }, rank);
  }
  return nullptr;
}

TokenId BpeModel::id_of_joined(const Pair& pair) const {
  // BPE trainers assign ids in merge order, so the previous merge's result predicts this id.
  const TokenId last = merges_.empty() ? 0 : merges_.back().result;
  for (const TokenId id : {last + 1, last}) {
    const std::optional<std::string_view> token = vocabulary_.token(id);
    if (token && token->size() == pair[0].size() + pair[1].size() && token->starts_with(pair[0]) &&
        token->ends_with(pair[1])) {
      return id;
    }
  }
  return vocabulary_.find(std::string(pair[0]).append(pair[1]));
}

uint64_t BpeModel::bytes() const {
  return vocabulary_.bytes() + merges_.size() * sizeof(Merge) + ranks_.bytes() +
         mergeable_boundaries_.size() / 8 + merges_to_itself_.size();
}

int32_t BpeModel::rank_of(TokenId left, TokenId right) const {
  return ranks_.find(hash_pair(left, right),
                     [&](int32_t rank) { return merges_[rank].joins(left, right); });
}

TokenId BpeModel::id_of_character(std::string_view character) const {
  const char32_t code = code_point(character);
  return code < low_character_ids_.size() ? low_character_ids_[code] : vocabulary_.find(character);
}

bool BpeModel::has_bytes_of(std::string_view character) const {
  return std::all_of(character.begin(), character.end(),
                     [&](unsigned char byte) { return byte_ids_[byte] != kAbsent; });
}

class BpeModel::Encoder final : public LookaheadStage {
 public:
  Encoder(const BpeModel& model, std::vector<TokenId>& ids)
      : LookaheadStage(nullptr), model_(model), ids_(ids) {}

  void token(TokenId id) override { ids_.push_back(id); }

 private:
  // A node of a linked list. A symbol that was merged into its predecessor has the id `kAbsent`.
  struct Symbol {
    TokenId id;
    int32_t previous;
    int32_t next;
    int32_t offset;  // Byte offset in the chunk, if the symbol is a known character.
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
      if (from + chunk.size() == text.size() && !ends_word)
        return from + encode_stable_prefix(chunk);
      encode_chunk(chunk);
      from += chunk.size();
    }
    return from;
  }

  bool is_cached(TokenId id) const {
    return model_.merges_to_itself_[id].load(std::memory_order_relaxed);
  }

  // Returns the text up to the first boundary that no merge can cross. Without a pre-tokenizer,
  // this is what splits the text into words.
  std::string_view first_chunk(std::string_view text) const {
    char32_t left = 0;
    bool may_cut = false;
    for (size_t at = 0; at < text.size(); at += character_size(text[at])) {
      const std::string_view character = first_character(text.substr(at));
      const bool known = model_.id_of_character(character) != kAbsent;
      if (!known && !model_.has_bytes_of(character)) {
        // An unknown character's token is undecided until the next known character.
        may_cut = false;
        continue;
      }
      const char32_t code = code_point(character);
      if (may_cut && !model_.mergeable_boundaries_[boundary_hash(left, known ? code : '<')])
        return text.substr(0, at);
      left = known ? code : '>';  // Byte tokens have the form <0xNN>.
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
    append_ids(symbols_);
    if (ids_.size() == start + 1 && ids_.back() == whole) {
      model_.merges_to_itself_[whole].store(true, std::memory_order_relaxed);
    }
  }

  // Encodes the prefix of a long, unfinished chunk that later text cannot change, and returns the
  // prefix's length. The full text will have a token boundary within one token of the current end,
  // and a tokenization is correct if every adjacent pair is. So a boundary is final if the token
  // after it stays the same wherever in that range the chunk ends.
  size_t encode_stable_prefix(std::string_view chunk) {
    const size_t max_token_bytes = model_.vocabulary_.longest();
    if (chunk.size() < kLongChunkBytes || max_token_bytes == 0 ||
        max_token_bytes > kLongChunkMaxTokenBytes)
      return 0;
    split_into_symbols(chunk);
    if (symbols_.size() < 8 * max_token_bytes) return 0;
    merge_symbols();
    size_t cut = symbols_.size() - 4 * max_token_bytes;
    while (cut > 0 && (symbols_[cut].id == kAbsent || symbols_[cut].offset == kAbsent)) --cut;
    if (cut == 0 || symbols_.size() - cut > 8 * max_token_bytes) return 0;
    const std::vector<Symbol> merged = std::move(symbols_);

    // Try one more end than `max_token_bytes`, because a trailing unknown token may still move.
    for (size_t shorter = 0; shorter <= max_token_bytes + 1; ++shorter) {
      split_into_symbols(chunk.substr(merged[cut].offset));
      symbols_.resize(symbols_.size() - shorter);
      symbols_.back().next = kAbsent;
      merge_symbols();
      if (symbols_[0].id != merged[cut].id) return 0;
    }
    append_ids(std::span(merged).first(cut));
    return merged[cut].offset;
  }

  void append_ids(std::span<const Symbol> symbols) {
    for (const Symbol& symbol : symbols) {
      if (symbol.id != kAbsent) ids_.push_back(symbol.id);
    }
  }

  void split_into_symbols(std::string_view chunk) {
    symbols_.clear();
    // As in `tokenizers`, the unknown token is emitted at the next known character, after any
    // byte-fallback tokens in between.
    bool unk_pending = false;
    for (size_t at = 0; at < chunk.size(); at += character_size(chunk[at])) {
      const std::string_view character = first_character(chunk.substr(at));
      if (const TokenId id = model_.id_of_character(character); id != kAbsent) {
        if (std::exchange(unk_pending, false)) add_unknown();
        add_symbol(id, static_cast<int32_t>(at));
      } else if (model_.has_bytes_of(character)) {
        for (const unsigned char byte : character) add_symbol(model_.byte_ids_[byte]);
      } else if (std::exchange(unk_pending, true) && !model_.options_.fuse_unk) {
        add_unknown();
      }
    }
    if (unk_pending) add_unknown();
  }

  void add_symbol(TokenId id, int32_t offset = kAbsent) {
    const auto at = static_cast<int32_t>(symbols_.size());
    if (at > 0) symbols_.back().next = at;
    symbols_.push_back({id, at - 1, kAbsent, offset});
  }

  void add_unknown() {
    const std::optional<std::string>& token = model_.options_.unk_token;
    if (!token) return;
    const TokenId id = model_.vocabulary_.find(*token);
    if (id == kAbsent) {
      fail("the text needs the tokenizer's unk_token {}, which its vocabulary lacks",
           quote(*token));
    }
    add_symbol(id);
  }

  // Applies the merge with the lowest rank first, and the leftmost pair on a tie.
  void merge_symbols() {
    for (int32_t at = 0; at < std::ssize(symbols_); ++at) enqueue_pair(at);
    while (!merge_queue_.empty()) {
      const Merge& merge = model_.merges_[merge_queue_.top() >> 32];
      const auto at = static_cast<int32_t>(merge_queue_.top());
      merge_queue_.pop();
      Symbol& left = symbols_[at];
      if (left.next == kAbsent) continue;
      Symbol& right = symbols_[left.next];
      if (!merge.joins(left.id, right.id)) continue;  // Another merge came first.

      left.id = merge.result;
      left.next = right.next;
      right.id = kAbsent;
      if (left.next != kAbsent) symbols_[left.next].previous = at;
      if (left.previous != kAbsent) enqueue_pair(left.previous);
      enqueue_pair(at);
    }
  }

  void enqueue_pair(int32_t at) {
    const Symbol& left = symbols_[at];
    if (left.next == kAbsent) return;
    const int32_t rank = model_.rank_of(left.id, symbols_[left.next].id);
    if (rank != kAbsent) merge_queue_.push(int64_t{rank} << 32 | at);
  }

  const BpeModel& model_;
  std::vector<TokenId>& ids_;
  std::vector<Symbol> symbols_;
  // Ordered by rank, then by position.
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> merge_queue_;
};

std::unique_ptr<Stage> BpeModel::collect_ids(std::vector<TokenId>& ids) const {
  return std::make_unique<Encoder>(*this, ids);
}

}  // namespace shardfit::text::bpe
