#include "server/completion_request.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/tensor_roles.h"
#include "engine/scheduler.h"
#include "engine/scoring.h"

namespace shardfit::server {
namespace {

constexpr const char* kBody = "the request";

// These fields only identify the caller, or affect billing or caching.
const Words kIgnoredFields = {"model",
                              "user",
                              "metadata",
                              "store",
                              "service_tier",
                              "safety_identifier",
                              "prompt_cache_key",
                              "prediction"};
const Words kSamplingFields = {"max_tokens",
                               "temperature",
                               "top_p",
                               "top_k",
                               "min_p",
                               "repetition_penalty",
                               "presence_penalty",
                               "frequency_penalty",
                               "logit_bias",
                               "seed",
                               "stop",
                               "ignore_eos",
                               "n",
                               "logprobs",
                               "stream",
                               "stream_options",
                               "return_token_ids"};
const Words kChatFields = {"messages", "tools", "tool_choice", "chat_template_kwargs"};

/// Whether `value` has no effect. Clients send many unsupported parameters at such neutral values.
bool is_noop_value(const JsonField& body, std::string_view name, const Json& value) {
  if (value.is_null() || value == Json::Array() || value == Json::Object()) return true;
  if (name == "suffix") return value == "";
  if (name == "best_of") return value == (body["n"].given() ? body["n"].json() : Json(1));
  if (name == "response_format") return value == Json::Object{{"type", "text"}};
  if (name == "modalities") return value == Json::Array{"text"};
  if (is_one_of(name, {"add_generation_prompt", "skip_special_tokens"})) return value == true;
  return is_one_of(name, {"echo", "use_beam_search", "continue_final_message"}) && value == false;
}

void allow_only(const JsonField& body, std::initializer_list<Words> lists) {
  for (const auto& [name, field] : body.members()) {
    const auto has_it = [&key = name](Words names) { return is_one_of(key, names); };
    if (has_it(kIgnoredFields) || std::ranges::any_of(lists, has_it) ||
        is_noop_value(body, name, field.json()))
      continue;
    field.reject("is not supported; leave it out");
  }
}

std::vector<JsonField> items_within(const JsonField& list, int64_t limit) {
  const auto* items = list.is<Json::Array>() ? list.json().get_if<Json::Array>() : nullptr;
  if (items != nullptr && std::ssize(*items) > limit)
    list.reject(fmt::format("has more than the limit of {} entries", limit));
  return list.items();
}

std::optional<double> number_within(const JsonField& field, double lowest, double highest) {
  if (!field.given()) return std::nullopt;
  if (field.number() < lowest || field.number() > highest)
    field.reject(fmt::format("must be from {} to {}", lowest, highest));
  return field.number();
}

std::vector<std::string> read_stops(const JsonField& field) {
  std::vector<std::string> stops;
  if (!field.given()) return stops;
  for (const JsonField& stop :
       field.is<Json::Array>() ? items_within(field, limits::kStopStrings) : std::vector{field}) {
    if (std::ssize(stop.string()) > limits::kStopBytes)
      stop.reject(fmt::format("is longer than the limit of {} bytes", limits::kStopBytes));
    if (!stop.string().empty()) stops.push_back(stop.string());
  }
  return stops;
}

GenerationSettings read_settings(const JsonField& body, const JsonField& max_tokens,
                                 int64_t default_max_tokens, const ServedModel& model) {
  constexpr double kAny = 1e9;
  GenerationOptions options{.temperature = number_within(body["temperature"], 0, kAny),
                            .top_p = number_within(body["top_p"], 0, 1),
                            .min_p = number_within(body["min_p"], 0, 1),
                            .stop = read_stops(body["stop"]),
                            .ignore_eos = body["ignore_eos"].boolean_or(false)};
  if (max_tokens.given()) options.max_new_tokens = max_tokens.integer(0, INT64_MAX);
  if (body["top_k"].given())
    options.top_k = std::max<int64_t>(body["top_k"].integer(-1, INT64_MAX), 0);
  if (body["repetition_penalty"].given())
    options.repetition_penalty = body["repetition_penalty"].positive_number();
  if (body["seed"].given()) options.seed = body["seed"].integer(INT64_MIN, INT64_MAX);
  GenerationSettings settings = resolve(options, model.defaults, default_max_tokens);
  for (const std::string& stop : options.stop) {
    // A special token never appears in the decoded text, so it has to be matched by id.
    const text::Tokenizer& tokenizer = model.prompt_encoder.tokenizer();
    const std::optional<TokenId> token = tokenizer.find(stop);
    if (token && tokenizer.is_special(*token)) settings.eos.push_back(*token);
  }
  settings.presence_penalty = static_cast<float>(
      number_within(body["presence_penalty"], -2, 2).value_or(settings.presence_penalty));
  settings.frequency_penalty = static_cast<float>(
      number_within(body["frequency_penalty"], -2, 2).value_or(settings.frequency_penalty));
  if (!body["logit_bias"].given()) return settings;
  for (const auto& [key, bias] : body["logit_bias"].members()) {
    const int64_t token = parse_integer(key).value_or(-1);
    if (token < 0 || token >= model.vocab_size)
      bias.reject("names no token of the model's vocabulary");
    settings.logit_bias.emplace_back(token, number_within(bias, -100, 100).value_or(0));
  }
  return settings;
}

CompletionRequest read_common(const JsonField& body) {
  CompletionRequest request{.choices_per_prompt = body["n"].integer_or(1, 1, limits::kPrompts),
                            .stream = body["stream"].boolean_or(false),
                            .return_token_ids = body["return_token_ids"].boolean_or(false)};
  const JsonField options = body["stream_options"];
  request.include_usage = options.given() && options["include_usage"].boolean_or(false);
  return request;
}

void check_size(const CompletionRequest& request, const ServedModel& model) {
  if (request.choices() > limits::kPrompts)
    fail("the prompts times 'n' are above the limit of {}", limits::kPrompts);
  int64_t scored = 0;
  for (const CompletionRequest::Prompt& prompt : request.prompts) {
    const int64_t length = std::ssize(prompt.ids);
    scored += (request.echo ? length : 0) +
              std::min(request.settings.max_new_tokens, model.context - length);
  }
  if (!request.top_logprobs || scored * request.choices_per_prompt * (1 + *request.top_logprobs) <=
                                   limits::kResponseLogprobs)
    return;
  fail("the answer could have more than the limit of {} logprobs; send fewer prompts at once",
       limits::kResponseLogprobs);
}

void check_length(const CompletionRequest& request, std::span<const TokenId> ids,
                  const std::string& where, const ServedModel& model) {
  (request.settings.max_new_tokens == 0 ? check_scoring_input : check_prompt)(ids, model.vocab_size,
                                                                              model.context, where);
}

// Rejects a prompt that is far too long, without the cost of tokenizing all of it.
void check_may_fit(const JsonField& prompt, const ServedModel& model) {
  constexpr size_t kPieceBytes = 256 * kKiB;
  int64_t tokens = prompt.is<Json::Array>() ? std::ssize(*prompt.json().get_if<Json::Array>()) : 0;
  if (prompt.is<std::string>() && prompt.string().size() > kPieceBytes) {
    text::StreamEncoder encoder(model.prompt_encoder.tokenizer());
    const std::string_view text = prompt.string();
    for (size_t at = 0; at < text.size() && tokens <= model.context; at += kPieceBytes)
      tokens += std::ssize(encoder.push(text.substr(at, kPieceBytes)));
  }
  if (tokens > model.context)
    prompt.reject(fmt::format(
        "has more tokens than the context of {}; shorten it or raise --context", model.context));
}

std::vector<TokenId> read_ids(const JsonField& list, const ServedModel& model) {
  const text::Row row = text::parse_row(Json::Object{{"input_ids", list.json()}}, list.where());
  return model.prompt_encoder.encode(row);
}

bool offers_tools(const JsonField& body) {
  const JsonField choice = body["tool_choice"];
  if (choice.given() && choice.json() != "auto" && choice.json() != "none") {
    choice.reject("must be 'auto' or 'none', as a call cannot be forced");
  }
  return body["tools"].given() && body["tools"].json() != Json::Array() &&
         choice.string_or("auto") == "auto";
}

std::vector<TokenId> read_conversation(const JsonField& body, const ServedModel& model) {
  items_within(body["messages"], limits::kMessages);
  Json::Object row = {{"messages", body["messages"].json()}};
  if (offers_tools(body)) row.emplace_back("tools", body["tools"].json());
  if (const JsonField more = body["chat_template_kwargs"]; more.given())
    row.emplace_back("chat_template_kwargs", more.json());
  return model.prompt_encoder.encode(text::parse_row(std::move(row), kBody));
}

std::vector<TokenId> read_text(const JsonField& body, const JsonField& text,
                               const ServedModel& model) {
  if (body["add_special_tokens"].boolean_or(true))
    return model.prompt_encoder.encode({text::Row::Text{text.string()}, text.where()});
  return model.prompt_encoder.tokenizer().encode(text.string(), text::SpecialTokens::without);
}

}  // namespace

CompletionRequest read_completion(const Json& document, const ServedModel& model) {
  constexpr int64_t kDefaultMaxTokens = 16;
  const JsonField body(document, kBody);
  allow_only(body, {kSamplingFields, {"prompt", "echo", "add_special_tokens"}});
  CompletionRequest request = read_common(body);
  request.settings = read_settings(body, body["max_tokens"], kDefaultMaxTokens, model);
  request.echo = body["echo"].boolean_or(false);
  if (body["logprobs"].given() && body["logprobs"].json() != false)
    request.top_logprobs = body["logprobs"].integer(0, limits::kTopLogprobs);

  const JsonField given = body["prompt"];
  const auto* list = given.json().get_if<Json::Array>();
  const bool is_batch = list != nullptr && !list->empty() &&
                        (list->front().get_if<std::string>() != nullptr ||
                         list->front().get_if<Json::Array>() != nullptr);
  for (const JsonField& field :
       is_batch ? items_within(given, limits::kPrompts) : std::vector{given}) {
    check_may_fit(field, model);
    const bool is_text = !field.is<Json::Array>();
    CompletionRequest::Prompt& prompt = request.prompts.emplace_back(CompletionRequest::Prompt{
        is_text ? read_text(body, field, model) : read_ids(field, model)});
    check_length(request, prompt.ids, field.where(), model);
    if (!request.echo || !model.prompt_encoder.has_tokenizer()) continue;
    prompt.echo_text =
        is_text ? field.string()
                : model.prompt_encoder.tokenizer().decode(prompt.ids, text::SpecialTokens::with);
  }
  check_size(request, model);
  return request;
}

CompletionRequest read_chat(const Json& document, const ServedModel& model) {
  const JsonField body(document, kBody);
  allow_only(body, {kSamplingFields,
                    kChatFields,
                    {"max_completion_tokens", "top_logprobs", "parallel_tool_calls"}});
  CompletionRequest request = read_common(body);
  request.is_chat = true;
  request.settings = read_settings(
      body, body[body["max_completion_tokens"].given() ? "max_completion_tokens" : "max_tokens"],
      model.context, model);
  const int64_t top = body["top_logprobs"].integer_or(0, 0, limits::kTopLogprobs);
  if (body["logprobs"].boolean_or(false)) request.top_logprobs = top;
  if (top > 0 && !request.top_logprobs) body["top_logprobs"].reject("needs 'logprobs' to be true");
  if (offers_tools(body)) {
    for (const JsonField& tool : body["tools"].items())
      request.tools.push_back(read_tool(tool["function"]));
  }
  request.single_tool_call = !body["parallel_tool_calls"].boolean_or(true);
  if (!request.tools.empty() && !model.prompt_encoder.template_mentions("tool")) {
    body["tools"].reject(
        "cannot be shown to the model, as its chat template has no place for them");
  }
  if (!request.tools.empty() && model.prompt_encoder.template_mentions("<|tool_call>")) {
    body["tools"].reject("would be called in Gemma 4's form, which is not supported");
  }
  for (const JsonField& message : items_within(body["messages"], limits::kMessages)) {
    if (message["role"].json() == "user" && message["content"].is<std::string>())
      check_may_fit(message["content"], model);
  }
  request.prompts = {{read_conversation(body, model)}};
  check_length(request, request.prompts.front().ids, "the conversation", model);
  check_size(request, model);
  return request;
}

std::vector<TokenId> tokenize(const Json& document, const ServedModel& model) {
  const JsonField body(document, kBody);
  allow_only(body, {kChatFields, {"prompt", "content", "add_special_tokens"}});
  return body["messages"].given()
             ? read_conversation(body, model)
             : read_text(body, body[body["content"].given() ? "content" : "prompt"], model);
}

std::string detokenize(const Json& document, const ServedModel& model) {
  const JsonField body(document, kBody);
  allow_only(body, {{"tokens"}});
  const std::vector<TokenId> ids = read_ids(body["tokens"], model);
  if (!ids.empty()) check_tokens(ids, model.vocab_size, body["tokens"].where());
  return model.prompt_encoder.tokenizer().decode(ids, text::SpecialTokens::with);
}

}  // namespace shardfit::server
