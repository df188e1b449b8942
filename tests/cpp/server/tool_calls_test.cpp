// Tests the extraction of tool calls from streamed text, and the memory that tools take.
#include "server/tool_calls.h"

#include <gmock/gmock.h>

#include "server/response_stream.h"

namespace shardfit::server {
namespace {

/// Feeds `response` in pieces of every size. `expected` is the content, then "|" and each call.
void expect_parsed(std::string_view response, std::string_view expected) {
  const std::vector<Tool> tools = {{"add"}, {"look", {"for"}}};
  for (size_t piece = 1; piece <= response.size(); ++piece) {
    ToolCallParser parser(tools);
    std::string found;
    for (size_t at = 0; at < response.size(); at += piece)
      found += parser.push(response.substr(at, piece));
    found += parser.finish();
    for (const ToolCall& call : parser.calls()) found += "|" + call.name + call.arguments;
    ASSERT_EQ(found, expected) << "in pieces of " << piece;
  }
}

TEST(ToolCalls, ParsesQwenCallsInTags) {
  expect_parsed(
      "Let me see.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>\n"
      "<tool_call>\n{\"name\": \"look\", \"arguments\": {}}\n</tool_call>",
      R"(Let me see.|add{"a":1}|look{})");
  expect_parsed(R"(<tool_call>{"name": "look", "arguments": {"for": "</tool_call> \"}"}})",
                R"(|look{"for":"</tool_call> \"}"})");
}

TEST(ToolCalls, Qwen35ValuesTakeTheTypesOfTheSchema) {
  expect_parsed(
      "So.\n\n<tool_call>\n<function=look>\n<parameter=for>\n12\n\n</parameter>\n"
      "<parameter=at>\n12\n</parameter>\n<parameter=all>\nTrue\n</parameter>\n"
      "<parameter=in>\n[\"a\"]\n</parameter>\n<parameter=by>\na <b>\n</parameter>\n"
      "</function>\n</tool_call>\n<tool_call>\n<function=add>\n</function>\n</tool_call>",
      R"(So.|look{"for":"12\n","at":12,"all":true,"in":["a"],"by":"a <b>"}|add{})");
}

TEST(ToolCalls, ParsesLlamaCallsAsBareJson) {
  expect_parsed(R"( {"name": "add", "parameters": {"a": 1}}; {"name": "look", "parameters": "{}"})",
                R"(|add{"a":1}|look{})");
}

TEST(ToolCalls, AnInvalidCallStaysText) {
  for (const char* response :
       {"1 < 2 <tool ", R"({"name": "Ann", "age": 3})", R"({"name": "add", "parameters": {"a": )",
        R"(<tool_call>{"name": "other"}</tool_call>)",
        R"(<tool_call>{"name": "add", "arguments": 3}</tool_call>)",
        "<tool_call><function=other></function></tool_call>",
        "<tool_call><function=add><parameter=a>1</function></tool_call>",
        R"(Write {"name": "add", "parameters": {}})"}) {
    expect_parsed(response, response);
  }
}

TEST(ToolCalls, TextIsNotHeldBack) {
  const std::vector<Tool> tools = {{"add"}};
  ToolCallParser parser(tools);
  EXPECT_EQ(parser.push("It is <b>so</b> <tool_"), "It is <b>so</b>");
}

TEST(ToolCalls, EveryParameterNameCountsAsQueuedMemory) {
  const auto queued_bytes = [](const Tool& tool) {
    const std::string model = "model";
    Metrics metrics;
    RequestStages stages;
    const MemoryLimits limits(std::nullopt, 64);
    const ResponseStream response({.prompts = {{{7}}}, .tools = {tool}}, nullptr, Clock::now(),
                                  {model, nullptr, metrics, stages, limits, 64});
    return stages.queued.used();
  };
  const std::string name(1000, 'a');
  EXPECT_GE(queued_bytes({"f", {name}}), queued_bytes({"f"}) + name.size());
  EXPECT_GE(queued_bytes({"f", {}, {name}}), queued_bytes({"f"}) + name.size());
}

}  // namespace
}  // namespace shardfit::server
