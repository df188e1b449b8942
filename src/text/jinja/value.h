// The Python values that templates work with: scalars, strings, sequences, dicts and callables.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/json.h"
#include "text/jinja/sandbox.h"

namespace shardfit::text::jinja {

struct Sequence;
class Dict;
struct Namespace;
class Object;

struct Undefined {
  std::string_view name;  ///< The name that was looked up.
};
struct None {};
/// The result of the `safe` filter. Plain strings that are added to it get HTML-escaped.
struct Markup {
  std::string_view text;
};

/// A Python value. It owns nothing: it points into the sandbox, the template or the conversation.
class Value {
  using Variant = std::variant<Undefined, None, bool, int64_t, double, std::string_view, Markup,
                               Sequence*, const Dict*, Namespace*, Object*>;

 public:
  Value() = default;
  template <typename T, typename = std::enable_if_t<std::is_constructible_v<Variant, T>>>
  Value(T value) : variant_(value) {}  // NOLINT(google-explicit-constructor)
  Value(std::string) = delete;         // NOLINT(google-explicit-constructor): it would dangle.

  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(variant_);
  }
  template <typename T>
  T as() const {
    return std::get<T>(variant_);
  }
  /// Returns the pointer if the value is a `T*`, and null otherwise.
  template <typename T>
  T* to() const {
    return is<T*>() ? as<T*>() : nullptr;
  }

  bool is_text() const { return is<std::string_view>() || is<Markup>(); }
  /// As in Python, booleans are integers.
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }

  // These accessors throw an InputError if the value has another type.
  std::string_view text() const;
  int64_t integer() const;
  double number() const;
  const Dict& dict() const;

  /// Wraps `text` as `Markup` if this value is `Markup`, and as a plain string otherwise.
  Value with_text(std::string_view text) const { return is<Markup>() ? Value(Markup{text}) : text; }
  bool is_truthy() const;
  /// Python's `is`, for values other than numbers and strings.
  bool same_as(const Value& other) const;
  /// Describes the value for error messages, such as "a string" or "the undefined 'x'".
  std::string type_description() const;
  [[noreturn]] void fail_expected(std::string_view wanted) const;

 private:
  Variant variant_;
};

using Values = std::pmr::vector<Value>;

/// A strided view of `array`. If `array` is null, the items are the indices themselves, like
/// Python's `range`. Slices and ranges are therefore created in constant time.
struct Items {
  const Value* array = nullptr;
  int64_t size = 0;
  // These are unsigned because the distance between the ends of a range may overflow int64_t.
  uint64_t first = 0;
  uint64_t stride = 1;

  Value operator[](int64_t index) const {
    const auto position = static_cast<int64_t>(first + index * stride);
    return array != nullptr ? array[position] : position;
  }
  Items slice(int64_t start, int64_t count, int64_t step = 1) const {
    return {array, count, first + start * stride, stride * step};
  }
  Items reversed() const { return slice(size - 1, size, -1); }
};

struct Sequence {
  /// Filters such as `select` return a generator. A generator is always truthy, has no length, and
  /// is empty after one iteration.
  enum Kind { list, tuple, range, dict_keys, dict_values, dict_items, generator };

  Kind kind;
  Items items;

  bool is_list_or_tuple() const { return kind == list || kind == tuple; }
};

/// A hash map that keeps its keys in insertion order, like Python's dict.
class Dict {
 public:
  explicit Dict(Sandbox& sandbox)
      : sandbox_(sandbox), keys_(&sandbox), values_(&sandbox), table_(&sandbox) {}

  const Value* find(const Value& key) const;
  void set(const Value& key, const Value& value);
  int64_t size() const { return std::ssize(keys_); }
  Items keys() const { return {keys_.data(), size()}; }
  Items values() const { return {values_.data(), size()}; }
  /// Returns (key, value) tuples, like `dict.items()`.
  Items pairs() const;

 private:
  static constexpr int32_t kEmpty = -1;
  size_t find_bucket(const Value& key) const;

  Sandbox& sandbox_;
  Values keys_;
  Values values_;
  std::pmr::vector<int32_t> table_;  ///< Open-addressing table of indices into `keys_`.
};

/// The result of `namespace()`. It is the only value that a template can assign to.
struct Namespace {
  Dict attributes;
};

struct Arguments {
  explicit Arguments(Sandbox& sandbox) : positional(&sandbox), keywords(&sandbox) {}
  const Value* find(std::string_view name) const;

  Values positional;
  std::pmr::vector<std::pair<std::string_view, Value>> keywords;
};

/// A callable value: a builtin, a macro or the `loop` variable.
class Object {
 public:
  virtual std::string_view name() const = 0;
  virtual Value call(const Arguments& arguments) = 0;
  virtual Value attribute(std::string_view name) { return Undefined{name}; }

 protected:
  ~Object() = default;
};

Items store_items(Sandbox& sandbox, Values&& values);
Value make_sequence(Sandbox& sandbox, Sequence::Kind kind, const Items& items);
Value store_sequence(Sandbox& sandbox, Sequence::Kind kind, Values&& values);
/// Returns null unless the value is a sequence of this kind.
Sequence* as_sequence(const Value& value, Sequence::Kind kind);
/// Whether the value is a list, a tuple or a range.
bool has_indices(const Value& value);
/// The result's strings point into `json`, which must outlive it.
Value from_json(Sandbox& sandbox, const Json& json);

/// Returns the items that a `for` loop visits. This exhausts a generator.
Items iterate(Sandbox& sandbox, const Value& value);
bool equal(Sandbox& sandbox, const Value& left, const Value& right);
std::partial_ordering compare(Sandbox& sandbox, const Value& left, const Value& right);

}  // namespace shardfit::text::jinja
