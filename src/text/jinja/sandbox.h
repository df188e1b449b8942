// The arena and the resource limits under which an untrusted template is rendered.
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

/// Increments a recursion depth on construction, and decrements it on destruction.
class [[nodiscard]] DepthGuard {
 public:
  explicit DepthGuard(int& depth) : depth_(++depth) {}
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

/// Owns the memory and the step budget of one rendering. All values are freed together without
/// destructors, so cycles and long chains cost nothing to free. Bytes that are allocated, copied or
/// searched also count as steps, so one limit bounds both memory and time.
class Sandbox final : public std::pmr::memory_resource {
 public:
  void charge_steps(uint64_t count = 1) { charge_bytes(count * kBytesPerStep); }
  /// Charges for bytes that are processed in bulk.
  void charge_bytes(uint64_t bytes) {
    if (bytes > bytes_left_) fail_on_steps();
    bytes_left_ -= bytes;
  }
  /// Charges for text that is processed one code point at a time, and returns the text.
  std::string_view charge_decoding(std::string_view text) {
    charge_steps(text.size() / 2 + 1);
    return text;
  }

  template <typename T, typename... Args>
  T* make(Args&&... args) {
    return new (allocate(sizeof(T), alignof(T))) T{std::forward<Args>(args)...};
  }
  /// Returns a copy of `text` that lives as long as the sandbox.
  std::string_view store(std::string_view text);
  /// Extends `head` in place when possible, so that appending in a loop takes linear time.
  std::span<const std::byte> concatenate(std::span<const std::byte> head,
                                         std::span<const std::byte> tail);

  /// Counts one level of recursion and one step. Every recursive function must hold a guard.
  DepthGuard descend() {
    charge_steps();
    if (depth_ == kMaxDepth) fail_on_depth();
    return DepthGuard(depth_);
  }

 private:
  static constexpr uint64_t kBytesPerStep = 32;
  static constexpr int kMaxDepth = 16 * limits::kTemplateCallDepth;

  [[noreturn]] static void fail_on_steps();
  [[noreturn]] static void fail_on_depth();
  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* /*block*/, size_t /*bytes*/, size_t /*alignment*/) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  uint64_t bytes_left_ = limits::kTemplateSteps * kBytesPerStep;
  int depth_ = 0;
  std::pmr::monotonic_buffer_resource arena_;
  /// The unused capacity after each result of `concatenate`, keyed by the result's end address.
  std::unordered_map<const std::byte*, std::span<std::byte>> spare_capacity_;
};

/// Throws if a string of this size would exceed the output limit.
void check_text_size(uint64_t bytes);

/// Builds a string, charging the sandbox and enforcing the output limit.
class Writer {
 public:
  explicit Writer(Sandbox& sandbox) : sandbox_(sandbox) {}

  Sandbox& sandbox() const { return sandbox_; }
  Writer& operator<<(std::string_view piece);
  std::string_view store() const { return sandbox_.store(text_); }
  std::string take() { return std::move(text_); }

 private:
  Sandbox& sandbox_;
  std::string text_;
};

}  // namespace shardfit::text::jinja
