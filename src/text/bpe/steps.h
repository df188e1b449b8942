// Factories for the stages that implement the normalizers, pre-tokenizers and decoders of
// `tokenizer.json`.
#pragma once

#include <string>

#include "text/bpe/pattern.h"
#include "text/bpe/stage.h"

namespace shardfit::text::bpe {

struct NormalForm {
  bool composed;
  bool compatibility;
};
Step normalize_step(NormalForm form);

Step replace_step(Pattern pattern, std::string replacement);

/// What a split does with each delimiter. This is `SplitDelimiterBehavior` in `tokenizers`.
enum class Delimiter { removed, isolated, merged_with_previous, merged_with_next, contiguous };
/// The delimiters are the matches, or with `invert` the text between the matches.
Step split_step(Pattern pattern, Delimiter delimiter, bool invert);

enum class PrefixWhen { always, missing, missing_at_start };
Step prefix_step(std::string prefix, PrefixWhen when);

Step spell_bytes_step();

// Decoders.
Step unspell_bytes_step();
Step byte_fallback_step();
/// Joins all pieces into one, with `separator` between them.
Step join_step(std::string separator);
/// Strips up to `leading` and `trailing` copies of `character` from the ends of each piece.
Step strip_step(std::string character, size_t leading, size_t trailing);
Step restore_spaces_step(std::string marker, bool drop_from_first_piece);

}  // namespace shardfit::text::bpe
