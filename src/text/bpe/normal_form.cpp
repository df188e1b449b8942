// The Unicode normalizers NFC, NFD, NFKC and NFKD.

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/bpe/encoding_stages.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// `tokenizers` normalizes by Unicode 9, so it leaves these marks and compatibility characters of
// Unicode 10 to 14 unchanged. U+11A7 is listed because utf8proc wrongly composes it into a Hangul
// syllable.
constexpr CodeRange kNotNormalized[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},
    {0xA7F2, 0xA7F4},   {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x10781, 0x107BA},
    {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
    {0x11930, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47},
    {0x11A99, 0x11A99}, {0x11D42, 0x11D45}, {0x11D97, 0x11D97}, {0x16FF0, 0x16FF1},
    {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1F16C, 0x1F16C},
    {0x1FBF0, 0x1FBF9},
};

template <typename Ranges>
bool ranges_contain(const Ranges& ranges, char32_t code) {
  const auto range = std::partition_point(std::begin(ranges), std::end(ranges),
                                          [&](const auto& one) { return one.last < code; });
  return range != std::end(ranges) && range->first <= code;
}

bool skips_normalization(char32_t code) {
  return ranges_contain(kNotNormalized, code) || ranges_contain(recent_characters(), code);
}

int combining_class(utf8proc_int32_t code) {
  return utf8proc_get_property(code)->combining_class;
}

// Whether a decomposed character can move past, or combine with, what stands before it.
bool attaches(utf8proc_int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  const bool hangul_tail = code >= 0x1160 && code <= 0x11FF;
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC || hangul_tail;
}

// Normalizes one cluster at a time. A cluster is a character and everything that attaches to it.
class Normalize final : public LookaheadStage {
 public:
  Normalize(Stage* next, bool composed, bool compatibility)
      : LookaheadStage(next), composed_(composed), compatibility_(compatibility) {}

 private:
  size_t scan(std::string_view text, size_t from, bool ends_piece) override {
    const auto options =
        static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility_ ? UTF8PROC_COMPAT : 0));
    for (size_t at = from; at < text.size(); at += character_size(text[at])) {
      const std::string_view character = first_character(text.substr(at));
      const char32_t code = code_point(character);
      const bool before_ascii = at + 1 < text.size() && (text[at + 1] & 0x80) == 0;
      if (before_ascii || skips_normalization(code)) {
        end_cluster();
        output_ += character;
        from = at + character.size();
        continue;
      }
      std::array<utf8proc_int32_t, 18> parts;  // U+FDFA has the longest decomposition.
      const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                                 parts.size(), options, nullptr);
      if (!attaches(parts[0])) {
        end_cluster();
        from = at;
      }
      cluster_.insert(cluster_.end(), parts.begin(), parts.begin() + count);
    }
    if (ends_piece) end_cluster();
    next().write(output_, ends_piece);
    output_.clear();
    cluster_.clear();
    return from;
  }

  void end_cluster() {
    if (cluster_.size() > 1) {
      order_marks();
      if (composed_) {
        cluster_.resize(utf8proc_normalize_utf32(
            cluster_.data(), std::ssize(cluster_),
            static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
      }
    }
    for (const utf8proc_int32_t code : cluster_) append_character(output_, code);
    cluster_.clear();
  }

  // utf8proc's own ordering takes quadratic time on a long run of marks.
  void order_marks() {
    const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
    for (auto run = cluster_.begin(); run != cluster_.end();) {
      run = std::find_if_not(run, cluster_.end(), is_starter);
      const auto end = std::find_if(run, cluster_.end(), is_starter);
      if (end - run > 1) {
        std::stable_sort(run, end,
                         [](auto a, auto b) { return combining_class(a) < combining_class(b); });
      }
      run = end;
    }
  }

  bool composed_;
  bool compatibility_;
  std::vector<utf8proc_int32_t> cluster_;
  std::string output_;
};

}  // namespace

StageFactory normalize_stage(bool composed, bool compatibility) {
  return factory_of<Normalize>(composed, compatibility);
}

}  // namespace shardfit::text::bpe
