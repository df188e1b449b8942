// Reads data set rows from JSON Lines or from a JSON array, one row at a time.

#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/data/formats.h"

namespace shardfit::text {
namespace {

class JsonLines final : public RowReader {
 public:
  explicit JsonLines(TextFile file) : file_(std::move(file)) {}

  std::optional<Row> next() override {
    while (file_.skip_space() != '\0') {
      const std::string where = file_.where();
      const std::string line = read_line(where);
      // Files joined with `cat` may have a byte-order mark before the first line of each file.
      const std::string_view object = trim(without_byte_order_mark(line));
      if (object.empty()) continue;
      if (!object.starts_with('{') || !object.ends_with('}')) {
        fail("{} is not a row: JSON Lines has one whole object on each line, and this is {}", where,
             quote(object));
      }
      return parse_row(Json::parse(object, where), where);
    }
    return std::nullopt;
  }

 private:
  std::string read_line(const std::string& where) {
    std::string line;
    for (std::string_view part;
         !line.ends_with('\n') && !(part = file_.take_line_part()).empty();) {
      check_row_size(line.size() + part.size() - (part.ends_with('\n') ? 1 : 0), where);
      line += part;
    }
    return line;
  }

  TextFile file_;
};

// Finds the end of a JSON object in text that arrives in parts. The parser checks the syntax.
class ObjectScanner {
 public:
  bool closed() const { return closed_; }

  // Returns how many bytes of `text` belong to the object.
  size_t scan(std::string_view text) {
    size_t length = 0;
    while (length < text.size() && !closed_) step(text[length++]);
    return length;
  }

 private:
  void step(char c) {
    if (std::exchange(escaped_, false)) return;
    if (c == '"') {
      in_string_ = !in_string_;
    } else if (in_string_) {
      escaped_ = c == '\\';
      closed_ = c == '\n';  // A quote is missing: stop here, not at the end of the file.
    } else if (c == '{') {
      ++depth_;
    } else if (c == '}') {
      closed_ = --depth_ == 0;
    }
  }

  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool closed_ = false;
};

class JsonArray final : public RowReader {
 public:
  explicit JsonArray(TextFile file) : file_(std::move(file)) { expect('[', "'['"); }

  std::optional<Row> next() override {
    if (ended_) return std::nullopt;
    if (file_.skip_space() == ']') {
      file_.take(1);
      expect('\0', "nothing after the array's ']'");
      ended_ = true;
      return std::nullopt;
    }
    if (rows_ > 0) expect(',', "',' or ']' after a row");
    if (file_.skip_space() != '{') reject("a row, which is an object in braces");

    const std::string where = fmt::format("{} (row {})", file_.where(), ++rows_);
    std::string object;
    ObjectScanner scanner;
    while (!scanner.closed() && !file_.peek().empty()) {
      const std::string_view part = file_.take(scanner.scan(file_.peek()));
      check_row_size(object.size() + part.size(), where);
      object += part;
    }
    return parse_row(Json::parse(object, where), where);
  }

 private:
  void expect(char wanted, std::string_view in_words) {
    if (file_.skip_space() != wanted) reject(in_words);
    file_.take(1);
  }

  [[noreturn]] void reject(std::string_view expected) {
    const std::string_view ahead = file_.peek();
    fail("{}: the JSON array needs {}, but {}", file_.where(), expected,
         ahead.empty() ? "the file ends" : "has " + quote(ahead.substr(0, ahead.find('\n'))));
  }

  TextFile file_;
  int64_t rows_ = 0;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<RowReader> open_json_lines(const std::filesystem::path& path) {
  return std::make_unique<JsonLines>(TextFile(path));
}

std::unique_ptr<RowReader> read_json_rows(TextFile file) {
  if (file.skip_space() == '[') return std::make_unique<JsonArray>(std::move(file));
  return std::make_unique<JsonLines>(std::move(file));
}

}  // namespace shardfit::text
