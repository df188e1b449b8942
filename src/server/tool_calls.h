// Extracts tool calls from generated text.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace shardfit::server {

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object.
};

struct Tool {
  std::string name;
  std::vector<std::string> text_parameters;  ///< Parameters that the schema allows to be strings.
  std::vector<std::string> nullable_parameters;  ///< Parameters that the schema allows to be null.
};

/// Reads a tool's `function` object. Parameter types are resolved through `$ref`, `anyOf`, `oneOf`,
/// `allOf`, `enum` and `const`.
Tool read_tool(const JsonField& function);

/// Incrementally splits generated text into content and tool calls. Qwen writes a call as JSON or
/// as `<function=...>` inside `<tool_call>` tags. Llama writes an answer that consists only of JSON
/// objects. Anything that is not a valid call remains content.
class ToolCallParser {
 public:
  /// `tools` must outlive the parser.
  explicit ToolCallParser(std::span<const Tool> tools) : tools_(tools) {}

  /// Adds generated text. Returns any text that has been found not to belong to a call.
  std::string push(std::string_view text);
  /// Returns the remaining content. Afterwards, `calls()` is complete.
  std::string finish();
  const std::vector<ToolCall>& calls() const { return calls_; }

 private:
  bool take_calls(std::string_view objects);
  bool take_function(std::string_view element);
  std::string take_tagged(std::string_view text);

  std::span<const Tool> tools_;
  std::string held_;
  bool has_text_ = false;
  std::vector<ToolCall> calls_;
};

}  // namespace shardfit::server
