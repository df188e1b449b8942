// Reads `tokenizer_config.json`: the special tokens, the added tokens and the chat template.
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

/// Returns the local path of the named model file, or nullopt if the model has no such file. The
/// second argument is the file's maximum size in bytes.
using FileFinder =
    std::function<std::optional<std::filesystem::path>(const std::string&, uint64_t)>;

/// The contents of `tokenizer_config.json`, and of the two legacy files that transformers also
/// reads.
struct TokenizerConfig {
  static constexpr const char* kFile = "tokenizer_config.json";

  /// Treats missing files as empty.
  static TokenizerConfig read(const FileFinder& find_file);
  /// Returns the name of every file that `read` may request.
  static std::vector<std::string> file_names();

  /// Appends the tokens that `AutoTokenizer` adds to those of `tokenizer.json`.
  void add_to(std::vector<bpe::AddedToken>& tokens) const;

  /// Special tokens by role, such as `eos_token`.
  std::map<std::string, std::string> named_tokens;
  Json chat_template;
  /// The tokens of `added_tokens_decoder`, by id. Their flags override those in `tokenizer.json`.
  std::map<int64_t, bpe::AddedToken> listed_tokens;
  /// Tokens that are added only if no other list has them.
  std::vector<bpe::AddedToken> implied_tokens;
};

/// Reads one of a model's JSON files. Returns an empty object if the file is missing.
Json read_config_file(const FileFinder& find_file, const char* name);

}  // namespace shardfit::text
