#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/bpe/added_tokens.h"

namespace shardfit::text {

/// Gives the local path of one of a model's files, or nothing if the model lacks it. The second
/// argument is the most bytes that the file may have.
using FileFinder =
    std::function<std::optional<std::filesystem::path>(const std::string&, uint64_t)>;

/// `tokenizer_config.json`, with the two older files that transformers reads beside it.
struct TokenizerConfig {
  static constexpr const char* kFile = "tokenizer_config.json";

  /// Files that are missing count as empty.
  static TokenizerConfig read(const FileFinder& find_file);
  /// Every file that `read` may ask for.
  static std::vector<std::string> file_names();

  /// Appends the tokens that `AutoTokenizer` adds to those of `tokenizer.json`.
  void add_to(std::vector<bpe::AddedToken>& tokens) const;

  std::map<std::string, std::string> named_tokens;  ///< Such as `eos_token`.
  Json chat_template;
  /// From `added_tokens_decoder`, in the order of their ids. Their flags win over `tokenizer.json`.
  std::vector<bpe::AddedToken> listed_tokens;
  /// These are added only if nothing else lists them.
  std::vector<bpe::AddedToken> implied_tokens;
};

/// A JSON file of a model, or an empty object if the model lacks it.
Json read_config_file(const FileFinder& find_file, const char* name);

}  // namespace shardfit::text
