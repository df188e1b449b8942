// Parses the components of `tokenizer.json` other than the vocabulary and the merges.

#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/bpe/decoding_stages.h"
#include "text/bpe/encoding_stages.h"
#include "text/bpe/pipeline.h"

namespace shardfit::text::bpe {
namespace {

constexpr size_t kMaxSequenceComponents = 32;
constexpr double kMaxGrowth = 256;
constexpr int64_t kMaxStripCount = 1024;
constexpr size_t kMaxPostProcessorIds = 1024;

constexpr std::string_view kByteLevelRegex =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// The Digits pre-tokenizer uses Unicode 17, one version ahead of the regexes.
constexpr std::string_view kDigit = R"([\p{N}\x{11de0}-\x{11de9}\x{16ff4}-\x{16ff6}])";

[[noreturn]] void reject_unsupported(const JsonField& name, std::string_view supported) {
  name.reject(fmt::format("is {}, which is not supported; supported are: {}", quote(name.string()),
                          supported));
}

template <typename T>
T choose(const JsonField& name, std::initializer_list<std::pair<const char*, T>> choices) {
  std::vector<std::string> names;
  for (const auto& [spelling, choice] : choices) {
    if (name.string() == spelling) return choice;
    names.emplace_back(spelling);
  }
  reject_unsupported(name, join(names, ", "));
}

// Returns the components of `field`, with every Sequence expanded. A Sequence lists its components
// under `key`.
std::vector<JsonField> flatten(const JsonField& field, std::string_view key) {
  if (!field.given()) return {};
  if (field["type"].string() != "Sequence") return {field};
  std::vector<JsonField> components;
  for (const JsonField& item : field[key].items()) {
    for (JsonField& component : flatten(item, key)) components.push_back(std::move(component));
    if (components.size() > kMaxSequenceComponents) {
      field.reject(fmt::format("has more components than the limit of {}", kMaxSequenceComponents));
    }
  }
  return components;
}

Pattern read_pattern(const JsonField& field) {
  const bool is_regex = field["Regex"].given();
  const std::string& source = field[is_regex ? "Regex" : "String"].string();
  try {
    return is_regex ? Pattern::regex(source) : Pattern::literal(source);
  } catch (const InputError& error) {
    field.reject(error.what());
  }
}

const std::string& read_character(const JsonField& field) {
  const std::string& text = field.string();
  if (text.empty() || text != first_character(text)) field.reject("must be one character");
  return text;
}

// Returns nullopt for the scheme "never".
std::optional<PrependScheme> read_prepend_scheme(const JsonField& metaspace) {
  const JsonField scheme = metaspace["prepend_scheme"];
  if (!metaspace["add_prefix_space"].boolean_or(true) && scheme.string_or("") != "never") {
    scheme.reject("must be \"never\" where add_prefix_space is false");
  }
  if (!scheme.given()) return PrependScheme::if_missing;
  return choose<std::optional<PrependScheme>>(scheme,
                                              {{"always", PrependScheme::if_missing},
                                               {"first", PrependScheme::if_missing_at_start},
                                               {"never", std::nullopt}});
}

// Collects stages and limits how much they can lengthen a text. The growth factors multiply, so a
// few stages could otherwise exhaust memory.
class StageListBuilder {
 public:
  explicit StageListBuilder(const JsonField& field) : field_(field) {}

  void add(StageFactory factory, double growth = 1) {
    growth_ *= std::max(growth, 1.0);
    if (growth_ > kMaxGrowth) {
      field_.reject(
          fmt::format("can lengthen a text by more than the limit of {} times", kMaxGrowth));
    }
    factories_.push_back(std::move(factory));
  }

  void add_prefix(const std::string& prefix, PrependScheme scheme) {
    add(factory_of<Prepend>(prefix, scheme), 1.0 + prefix.size());
  }

  void add_replace(const JsonField& replace) {
    const std::string& content = replace["content"].string();
    const double replaced = replace["pattern"]["String"].string_or("").size();
    add(factory_of<Replace>(read_pattern(replace["pattern"]), content),
        replaced > 0 ? content.size() / replaced : 1.0 + content.size());
  }

  std::vector<StageFactory> take() { return std::move(factories_); }

 private:
  const JsonField& field_;
  std::vector<StageFactory> factories_;
  double growth_ = 1;
};

void add_split(StageListBuilder& factories, const JsonField& split) {
  const auto behavior = choose<SplitBehavior>(
      split["behavior"], {{"Removed", SplitBehavior::removed},
                          {"Isolated", SplitBehavior::isolated},
                          {"MergedWithPrevious", SplitBehavior::merged_with_previous},
                          {"MergedWithNext", SplitBehavior::merged_with_next},
                          {"Contiguous", SplitBehavior::contiguous}});
  factories.add(
      factory_of<Split>(read_pattern(split["pattern"]), behavior, split["invert"].boolean()));
}

void add_byte_level(StageListBuilder& factories, const JsonField& byte_level) {
  if (byte_level["add_prefix_space"].boolean())
    factories.add_prefix(" ", PrependScheme::if_missing);
  if (byte_level["use_regex"].boolean_or(true)) {
    factories.add(factory_of<Split>(Pattern::regex(kByteLevelRegex), SplitBehavior::isolated));
  }
  factories.add(factory_of<ByteLevelEncoder>(), 2);
}

void add_metaspace(StageListBuilder& factories, const JsonField& metaspace) {
  const std::string& marker = read_character(metaspace["replacement"]);
  factories.add(factory_of<Replace>(Pattern::literal(" "), marker), marker.size());
  if (const auto scheme = read_prepend_scheme(metaspace)) factories.add_prefix(marker, *scheme);
  if (metaspace["split"].boolean_or(true)) {
    factories.add(factory_of<Split>(Pattern::literal(marker), SplitBehavior::merged_with_next));
  }
}

PostProcessor read_template(const JsonField& processor) {
  PostProcessor post_processor;
  int texts = 0;
  for (const JsonField& item : processor["single"].items()) {
    if (item["Sequence"].given()) {
      if (item["Sequence"]["id"].string() != "A") reject_unsupported(item["Sequence"]["id"], "A");
      ++texts;
      continue;
    }
    const JsonField token = processor["special_tokens"][item["SpecialToken"]["id"].string()];
    for (const JsonField& id : token["ids"].items()) {
      (texts == 0 ? post_processor.before : post_processor.after)
          .push_back(id.integer(0, limits::kVocabulary - 1));
    }
    if (post_processor.before.size() + post_processor.after.size() > kMaxPostProcessorIds) {
      processor.reject(fmt::format("adds more ids than the limit of {}", kMaxPostProcessorIds));
    }
  }
  if (texts != 1) processor["single"].reject("must hold the text, Sequence A, exactly once");
  return post_processor;
}

}  // namespace

std::vector<StageFactory> read_normalizer(const JsonField& field) {
  StageListBuilder factories(field);
  for (const JsonField& component : flatten(field, "normalizers")) {
    const std::string& type = component["type"].string();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      factories.add(normalize_stage(type.back() == 'C', type[2] == 'K'));
    } else if (type == "Prepend") {
      factories.add_prefix(component["prepend"].string(), PrependScheme::always);
    } else if (type == "Replace") {
      factories.add_replace(component);
    } else {
      reject_unsupported(component["type"], "NFC, NFD, NFKC, NFKD, Prepend, Replace, Sequence");
    }
  }
  return factories.take();
}

std::vector<StageFactory> read_pre_tokenizer(const JsonField& field) {
  StageListBuilder factories(field);
  for (const JsonField& component : flatten(field, "pretokenizers")) {
    const std::string& type = component["type"].string();
    if (type == "ByteLevel") {
      add_byte_level(factories, component);
    } else if (type == "Digits") {
      const bool apart = component["individual_digits"].boolean();
      factories.add(factory_of<Split>(Pattern::regex(kDigit),
                                      apart ? SplitBehavior::isolated : SplitBehavior::contiguous));
    } else if (type == "Metaspace") {
      add_metaspace(factories, component);
    } else if (type == "Split") {
      add_split(factories, component);
    } else {
      reject_unsupported(component["type"], "ByteLevel, Digits, Metaspace, Sequence, Split");
    }
  }
  return factories.take();
}

std::vector<StageFactory> read_decoder(const JsonField& field) {
  StageListBuilder factories(field);
  if (!field.given()) factories.add(factory_of<Fuse>(" "));
  for (const JsonField& component : flatten(field, "decoders")) {
    const std::string& type = component["type"].string();
    if (type == "ByteFallback") {
      factories.add(factory_of<ByteFallback>());
    } else if (type == "ByteLevel") {
      factories.add(factory_of<ByteLevelDecoder>());
    } else if (type == "Fuse") {
      factories.add(factory_of<Fuse>(""));
    } else if (type == "Metaspace") {
      factories.add(factory_of<MetaspaceDecoder>(read_character(component["replacement"]),
                                                 read_prepend_scheme(component).has_value()));
    } else if (type == "Replace") {
      factories.add_replace(component);
    } else if (type == "Strip") {
      factories.add(factory_of<Strip>(read_character(component["content"]),
                                      component["start"].integer(0, kMaxStripCount),
                                      component["stop"].integer(0, kMaxStripCount)));
    } else {
      reject_unsupported(component["type"],
                         "ByteFallback, ByteLevel, Fuse, Metaspace, Replace, Sequence, Strip");
    }
  }
  return factories.take();
}

PostProcessor read_post_processor(const JsonField& field) {
  std::optional<PostProcessor> post_processor;
  for (const JsonField& component : flatten(field, "processors")) {
    const std::string& type = component["type"].string();
    if (type == "TemplateProcessing") {
      if (post_processor) component.reject("is a second TemplateProcessing; only one is supported");
      post_processor = read_template(component);
    } else if (type != "ByteLevel") {  // ByteLevel changes only offsets, not ids.
      reject_unsupported(component["type"], "ByteLevel, Sequence, TemplateProcessing");
    }
  }
  return post_processor.value_or(PostProcessor());
}

BpeModel::Options read_model_options(const JsonField& model) {
  if (model["type"].string_or("BPE") != "BPE") reject_unsupported(model["type"], "BPE");
  if (model["dropout"].number_or(0) != 0) {
    model["dropout"].reject("is not supported, as it makes ids random; set it to null");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].string_or("").empty()) reject_unsupported(model[affix], "null, \"\"");
  }
  BpeModel::Options options{.fuse_unk = model["fuse_unk"].boolean_or(false),
                            .byte_fallback = model["byte_fallback"].boolean_or(false),
                            .ignore_merges = model["ignore_merges"].boolean_or(false)};
  if (model["unk_token"].given()) options.unk_token = model["unk_token"].string();
  return options;
}

AddedToken read_added_token(const JsonField& field) {
  return {.content = field["content"].string(),
          .single_word = field["single_word"].boolean(),
          .lstrip = field["lstrip"].boolean(),
          .rstrip = field["rstrip"].boolean(),
          .normalized = field["normalized"].boolean(),
          .special = field["special"].boolean()};
}

}  // namespace shardfit::text::bpe
