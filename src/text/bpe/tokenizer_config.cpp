// Implements text/tokenizer_config.h by the rules of transformers' `AutoTokenizer`.

#include "text/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/limits.h"
#include "base/strings.h"

namespace shardfit::text {
namespace {

constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
constexpr const char* kAddedTokensFile = "added_tokens.json";
constexpr std::array<std::string_view, 7> kStandardTokens = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

// A token is a string, or an object with `content` and flags.
bpe::AddedToken token_of(const JsonField& field, bool is_special) {
  if (!field.is<Json::Object>())
    return {.content = field.string(), .normalized = !is_special, .special = is_special};
  const bool special = is_special || field["special"].boolean_or(false);
  return {.content = field["content"].string(),
          .single_word = field["single_word"].boolean_or(false),
          .lstrip = field["lstrip"].boolean_or(false),
          .rstrip = field["rstrip"].boolean_or(false),
          .normalized = field["normalized"].boolean_or(!special),
          .special = special};
}

class SpecialTokenNames {
 public:
  void read(const JsonField& file) {
    for (const auto& [name, token] : file.members()) {
      // A later file replaces the standard tokens, but not a model's own.
      if (std::ranges::count(kStandardTokens, name) > 0 ||
          (name.ends_with("_token") && !named_.contains(name))) {
        set(name, token);
      }
    }
    for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
      if (file[key].is<Json::Object>()) {
        for (const auto& [name, token] : file[key].members()) set(name, token);
      } else if (file[key].is<Json::Array>()) {
        for (const JsonField& token : file[key].items()) unnamed_.push_back(token_of(token, true));
      }
    }
  }

  std::map<std::string, std::string> texts() const {
    std::map<std::string, std::string> found;
    for (const auto& [name, token] : named_) found[name] = token.content;
    return found;
  }

  // The order determines the ids of the tokens that are not in the vocabulary.
  std::vector<bpe::AddedToken> in_order() const {
    std::vector<bpe::AddedToken> tokens;
    std::map<std::string, bpe::AddedToken> rest = named_;
    for (const std::string_view name : kStandardTokens) {
      if (const auto node = rest.extract(std::string(name))) tokens.push_back(node.mapped());
    }
    for (const auto& [name, token] : rest) tokens.push_back(token);
    tokens.insert(tokens.end(), unnamed_.begin(), unnamed_.end());
    return tokens;
  }

 private:
  // A null value removes an earlier token.
  void set(const std::string& name, const JsonField& token) {
    if (!token.given()) named_.erase(name);
    if (token.is<std::string>() || token.is<Json::Object>()) named_[name] = token_of(token, true);
  }

  std::map<std::string, bpe::AddedToken> named_;
  std::vector<bpe::AddedToken> unnamed_;
};

std::vector<bpe::AddedToken> read_legacy_tokens(const JsonField& file,
                                                const std::vector<bpe::AddedToken>& specials) {
  std::set<std::string_view> special_texts;
  for (const bpe::AddedToken& token : specials) special_texts.insert(token.content);
  std::map<int64_t, std::string> by_id;
  for (const auto& [text, id] : file.members()) by_id[id.integer(0, INT32_MAX)] = text;
  std::vector<bpe::AddedToken> tokens;
  for (const auto& [id, text] : by_id) {
    const bool special = special_texts.contains(text);
    tokens.push_back({.content = text, .normalized = !special, .special = special});
  }
  return tokens;
}

}  // namespace

Json read_config_file(const FileFinder& find_file, const char* name) {
  const auto path = find_file(name, limits::kConfigBytes);
  return path ? Json::read(*path, limits::kConfigBytes) : Json::Object();
}

std::vector<std::string> TokenizerConfig::file_names() {
  return {kFile, kSpecialTokensFile, kAddedTokensFile};
}

TokenizerConfig TokenizerConfig::read(const FileFinder& find_file) {
  const Json document = read_config_file(find_file, kFile);
  const JsonField root(document, kFile);
  TokenizerConfig config;
  if (root["chat_template"].given()) config.chat_template = root["chat_template"].json();
  SpecialTokenNames names;
  names.read(root);
  // transformers reads the legacy files only if the config has no `added_tokens_decoder`.
  if (const JsonField decoder = root["added_tokens_decoder"]; decoder.given()) {
    for (const auto& [key, token] : decoder.members()) {
      const std::optional<int64_t> id = parse_integer(key);
      if (!id) token.reject("must have a token id as its key");
      config.listed_tokens[*id] = token_of(token, false);
    }
  } else {
    const Json specials = read_config_file(find_file, kSpecialTokensFile);
    names.read({specials, kSpecialTokensFile});
    const Json added = read_config_file(find_file, kAddedTokensFile);
    config.implied_tokens = read_legacy_tokens({added, kAddedTokensFile}, names.in_order());
  }
  config.named_tokens = names.texts();
  std::ranges::copy(names.in_order(), std::back_inserter(config.implied_tokens));
  return config;
}

void TokenizerConfig::add_to(std::vector<bpe::AddedToken>& tokens) const {
  for (const auto& [id, token] : listed_tokens) tokens.push_back(token);
  std::set<std::string> known;
  for (const bpe::AddedToken& token : tokens) known.insert(token.content);
  for (const bpe::AddedToken& token : implied_tokens) {
    if (known.insert(token.content).second) tokens.push_back(token);
  }
}

}  // namespace shardfit::text
