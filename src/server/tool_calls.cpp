#include "server/tool_calls.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/strings.h"
#include "shardfit/error.h"

namespace shardfit::server {
namespace {

constexpr std::string_view kOpen = "<tool_call>";
constexpr std::string_view kClose = "</tool_call>";
constexpr std::string_view kFunctionEnd = "</function>";
constexpr std::string_view kSpace = " \t\r\n";

/// Returns the end of the JSON object at the start of `text` by matching braces, or 0 if there is
/// no complete object.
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

/// Removes `<tag=name>content</tag>` from the start of `text`, and returns it.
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

/// Parses a parameter value. The model writes each value on its own lines, with unquoted strings
/// and Python's constants.
Json read_value(std::string_view value, bool is_text, bool is_nullable) {
  if (value.starts_with('\n')) value.remove_prefix(1);
  if (value.ends_with('\n')) value.remove_suffix(1);
  if (is_nullable && (value == "None" || value == "null")) return {};
  if (is_text) return std::string(value);
  if (value == "True" || value == "False") return value == "True";
  if (value == "None") return {};
  try {
    return Json::parse(value, "the value");
  } catch (const InputError&) {
    return std::string(value);
  }
}

/// Returns the member `key`, or an empty `T` if the member is absent or has another type.
template <typename T>
const T& member_of(const Json& schema, std::string_view key) {
  static const T none;
  const Json* member = schema.find(key);
  const T* value = member != nullptr ? member->get_if<T>() : nullptr;
  return value != nullptr ? *value : none;
}

/// Resolves a `$ref` within `root`, such as `#/$defs/Unit`. Returns null for any other reference.
const Json* referenced(const Json& root, std::string_view path) {
  if (!path.starts_with("#/")) return nullptr;
  const Json* found = &root;
  for (const std::string_view key : split(path.substr(2), '/')) {
    if (found != nullptr) found = found->find(key);
  }
  return found;
}

/// Returns `schema` and the schemas that it refers to or combines. References may form cycles.
std::vector<const Json*> alternatives_of(const Json& schema, const Json& root) {
  constexpr size_t kMaxAlternatives = 64;
  std::vector<const Json*> found = {&schema};
  const auto add = [&](const Json* other) {
    if (other != nullptr && found.size() < kMaxAlternatives &&
        std::ranges::count(found, other) == 0)
      found.push_back(other);
  };
  for (size_t next = 0; next < found.size();) {
    const Json& current = *found[next++];
    add(referenced(root, member_of<std::string>(current, "$ref")));
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      const Json::Array& list = member_of<Json::Array>(current, key);
      for (const Json& other : std::span(list).first(std::min(list.size(), kMaxAlternatives)))
        add(&other);
    }
  }
  return found;
}

bool has_type(const Json& schema, const Json& name) {
  const Json* type = schema.find("type");
  return type != nullptr &&
         (*type == name || std::ranges::count(member_of<Json::Array>(schema, "type"), name) > 0);
}

bool allows_text(const Json* schema) {
  const auto is_text = [](const Json& value) { return value.get_if<std::string>() != nullptr; };
  const Json::Array& values = member_of<Json::Array>(*schema, "enum");
  const Json* only = schema->find("const");
  return has_type(*schema, "string") || (only != nullptr && is_text(*only)) ||
         (!values.empty() && std::ranges::all_of(values, [&](const Json& value) {
           return is_text(value) || value.is_null();
         }));
}

bool allows_null(const Json* schema) {
  return has_type(*schema, "null") ||
         std::ranges::any_of(member_of<Json::Array>(*schema, "enum"), &Json::is_null);
}

}  // namespace

Tool read_tool(const JsonField& function) {
  Tool tool{function["name"].string()};
  if (!function["parameters"].given()) return tool;
  const Json& root = function["parameters"].json();
  for (const Json* schema : alternatives_of(root, root)) {
    for (const auto& [name, property] : member_of<Json::Object>(*schema, "properties")) {
      const std::vector<const Json*> alternatives = alternatives_of(property, root);
      if (std::ranges::any_of(alternatives, allows_text)) tool.text_parameters.push_back(name);
      if (std::ranges::any_of(alternatives, allows_null)) tool.nullable_parameters.push_back(name);
    }
  }
  return tool;
}

std::string ToolCallParser::push(std::string_view text) {
  if (tools_.empty()) return std::string(text);
  held_ += text;
  if (!has_text_ && skip(held_, kSpace).starts_with('{')) return "";
  size_t safe = std::min(held_.find(kOpen), held_.size());
  if (const size_t tag = held_.rfind('<');
      tag < safe && kOpen.starts_with(std::string_view(held_).substr(tag)))
    safe = tag;
  // White space before a call is not part of the content.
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

// Accepts a sequence of JSON calls only if every call is valid.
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
    const bool is_nullable = std::ranges::count(tool->nullable_parameters, parameter->name) > 0;
    arguments.set(parameter->name, read_value(parameter->content, is_text, is_nullable));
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
