#include "text/bpe/pipeline.h"

#include <simdjson.h>

#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/tokenizer_config.h"

namespace shardfit::text {
namespace bpe {
namespace {

namespace ondemand = simdjson::ondemand;

// Parses the vocabulary, the merges and the added tokens in place, because a JSON tree of them
// would take several times the time and memory. The rest of the file becomes a `Json`.
class TokenizerFile {
 public:
  TokenizerFile(std::string json, std::string_view where) : json_(std::move(json)), where_(where) {
    json_.erase(0, json_.size() - without_byte_order_mark(json_).size());
    json_.reserve(json_.size() + simdjson::SIMDJSON_PADDING);
    document_ = checked(parser_.iterate(json_.data(), json_.size(), json_.capacity()));
  }

  Json read_settings() {
    const std::string settings = small_members(checked(document_.get_object()), true);
    if (document_.current_location().error() == simdjson::SUCCESS) {
      fail("{} is not valid JSON: more text follows its closing brace", where_);
    }
    return Json::parse(settings, fmt::format("{}, without its lists of tokens,", where_));
  }

  Vocabulary read_vocabulary() {
    ondemand::object entries =
        checked(part("/model/vocab", "model.vocab must map tokens to ids").get_object());
    Vocabulary vocabulary;
    for (auto entry : entries) {
      const std::string_view token = checked(entry.unescaped_key());
      const int64_t id = checked(entry.value().get_int64());
      count_read(4, token.size());
      if (id < 0 || id >= limits::kVocabulary) {
        fail("{}: the token {} has id {}; ids run from 0 to the limit of {} tokens", where_,
             quote(token), id, limits::kVocabulary);
      }
      if (!vocabulary.add(token, static_cast<TokenId>(id))) {
        fail("{}: model.vocab has the id {} twice; give each token its own", where_, id);
      }
    }
    if (const auto token = vocabulary.build_index()) {
      fail("{}: model.vocab has the token {} twice; keep one", where_, quote(*token));
    }
    return vocabulary;
  }

  BpeModel read_model(BpeModel::Options options) {
    Vocabulary vocabulary = read_vocabulary();
    ondemand::array merges = checked(
        part("/model/merges", R"(model.merges must be a list of "a b" or ["a", "b"])").get_array());
    const size_t count = checked(merges.count_elements());
    BpeModel model(std::move(vocabulary), std::move(options), count);
    std::vector<BpeModel::Pair> batch;
    const auto add_batch = [&] {
      if (const BpeModel::Pair* pair = model.add_merges(batch)) {
        fail("{}: model.merges joins {} and {}; both, and the result, must be in model.vocab",
             where_, quote((*pair)[0]), quote((*pair)[1]));
      }
      batch.clear();
    };
    size_t index = 0;
    for (auto item : merges) {
      // `count_elements` does not validate, so invalid JSON can have more items than were counted.
      if (index == count) checked(simdjson::TAPE_ERROR);
      if (const auto pair = read_merge(checked(item), index++)) batch.push_back(*pair);
      if (batch.size() == kLookupBatch) add_batch();
    }
    add_batch();
    return model;
  }

  std::vector<AddedToken> read_added_tokens() {
    std::vector<AddedToken> tokens;
    if (!parts_.contains("added_tokens")) return tokens;
    ondemand::array items =
        checked(part("/added_tokens", "added_tokens must be a list").get_array());
    for (auto item : items) {
      const std::string where = fmt::format("{}: added_tokens[{}]", where_, tokens.size());
      const Json json = Json::parse(checked(simdjson::to_json_string(checked(item))), where);
      tokens.push_back(read_added_token(JsonField(json, where)));
      count_read(30, 0);
    }
    return tokens;
  }

  // Returns the memory for the file, the parser's index, and the strings of the largest part.
  uint64_t bytes() const {
    return json_.size() + elements_ * sizeof(uint32_t) + most_string_bytes_;
  }

 private:
  void checked(simdjson::error_code error) const {
    if (error == simdjson::SUCCESS) return;
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    if (!is_utf8(json_)) fail("{} is not UTF-8; save it in that encoding", where_);
    if (error == simdjson::INCORRECT_TYPE || error == simdjson::NO_SUCH_FIELD) {
      fail("{}: {}", where_, rule_);
    }
    fail("{} is not valid JSON; restore or download it again: {}", where_,
         simdjson::error_message(error));
  }

  template <typename T>
  T checked(simdjson::simdjson_result<T> result) const {
    checked(result.error());
    return std::move(result).value_unsafe();
  }

  void count_read(uint64_t elements, uint64_t string_bytes) {
    elements_ += elements;
    string_bytes_ += string_bytes;
    most_string_bytes_ = std::max(most_string_bytes_, string_bytes_);
  }

  // Rewinds and seeks to a part. `rule` is the error message if the part is missing or has the
  // wrong type.
  ondemand::value part(std::string_view pointer, std::string_view rule) {
    rule_ = rule;
    string_bytes_ = 0;
    return checked(document_.at_pointer(pointer));
  }

  // Returns the JSON text of the top level or of the model, without the large parts.
  std::string small_members(ondemand::object object, bool is_top) {
    std::vector<std::string> members;
    for (auto member : object) {
      const std::string key(checked(member.unescaped_key()));
      const bool is_model = is_top && key == "model";
      const bool is_large = is_top ? key == "added_tokens" : key == "vocab" || key == "merges";
      if ((is_model || is_large) && !parts_.insert(key).second) {
        fail("{} has the key {} twice; keep one", where_, quote(key));
      }
      if (is_model) {
        members.push_back(R"("model":)" +
                          small_members(checked(member.value().get_object()), false));
      } else if (!is_large) {
        members.push_back(fmt::format("{}:{}", Json(key).dump(),
                                      checked(simdjson::to_json_string(checked(member.value())))));
      }
    }
    return "{" + join(members, ",") + "}";
  }

  // Returns nullopt for the header line of merges.txt, which some files have kept.
  std::optional<BpeModel::Pair> read_merge(ondemand::value item, size_t index) {
    BpeModel::Pair pair;
    size_t count = 0;
    if (checked(item.type()) == ondemand::json_type::string) {
      const std::string_view line = checked(item.get_string());
      count_read(2, line.size());
      if (line.starts_with("#version")) return std::nullopt;
      const size_t space = line.find(' ');
      pair = {line.substr(0, space), line.substr(space + 1)};
      count = space == std::string_view::npos               ? 1
              : pair[1].find(' ') == std::string_view::npos ? 2
                                                            : 3;
    } else {
      for (auto token : checked(item.get_array())) pair[count++ % 2] = checked(token.get_string());
      count_read(6, pair[0].size() + pair[1].size());
    }
    if (count != 2) fail("{}: model.merges[{}] must name exactly two tokens", where_, index);
    return pair;
  }

  std::string json_;
  std::string_view where_;
  std::string_view rule_ = "the top level and its \"model\" must be JSON objects";
  ondemand::parser parser_;
  ondemand::document document_;
  uint64_t elements_ = 0;  // Values and punctuation marks read.
  uint64_t string_bytes_ = 0;
  uint64_t most_string_bytes_ = 0;
  std::set<std::string> parts_;  // Keys of the model and the large parts seen in the file.
};

}  // namespace
}  // namespace bpe

Tokenizer::Pipeline::Pipeline(std::string json, std::string_view where,
                              const TokenizerConfig* config) {
  bpe::TokenizerFile file(std::move(json), where);
  const Json settings = file.read_settings();
  const JsonField root(settings, std::string(where));
  if (root["version"].string_or("1.0") != "1.0") root["version"].reject("must be \"1.0\"");

  bpe::BpeModel::Options options = bpe::read_model_options(root["model"]);
  const std::vector<bpe::StageFactory> normalizer = bpe::read_normalizer(root["normalizer"]);
  const std::vector<bpe::StageFactory> pre_tokenizer =
      bpe::read_pre_tokenizer(root["pre_tokenizer"]);
  post_processor = bpe::read_post_processor(root["post_processor"]);
  decoder = bpe::read_decoder(root["decoder"]);
  model = file.read_model(std::move(options));
  std::vector<bpe::AddedToken> added = file.read_added_tokens();
  if (config != nullptr) config->add_to(added);
  added_tokens = bpe::AddedTokens(std::move(added), model.vocabulary(), normalizer, where);

  parser_bytes = file.bytes();

  added_tokens.add_stage(encoder, false);
  encoder.insert(encoder.end(), normalizer.begin(), normalizer.end());
  added_tokens.add_stage(encoder, true);
  encoder.insert(encoder.end(), pre_tokenizer.begin(), pre_tokenizer.end());
}

}  // namespace shardfit::text
