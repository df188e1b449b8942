#include "server/tool_calls.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/json.h"
#include "base/strings.h"
#include "shardfit/error.h"

namespace shardfit::server {
namespace {

constexpr std::string_view kOpen = "<tool_call>";
constexpr std::string_view kClose = "</tool_call>";
constexpr std::string_view kFunctionEnd = "</function>";
constexpr std::string_view kSpace = " \t\r\n";

/// Where the object at the start of the text ends, by its braces, or 0 if it does not.
size_t object_end(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size() && text.front() == '{'; ++at) {
    if (in_string && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (!in_string && (text[at] == '{' || text[at] == '}')) {
      depth += text[at] == '{' ? 1 : -1;
      if (depth == 0) return at + 1;
    }
  }
  return 0;
}

std::string_view skip(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

ToolCall read_call(std::string_view object) {
  const Json call = Json::parse(object, "the call");
  const JsonField root(call, "the call");
  const JsonField given = root[root["arguments"].present() ? "arguments" : "parameters"];
  const Json arguments = !given.given()            ? Json::Object()
                         : given.is<std::string>() ? Json::parse(given.string(), "the arguments")
                                                   : given.json();
  if (arguments.get_if<Json::Object>() == nullptr) given.reject("must be an object");
  return {root["name"].string(), arguments.dump()};
}

struct Element {
  std::string name;
  std::string_view content;
};

/// Takes `<tag=name>content</tag>` off the start of the text.
std::optional<Element> take_element(std::string_view& text, const std::string& tag) {
  const std::string open = "<" + tag + "=";
  const std::string close = "</" + tag + ">";
  const size_t name_end = text.find('>');
  const size_t end = text.find(close, name_end);
  if (!text.starts_with(open) || end == std::string_view::npos) return std::nullopt;
  Element element{std::string(text.substr(open.size(), name_end - open.size())),
                  text.substr(name_end + 1, end - name_end - 1)};
  text = skip(text.substr(end + close.size()), kSpace);
  return element;
}

/// Values stand on lines of their own, with strings bare and constants as Python spells them.
Json read_value(std::string_view value, bool is_text) {
  if (value.starts_with('\n')) value.remove_prefix(1);
  if (value.ends_with('\n')) value.remove_suffix(1);
  if (is_text) return std::string(value);
  if (value == "True" || value == "False") return value == "True";
  if (value == "None") return {};
  try {
    return Json::parse(value, "the value");
  } catch (const InputError&) {
    return std::string(value);
  }
}

}  // namespace

std::string ToolCallParser::push(std::string_view text) {
  if (tools_.empty()) return std::string(text);
  held_ += text;
  if (!has_text_ && skip(held_, kSpace).starts_with('{')) return "";
  size_t safe = std::min(held_.find(kOpen), held_.size());
  if (const size_t tag = held_.rfind('<');
      tag < safe && kOpen.starts_with(std::string_view(held_).substr(tag)))
    safe = tag;
  // Space before a call is no part of the text.
  safe = std::string_view(held_).substr(0, safe).find_last_not_of(kSpace) + 1;
  has_text_ |= safe > 0;
  std::string released = held_.substr(0, safe);
  held_.erase(0, safe);
  return released;
}

std::string ToolCallParser::finish() {
  const std::string rest = std::exchange(held_, "");
  if (!has_text_ && take_calls(rest)) return "";
  const std::string text = take_tagged(rest);
  return calls_.empty() ? rest : text;
}

// All of them, or none.
bool ToolCallParser::take_calls(std::string_view objects) {
  std::vector<ToolCall> found;
  try {
    for (objects = skip(objects, kSpace); !objects.empty(); objects = skip(objects, ";, \t\r\n")) {
      const size_t end = object_end(objects);
      found.push_back(read_call(objects.substr(0, end)));
      if (std::ranges::count(tools_, found.back().name, &Tool::name) == 0) return false;
      objects.remove_prefix(end);
    }
  } catch (const InputError&) {
    return false;
  }
  calls_.insert(calls_.end(), found.begin(), found.end());
  return !found.empty();
}

bool ToolCallParser::take_function(std::string_view element) {
  const std::optional<Element> function = take_element(element, "function");
  if (!function) return false;
  const auto tool = std::ranges::find(tools_, function->name, &Tool::name);
  if (tool == tools_.end()) return false;
  Json arguments = Json::Object();
  for (std::string_view rest = skip(function->content, kSpace); !rest.empty();) {
    const std::optional<Element> parameter = take_element(rest, "parameter");
    if (!parameter) return false;
    const bool is_text = std::ranges::count(tool->text_parameters, parameter->name) > 0;
    arguments.set(parameter->name, read_value(parameter->content, is_text));
  }
  calls_.push_back({function->name, arguments.dump()});
  return true;
}

std::string ToolCallParser::take_tagged(std::string_view text) {
  std::string kept;
  for (size_t at = 0; (at = text.find(kOpen)) != std::string_view::npos;) {
    const std::string_view inside = skip(text.substr(at + kOpen.size()), kSpace);
    const size_t last_tag = inside.starts_with('<') ? inside.find(kFunctionEnd) : std::string::npos;
    const bool is_function = last_tag != std::string::npos;
    const size_t end = is_function ? last_tag + kFunctionEnd.size() : object_end(inside);
    const std::string_view call = inside.substr(0, end);
    const std::string_view after = skip(inside.substr(end), kSpace);
    // A model may end its turn without the closing tag.
    if ((after.empty() || after.starts_with(kClose)) &&
        (is_function ? take_function(call) : take_calls(call))) {
      kept += text.substr(0, text.substr(0, at).find_last_not_of(kSpace) + 1);
      text = after.substr(std::min(after.size(), kClose.size()));
    } else {
      kept += text.substr(0, at + kOpen.size());
      text.remove_prefix(at + kOpen.size());
    }
  }
  return kept.append(trim(text).empty() ? "" : text);
}

}  // namespace shardfit::server
