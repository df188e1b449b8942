#include "text/prompt_encoder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/warn_once.h"
#include "text/data/formats.h"
#include "text/data/message_forms.h"
#include "text/data/messages.h"
#include "text/data/transcript.h"

namespace shardfit::text {
namespace {

Conversation conversation_of(const Row& row, const ChatTemplate& chat, bool with_completion) {
  const auto* pair = std::get_if<Row::Prompt>(&row.content);
  if (pair == nullptr) return adapt_to_template(chat, std::get<Conversation>(row.content));
  Json::Array messages;
  if (pair->system) messages.push_back(message_of("system", *pair->system));
  messages.push_back(message_of("user", pair->prompt));
  if (pair->completion && with_completion)
    messages.push_back(message_of("assistant", *pair->completion));
  return {.messages = std::move(messages)};
}

int64_t common_prefix_ids(std::span<const TokenId> a, std::span<const TokenId> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

// Encodes a text and adds the post-processor's special tokens, unless the text already has them. If
// `eos` is given, the text is made to end with that token.
std::vector<TokenId> encode_with_special_tokens(const Tokenizer& tokenizer, std::string_view text,
                                                std::optional<TokenId> eos = std::nullopt) {
  std::vector<TokenId> ids = tokenizer.encode(text, SpecialTokens::without);
  const auto end_with = [&](std::span<const TokenId> end) {
    if (ids.size() < end.size() || !std::ranges::equal(std::span(ids).last(end.size()), end))
      ids.insert(ids.end(), end.begin(), end.end());
  };
  const std::span<const TokenId> start = tokenizer.ids_before();
  const bool has_start = common_prefix_ids(ids, start) == std::ssize(start);
  if (eos) end_with({&*eos, 1});
  end_with(tokenizer.ids_after());
  if (!has_start) ids.insert(ids.begin(), start.begin(), start.end());
  return ids;
}

// Builds a sample without a chat template. The tokens after `context` are the targets.
Sample plain_sample(const Tokenizer& tokenizer, std::string_view context, std::string_view answer,
                    std::optional<TokenId> eos) {
  Sample sample{
      .ids = encode_with_special_tokens(tokenizer, std::string(context).append(answer), eos)};
  if (eos) sample.end_tokens = {*eos};
  if (context.empty()) return sample;
  // The tokens that the post-processor puts after the context are not in the whole text.
  const std::vector<TokenId> before = encode_with_special_tokens(tokenizer, context);
  const size_t own = before.size() - std::min(before.size(), tokenizer.ids_after().size());
  sample.loss_mask.resize(common_prefix_ids(sample.ids, std::span(before).first(own)), false);
  sample.loss_mask.resize(sample.ids.size(), true);
  return sample;
}

std::string plain_prompt(const Row::Prompt& row) {
  return row.system ? *row.system + "\n\n" + row.prompt : row.prompt;
}

Sample untemplated_sample(const Row& row, const Tokenizer& tokenizer, std::optional<TokenId> eos) {
  if (const auto* text = std::get_if<Row::Text>(&row.content))
    return plain_sample(tokenizer, "", text->text, text->text.empty() ? std::nullopt : eos);
  const auto& pair = std::get<Row::Prompt>(row.content);
  if (pair.completion) return plain_sample(tokenizer, plain_prompt(pair), *pair.completion, eos);
  Sample sample{.ids = encode_with_special_tokens(tokenizer, plain_prompt(pair))};
  sample.loss_mask.resize(sample.ids.size());
  return sample;
}

StopTokens stop_texts(const Tokenizer& tokenizer, std::span<const TokenId> eos_ids) {
  StopTokens stops{tokenizer};
  for (const TokenId id : eos_ids) {
    if (std::string text = tokenizer.decode({&id, 1}, SpecialTokens::with); !text.empty())
      stops.all.push_back(std::move(text));
  }
  if (!stops.all.empty()) stops.eos = stops.all.front();
  return stops;
}

template <typename Work>
auto with_row_location(const Row& row, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    fail("{}: {}", row.where, error.what());
  }
}

void truncate_sample(Sample& sample, size_t length) {
  if (sample.ids.size() <= length) return;
  sample.is_truncated = true;
  sample.ids.resize(length);
  sample.ids.shrink_to_fit();  // A stored sample must not hold the memory of its whole row.
  sample.loss_mask.resize(std::min(sample.loss_mask.size(), length));
}

}  // namespace

PromptEncoder::PromptEncoder(PromptEncoderSources sources, Reporter reporter)
    : sources_(std::move(sources)), reporter_(deduplicate_warnings(std::move(reporter))) {}

const TokenizerConfig& PromptEncoder::config() {
  if (config_) return *config_;
  adapter_has_config_ =
      sources_.adapter && sources_.adapter(TokenizerConfig::kFile, limits::kConfigBytes);
  return config_.emplace(
      TokenizerConfig::read(adapter_has_config_ ? sources_.adapter : sources_.model));
}

bool PromptEncoder::has_template() {
  if (searched_template_) return template_ != nullptr;
  const TokenizerConfig& used = config();
  const TokenizerConfig none;
  std::optional<ChatTemplate> found;
  if (sources_.adapter)
    found = ChatTemplate::load(sources_.adapter, adapter_has_config_ ? used : none, used);
  if (!found)
    found = ChatTemplate::load(
        sources_.model, adapter_has_config_ ? TokenizerConfig::read(sources_.model) : used, used);
  if (found) template_ = std::make_unique<ChatTemplate>(std::move(*found));
  searched_template_ = true;
  return template_ != nullptr;
}

bool PromptEncoder::has_tokenizer() {
  if (searched_tokenizer_) return tokenizer_ != nullptr;
  auto path =
      sources_.adapter ? sources_.adapter(kTokenizerFile, limits::kTokenizerBytes) : std::nullopt;
  if (!path) path = sources_.model(kTokenizerFile, limits::kTokenizerBytes);
  if (path) tokenizer_ = std::make_unique<Tokenizer>(Tokenizer::load(*path, &config()));
  searched_tokenizer_ = true;
  return tokenizer_ != nullptr;
}

const Tokenizer& PromptEncoder::tokenizer() {
  if (has_tokenizer()) return *tokenizer_;
  fail("the model has no {}, which text needs; add that file, or give rows of 'input_ids'",
       kTokenizerFile);
}

// The tokenizer's `eos_token` comes first, since TRL ends a text with it.
const std::vector<TokenId>& PromptEncoder::eos_ids() {
  if (eos_ids_) return *eos_ids_;
  std::vector<TokenId> ids =
      sources_.declared_eos ? sources_.declared_eos() : std::vector<TokenId>();
  std::erase_if(ids, [](TokenId id) { return id < 0; });
  if (has_tokenizer() && config().named_tokens.contains("eos_token")) {
    if (const auto id = tokenizer().find(config().named_tokens.at("eos_token"))) {
      std::erase(ids, *id);
      ids.insert(ids.begin(), *id);
    }
  }
  return eos_ids_.emplace(std::move(ids));
}

std::vector<TokenId> PromptEncoder::stop_tokens() {
  std::vector<TokenId> ids = eos_ids();
  if (!has_tokenizer()) return ids;
  try {
    if (!has_template()) return ids;
  } catch (const InputError&) {
    return ids;  // Plain text needs no template, and a templated row reports the error.
  }
  const Conversation question{.messages = Json::Array(1, message_of("user", "Hello"))};
  const TurnEnd end = find_turn_end(*template_, question, stop_texts(tokenizer(), ids));
  const std::vector<TokenId> closing = tokenizer().encode(end.closing, SpecialTokens::without);
  if (!closing.empty() && tokenizer().is_special(closing.back()) &&
      std::ranges::count(ids, closing.back()) == 0)
    ids.push_back(closing.back());
  return ids;
}

// The template is loaded before the row is processed, so that an error in the model's files does
// not name the row.
const ChatTemplate* PromptEncoder::template_for(const Row& row) {
  if (std::holds_alternative<Row::Text>(row.content)) return nullptr;
  if (has_template()) return template_.get();
  if (std::holds_alternative<Conversation>(row.content)) {
    fail(
        "{}: 'messages' needs a chat template, and the model has none; give 'text', or add a "
        "chat_template.jinja to the model",
        row.where);
  }
  reporter_.warn("the model has no chat template, so prompts are fed as plain text");
  return nullptr;
}

std::vector<Sample> PromptEncoder::text_samples(const Row& row, RowUse use, size_t max_length) {
  const Tokenizer& text_tokenizer = tokenizer();
  const ChatTemplate* chat = template_for(row);
  if (chat == nullptr) {
    std::optional<TokenId> eos;
    if (use == RowUse::train && !eos_ids().empty()) eos = eos_ids().front();
    return {with_row_location(row, [&] { return untemplated_sample(row, text_tokenizer, eos); })};
  }
  const StopTokens stops = stop_texts(text_tokenizer, eos_ids());
  return with_row_location(row, [&]() -> std::vector<Sample> {
    const Conversation conversation = conversation_of(row, *chat, true);
    if (use == RowUse::score) {
      const std::string text = render_for_scoring(*chat, conversation, stops);
      return {{.ids = text_tokenizer.encode(text, SpecialTokens::without)}};
    }
    std::vector<Sample> samples = training_samples(*chat, conversation, stops, max_length);
    if (const std::string lost = find_dropped_context(*chat, conversation); !lost.empty())
      reporter_.warn(fmt::format(
          "the chat template never shows {} to the model, in training or afterwards", lost));
    return samples;
  });
}

std::vector<TokenId> PromptEncoder::encode(const Row& row) {
  if (const auto* ids = std::get_if<Row::Ids>(&row.content)) return *ids;
  const Tokenizer& text_tokenizer = tokenizer();
  const ChatTemplate* chat = template_for(row);
  return with_row_location(row, [&] {
    if (chat != nullptr) {
      // The template writes the special tokens itself; adding them again would double the BOS.
      return text_tokenizer.encode(chat->render(conversation_of(row, *chat, false), true),
                                   SpecialTokens::without);
    }
    if (const auto* text = std::get_if<Row::Text>(&row.content))
      return encode_with_special_tokens(text_tokenizer, text->text);
    return encode_with_special_tokens(text_tokenizer,
                                      plain_prompt(std::get<Row::Prompt>(row.content)));
  });
}

std::vector<Sample> PromptEncoder::samples(const Row& row, RowUse use, size_t max_length) {
  if (use == RowUse::train && !row.training_error.empty())
    fail("{}: {}", row.where, row.training_error);
  std::vector<Sample> samples =
      std::holds_alternative<Row::Ids>(row.content)
          ? with_row_location(row, [&] { return token_samples(row, use); })
          : text_samples(row, use, max_length);
  for (Sample& sample : samples) {
    truncate_sample(sample, max_length);
    sample.where = row.where;
    sample.ends_row = &sample == &samples.back();
  }
  return samples;
}

std::vector<std::string> PromptEncoder::file_names() {
  std::vector<std::string> names = ChatTemplate::file_names();
  std::ranges::copy(TokenizerConfig::file_names(), std::back_inserter(names));
  names.emplace_back(kTokenizerFile);
  return names;
}

}  // namespace shardfit::text
