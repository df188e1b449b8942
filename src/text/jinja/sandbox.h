#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/limits.h"

namespace shardfit::text::jinja {

/// The time and memory of one rendering. All values live here and are released together, without
/// destructors, so cycles and long chains cost nothing to free. Bytes that are allocated, copied or
/// searched count as steps: the one limit bounds memory as well as time.
class Sandbox final : public std::pmr::memory_resource {
 public:
  void step(uint64_t count = 1) { scan(count * kBytesPerStep); }
  /// Pays for bytes that are handled in bulk.
  void scan(uint64_t bytes) {
    if (bytes > bytes_left_) fail_on_steps();
    bytes_left_ -= bytes;
  }
  /// Pays for text that is handled one code point at a time.
  std::string_view decode(std::string_view text) {
    step(text.size() / 2 + 1);
    return text;
  }

  template <typename T, typename... Args>
  T* make(Args&&... args) {
    return new (allocate(sizeof(T), alignof(T))) T{std::forward<Args>(args)...};
  }
  /// A copy that lasts as long as the sandbox.
  std::string_view keep(std::string_view text);
  /// Grows `head` in place where it can, so that adding to one value in a loop takes linear time.
  std::span<const std::byte> concatenate(std::span<const std::byte> head,
                                         std::span<const std::byte> tail);

  /// One level of recursion, and one step. Every recursive function holds one.
  class Level {
   public:
    explicit Level(Sandbox& box) : box_(box) {
      box.step();
      if (box.depth_ == kDeepest) fail_on_depth();
      ++box.depth_;
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --box_.depth_; }

   private:
    Sandbox& box_;
  };

 private:
  static constexpr uint64_t kBytesPerStep = 32;
  static constexpr int kDeepest = 16 * limits::kTemplateCallDepth;

  [[noreturn]] static void fail_on_steps();
  [[noreturn]] static void fail_on_depth();
  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* /*block*/, size_t /*bytes*/, size_t /*alignment*/) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  uint64_t bytes_left_ = limits::kTemplateSteps * kBytesPerStep;
  int depth_ = 0;
  std::pmr::monotonic_buffer_resource arena_;
  /// The room left after each result of `concatenate`, by the address of its end.
  std::unordered_map<const std::byte*, std::span<std::byte>> room_;
};

/// Refuses a text longer than the limit of the output.
void check_text_size(uint64_t bytes);

/// Builds a text within the limits.
class Writer {
 public:
  explicit Writer(Sandbox& box) : box_(box) {}

  Sandbox& box() const { return box_; }
  Writer& operator<<(std::string_view piece);
  std::string_view keep() const { return box_.keep(text_); }
  std::string take() { return std::move(text_); }

 private:
  Sandbox& box_;
  std::string text_;
};

}  // namespace shardfit::text::jinja
