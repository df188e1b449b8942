// Implements text/dataset.h: detects a file's format, and reads it as rows or as windows of text.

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
  RowSamples(std::unique_ptr<RowReader> rows, std::string name, PromptEncoder& prompt_encoder,
             size_t max_length, RowUse use, Reporter reporter)
      : rows_(std::move(rows)),
        name_(std::move(name)),
        prompt_encoder_(prompt_encoder),
        max_length_(max_length),
        use_(use),
        reporter_(std::move(reporter)) {}

  std::optional<Sample> next() override {
    if (ahead_.empty()) read_row();
    if (ahead_.empty()) return std::nullopt;
    Sample sample = std::move(ahead_.front());
    ahead_.pop_front();
    return sample;
  }

  void report_truncated_rows() const override {
    if (truncated_rows_ == 0) return;
    reporter_.warn(
        fmt::format("{} of {} rows are truncated to the --max-seq-length of {}, starting with {}",
                    truncated_rows_, rows_read_, max_length_, first_truncated_));
  }

 private:
  void read_row() {
    const std::optional<Row> row = rows_->next();
    if (!row && rows_read_ == 0) fail("{} has no rows; a data set needs at least one", name_);
    if (!row) return;
    ++rows_read_;
    std::vector<Sample> samples = prompt_encoder_.samples(*row, use_, max_length_);
    if (std::ranges::any_of(samples, &Sample::is_truncated) && truncated_rows_++ == 0)
      first_truncated_ = row->where;
    std::ranges::move(samples, std::back_inserter(ahead_));
  }

  std::unique_ptr<RowReader> rows_;
  std::string name_;
  PromptEncoder& prompt_encoder_;
  size_t max_length_;
  RowUse use_;
  Reporter reporter_;
  std::deque<Sample> ahead_;
  int64_t rows_read_ = 0;
  int64_t truncated_rows_ = 0;
  std::string first_truncated_;
};

class TextWindows final : public SampleReader {
 public:
  TextWindows(TextFile file, const Tokenizer& tokenizer, size_t length, Reporter reporter)
      : file_(std::move(file)),
        encoder_(tokenizer),
        start_(tokenizer.ids_before()),
        length_(length),
        reporter_(std::move(reporter)) {
    if (length_ <= start_.size())
      fail("a window of {} tokens has no room for text after the BOS", length_);
  }

  std::optional<Sample> next() override {
    while (ids_.size() < length_ && !ended_) encode_more();
    Sample window;
    if (std::ranges::mismatch(start_, ids_).in1 != start_.end())
      window.ids.assign(start_.begin(), start_.end());
    const size_t room = length_ - window.ids.size();
    if (ids_.size() < room && windows_ > 0) return std::nullopt;
    if (ids_.empty()) fail("{} has no text; a data set needs some", file_.name());
    const auto end = ids_.begin() + static_cast<ptrdiff_t>(std::min(ids_.size(), room));
    window.ids.insert(window.ids.end(), ids_.begin(), end);
    window.where = fmt::format("{} window {}", file_.name(), ++windows_);
    ids_.erase(ids_.begin(), end);
    return window;
  }

  void report_truncated_rows() const override {
    if (!ended_ || ids_.empty() || ids_.size() + start_.size() >= length_) return;
    reporter_.warn(fmt::format("the last {} tokens of {} fill no window of {}, and are left out",
                               ids_.size(), file_.name(), length_));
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
  std::span<const TokenId> start_;
  size_t length_;
  Reporter reporter_;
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

Format find_format(const fs::path& path, TextFile& file, RowUse use, const Reporter& reporter) {
  const std::string extension = ascii_lower(path.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return Format::json;
  if (extension == ".csv") return Format::csv;
  if (extension == ".tsv") return Format::tsv;

  const bool like_json = starts_like_json(file);
  if (extension == ".txt" || extension == ".md") {
    if (like_json && use == RowUse::train) {
      fail(
          "{} starts like JSON, and training on it as plain text would teach its syntax; name it "
          ".jsonl, or put the text into rows of 'text'",
          file.name());
    }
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

std::unique_ptr<SampleReader> open_dataset(const std::filesystem::path& path,
                                           PromptEncoder& prompt_encoder, int64_t max_length,
                                           const Reporter& reporter, RowUse use) {
  if (max_length < 1) fail("the length of a sample must be at least 1 token, not {}", max_length);
  TextFile file(path);
  check_not_lfs_pointer(file.peek(), file.name());
  const Format format = find_format(path, file, use, reporter);
  if (format == Format::plain) {
    return std::make_unique<TextWindows>(std::move(file), prompt_encoder.tokenizer(), max_length,
                                         use == RowUse::train ? reporter : Reporter());
  }
  std::string name = file.name();
  auto rows = format == Format::json
                  ? read_json_rows(std::move(file))
                  : read_csv_rows(std::move(file), format == Format::tsv ? '\t' : ',');
  return std::make_unique<RowSamples>(std::move(rows), std::move(name), prompt_encoder, max_length,
                                      use, reporter);
}

}  // namespace shardfit::text
