// A response body that is formatted incrementally, as the client reads it.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <utility>

namespace shardfit::server {

/// Text that is formatted only when `take` needs it. A list of logprobs or token ids is many times
/// larger as JSON than as numbers, so the list stays numeric until the client is ready to read it.
class LazyText {
 public:
  /// Formats one item. The writer is called once for each item, in order, on the thread that calls
  /// `take`.
  using Writer = std::function<std::string(size_t index)>;

  LazyText() = default;
  // NOLINTBEGIN(google-explicit-constructor): plain text is the usual case.
  LazyText(std::string text);
  LazyText(const char* text) : LazyText(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  LazyText(LazyText&& other) noexcept { *this = std::move(other); }
  LazyText& operator=(LazyText&& other) noexcept;

  /// Returns a JSON array of `count` items. `held_bytes` is the memory that `write` keeps alive.
  static LazyText array(size_t count, Writer write, uint64_t held_bytes);

  LazyText& add(LazyText more);
  bool empty() const { return parts_.empty(); }
  /// Returns the memory currently held, which is not the length of the text.
  uint64_t bytes() const { return bytes_; }
  /// Removes and returns at least `bytes` from the front, or all the text if it is shorter. An
  /// array item is never split.
  std::string take(size_t bytes);

 private:
  /// Either plain text or, if `write` is set, a run of array items.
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
