// Fuzzes Jinja2 templates. Every input must render to valid UTF-8 or throw an InputError.

#include <cstdint>
#include <cstdlib>

#include "base/strings.h"
#include "shardfit/error.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardfit;
  using namespace shardfit::text;
  static const Json variables = Json::parse(
      R"({"s": " Grüße 🙂\n", "m": [{"role": "user", "n": [1, 2.5, null]}, {"role": "tool"}]})",
      "variables");
  try {
    const auto program = jinja::parse({reinterpret_cast<const char*>(data), size}, "input");
    jinja::Sandbox box;
    box.charge_steps(limits::kTemplateSteps - 20'000);  // A small budget keeps inputs fast.
    if (!is_utf8(jinja::render(*program, box, jinja::from_json(box, variables).dict()))) abort();
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
