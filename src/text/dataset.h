#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/reporter.h"
#include "text/codec.h"

namespace shardfit::text {

struct Sample {
  std::vector<TokenId> ids;   ///< An empty row may give none.
  std::string where;          ///< For errors.
  std::vector<bool> answers;  ///< For `RowUse::train`, as `Codec::answers` has them.
};

/// The samples of a data set in file order, streamed in bounded memory.
class SampleReader {
 public:
  virtual ~SampleReader() = default;
  virtual std::optional<Sample> next() = 0;
};

/// Reads JSON Lines, a JSON array, CSV or plain text. A row is one sample, cut off at `max_length`
/// tokens. Plain text is one run of tokens, without special tokens, cut into consecutive windows of
/// `max_length`; a last partial window is dropped unless it is the only one.
/// The extension tells the format; for an unknown one, or a pipe ("-" is standard input), the first
/// characters do, with a warning. A data set with no sample is an InputError at the first `next`.
/// `codec` must outlive the reader.
std::unique_ptr<SampleReader> open_dataset(const std::filesystem::path& path, Codec& codec,
                                           int64_t max_length, const Reporter& reporter,
                                           RowUse use = RowUse::score);

}  // namespace shardfit::text
