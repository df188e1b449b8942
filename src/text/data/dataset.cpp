#include "text/dataset.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/data/formats.h"

namespace shardfit::text {
namespace {

class RowSamples final : public SampleReader {
 public:
  RowSamples(std::unique_ptr<RowReader> rows, std::string name, Codec& codec, size_t max_length,
             RowUse use)
      : rows_(std::move(rows)),
        name_(std::move(name)),
        codec_(codec),
        max_length_(max_length),
        use_(use) {}

  std::optional<Sample> next() override {
    std::optional<Row> row = rows_->next();
    if (!row && !started_) fail("{} has no rows; a data set needs at least one", name_);
    if (!row) return std::nullopt;
    started_ = true;
    const std::vector<TokenId> ids = codec_.encode(*row, use_);
    // A copy, so that a sample that is kept does not hold the memory of all its row.
    Sample sample{{ids.data(), ids.data() + std::min(ids.size(), max_length_)}, row->where};
    if (use_ == RowUse::train) sample.answers = codec_.answers(*row, sample.ids);
    return sample;
  }

 private:
  std::unique_ptr<RowReader> rows_;
  std::string name_;
  Codec& codec_;
  size_t max_length_;
  RowUse use_;
  bool started_ = false;
};

class TextWindows final : public SampleReader {
 public:
  TextWindows(TextFile file, const Tokenizer& tokenizer, size_t length)
      : file_(std::move(file)), encoder_(tokenizer), length_(length) {}

  std::optional<Sample> next() override {
    while (ids_.size() < length_ && !ended_) encode_more();
    if (ids_.size() < length_ && windows_ > 0) return std::nullopt;
    if (ids_.empty()) fail("{} has no text; a data set needs some", file_.name());
    const auto end = ids_.begin() + static_cast<ptrdiff_t>(std::min(ids_.size(), length_));
    Sample window{{ids_.begin(), end}, fmt::format("{} window {}", file_.name(), ++windows_)};
    ids_.erase(ids_.begin(), end);
    return window;
  }

 private:
  void encode_more() {
    const std::string_view text = file_.take(file_.peek().size());
    ended_ = text.empty();
    const std::vector<TokenId> ids = ended_ ? encoder_.finish() : encoder_.push(text);
    ids_.insert(ids_.end(), ids.begin(), ids.end());
  }

  TextFile file_;
  StreamEncoder encoder_;
  size_t length_;
  std::deque<TokenId> ids_;
  int64_t windows_ = 0;
  bool ended_ = false;
};

enum class Format { json, csv, tsv, plain };

// Prose may start with a bracket too, but hardly with `{"` or `[{"`.
bool starts_like_json(TextFile& file) {
  std::string_view text = trim(file.peek(4 * kKiB));
  if (text.starts_with('[')) text = trim(text.substr(1));
  return text.starts_with('{') && trim(text.substr(1)).starts_with('"');
}

Format find_format(const fs::path& path, TextFile& file, const Reporter& reporter) {
  const std::string extension = ascii_lower(path.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return Format::json;
  if (extension == ".csv") return Format::csv;
  if (extension == ".tsv") return Format::tsv;

  const bool like_json = starts_like_json(file);
  if (extension == ".txt" || extension == ".md") {
    if (like_json) {
      reporter.warn(
          fmt::format("{} starts like JSON, but is read as plain text; to read its rows, "
                      "name it .jsonl",
                      file.name()));
    }
    return Format::plain;
  }
  reporter.warn(
      fmt::format("{} is read as {}, judging by its start; a name that ends in .jsonl, "
                  ".json, .csv or .txt sets the format",
                  file.name(), like_json ? "JSON rows" : "plain text"));
  return like_json ? Format::json : Format::plain;
}

}  // namespace

std::unique_ptr<SampleReader> open_dataset(const std::filesystem::path& path, Codec& codec,
                                           int64_t max_length, const Reporter& reporter,
                                           RowUse use) {
  if (max_length < 1) fail("the length of a sample must be at least 1 token, not {}", max_length);
  TextFile file(path);
  check_not_lfs_pointer(file.peek(), file.name());
  const Format format = find_format(path, file, reporter);
  if (format == Format::plain) {
    return std::make_unique<TextWindows>(std::move(file), codec.tokenizer(), max_length);
  }
  std::string name = file.name();
  auto rows = format == Format::json
                  ? read_json_rows(std::move(file))
                  : read_csv_rows(std::move(file), format == Format::tsv ? '\t' : ',');
  return std::make_unique<RowSamples>(std::move(rows), std::move(name), codec, max_length, use);
}

}  // namespace shardfit::text
