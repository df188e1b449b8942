#include "byte_model.h"

#include <fmt/core.h>

namespace shardfit::test {
namespace {

constexpr TokenId kBos = 256;

std::string tokenizer_json() {
  Json tokenizer = Json::parse(R"({
    "added_tokens": [{"id": 256, "content": "<s>", "special": true, "normalized": false,
                      "lstrip": false, "rstrip": false, "single_word": false}],
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}},
                 {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
    "decoder": {"type": "ByteFallback"}})",
                               "tokenizer");
  Json::Object vocabulary{{"<s>", kBos}};
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.emplace_back(fmt::format("<0x{:02X}>", byte), byte);
  }
  tokenizer.set("model", Json::Object{{"type", "BPE"},
                                      {"byte_fallback", true},
                                      {"vocab", vocabulary},
                                      {"merges", Json::Array()}});
  return tokenizer.dump();
}

}  // namespace

ByteModel::ByteModel()
    : prompt_encoder({[this](const std::string& name, uint64_t /*limit*/) {
                       files_requested.push_back(name);
                       const std::filesystem::path path = folder.path() / name;
                       return exists(path) ? std::optional(path) : std::nullopt;
                     }},
                     reporter) {
  folder.write("tokenizer.json", tokenizer_json());
  folder.write("chat_template.jinja",
               "<s>{% for m in messages %}"
               "{% if m.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}"
               "[{{ m.role }}]{{ m.content }}{% endfor %}"
               "{% if add_generation_prompt %}[assistant]{% endif %}");
}

std::string ByteModel::to_text(const std::vector<TokenId>& ids) {
  std::string text;
  for (const TokenId id : ids) text += id == kBos ? "<s>" : std::string(1, static_cast<char>(id));
  return text;
}

}  // namespace shardfit::test
