// Fuzzes the server's parsers of request bodies and of tool calls.

#include <cstdlib>

#include "base/strings.h"
#include "byte_model.h"
#include "server/completion_request.h"
#include "server/tool_calls.h"

using namespace shardfit;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static test::ByteModel model;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);

  const std::vector<server::Tool> tools = {{"f", {"text"}}};
  server::ToolCallParser parser(tools);
  std::string text = parser.push(bytes.substr(0, size / 2));
  text += parser.push(bytes.substr(size / 2));
  text += parser.finish();
  if (parser.calls().empty() && text != bytes) std::abort();

  const GenerationSettings defaults;
  const server::ServedModel served_model{model.prompt_encoder, defaults, 256, 128};
  const auto attempt = [&](const auto& read) {
    try {
      read(Json::parse(bytes, "the request"), served_model);
    } catch (const InputError& error) {
      if (!is_utf8(error.what())) std::abort();
    }
  };
  attempt(server::read_completion);
  attempt(server::read_chat);
  attempt(server::tokenize);
  attempt(server::detokenize);
  return 0;
}
