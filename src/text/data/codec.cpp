#include "text/codec.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "text/data/answers.h"

namespace shardfit::text {
namespace {

constexpr const char* kTokenizerFile = "tokenizer.json";

Conversation as_conversation(const Row::Prompt& row, RowUse use) {
  Json::Array messages;
  messages.emplace_back(Json::Object{{"role", "user"}, {"content", row.prompt}});
  if (row.completion && use != RowUse::generate) {
    messages.emplace_back(Json::Object{{"role", "assistant"}, {"content", *row.completion}});
  }
  return {.messages = std::move(messages)};
}

std::vector<bool> labelled(const Row& row, std::span<const TokenId> ids) {
  constexpr int64_t kIgnored = -100;
  const std::string where = row.where + ": 'labels'";
  const auto* labels = row.labels.get_if<Json::Array>();
  if (labels == nullptr || labels->size() != std::get<Row::Ids>(row.content).size()) {
    fail("{} must be a list as long as 'input_ids'", where);
  }
  std::vector<bool> answers(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const double label = JsonField((*labels)[i], where).number();
    answers[i] = label == ids[i];
    if (!answers[i] && label != kIgnored)
      fail("{} must repeat 'input_ids', or be -100, but has {} at index {}", where, label, i);
  }
  return answers;
}

}  // namespace

struct Codec::State {
  FileFinder find_file;
  Reporter reporter;
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  bool sought_tokenizer = false;
  bool sought_template = false;
  bool warned_of_no_template = false;

  const ChatTemplate* find_template() {
    if (!sought_template) chat_template = ChatTemplate::load(find_file);
    sought_template = true;
    return chat_template ? &*chat_template : nullptr;
  }

  const Tokenizer* find_tokenizer() {
    if (!sought_tokenizer) {
      const auto path = find_file(kTokenizerFile, limits::kTokenizerBytes);
      if (path) tokenizer = Tokenizer::load(*path);
    }
    sought_tokenizer = true;
    return tokenizer ? &*tokenizer : nullptr;
  }

  std::string without_template(const Row::Prompt& row, RowUse use) {
    if (!std::exchange(warned_of_no_template, true)) {
      reporter.warn("the model has no chat template, so prompts are fed as plain text");
    }
    return use != RowUse::generate ? row.prompt + row.completion.value_or("") : row.prompt;
  }
};

Codec::Codec(FileFinder find_file, Reporter reporter)
    : state_(std::make_unique<State>(State{std::move(find_file), std::move(reporter)})) {}

Codec::~Codec() = default;

bool Codec::has_tokenizer() {
  return state_->find_tokenizer() != nullptr;
}

bool Codec::template_mentions(std::string_view word) {
  return has_template() && state_->find_template()->mentions(word);
}

bool Codec::has_template() {
  return state_->find_template() != nullptr;
}

const Tokenizer& Codec::tokenizer() {
  const Tokenizer* found = state_->find_tokenizer();
  if (found == nullptr) {
    fail("the model has no {}, which text needs; add that file, or give rows of 'input_ids'",
         kTokenizerFile);
  }
  return *found;
}

std::vector<TokenId> Codec::encode(const Row& row, RowUse use) {
  if (const auto* ids = std::get_if<Row::Ids>(&row.content)) return *ids;

  // Loading comes first: a fault in the model's files is not this row's.
  const Tokenizer& encoder = tokenizer();
  const auto* text = std::get_if<Row::Text>(&row.content);
  const ChatTemplate* chat = text == nullptr ? state_->find_template() : nullptr;

  const auto templated = [&](const Conversation& conversation) {
    if (chat == nullptr) {
      fail(
          "'messages' needs a chat template, and the model has none; give 'text', or add a "
          "chat_template.jinja to the model");
    }
    // The template writes the special tokens itself; adding them again would double the BOS.
    return encoder.encode(chat->render(conversation, use == RowUse::generate),
                          SpecialTokens::without);
  };
  try {
    if (text != nullptr) return encoder.encode(text->text, SpecialTokens::with);
    const auto* prompt = std::get_if<Row::Prompt>(&row.content);
    if (prompt == nullptr) return templated(std::get<Conversation>(row.content));
    if (chat != nullptr) return templated(as_conversation(*prompt, use));
    return encoder.encode(state_->without_template(*prompt, use), SpecialTokens::with);
  } catch (const InputError& error) {
    fail("{}: {}", row.where, error.what());
  }
}

std::vector<bool> Codec::answers(const Row& row, std::span<const TokenId> ids) {
  if (std::holds_alternative<Row::Text>(row.content)) return {};
  if (std::holds_alternative<Row::Ids>(row.content))
    return row.labels.is_null() ? std::vector<bool>() : labelled(row, ids);
  // A token that straddles the edge of an answer counts as coming after it.
  const auto tokens_before = [&](std::string_view start, SpecialTokens special) {
    return std::ranges::mismatch(ids, tokenizer().encode(start, special)).in1 - ids.begin();
  };
  std::vector<bool> marks(ids.size());
  const auto* prompt = std::get_if<Row::Prompt>(&row.content);
  const ChatTemplate* chat = state_->find_template();
  if (chat == nullptr) {
    std::fill(marks.begin() + tokens_before(prompt->prompt, SpecialTokens::with), marks.end(),
              true);
    return marks;
  }
  try {
    const Conversation conversation = prompt != nullptr ? as_conversation(*prompt, RowUse::train)
                                                        : std::get<Conversation>(row.content);
    const std::string text = chat->render(conversation, false);
    find_answers(*chat, conversation, text, [&](Range answer) {
      const int64_t first = tokens_before(text.substr(0, answer.begin), SpecialTokens::without);
      if (first == std::ssize(ids)) return false;
      const int64_t end =
          std::max(first, tokens_before(text.substr(0, answer.end), SpecialTokens::without));
      std::fill(marks.begin() + first, marks.begin() + end, true);
      return true;
    });
  } catch (const InputError& error) {
    fail("{}: {}", row.where, error.what());
  }
  return marks;
}

std::vector<std::string> Codec::file_names() {
  std::vector<std::string> names = ChatTemplate::file_names();
  names.emplace_back(kTokenizerFile);
  return names;
}

}  // namespace shardfit::text
