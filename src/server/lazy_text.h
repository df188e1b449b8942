#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <utility>

namespace shardfit::server {

/// Text that is written only as it is taken. A list of logprobs or token ids is many times larger
/// as JSON than as numbers, so it stays numbers until its client is ready to read it.
class LazyText {
 public:
  /// Gives the text of an item. It is called once for each, in order, on the thread that takes.
  using Writer = std::function<std::string(size_t index)>;

  LazyText() = default;
  // NOLINTBEGIN(google-explicit-constructor): plain text is the usual case.
  LazyText(std::string text);
  LazyText(const char* text) : LazyText(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  LazyText(LazyText&& other) noexcept { *this = std::move(other); }
  LazyText& operator=(LazyText&& other) noexcept;

  /// A JSON array. `held_bytes` is the memory that `write` keeps alive.
  static LazyText array(size_t count, Writer write, uint64_t held_bytes);

  LazyText& add(LazyText more);
  bool empty() const { return parts_.empty(); }
  /// The memory that it holds now.
  uint64_t bytes() const { return bytes_; }
  /// Removes at least `bytes` from the front, or all. It stops at the end of an item.
  std::string take(size_t bytes);

 private:
  /// Plain text, or else items.
  struct Part {
    std::string text;
    Writer write;
    size_t next = 0;
    size_t end = 0;
    uint64_t held_bytes = 0;
  };

  void push(Part part);

  std::list<Part> parts_;
  uint64_t bytes_ = 0;
};

}  // namespace shardfit::server
