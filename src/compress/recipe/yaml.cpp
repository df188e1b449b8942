#include "compress/recipe/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr int64_t kMaxNodes = 1'000'000;
constexpr const char* kTitleHint = "; remove a title or a ``` fence, or start its line with '#'";

void check_node_count(int64_t nodes, const std::string& where) {
  if (nodes <= kMaxNodes) return;
  fail("{} has more than the limit of {} nodes once its aliases are expanded", where, kMaxNodes);
}

// yaml-cpp needs 500 bytes and several microseconds per node, and cannot be stopped inside
// brackets. So the node count is estimated from punctuation before parsing.
int64_t estimate_node_count(std::string_view text) {
  int64_t in_flow = 0;
  int64_t in_blocks = 0;
  char previous = '\0';
  for (const char c : text) {
    if (c == ',' || c == '[' || c == '{') ++in_flow;
    if ((c == ' ' || c == '\n') && (previous == '-' || previous == ':' || previous == '?'))
      ++in_blocks;
    previous = c;
  }
  return std::max(in_flow, in_blocks);
}

Json plain_scalar(const std::string& text) {
  const std::string lower = ascii_lower(text);
  if (lower == "true" || lower == "false") return lower == "true";
  if (text == "None") return nullptr;
  if (const auto integer = parse_integer(text)) return *integer;
  double number = 0;
  const char* end = text.data() + text.size();
  const bool is_number = text.find_first_of("0123456789") != std::string::npos &&
                         std::from_chars(text.data(), end, number).ptr == end;
  return is_number ? Json(number) : Json(text);
}

class YamlConverter {
 public:
  explicit YamlConverter(const std::string& where) : where_(where) {}

  Json convert(const YAML::Node& node, int depth) {
    if (depth == limits::kJsonDepth && (node.IsMap() || node.IsSequence()))
      fail("{} is nested deeper than {}", where_, limits::kJsonDepth);
    check_node_count(++nodes_, where_);
    if (node.IsScalar()) {
      bytes_ += node.Scalar().size();
      if (bytes_ > limits::kConfigBytes)
        fail("{} is above the limit of 32 MiB once its aliases are expanded", where_);
      return node.Tag() == "?" ? plain_scalar(node.Scalar()) : Json(node.Scalar());
    }
    if (node.IsMap()) return convert_map(node, depth);
    if (!node.IsSequence()) return nullptr;
    // PyYAML dumps an enum value in this form.
    if (node.size() == 1 && node.Tag().find("python/object/apply") != std::string::npos) {
      return convert(node[0], depth + 1);
    }
    Json::Array items;
    for (const YAML::Node& item : node) items.push_back(convert(item, depth + 1));
    return items;
  }

 private:
  Json convert_map(const YAML::Node& node, int depth) {
    Json::Object members;
    std::set<std::string> keys;
    for (const auto& entry : node) {
      const std::string key = entry.first.Scalar();
      bytes_ += key.size();
      if (!keys.insert(key).second) {
        fail("{}, line {}: {} is given twice", where_, entry.first.Mark().line + 1, quote(key));
      }
      members.emplace_back(key, convert(entry.second, depth + 1));
    }
    return members;
  }

  const std::string& where_;
  int64_t nodes_ = 0;
  uint64_t bytes_ = 0;
};

/// At a stray comma, yaml-cpp yields empty documents forever without advancing. This handler
/// detects that.
class ProgressCheck final : public YAML::EventHandler {
 public:
  static void run(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    for (ProgressCheck check; parser.HandleNextDocument(check);) {
    }
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(Mark mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "no value can start with this character");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(Mark /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(Mark /*mark*/, Text /*tag*/, YAML::anchor_t /*anchor*/, Text /*value*/) override {}
  void OnSequenceStart(Mark /*mark*/, Text /*tag*/, YAML::anchor_t /*anchor*/,
                       Style /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark /*mark*/, Text /*tag*/, YAML::anchor_t /*anchor*/,
                  Style /*style*/) override {}
  void OnMapEnd() override {}

  int start_ = -1;
};

std::string reason_for(const YAML::Exception& error, std::string_view text) {
  // yaml-cpp says "bad file" when it reaches its own nesting limit.
  if (error.msg == "bad file")
    return fmt::format("it is nested deeper than {}", limits::kJsonDepth);
  // No-break spaces and tabs are invisible in editors, and yaml-cpp's errors do not mention them.
  std::string reason = printable(error.msg);
  if (text.find("\u00A0") != std::string_view::npos)
    reason += "; replace the file's no-break spaces (U+00A0) with plain ones";
  if (text.find("\n\t") != std::string_view::npos) reason += "; indent with spaces, not tabs";
  const std::string_view first_line = trim(text).substr(0, trim(text).find('\n'));
  if (first_line.find_first_of(":#{[") == std::string_view::npos && !first_line.starts_with('-'))
    reason += kTitleHint;
  return reason;
}

}  // namespace

Json parse_yaml(std::string_view text, const std::string& where) {
  if (!is_utf8(text)) fail("{} is not UTF-8; save it in that encoding", where);
  const std::string lines = with_line_feeds(without_byte_order_mark(text));
  check_node_count(estimate_node_count(lines), where);
  try {
    ProgressCheck::run(lines);
    std::vector<YAML::Node> documents = YAML::LoadAll(lines);
    while (documents.size() > 1 && documents.back().IsNull()) documents.pop_back();
    if (documents.size() > 1) {
      fail("{} holds {} YAML documents, and must hold one{}", where, documents.size(),
           documents.front().IsScalar() ? kTitleHint : "");
    }
    return documents.empty() ? Json() : YamlConverter(where).convert(documents.front(), 0);
  } catch (const YAML::Exception& error) {
    fail("{}, line {}: {}", where, error.mark.line + 1, reason_for(error, lines));
  }
}

}  // namespace shardfit
