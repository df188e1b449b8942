#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/unicode.h"

namespace shardfit::text::jinja {
namespace {

// A long double represents every int64_t and every double exactly.
long double exact(const Value& number) {
  return number.is<double>() ? number.as<double>() : static_cast<long double>(number.integer());
}

size_t hash(Sandbox& sandbox, const Value& key) {
  const DepthGuard guard = sandbox.descend();
  if (key.is_text()) {
    sandbox.charge_bytes(key.text().size());
    return std::hash<std::string_view>()(key.text());
  }
  if (key.is_number()) return std::hash<double>()(key.number());
  if (key.is<const Dict*>() || as_sequence(key, Sequence::list) != nullptr)
    fail("{} cannot be a key", key.type_description());
  size_t mixed = 0;
  if (const Sequence* tuple = as_sequence(key, Sequence::tuple)) {
    for (int64_t i = 0; i < tuple->items.size; ++i)
      mixed = mixed * 31 + hash(sandbox, tuple->items[i]);
  }
  return mixed;
}

int64_t common_prefix(Sandbox& sandbox, const Items& left, const Items& right) {
  int64_t size = 0;
  while (size < std::min(left.size, right.size) && equal(sandbox, left[size], right[size])) ++size;
  return size;
}

bool equal_dicts(Sandbox& sandbox, const Dict& left, const Dict& right) {
  if (left.size() != right.size()) return false;
  for (int64_t i = 0; i < left.size(); ++i) {
    const Value* other = right.find(left.keys()[i]);
    if (other == nullptr || !equal(sandbox, left.values()[i], *other)) return false;
  }
  return true;
}

Value checked_text(std::string_view text) {
  if (!is_utf8(text)) fail("the conversation holds text that is not UTF-8: {}", quote(text));
  return text;
}

}  // namespace

std::string_view Value::text() const {
  if (!is_text()) fail_expected("a string");
  return is<Markup>() ? as<Markup>().text : as<std::string_view>();
}

int64_t Value::integer() const {
  if (!is_integer()) fail_expected("an integer");
  return is<bool>() ? static_cast<int64_t>(as<bool>()) : as<int64_t>();
}

double Value::number() const {
  if (!is_number()) fail_expected("a number");
  return is<double>() ? as<double>() : static_cast<double>(integer());
}

const Dict& Value::dict() const {
  if (!is<const Dict*>()) fail_expected("a dict");
  return *as<const Dict*>();
}

bool Value::is_truthy() const {
  if (is_number()) return number() != 0;
  if (is_text()) return !text().empty();
  if (const auto* sequence = to<Sequence>()) {
    return sequence->items.size != 0 || sequence->kind == Sequence::generator;
  }
  if (is<const Dict*>()) return dict().size() != 0;
  return !is<Undefined>() && !is<None>();
}

bool Value::same_as(const Value& other) const {
  if (variant_.index() != other.variant_.index()) return false;
  if (is_number()) return exact(*this) == exact(other);
  if (is_text())
    return text().data() == other.text().data() && text().size() == other.text().size();
  return !is<Undefined>() && to<Sequence>() == other.to<Sequence>() &&
         to<const Dict>() == other.to<const Dict>() && to<Namespace>() == other.to<Namespace>() &&
         to<Object>() == other.to<Object>();
}

std::string Value::type_description() const {
  static constexpr std::array kSequences = {"a list",
                                            "a tuple",
                                            "a range",
                                            "a dict's keys",
                                            "a dict's values",
                                            "a dict's items",
                                            "a generator (add `|list`)"};
  static constexpr std::array kTypes = {
      "an undefined value", "none",     "a boolean", "an integer", "a float",
      "a string",           "a string", "",          "a dict",     "a namespace"};
  if (const auto* sequence = to<Sequence>()) return kSequences[sequence->kind];
  if (const auto* object = to<Object>()) return "the function " + quote(object->name());
  if (is<Undefined>() && !as<Undefined>().name.empty()) {
    return "the undefined " + quote(as<Undefined>().name);
  }
  return kTypes[variant_.index()];
}

void Value::fail_expected(std::string_view wanted) const {
  fail("expected {}, not {}", wanted, type_description());
}

size_t Dict::find_bucket(const Value& key) const {
  for (size_t bucket = hash(sandbox_, key);; ++bucket) {
    bucket &= table_.size() - 1;
    if (table_.empty() || table_[bucket] == kEmpty || equal(sandbox_, keys_[table_[bucket]], key)) {
      return bucket;
    }
  }
}

const Value* Dict::find(const Value& key) const {
  const size_t bucket = find_bucket(key);
  return table_.empty() || table_[bucket] == kEmpty ? nullptr : &values_[table_[bucket]];
}

void Dict::set(const Value& key, const Value& value) {
  if (keys_.size() * 2 >= table_.size()) {
    table_.assign(std::max<size_t>(8, table_.size() * 4), kEmpty);
    for (int32_t i = 0; i < size(); ++i) table_[find_bucket(keys_[i])] = i;
  }
  int32_t& index = table_[find_bucket(key)];
  if (index != kEmpty) {
    values_[index] = value;
    return;
  }
  index = static_cast<int32_t>(size());
  keys_.push_back(key);
  values_.push_back(value);
}

Items Dict::pairs() const {
  Values pairs(keys_.size(), &sandbox_);
  for (size_t i = 0; i < pairs.size(); ++i)
    pairs[i] = store_sequence(sandbox_, Sequence::tuple, {{keys_[i], values_[i]}, &sandbox_});
  return store_items(sandbox_, std::move(pairs));
}

const Value* Arguments::find(std::string_view name) const {
  for (const auto& [key, value] : keywords) {
    if (key == name) return &value;
  }
  return nullptr;
}

Items store_items(Sandbox& sandbox, Values&& values) {
  const auto* kept =
      new (sandbox.allocate(sizeof(Values), alignof(Values))) Values(std::move(values));
  return {kept->data(), std::ssize(*kept)};
}

Value make_sequence(Sandbox& sandbox, Sequence::Kind kind, const Items& items) {
  return sandbox.make<Sequence>(kind, items);
}

Value store_sequence(Sandbox& sandbox, Sequence::Kind kind, Values&& values) {
  return make_sequence(sandbox, kind, store_items(sandbox, std::move(values)));
}

Sequence* as_sequence(const Value& value, Sequence::Kind kind) {
  Sequence* sequence = value.to<Sequence>();
  return sequence != nullptr && sequence->kind == kind ? sequence : nullptr;
}

bool has_indices(const Value& value) {
  const Sequence* sequence = value.to<Sequence>();
  return sequence != nullptr && (sequence->is_list_or_tuple() || sequence->kind == Sequence::range);
}

Value from_json(Sandbox& sandbox, const Json& json) {
  const DepthGuard guard = sandbox.descend();
  if (const auto* boolean = json.get_if<bool>()) return *boolean;
  if (const auto* integer = json.get_if<int64_t>()) return *integer;
  if (const auto* number = json.get_if<double>()) return *number;
  if (const auto* text = json.get_if<std::string>()) return checked_text(*text);
  if (const auto* array = json.get_if<Json::Array>()) {
    Values items(&sandbox);
    items.reserve(array->size());
    for (const Json& item : *array) items.push_back(from_json(sandbox, item));
    return store_sequence(sandbox, Sequence::list, std::move(items));
  }
  if (const auto* members = json.get_if<Json::Object>()) {
    auto* dict = sandbox.make<Dict>(sandbox);
    for (const auto& [key, value] : *members)
      dict->set(checked_text(key), from_json(sandbox, value));
    return dict;
  }
  return None();
}

Items iterate(Sandbox& sandbox, const Value& value) {
  if (value.is<Undefined>()) return {};
  if (value.is<const Dict*>()) return value.dict().keys();
  if (auto* generator = as_sequence(value, Sequence::generator))
    return std::exchange(generator->items, {});
  if (const auto* sequence = value.to<Sequence>()) return sequence->items;
  if (!value.is_text()) value.fail_expected("a list, a dict or a string");
  std::string_view text = value.text();
  Values characters(count_characters(sandbox.charge_decoding(text)), &sandbox);
  for (Value& character : characters) character = take_character(text);
  return store_items(sandbox, std::move(characters));
}

bool equal(Sandbox& sandbox, const Value& left, const Value& right) {
  const DepthGuard guard = sandbox.descend();
  if (left.is_text() && right.is_text()) {
    if (left.text().size() != right.text().size()) return false;
    sandbox.charge_bytes(left.text().size());
    return left.text() == right.text();
  }
  if (left.is_number() && right.is_number()) return exact(left) == exact(right);
  if (left.same_as(right) || (left.is<Undefined>() && right.is<Undefined>())) return true;
  if (left.is<const Dict*>() && right.is<const Dict*>()) {
    return equal_dicts(sandbox, left.dict(), right.dict());
  }
  const Sequence* a = left.to<Sequence>();
  const Sequence* b = right.to<Sequence>();
  return a != nullptr && b != nullptr && a->kind == b->kind && a->kind != Sequence::generator &&
         a->kind != Sequence::dict_values && a->items.size == b->items.size &&
         common_prefix(sandbox, a->items, b->items) == a->items.size;
}

std::partial_ordering compare(Sandbox& sandbox, const Value& left, const Value& right) {
  const DepthGuard guard = sandbox.descend();
  if (left.is_number() && right.is_number()) return exact(left) <=> exact(right);
  if (left.is_text() && right.is_text()) {
    sandbox.charge_bytes(std::min(left.text().size(), right.text().size()));
    return left.text() <=> right.text();  // UTF-8 sorts as its code points do.
  }
  const Sequence* a = left.to<Sequence>();
  const Sequence* b = right.to<Sequence>();
  if (a == nullptr || b == nullptr || a->kind != b->kind || !a->is_list_or_tuple()) {
    fail("cannot compare {} with {}", left.type_description(), right.type_description());
  }
  const int64_t same = common_prefix(sandbox, a->items, b->items);
  if (same == a->items.size || same == b->items.size) return a->items.size <=> b->items.size;
  return compare(sandbox, a->items[same], b->items[same]);
}

}  // namespace shardfit::text::jinja
