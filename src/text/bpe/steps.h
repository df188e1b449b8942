#pragma once

#include <string>

#include "text/bpe/pattern.h"
#include "text/bpe/stage.h"

// The steps that the components of a `tokenizer.json` are made of.
namespace shardfit::text::bpe {

struct NormalForm {
  bool composed;
  bool compatibility;
};
Step normalize_step(NormalForm form);

Step replace_step(Pattern pattern, std::string replacement);

/// What becomes of a delimiter.
enum class Delimiter { removed, isolated, merged_with_previous, merged_with_next, contiguous };
/// With `invert`, the delimiters are what lies between the matches.
Step split_step(Pattern pattern, Delimiter delimiter, bool invert);

enum class PrefixWhen { always, missing, missing_at_start };
Step prefix_step(std::string prefix, PrefixWhen when);

Step spell_bytes_step();

// Decoders.
Step unspell_bytes_step();
Step byte_fallback_step();
/// Makes one piece of all.
Step join_step(std::string separator);
/// Takes up to so many of `character` off each end of each piece.
Step strip_step(std::string character, size_t leading, size_t trailing);
Step restore_spaces_step(std::string marker, bool drop_from_first_piece);

}  // namespace shardfit::text::bpe
