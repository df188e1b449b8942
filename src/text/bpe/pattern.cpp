#include "text/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/error.h"
#include "base/limits.h"

namespace shardfit::text::bpe {
namespace {

constexpr size_t kMaxPatternBytes = 16 * kKiB;
// Nested lookbehinds add up, so this limit is well below `LookaheadStage::kContextBytes`.
constexpr uint32_t kMaxLookbehindCharacters = 16;

template <typename T>
Owned<T> own(T* object, void (*release)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

PCRE2_SPTR units(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 160> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Pattern::Pattern(std::string_view source, bool is_regex) : source_(source) {
  if (source.size() > kMaxPatternBytes)
    fail("is longer than the limit of {} bytes", kMaxPatternBytes);
  const std::string pattern = is_regex ? translate_oniguruma(source) : source_;
  const uint32_t options = PCRE2_UTF | (is_regex ? PCRE2_MULTILINE : PCRE2_LITERAL);
  const auto context = own(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(units(pattern), pattern.size(), options, &error, &offset, context.get());
  if (code == nullptr) fail("cannot be compiled: {}", describe(error));
  code_ = own(code, pcre2_code_free);
  uint32_t lookbehind = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MAXLOOKBEHIND, &lookbehind);
  if (lookbehind > kMaxLookbehindCharacters) {
    fail("looks behind by more than the limit of {} characters", kMaxLookbehindCharacters);
  }
  // If the system forbids JIT code, this call fails and PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD);
}

Matcher::Matcher(const Pattern& pattern)
    : pattern_(pattern),
      data_(own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free)),
      context_(own(pcre2_match_context_create(nullptr), pcre2_match_context_free)) {}

Matcher::Match Matcher::find(std::string_view text, size_t from, bool whole) {
  // This limit lets a well-behaved pattern match a run of any length, but stops catastrophic
  // backtracking.
  const uint64_t match_limit = 10'000'000 + 16 * uint64_t{text.size() - from};
  pcre2_set_match_limit(context_.get(), std::min<uint64_t>(match_limit, UINT32_MAX));
  const auto match = [&](uint32_t options) {
    return pcre2_match(pattern_.code_.get(), units(text), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK | (whole ? 0 : PCRE2_PARTIAL_HARD), data_.get(),
                       context_.get());
  };
  int result = match(0);
  // A group that repeats thousands of times outgrows the stack. The interpreter uses the heap.
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = match(PCRE2_NO_JIT);

  if (result == PCRE2_ERROR_NOMATCH) return {false, text.size(), text.size()};
  if (result < 0 && result != PCRE2_ERROR_PARTIAL) {
    fail("the tokenizer's pattern {} backtracks too much on this text ({}); simplify the pattern",
         quote(pattern_.source_), describe(result));
  }
  const size_t* bounds = pcre2_get_ovector_pointer(data_.get());
  return {result >= 0 && (whole || bounds[0] < text.size()), bounds[0], bounds[1]};
}

}  // namespace shardfit::text::bpe
