// Allocates the pages of the KV cache, and finds cached prefixes among them.
#pragma once

#include <array>
#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <cstdint>
#include <span>
#include <vector>

#include "base/numeric.h"
#include "quant/kv_layout.h"

namespace shardfit {

/// Pages are reference-counted. A full page can be added to the prefix index, where it stays after
/// its last release until its memory is needed. No method allocates memory.
class PageAllocator {
 public:
  static constexpr int32_t kNoPage = -1;

  explicit PageAllocator(int64_t pages);

  int64_t available() const { return capacity_ - std::ssize(pages_) + std::ssize(released_); }
  /// `available` must not be 0. An indexed page is evicted only if no other page is free.
  int32_t allocate();
  void retain(int32_t page);
  void release(int32_t page);
  bool is_shared(int32_t page) const { return pages_[page].references > 1; }

  /// Indexes a page that holds `tokens`. `parent` is the indexed page before it, or `kNoPage`.
  void index(int32_t page, int32_t parent, std::span<const TokenId> tokens);
  /// Call this before a page is written again.
  void remove_from_index(int32_t page);
  bool is_indexed(int32_t page) const { return pages_[page].prefix != 0; }
  /// Returns a page that was indexed with these tokens after the same prefix, or `kNoPage`.
  int32_t find(int32_t parent, std::span<const TokenId> tokens) const;

 private:
  using Key = std::pair<uint64_t, std::array<TokenId, kPageTokens>>;
  struct Page : boost::intrusive::list_base_hook<>, boost::intrusive::set_base_hook<> {
    int32_t references = 0;
    /// Identifies all tokens up to the end of this page. It is 0 if the page is not indexed.
    uint64_t prefix = 0;
    Key key;  ///< The `prefix` of the page before, and this page's tokens.
  };
  struct KeyOfPage {
    using type = Key;  // NOLINT(readability-identifier-naming): Boost's name.
    const Key& operator()(const Page& page) const { return page.key; }
  };

  Key key_of(int32_t parent, std::span<const TokenId> tokens) const;
  int32_t number_of(const Page& page) const { return static_cast<int32_t>(&page - pages_.data()); }

  int64_t capacity_;
  std::vector<Page> pages_;                // Grows at first use, so unused memory stays untouched.
  boost::intrusive::list<Page> released_;  // Unindexed pages first, then the least recently used.
  boost::intrusive::multiset<Page, boost::intrusive::key_of_value<KeyOfPage>> index_;
  uint64_t prefixes_ = 0;
};

}  // namespace shardfit
