// Implements JsonField of base/json.h.
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/python_json.h"
#include "base/strings.h"

namespace shardfit {

std::string JsonField::where() const {
  return fmt::format("{}: {}", file_, path_.empty() ? "the top level" : quote(path_));
}

void JsonField::reject(std::string_view problem) const {
  fail("{} {}", where(), problem);
}

void JsonField::reject_as_not(std::string_view what) const {
  if (!present()) reject(fmt::format("is missing; it must be {}", what));
  constexpr size_t kShown = 60;
  const std::string* constant = python_constant(*json_);
  const std::string found = constant != nullptr  ? excerpt(*constant, kShown)
                            : is<Json::Array>()  ? "a list"
                            : is<Json::Object>() ? "an object"
                                                 : excerpt(json_->dump(), kShown);
  reject(fmt::format("must be {}, not {}", what, found));
}

template <typename T>
const T& JsonField::expect(std::string_view what) const {
  if (!is<T>()) reject_as_not(what);
  return *json_->get_if<T>();
}

JsonField JsonField::operator[](std::string_view key) const {
  if (given() || path_.empty()) expect<Json::Object>("an object");
  return {given() ? json_->find(key) : nullptr, file_,
          path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

const Json& JsonField::json() const {
  if (!present()) reject("is missing");
  return *json_;
}

bool JsonField::boolean() const {
  return expect<bool>("true or false");
}

int64_t JsonField::integer(int64_t lowest, int64_t highest) const {
  const bool whole = is<int64_t>() || (is<double>() && std::trunc(number()) == number());
  if (!whole) reject_as_not("a whole number");
  if (is<int64_t>() || std::abs(number()) < 0x1p63) {
    const int64_t value = is<int64_t>() ? *json_->get_if<int64_t>() : std::llround(number());
    if (value >= lowest && value <= highest) return value;
  }
  reject(fmt::format("is {}, outside the limits of {} to {}", json_->dump(), lowest, highest));
}

double JsonField::number() const {
  if (is<int64_t>()) return static_cast<double>(*json_->get_if<int64_t>());
  return expect<double>("a number");
}

double JsonField::positive_number() const {
  if (number() <= 0) reject_as_not("above zero");
  return number();
}

const std::string& JsonField::string() const {
  return expect<std::string>("a string");
}

std::vector<JsonField> JsonField::items() const {
  std::vector<JsonField> fields;
  for (const Json& item : expect<Json::Array>("a list")) {
    fields.push_back({&item, file_, fmt::format("{}[{}]", path_, fields.size())});
  }
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  std::vector<std::pair<std::string, JsonField>> fields;
  for (const auto& [key, value] : expect<Json::Object>("an object")) {
    fields.emplace_back(key, JsonField(&value, file_, path_.empty() ? key : path_ + "." + key));
  }
  return fields;
}

}  // namespace shardfit
