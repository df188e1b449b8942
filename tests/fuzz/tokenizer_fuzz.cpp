// Fuzzes the tokenizer. The input is a tokenizer.json, a line break and a text. Encoding the text
// as a stream must give the same tokens as encoding it at once.

#include <cstdlib>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardfit;
  using namespace shardfit::text;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string_view json = input.substr(0, input.find('\n'));
  const std::string_view text = input.substr(json.size());
  try {
    const Tokenizer tokenizer = Tokenizer::parse(std::string(json), "fuzz");
    StreamEncoder stream(tokenizer);
    std::vector<TokenId> ids;
    for (const char& byte : text) {
      for (const TokenId id : stream.push({&byte, 1})) ids.push_back(id);
    }
    for (const TokenId id : stream.finish()) ids.push_back(id);
    if (ids != tokenizer.encode(text, SpecialTokens::without)) std::abort();

    for (const char byte : text) ids.push_back(byte % 16);
    if (!is_utf8(tokenizer.decode(ids, SpecialTokens::without))) std::abort();
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
