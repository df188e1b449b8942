// Reads data set rows from CSV and TSV files, and detects their separator.

#include <csv.h>

#include <algorithm>
#include <map>
#include <new>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/data/formats.h"
#include "text/utf8.h"

namespace shardfit::text {
namespace {

struct Dialect {
  char separator = ',';
  bool padded = false;  // As in "id, text": spaces around a cell are not part of it.
};

struct Record {
  std::vector<std::string> cells;
  std::string where;
  bool complete = false;
};

bool is_filled(std::string_view cell) {
  return !trim(cell).empty();
}

class RecordReader {
 public:
  RecordReader(TextFile file, Dialect dialect) : file_(std::move(file)) {
    csv_init(&parser_, kStrict);
    csv_set_delim(&parser_, dialect.separator);
    csv_set_blk_size(&parser_, 64 * kKiB);
    // libcsv trims by default, but the spaces around a text are tokens too.
    if (!dialect.padded) csv_set_space_func(&parser_, [](unsigned char) { return 0; });
  }
  RecordReader(const RecordReader&) = delete;
  RecordReader& operator=(const RecordReader&) = delete;
  ~RecordReader() { csv_free(&parser_); }

  // Returns the next record that is not blank.
  std::optional<Record> next() {
    while (!file_.peek().empty()) {
      if (Record record = read(); std::ranges::any_of(record.cells, is_filled)) return record;
    }
    return std::nullopt;
  }

 private:
  static constexpr unsigned char kStrict = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;

  static void add_cell(void* bytes, size_t size, void* record) {
    static_cast<Record*>(record)->cells.emplace_back(static_cast<const char*>(bytes), size);
  }
  static void end_record(int /*line_end*/, void* record) {
    static_cast<Record*>(record)->complete = true;
  }

  // A quote within a cell that did not start with one is text, as in `5" long`. libcsv allows that
  // only where it also allows the stray quotes that merge records, so it is lenient for one byte.
  void feed(std::string_view text, Record& record) {
    for (;;) {
      text.remove_prefix(
          csv_parse(&parser_, text.data(), text.size(), add_cell, end_record, &record));
      if (text.empty()) return;
      if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
      if (parser_.quoted != 0 ||
          !is_filled({reinterpret_cast<const char*>(parser_.entry_buf), parser_.entry_pos})) {
        fail(
            "{} has a stray quote; put the whole cell in quotes, with no space outside them, and "
            "double each quote inside it",
            record.where);
      }
      csv_set_opts(&parser_, CSV_REPALL_NL);
      csv_parse(&parser_, text.data(), 1, add_cell, end_record, &record);
      csv_set_opts(&parser_, kStrict);
      text.remove_prefix(1);
    }
  }

  // libcsv gets a line at a time, so it never runs into the next record.
  Record read() {
    constexpr size_t kMaxColumns = 16384;
    Record record{.where = file_.where()};
    bool in_quotes = false;
    for (uint64_t bytes = 0; !record.complete;) {
      // A newline that did not end the record is inside quotes, and so is all text up to the next
      // quote.
      const std::string_view part = file_.take_line_part(in_quotes ? file_.peek().find('"') : 0);
      in_quotes = part.ends_with('\n');
      if (part.empty()) {
        if (csv_fini(&parser_, add_cell, end_record, &record) == 0) break;
        fail("{} opens a quote that is never closed", record.where);
      }
      feed(part, record);
      bytes += part.size();
      check_row_size(bytes - (record.complete ? 1 : 0), record.where);
      if (record.cells.size() > kMaxColumns) {
        fail("{} has more than the limit of {} columns", record.where, kMaxColumns);
      }
    }
    return record;
  }

  TextFile file_;
  csv_parser parser_{};
};

std::string column_key(std::string_view title) {
  return ascii_lower(trim(title));
}

bool is_content(std::string_view key) {
  return std::ranges::count(kContentKeys, key) > 0;
}

bool names_content(const Record& record) {
  return std::ranges::any_of(record.cells, is_content, column_key);
}

bool holds_json(std::string_view key) {
  return key == "messages" || key == "input_ids" || key == "attention_mask" || key == "tools" ||
         key == "chat_template_kwargs" || is_token_column(key);
}

// A record that fills none of these columns is not a row. It may be a line of totals.
bool makes_row(std::string_view key) {
  return is_content(key) || holds_json(key) || key == "completion" || key == "response";
}

bool has_padding(std::string_view header, char separator) {
  const std::vector<std::string_view> parts = split(header, '"');
  for (size_t unquoted = 0; unquoted < parts.size(); unquoted += 2) {
    if (contains(parts[unquoted], std::string{separator, ' '})) return true;
  }
  return false;
}

// Excel reads a first line such as `sep=;` as the name of the separator.
std::optional<char> take_separator_line(TextFile& file) {
  constexpr std::string_view kKey = "sep=";
  const std::string_view start = file.peek(kKiB);
  std::string line = ascii_lower(start.substr(0, start.find('\n')));
  std::erase(line, '"');
  if (!line.starts_with(kKey) || line.size() == kKey.size()) return std::nullopt;
  const char separator = line[kKey.size()];
  if (line.find_first_not_of(separator, kKey.size()) != std::string::npos) return std::nullopt;
  file.take_line_part();
  return separator;
}

// Finds the separator that makes a content key a column name of its own.
Dialect find_dialect(std::string_view start, char fallback) {
  for (const std::string_view line : split(start, '\n')) {
    std::string titles(line);
    std::erase(titles, '"');
    for (const char separator : {fallback, ',', ';', '\t', '|'}) {
      const std::vector<std::string_view> parts = split(titles, separator);
      if (parts.size() > 1 && std::ranges::any_of(parts, is_content, column_key)) {
        return {separator, has_padding(line, separator)};
      }
    }
    if (is_content(column_key(titles))) break;
  }
  return {fallback};
}

// A `labels` column more often holds class labels than token labels. `before` holds the keys that
// sort before "labels".
bool is_token_labels(std::string_view cell, const Json::Object& before) {
  return trim(cell).starts_with('[') && std::ranges::any_of(before, [](const auto& member) {
           return member.first == "input_ids";
         });
}

class CsvRows final : public RowReader {
 public:
  CsvRows(TextFile file, Dialect dialect)
      : records_(std::move(file), dialect), may_lack_quoting_(dialect.separator == '\t') {
    if (std::optional<Record> header = records_.next()) read_header(std::move(*header));
  }

  std::optional<Row> next() override {
    while (std::optional<Record> record = records_.next()) {
      if (repeats_header(*record)) continue;
      if (std::exchange(header_may_be_title_, false) && names_content(*record)) {
        fail("{} looks like the header; remove the title above it", record->where);
      }
      if (may_lack_quoting_) check_quoting(*record);
      Json::Object members = members_of(*record);
      if (std::ranges::any_of(members, makes_row, &Json::Object::value_type::first))
        return parse_row(std::move(members), std::move(record->where));
    }
    return std::nullopt;
  }

 private:
  // Files joined with `cat` repeat the header. A single cell without a byte-order mark may be data.
  bool repeats_header(const Record& record) const {
    return (header_.size() > 1 || record.cells != header_) &&
           std::ranges::equal(record.cells, header_, {}, without_byte_order_mark);
  }

  // Many TSV files have no quoting, so a cell may start with a literal quote. A multi-line cell is
  // ambiguous if each of its lines is also a whole record, until a record proves that the file uses
  // quoting.
  void check_quoting(const Record& record) {
    const auto spans_lines = [](const std::string& cell) { return contains(cell, "\n"); };
    const auto spanning = std::ranges::find_if(record.cells, spans_lines);
    if (spanning == record.cells.end()) return;
    const std::string text = join(record.cells, "\t");
    const auto is_record = [&](std::string_view line) {
      return line.empty() || std::ranges::count(line, '\t') + 1 == std::ssize(header_);
    };
    may_lack_quoting_ = spanning->find('"') == std::string::npos &&
                        std::ranges::all_of(split(text, '\n'), is_record);
    if (!may_lack_quoting_) return;
    fail(
        "{} has a cell that starts with a quote, so the next lines may be part of it or rows of "
        "their own; save the file as CSV or JSON Lines, which leave no doubt",
        record.where);
  }

  Json::Object members_of(Record& record) const {
    if (record.cells.size() != header_.size()) {
      fail(
          "{} has {} cells, but the header has {}; give every row one cell a column, and put "
          "quotes around a cell that holds a separator or a line break",
          record.where, record.cells.size(), header_.size());
    }
    Json::Object members;
    for (const auto& [key, column] : columns_) {
      std::string& cell = record.cells[column];
      if (cell.empty()) continue;  // CSV's way to write null.
      if (key == "labels" && !is_token_labels(cell, members)) continue;
      members.emplace_back(key, holds_json(key)
                                    ? Json::parse(cell, fmt::format("{}: '{}'", record.where, key))
                                    : Json(std::move(cell)));
    }
    return members;
  }

  void read_header(Record header) {
    for (size_t column = 0; column < header.cells.size(); ++column) {
      const std::string key = column_key(header.cells[column]);
      if (!is_row_key(key)) continue;
      if (!columns_.emplace(key, column).second && makes_row(key) && key != "labels") {
        fail("{} has two columns named '{}'; rename or remove one", header.where, key);
      }
    }
    if (!names_content(header)) {
      const std::string cells = join(header.cells, ", ");
      fail("{} must be a header with a column named {}, not {}; name the column, and remove any {}",
           header.where, kContentKeysInWords, quote(cells),
           cells.find("\u00A0") == std::string::npos
               ? "title or comment above the header"
               : "title above it and no-break space (U+00A0)");
    }
    header_ = std::move(header.cells);
    header_may_be_title_ = std::none_of(header_.begin() + 1, header_.end(), is_filled);
  }

  RecordReader records_;
  bool may_lack_quoting_;
  std::vector<std::string> header_;
  bool header_may_be_title_ = false;
  std::map<std::string, size_t> columns_;
};

}  // namespace

std::unique_ptr<RowReader> read_csv_rows(TextFile file, char default_separator) {
  const char fallback = take_separator_line(file).value_or(default_separator);
  const Dialect dialect = find_dialect(file.peek(64 * kKiB), fallback);
  return std::make_unique<CsvRows>(std::move(file), dialect);
}

}  // namespace shardfit::text
