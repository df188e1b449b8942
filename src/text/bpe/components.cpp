#include "text/bpe/components.h"

#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/bpe/steps.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

constexpr size_t kSequenceLength = 32;
constexpr double kGrowth = 256;
constexpr int64_t kStripCount = 1024;
constexpr size_t kFrameIds = 1024;

constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// The Digits pre-tokenizer uses Unicode 17, one version ahead of the regexes.
constexpr std::string_view kDigit = R"([\p{N}\x{11de0}-\x{11de9}\x{16ff4}-\x{16ff6}])";

[[noreturn]] void refuse(const JsonField& name, std::string_view supported) {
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
  refuse(name, join(names, ", "));
}

// Returns the components of `field`, with every Sequence expanded. A Sequence lists its components
// under `key`.
std::vector<JsonField> flatten(const JsonField& field, std::string_view key) {
  if (!field.given()) return {};
  if (field["type"].string() != "Sequence") return {field};
  std::vector<JsonField> components;
  for (const JsonField& item : field[key].items()) {
    for (JsonField& component : flatten(item, key)) components.push_back(std::move(component));
    if (components.size() > kSequenceLength) {
      field.reject(fmt::format("has more components than the limit of {}", kSequenceLength));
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
std::optional<PrefixWhen> read_prepend_scheme(const JsonField& metaspace) {
  const JsonField scheme = metaspace["prepend_scheme"];
  if (!metaspace["add_prefix_space"].boolean_or(true) && scheme.string_or("") != "never") {
    scheme.reject("must be \"never\" where add_prefix_space is false");
  }
  if (!scheme.given()) return PrefixWhen::missing;
  return choose<std::optional<PrefixWhen>>(scheme, {{"always", PrefixWhen::missing},
                                                    {"first", PrefixWhen::missing_at_start},
                                                    {"never", std::nullopt}});
}

// Collects stages and limits how much they can lengthen a text. The growth factors multiply, so a
// few stages could otherwise exhaust memory.
class StepList {
 public:
  explicit StepList(const JsonField& field) : field_(field) {}

  void add(Step step, double growth = 1) {
    growth_ *= std::max(growth, 1.0);
    if (growth_ > kGrowth) {
      field_.reject(fmt::format("can lengthen a text by more than the limit of {} times", kGrowth));
    }
    steps_.push_back(std::move(step));
  }

  void add_prefix(const std::string& prefix, PrefixWhen when) {
    add(prefix_step(prefix, when), 1.0 + prefix.size());
  }

  void add_replace(const JsonField& replace) {
    const std::string& content = replace["content"].string();
    const double replaced = replace["pattern"]["String"].string_or("").size();
    add(replace_step(read_pattern(replace["pattern"]), content),
        replaced > 0 ? content.size() / replaced : 1.0 + content.size());
  }

  std::vector<Step> take() { return std::move(steps_); }

 private:
  const JsonField& field_;
  std::vector<Step> steps_;
  double growth_ = 1;
};

void add_split(StepList& steps, const JsonField& split) {
  const auto delimiter =
      choose<Delimiter>(split["behavior"], {{"Removed", Delimiter::removed},
                                            {"Isolated", Delimiter::isolated},
                                            {"MergedWithPrevious", Delimiter::merged_with_previous},
                                            {"MergedWithNext", Delimiter::merged_with_next},
                                            {"Contiguous", Delimiter::contiguous}});
  steps.add(split_step(read_pattern(split["pattern"]), delimiter, split["invert"].boolean()));
}

void add_byte_level(StepList& steps, const JsonField& byte_level) {
  if (byte_level["add_prefix_space"].boolean()) steps.add_prefix(" ", PrefixWhen::missing);
  if (byte_level["use_regex"].boolean_or(true)) {
    steps.add(split_step(Pattern::regex(kByteLevelWords), Delimiter::isolated, false));
  }
  steps.add(spell_bytes_step(), 2);
}

void add_metaspace(StepList& steps, const JsonField& metaspace) {
  const std::string& marker = read_character(metaspace["replacement"]);
  steps.add(replace_step(Pattern::literal(" "), marker), marker.size());
  if (const auto when = read_prepend_scheme(metaspace)) steps.add_prefix(marker, *when);
  if (metaspace["split"].boolean_or(true)) {
    steps.add(split_step(Pattern::literal(marker), Delimiter::merged_with_next, false));
  }
}

Frame read_template(const JsonField& processor) {
  Frame frame;
  int texts = 0;
  for (const JsonField& item : processor["single"].items()) {
    if (item["Sequence"].given()) {
      if (item["Sequence"]["id"].string() != "A") refuse(item["Sequence"]["id"], "A");
      ++texts;
      continue;
    }
    const JsonField token = processor["special_tokens"][item["SpecialToken"]["id"].string()];
    for (const JsonField& id : token["ids"].items()) {
      (texts == 0 ? frame.before : frame.after).push_back(id.integer(0, limits::kVocabulary - 1));
    }
    if (frame.before.size() + frame.after.size() > kFrameIds) {
      processor.reject(fmt::format("adds more ids than the limit of {}", kFrameIds));
    }
  }
  if (texts != 1) processor["single"].reject("must hold the text, Sequence A, exactly once");
  return frame;
}

}  // namespace

std::vector<Step> read_normalizer(const JsonField& field) {
  StepList steps(field);
  for (const JsonField& component : flatten(field, "normalizers")) {
    const std::string& type = component["type"].string();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      steps.add(normalize_step({.composed = type.back() == 'C', .compatibility = type[2] == 'K'}));
    } else if (type == "Prepend") {
      steps.add_prefix(component["prepend"].string(), PrefixWhen::always);
    } else if (type == "Replace") {
      steps.add_replace(component);
    } else {
      refuse(component["type"], "NFC, NFD, NFKC, NFKD, Prepend, Replace, Sequence");
    }
  }
  return steps.take();
}

std::vector<Step> read_pre_tokenizer(const JsonField& field) {
  StepList steps(field);
  for (const JsonField& component : flatten(field, "pretokenizers")) {
    const std::string& type = component["type"].string();
    if (type == "ByteLevel") {
      add_byte_level(steps, component);
    } else if (type == "Digits") {
      const bool apart = component["individual_digits"].boolean();
      steps.add(split_step(Pattern::regex(kDigit),
                           apart ? Delimiter::isolated : Delimiter::contiguous, false));
    } else if (type == "Metaspace") {
      add_metaspace(steps, component);
    } else if (type == "Split") {
      add_split(steps, component);
    } else {
      refuse(component["type"], "ByteLevel, Digits, Metaspace, Sequence, Split");
    }
  }
  return steps.take();
}

std::vector<Step> read_decoder(const JsonField& field) {
  StepList steps(field);
  if (!field.given()) steps.add(join_step(" "));
  for (const JsonField& component : flatten(field, "decoders")) {
    const std::string& type = component["type"].string();
    if (type == "ByteFallback") {
      steps.add(byte_fallback_step());
    } else if (type == "ByteLevel") {
      steps.add(unspell_bytes_step());
    } else if (type == "Fuse") {
      steps.add(join_step(""));
    } else if (type == "Metaspace") {
      steps.add(restore_spaces_step(read_character(component["replacement"]),
                                    read_prepend_scheme(component).has_value()));
    } else if (type == "Replace") {
      steps.add_replace(component);
    } else if (type == "Strip") {
      steps.add(strip_step(read_character(component["content"]),
                           component["start"].integer(0, kStripCount),
                           component["stop"].integer(0, kStripCount)));
    } else {
      refuse(component["type"],
             "ByteFallback, ByteLevel, Fuse, Metaspace, Replace, Sequence, Strip");
    }
  }
  return steps.take();
}

Frame read_post_processor(const JsonField& field) {
  std::optional<Frame> frame;
  for (const JsonField& component : flatten(field, "processors")) {
    const std::string& type = component["type"].string();
    if (type == "TemplateProcessing") {
      if (frame) component.reject("is a second TemplateProcessing; only one is supported");
      frame = read_template(component);
    } else if (type != "ByteLevel") {  // ByteLevel changes only offsets, not ids.
      refuse(component["type"], "ByteLevel, Sequence, TemplateProcessing");
    }
  }
  return frame.value_or(Frame());
}

MergeModel::Options read_model_options(const JsonField& model) {
  if (model["type"].string_or("BPE") != "BPE") refuse(model["type"], "BPE");
  if (model["dropout"].number_or(0) != 0) {
    model["dropout"].reject("is not supported, as it makes ids random; set it to null");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].string_or("").empty()) refuse(model[affix], "null, \"\"");
  }
  MergeModel::Options options{.fuse_unknown = model["fuse_unk"].boolean_or(false),
                              .byte_fallback = model["byte_fallback"].boolean_or(false),
                              .ignore_merges = model["ignore_merges"].boolean_or(false)};
  if (model["unk_token"].given()) options.unknown_token = model["unk_token"].string();
  return options;
}

AddedToken read_added_token(const JsonField& field) {
  return {.content = field["content"].string(),
          .single_word = field["single_word"].boolean(),
          .strips_left = field["lstrip"].boolean(),
          .strips_right = field["rstrip"].boolean(),
          .normalized = field["normalized"].boolean(),
          .special = field["special"].boolean()};
}

}  // namespace shardfit::text::bpe
