#include "server/lazy_text.h"

#include <algorithm>
#include <utility>

namespace shardfit::server {

LazyText::LazyText(std::string text) {
  const size_t size = text.size();
  push({.text = std::move(text), .end = size, .held_bytes = size});
}

LazyText& LazyText::operator=(LazyText&& other) noexcept {
  parts_ = std::exchange(other.parts_, {});
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

LazyText LazyText::array(size_t count, Writer write, uint64_t held_bytes) {
  LazyText all("[");
  all.push({.write = [write = std::move(write)](size_t i) { return (i > 0 ? "," : "") + write(i); },
            .end = count,
            .held_bytes = held_bytes});
  all.add("]");
  return all;
}

void LazyText::push(Part part) {
  constexpr size_t kShortText = 4096;
  if (part.next == part.end) return;
  // Short texts are merged, because a separate Part takes more memory than one token's text.
  if (!part.write && part.next == 0 && part.end < kShortText && !parts_.empty()) {
    if (Part& last = parts_.back(); !last.write && last.end < kShortText) {
      last.text += part.text;
      last.end += part.end;
      last.held_bytes += part.end;
      bytes_ += part.end;
      return;
    }
  }
  part.held_bytes += sizeof(Part);
  bytes_ += part.held_bytes;
  parts_.push_back(std::move(part));
}

LazyText& LazyText::add(LazyText more) {
  for (Part& part : more.parts_) {
    part.held_bytes -= sizeof(Part);
    push(std::move(part));
  }
  return *this;
}

std::string LazyText::take(size_t bytes) {
  std::string taken;
  while (taken.size() < bytes && !parts_.empty()) {
    Part& part = parts_.front();
    if (part.write) {
      taken += part.write(part.next++);
    } else {
      const size_t count = std::min(bytes - taken.size(), part.end - part.next);
      taken.append(part.text, std::exchange(part.next, part.next + count), count);
    }
    if (part.next < part.end) continue;
    bytes_ -= part.held_bytes;
    parts_.pop_front();
  }
  return taken;
}

}  // namespace shardfit::server
