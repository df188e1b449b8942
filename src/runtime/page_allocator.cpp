#include "runtime/page_allocator.h"

#include <algorithm>

namespace shardfit {

PageAllocator::PageAllocator(int64_t pages) : capacity_(pages) {
  pages_.reserve(pages);
}

int32_t PageAllocator::allocate() {
  const bool has_empty_page = !released_.empty() && released_.front().prefix == 0;
  if (!has_empty_page && std::ssize(pages_) < capacity_)
    released_.push_front(pages_.emplace_back());
  const int32_t page = number_of(released_.front());
  remove_from_index(page);
  retain(page);
  return page;
}

void PageAllocator::retain(int32_t page) {
  if (pages_[page].references++ == 0) released_.erase(released_.iterator_to(pages_[page]));
}

void PageAllocator::release(int32_t page) {
  if (--pages_[page].references > 0) return;
  released_.insert(is_indexed(page) ? released_.end() : released_.begin(), pages_[page]);
}

PageAllocator::Key PageAllocator::key_of(int32_t parent, std::span<const TokenId> tokens) const {
  Key key{parent == kNoPage ? 0 : pages_[parent].prefix, {}};
  std::ranges::copy(tokens.first<kPageTokens>(), key.second.begin());
  return key;
}

void PageAllocator::index(int32_t page, int32_t parent, std::span<const TokenId> tokens) {
  // Two sequences may have computed the same page. Either copy then leads to the pages of both.
  const int32_t twin = find(parent, tokens);
  pages_[page].prefix = twin == kNoPage ? ++prefixes_ : pages_[twin].prefix;
  pages_[page].key = key_of(parent, tokens);
  index_.insert(pages_[page]);
}

void PageAllocator::remove_from_index(int32_t page) {
  if (is_indexed(page)) index_.erase(index_.iterator_to(pages_[page]));
  pages_[page].prefix = 0;
}

int32_t PageAllocator::find(int32_t parent, std::span<const TokenId> tokens) const {
  const auto found = index_.find(key_of(parent, tokens));
  return found == index_.end() ? kNoPage : number_of(*found);
}

}  // namespace shardfit
