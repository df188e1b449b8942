#pragma once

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
  std::vector<std::string> text_parameters;      ///< Those that its schema allows to be strings.
  std::vector<std::string> nullable_parameters;  ///< Those that it allows to be null.
};

/// Reads the `function` of a tool. It follows `$ref`, `anyOf`, `oneOf`, `allOf`, `enum` and
/// `const`.
Tool read_tool(const JsonField& function);

/// Parts an answer, as it comes, into text and calls of the tools: JSON or `<function=...>` in
/// `<tool_call>` tags, as Qwen writes them, or nothing but JSON objects, as Llama does. What is no
/// sound call stays text.
class ToolCallParser {
 public:
  explicit ToolCallParser(std::vector<Tool> tools) : tools_(std::move(tools)) {}

  /// The text that is now known to be no part of a call.
  std::string push(std::string_view text);
  /// The rest of the text. The calls are complete after it.
  std::string finish();
  const std::vector<ToolCall>& calls() const { return calls_; }

 private:
  bool take_calls(std::string_view objects);
  bool take_function(std::string_view element);
  std::string take_tagged(std::string_view text);

  std::vector<Tool> tools_;
  std::string held_;
  bool has_text_ = false;
  std::vector<ToolCall> calls_;
};

}  // namespace shardfit::server
