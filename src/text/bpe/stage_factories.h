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
StageFactory normalize_stage(NormalForm form);

StageFactory replace_stage(Pattern pattern, std::string replacement);

/// What a split does with each delimiter. This is `SplitDelimiterBehavior` in `tokenizers`.
enum class SplitBehavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };
/// The delimiters are the matches, or with `invert` the text between the matches.
StageFactory split_stage(Pattern pattern, SplitBehavior behavior, bool invert);

enum class PrependScheme { always, if_missing, if_missing_at_start };
StageFactory prepend_stage(std::string prefix, PrependScheme scheme);

StageFactory byte_level_encode_stage();

// Decoders.
StageFactory byte_level_decode_stage();
StageFactory byte_fallback_stage();
/// Joins all pieces into one, with `separator` between them.
StageFactory fuse_stage(std::string separator);
/// Strips up to `leading` and `trailing` copies of `character` from the ends of each piece.
StageFactory strip_stage(std::string character, size_t leading, size_t trailing);
StageFactory metaspace_decode_stage(std::string marker, bool drop_from_first_piece);

}  // namespace shardfit::text::bpe
