// Streams tokenized samples from a data set file.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "shardfit/reporter.h"
#include "text/prompt_encoder.h"

namespace shardfit::text {

/// Reads the samples of a data set in file order, with bounded memory.
class SampleReader {
 public:
  virtual ~SampleReader() = default;
  virtual std::optional<Sample> next() = 0;
  /// Warns how many of the rows read so far were truncated, if any were.
  virtual void report_truncated_rows() const {}
};

/// Opens JSON Lines, a JSON array, CSV or plain text. The file extension selects the format. For an
/// unknown extension or a pipe ("-" is standard input), the format is guessed from the first
/// characters, with a warning. Rows are encoded by `PromptEncoder::samples`. Plain text is
/// tokenized as one stream and split into consecutive windows of `max_length` tokens, each starting
/// with the tokenizer's BOS. A final partial window is dropped unless it is the only window. If the
/// data set has no samples, the first `next` throws InputError. `prompt_encoder` must outlive the
/// reader.
std::unique_ptr<SampleReader> open_dataset(const std::filesystem::path& path,
                                           PromptEncoder& prompt_encoder, int64_t max_length,
                                           const Reporter& reporter, RowUse use = RowUse::score);

}  // namespace shardfit::text
