#include "base/json.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/overloaded.h"
#include "base/strings.h"

namespace shardfit {
namespace {

// As in Python, a duplicate key keeps its first position and its last value.
Json::Object without_duplicate_keys(Json::Object members) {
  std::unordered_map<std::string_view, size_t> places;
  Json::Object kept;
  kept.reserve(members.size());  // `places` holds views of the keys in `kept`.
  for (auto& member : members) {
    if (const auto place = places.find(member.first); place != places.end()) {
      kept[place->second].second = std::move(member.second);
    } else {
      kept.push_back(std::move(member));
      places.emplace(kept.back().first, kept.size() - 1);
    }
  }
  return kept;
}

class Builder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  Builder(std::string_view text, std::string_view where, int64_t max_values)
      : text_(text), where_(where), max_values_(max_values) {}
  Json take() { return std::move(root_); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override {
    return value > uint64_t{std::numeric_limits<int64_t>::max()} ? add(static_cast<double>(value))
                                                                 : add(value);
  }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Json::Object()); }
  bool start_array(size_t /*size*/) override { return open(Json::Array()); }
  bool key(std::string& name) override {
    std::get<Json::Object>(open_.back()).emplace_back(std::move(name), nullptr);
    return true;
  }
  bool end_object() override { return add(without_duplicate_keys(close<Json::Object>())); }
  bool end_array() override { return add(close<Json::Array>()); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);  // The library's error number.
    std::string shown = excerpt(reason, 240);
    // Single-line text is often one line of a file, and then `where` has the real line number.
    constexpr std::string_view kFirstLine = "line 1, ";
    if (const size_t at = shown.find(kFirstLine);
        at != std::string::npos && text_.find('\n') == std::string_view::npos) {
      shown.erase(at, kFirstLine.size());
    }
    fail("{} is not valid JSON: {}", where_, shown);
  }

 private:
  using Container = std::variant<Json::Array, Json::Object>;

  bool open(Container container) {
    if (open_.size() == limits::kJsonDepth) {
      fail("{} is nested deeper than the limit of {} levels", where_, limits::kJsonDepth);
    }
    open_.push_back(std::move(container));
    return true;
  }

  template <typename T>
  T close() {
    T container = std::get<T>(std::move(open_.back()));
    open_.pop_back();
    return container;
  }

  bool add(Json value) {
    if (++values_ > max_values_)
      fail("{} has more than the limit of {} values", where_, max_values_);
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* items = std::get_if<Json::Array>(&open_.back())) {
      items->push_back(std::move(value));
    } else {
      std::get<Json::Object>(open_.back()).back().second = std::move(value);
    }
    return true;
  }

  std::string_view text_;
  std::string_view where_;
  int64_t max_values_;
  int64_t values_ = 0;
  std::vector<Container> open_;
  Json root_;
};

nlohmann::ordered_json to_library(const Json& json) {
  using Library = nlohmann::ordered_json;
  return std::visit(Overloaded{[](const Json::Array& items) {
                                 Library array = Library::array();
                                 for (const Json& item : items) array.push_back(to_library(item));
                                 return array;
                               },
                               [](const Json::Object& members) {
                                 Library::object_t object;
                                 for (const auto& [key, value] : members) {
                                   // This skips the map's search for duplicates, since the keys are
                                   // distinct.
                                   object.emplace_back(key, to_library(value));
                                 }
                                 return Library(std::move(object));
                               },
                               [](const auto& scalar) { return Library(scalar); }},
                    json.value());
}

}  // namespace

Json Json::parse(std::string_view text, std::string_view where, int64_t max_values) {
  // The library takes a NUL for the end of the text, and would ignore what follows.
  if (text.find('\0') != std::string_view::npos) {
    fail("{} is not valid JSON: it holds NUL bytes; save it as UTF-8", where);
  }
  Builder builder(text, where, max_values);
  nlohmann::json::sax_parse(text, &builder);
  return builder.take();
}

Json Json::read(const std::filesystem::path& path, uint64_t limit) {
  return parse(read_file(path, limit), printable(path.string()));
}

std::string Json::dump(int indent) const {
  return to_library(*this).dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

const Json* Json::find(std::string_view key) const {
  if (const auto* members = get_if<Object>()) {
    for (const auto& [name, value] : *members) {
      if (name == key) return &value;
    }
  }
  return nullptr;
}

void Json::set(std::string_view key, Json value) {
  auto& members = std::get<Object>(value_);
  for (auto& member : members) {
    if (member.first != key) continue;
    member.second = std::move(value);
    return;
  }
  members.emplace_back(key, std::move(value));
}

bool Json::operator==(const Json& other) const {
  return value_ == other.value_;
}

}  // namespace shardfit
