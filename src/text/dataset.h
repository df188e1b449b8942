#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/reporter.h"
#include "text/codec.h"

namespace shardfit::text {

/// The samples of a data set in file order, streamed in bounded memory.
class SampleReader {
 public:
  virtual ~SampleReader() = default;
  virtual std::optional<Sample> next() = 0;
  /// Warns of how many of the rows so far were cut off, if any.
  virtual void report_cut_rows() const {}
};

/// Reads JSON Lines, a JSON array, CSV or plain text. A row gives the samples of `Codec::samples`.
/// Plain text is one run of tokens, cut into consecutive windows of `max_length` that each start
/// with the tokenizer's BOS. A last partial window is dropped unless it is the only one.
/// The extension tells the format; for an unknown one, or a pipe ("-" is standard input), the first
/// characters do, with a warning. A data set with no sample is an InputError at the first `next`.
/// `codec` must outlive the reader.
std::unique_ptr<SampleReader> open_dataset(const std::filesystem::path& path, Codec& codec,
                                           int64_t max_length, const Reporter& reporter,
                                           RowUse use = RowUse::score);

}  // namespace shardfit::text
