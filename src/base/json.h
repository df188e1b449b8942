// A JSON value type, and a typed accessor whose errors name the file and the field.
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardfit {

/// A JSON value whose objects keep their key order. Only base/json.cpp includes nlohmann/json,
/// which parses and prints the value. That library's header adds seconds to every compilation, and
/// its ordered objects take quadratic time to build.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;
  using Value = std::variant<std::nullptr_t, bool, int64_t, double, std::string, Array, Object>;

  // NOLINTBEGIN(google-explicit-constructor): literals should read as JSON does.
  Json() = default;
  Json(std::nullptr_t) {}
  Json(bool value) : value_(value) {}
  template <std::integral Integer>
  Json(Integer value) : value_(static_cast<int64_t>(value)) {}
  Json(double value) : value_(value) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}
  // NOLINTEND(google-explicit-constructor)

  template <typename Items>
  static Json array_of(const Items& items) {
    return Array(items.begin(), items.end());
  }

  template <typename T>
  static Json or_null(const std::optional<T>& value) {
    return value ? Json(*value) : Json();
  }

  /// Parses `text`, which errors refer to as `where`. A byte-order mark is skipped. A duplicate key
  /// takes its last value. An integer that does not fit int64 becomes a double.
  static Json parse(std::string_view text, std::string_view where, int64_t max_values = INT64_MAX);
  static Json read(const std::filesystem::path& path, uint64_t limit);

  /// Serializes on one line, unless `indent` is given. NaN and infinity print as null.
  std::string dump(int indent = -1) const;

  const Value& value() const { return value_; }
  bool is_null() const { return value_.index() == 0; }
  /// Returns a pointer to the value if it is a `T`, and null otherwise.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&value_);
  }
  /// Returns the member `key`, or null if the member is absent or this is not an object.
  const Json* find(std::string_view key) const;
  /// Replaces or appends a member of an object.
  void set(std::string_view key, Json value);

  bool operator==(const Json& other) const;

 private:
  Value value_;
};

/// Refers to a value inside a JSON document, which must outlive the field. Reading the wrong type
/// throws an InputError that names the file and the JSON path. A missing member is treated as null.
class JsonField {
 public:
  JsonField(const Json& root, std::string file) : JsonField(&root, std::move(file), "") {}

  JsonField operator[](std::string_view key) const;
  /// Whether the field exists and is not null.
  bool given() const { return json_ != nullptr && !json_->is_null(); }
  /// Whether the field exists, even if it is null.
  bool present() const { return json_ != nullptr; }
  template <typename T>
  bool is() const {
    return json_ != nullptr && json_->get_if<T>() != nullptr;
  }
  const Json& json() const;

  bool boolean() const;
  /// Also accepts a whole floating-point number, such as 4096.0.
  int64_t integer(int64_t lowest, int64_t highest) const;
  double number() const;
  double positive_number() const;
  const std::string& string() const;
  std::vector<JsonField> items() const;
  std::vector<std::pair<std::string, JsonField>> members() const;

  bool boolean_or(bool fallback) const { return given() ? boolean() : fallback; }
  int64_t integer_or(int64_t fallback, int64_t lowest, int64_t highest) const {
    return given() ? integer(lowest, highest) : fallback;
  }
  double number_or(double fallback) const { return given() ? number() : fallback; }
  std::string string_or(const std::string& fallback) const { return given() ? string() : fallback; }

  /// Returns "FILE: PATH", for error messages.
  std::string where() const;
  /// Throws an InputError with the message "FILE: PATH `problem`".
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  JsonField(const Json* json, std::string file, std::string path)
      : json_(json), file_(std::move(file)), path_(std::move(path)) {}
  template <typename T>
  const T& expect(std::string_view what) const;
  [[noreturn]] void reject_as_not(std::string_view what) const;

  const Json* json_;
  std::string file_;
  std::string path_;
};

}  // namespace shardfit
