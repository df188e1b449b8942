// Lets tests/python/test_templates.py compare chat templates with transformers'. Each line of input
// has a model's `folder` and a conversation, or a `template` and its `variables`. Each line of
// output has the `text` or the `error`.

#include <iostream>

#include "base/file.h"
#include "base/json.h"
#include "shardfit/error.h"
#include "text/chat_template.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"

namespace shardfit::text {
namespace {

std::string render(const JsonField& request) {
  const fs::path folder = request["folder"].string();
  const FileFinder find_file = [&](const std::string& name, uint64_t /*limit*/) {
    return fs::exists(folder / name) ? std::optional(folder / name) : std::nullopt;
  };
  const TokenizerConfig config = TokenizerConfig::read(find_file);
  const auto chat = ChatTemplate::load(find_file, config, config);
  if (!chat) throw InputError("no template");
  return chat->render({request["messages"].json(), request["tools"].json(),
                       *request["variables"].json().get_if<Json::Object>()},
                      request["add_generation_prompt"].boolean());
}

std::string render_source(const JsonField& request) {
  jinja::Sandbox sandbox;
  return jinja::render(*jinja::parse(request["template"].string(), "template"), sandbox,
                       jinja::from_json(sandbox, request["variables"].json()).dict());
}

Json answer(const std::string& line) {
  try {
    const Json json = Json::parse(line, "request");
    const JsonField request(json, "request");
    return Json::Object{
        {"text", request["folder"].given() ? render(request) : render_source(request)}};
  } catch (const InputError& error) {
    return Json::Object{{"error", error.what()}};
  }
}

}  // namespace
}  // namespace shardfit::text

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << shardfit::text::answer(line).dump() << '\n';
  }
}
