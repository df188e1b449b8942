#include "text/prompt_encoder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/warn_once.h"
#include "text/data/message_forms.h"
#include "text/data/messages.h"
#include "text/data/samples.h"

namespace shardfit::text {
namespace {

Conversation as_conversation(const Row::Prompt& row, bool with_completion) {
  Json::Array messages;
  if (row.system) messages.push_back(message_of("system", *row.system));
  messages.push_back(message_of("user", row.prompt));
  if (row.completion && with_completion)
    messages.push_back(message_of("assistant", *row.completion));
  return {.messages = std::move(messages)};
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

struct PromptEncoder::State {
  PromptEncoderSources sources;
  Reporter reporter;
  std::optional<TokenizerConfig> config;
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  std::optional<std::vector<TokenId>> eos_ids;
  bool adapter_has_config = false;
  bool searched_tokenizer = false;
  bool searched_template = false;

  std::optional<std::filesystem::path> in_adapter(const char* name, uint64_t limit) const {
    return sources.adapter ? sources.adapter(name, limit) : std::nullopt;
  }

  const TokenizerConfig& find_config() {
    if (config) return *config;
    adapter_has_config = in_adapter(TokenizerConfig::kFile, limits::kConfigBytes).has_value();
    return config.emplace(
        TokenizerConfig::read(adapter_has_config ? sources.adapter : sources.model));
  }

  const ChatTemplate* find_template() {
    if (!searched_template) {
      const TokenizerConfig& used = find_config();
      const TokenizerConfig none;
      if (sources.adapter)
        chat_template = ChatTemplate::load(sources.adapter, adapter_has_config ? used : none, used);
      if (!chat_template && adapter_has_config) {
        chat_template =
            ChatTemplate::load(sources.model, TokenizerConfig::read(sources.model), used);
      } else if (!chat_template) {
        chat_template = ChatTemplate::load(sources.model, used, used);
      }
    }
    searched_template = true;
    return chat_template ? &*chat_template : nullptr;
  }

  const Tokenizer* find_tokenizer() {
    if (!searched_tokenizer) {
      auto path = in_adapter(kTokenizerFile, limits::kTokenizerBytes);
      if (!path) path = sources.model(kTokenizerFile, limits::kTokenizerBytes);
      if (path) tokenizer = Tokenizer::load(*path, &find_config());
    }
    searched_tokenizer = true;
    return tokenizer ? &*tokenizer : nullptr;
  }

  // The tokenizer's `eos_token` comes first, since TRL ends a text with it.
  const std::vector<TokenId>& find_eos_ids() {
    if (eos_ids) return *eos_ids;
    std::vector<TokenId> ids =
        sources.declared_eos ? sources.declared_eos() : std::vector<TokenId>();
    std::erase_if(ids, [](TokenId id) { return id < 0; });
    if (const Tokenizer* found = find_tokenizer()) {
      const auto& names = find_config().named_tokens;
      const auto name = names.find("eos_token");
      if (const auto id = name != names.end() ? found->find(name->second) : std::nullopt) {
        std::erase(ids, *id);
        ids.insert(ids.begin(), *id);
      }
    }
    return eos_ids.emplace(std::move(ids));
  }

  std::optional<TokenId> eos_token() {
    return find_eos_ids().empty() ? std::nullopt : std::optional(find_eos_ids().front());
  }

  StopTokens stop_texts(const Tokenizer& text_tokenizer) {
    StopTokens stops{text_tokenizer};
    for (const TokenId id : find_eos_ids()) {
      if (std::string text = text_tokenizer.decode({&id, 1}, SpecialTokens::with); !text.empty())
        stops.all.push_back(std::move(text));
    }
    if (!stops.all.empty()) stops.eos = stops.all.front();
    return stops;
  }

  // The template is loaded before the row is processed, so that an error in the model's files does
  // not name the row.
  const ChatTemplate* template_for(const Row& row) {
    if (std::holds_alternative<Row::Text>(row.content)) return nullptr;
    if (const ChatTemplate* chat = find_template()) return chat;
    if (std::holds_alternative<Conversation>(row.content)) {
      fail(
          "{}: 'messages' needs a chat template, and the model has none; give 'text', or add a "
          "chat_template.jinja to the model",
          row.where);
    }
    reporter.warn("the model has no chat template, so prompts are fed as plain text");
    return nullptr;
  }

  static Conversation conversation_of(const Row& row, const ChatTemplate& chat,
                                      bool with_completion) {
    if (const auto* prompt = std::get_if<Row::Prompt>(&row.content))
      return as_conversation(*prompt, with_completion);
    return adapt_to_template(chat, std::get<Conversation>(row.content));
  }

  static std::string plain_prompt(const Row::Prompt& row) {
    return row.system ? *row.system + "\n\n" + row.prompt : row.prompt;
  }

  static Sample untemplated_sample(const Row& row, const Tokenizer& text_tokenizer,
                                   std::optional<TokenId> eos) {
    if (const auto* text = std::get_if<Row::Text>(&row.content))
      return plain_sample(text_tokenizer, "", text->text, text->text.empty() ? std::nullopt : eos);
    const auto& pair = std::get<Row::Prompt>(row.content);
    if (pair.completion)
      return plain_sample(text_tokenizer, plain_prompt(pair), *pair.completion, eos);
    Sample sample{.ids = encode_with_special_tokens(text_tokenizer, plain_prompt(pair))};
    sample.loss_mask.resize(sample.ids.size());
    return sample;
  }

  std::vector<Sample> trained_samples(const Conversation& conversation, const ChatTemplate& chat,
                                      const StopTokens& stops, size_t max_length) const {
    size_t safe_bytes = max_length;  // A shorter prompt fits, since a token has at least a byte.
    const auto is_too_long = [&](std::string_view prompt) {
      if (prompt.size() < safe_bytes) return false;
      const size_t tokens = stops.tokenizer.encode(prompt, SpecialTokens::without).size();
      safe_bytes = prompt.size() + max_length - std::min(tokens, max_length);
      return tokens >= max_length;
    };
    std::vector<Sample> samples;
    for (const Transcript& transcript : render_transcripts(chat, conversation, stops, is_too_long))
      samples.push_back(transcript_sample(stops.tokenizer, transcript));
    if (samples.empty()) samples.emplace_back();
    if (const std::string lost = find_dropped_context(chat, conversation); !lost.empty())
      reporter.warn(fmt::format(
          "the chat template never shows {} to the model, in training or afterwards", lost));
    return samples;
  }

  std::vector<Sample> text_samples(const Row& row, RowUse use, size_t max_length,
                                   const Tokenizer& text_tokenizer) {
    const ChatTemplate* chat = template_for(row);
    if (chat == nullptr) {
      const std::optional<TokenId> eos = use == RowUse::train ? eos_token() : std::nullopt;
      return {with_row_location(row, [&] { return untemplated_sample(row, text_tokenizer, eos); })};
    }
    const StopTokens stops = stop_texts(text_tokenizer);
    return with_row_location(row, [&]() -> std::vector<Sample> {
      const Conversation conversation = conversation_of(row, *chat, true);
      if (use == RowUse::train) return trained_samples(conversation, *chat, stops, max_length);
      return {{.ids = text_tokenizer.encode(render_for_scoring(*chat, conversation, stops),
                                            SpecialTokens::without)}};
    });
  }

  std::optional<TokenId> template_end_token() {
    const Tokenizer* text_tokenizer = find_tokenizer();
    if (text_tokenizer == nullptr) return std::nullopt;
    try {
      if (find_template() == nullptr) return std::nullopt;
    } catch (const InputError&) {
      return std::nullopt;  // Plain text needs no template, and a templated row reports the error.
    }
    const Conversation question{.messages = Json::Array(1, message_of("user", "Hello"))};
    const TurnEnd end = TurnEnd::find(*find_template(), question, stop_texts(*text_tokenizer));
    const std::vector<TokenId> ids = text_tokenizer->encode(end.closing, SpecialTokens::without);
    if (ids.empty() || !text_tokenizer->is_special(ids.back())) return std::nullopt;
    return ids.back();
  }
};

PromptEncoder::PromptEncoder(PromptEncoderSources sources, Reporter reporter)
    : state_(std::make_unique<State>(
          State{std::move(sources), deduplicate_warnings(std::move(reporter))})) {}

PromptEncoder::~PromptEncoder() = default;

bool PromptEncoder::has_tokenizer() {
  return state_->find_tokenizer() != nullptr;
}

bool PromptEncoder::template_mentions(std::string_view word) {
  return has_template() && state_->find_template()->mentions(word);
}

bool PromptEncoder::has_template() {
  return state_->find_template() != nullptr;
}

const Tokenizer& PromptEncoder::tokenizer() {
  const Tokenizer* found = state_->find_tokenizer();
  if (found == nullptr) {
    fail("the model has no {}, which text needs; add that file, or give rows of 'input_ids'",
         kTokenizerFile);
  }
  return *found;
}

std::optional<TokenId> PromptEncoder::eos_token() {
  return state_->eos_token();
}

std::vector<TokenId> PromptEncoder::stop_tokens() {
  std::vector<TokenId> ids = state_->find_eos_ids();
  const std::optional<TokenId> end = state_->template_end_token();
  if (end && std::ranges::count(ids, *end) == 0) ids.push_back(*end);
  return ids;
}

std::vector<TokenId> PromptEncoder::encode(const Row& row) {
  if (const auto* ids = std::get_if<Row::Ids>(&row.content)) return *ids;
  const Tokenizer& text_tokenizer = tokenizer();
  const ChatTemplate* chat = state_->template_for(row);
  return with_row_location(row, [&] {
    if (chat != nullptr) {
      // The template writes the special tokens itself; adding them again would double the BOS.
      return text_tokenizer.encode(chat->render(State::conversation_of(row, *chat, false), true),
                                   SpecialTokens::without);
    }
    if (const auto* text = std::get_if<Row::Text>(&row.content))
      return encode_with_special_tokens(text_tokenizer, text->text);
    return encode_with_special_tokens(text_tokenizer,
                                      State::plain_prompt(std::get<Row::Prompt>(row.content)));
  });
}

std::vector<Sample> PromptEncoder::samples(const Row& row, RowUse use, size_t max_length) {
  if (use == RowUse::train && !row.training_error.empty())
    fail("{}: {}", row.where, row.training_error);
  std::vector<Sample> samples =
      std::holds_alternative<Row::Ids>(row.content)
          ? with_row_location(row, [&] { return token_samples(row, use); })
          : state_->text_samples(row, use, max_length, tokenizer());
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
