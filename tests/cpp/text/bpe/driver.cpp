// Lets pytest compare the tokenizer with the `tokenizers` library. Each input line is a JSON
// request, and each output line is its JSON result.

#include <fmt/core.h>

#include <ctime>
#include <iostream>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/limits.h"
#include "text/tokenizer.h"

namespace shardfit::text {
namespace {

int64_t status_bytes(const std::string& name) {
  const std::string status = read_file("/proc/self/status", kMiB);
  return std::stoll(status.substr(status.find(name) + name.size())) * 1024;
}

double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

Json load(Tokenizer& tokenizer, const std::string& path) {
  const int64_t before = status_bytes("VmRSS:");
  const double start = cpu_seconds();
  tokenizer = Tokenizer::load(path);
  const double seconds = cpu_seconds() - start;
  tokenizer.decode(tokenizer.encode("Warm up 1 café.", SpecialTokens::with), SpecialTokens::with);
  const TokenizerFootprint counted = tokenizer.footprint();
  const TokenizerFootprint by_size = tokenizer_footprint(fs::file_size(path));
  return Json::Object{{"seconds", seconds},
                      {"peak", status_bytes("VmHWM:") - before},
                      {"resident", status_bytes("VmRSS:") - before},
                      {"by_size", Json::Array{by_size.loading_bytes, by_size.loaded_bytes}},
                      {"counted", Json::Array{counted.loading_bytes, counted.loaded_bytes}}};
}

Json encode(const Tokenizer& tokenizer, std::string_view text, size_t chunk) {
  const double start = cpu_seconds();
  const std::vector<TokenId> plain = tokenizer.encode(text, SpecialTokens::without);
  const double seconds = cpu_seconds() - start;
  StreamEncoder stream(tokenizer);
  Json::Array streamed;
  for (size_t at = 0; at < text.size(); at += chunk) {
    for (const TokenId id : stream.push(text.substr(at, chunk))) streamed.emplace_back(id);
  }
  const std::vector<TokenId> rest = stream.finish();
  streamed.insert(streamed.end(), rest.begin(), rest.end());
  return Json::Object{{"seconds", seconds},
                      {"all_seconds", cpu_seconds() - start},
                      {"plain", Json::array_of(plain)},
                      {"framed", Json::array_of(tokenizer.encode(text, SpecialTokens::with))},
                      {"streamed", std::move(streamed)},
                      {"held_back", rest.size()}};
}

Json decode(const Tokenizer& tokenizer, const JsonField& field) {
  std::vector<TokenId> ids;
  for (const JsonField& id : field.items()) ids.push_back(id.integer(0, INT32_MAX));
  StreamDecoder stream(tokenizer, SpecialTokens::with);
  Json::Array chunks;
  for (const TokenId id : ids) chunks.emplace_back(stream.push(id));
  chunks.emplace_back(stream.finish());
  return Json::Object{{"shown", tokenizer.decode(ids, SpecialTokens::with)},
                      {"hidden", tokenizer.decode(ids, SpecialTokens::without)},
                      {"chunks", std::move(chunks)}};
}

Json answer(Tokenizer& tokenizer, const JsonField& request) {
  if (request["load"].given()) return load(tokenizer, request["load"].string());
  if (request["ids"].given()) return decode(tokenizer, request["ids"]);
  return encode(tokenizer, request["text"].string(), request["chunk"].integer(1, INT32_MAX));
}

}  // namespace
}  // namespace shardfit::text

int main() try {
  using namespace shardfit;
  text::Tokenizer tokenizer;
  for (std::string line; std::getline(std::cin, line);) {
    const Json request = Json::parse(line, "the request");
    fmt::print("{}\n", text::answer(tokenizer, JsonField(request, "the request")).dump());
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
