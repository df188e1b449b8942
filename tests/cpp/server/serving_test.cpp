// Tests the server end to end, with libcurl clients and a tiny model.
#include <curl/curl.h>
#include <gmock/gmock.h>

#include <future>

#include "base/json.h"
#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

constexpr int64_t kNewTokens = 6;

/// Posts `request` and returns the response body. Calls `stay_connected` whenever bytes arrive, and
/// disconnects if it returns false.
std::string post(
    const std::string& url, const Json& request,
    const std::function<bool()>& stay_connected = [] { return true; }) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  const std::string body = request.dump();
  std::string response;
  std::function<bool(std::string_view)> keep = [&](std::string_view bytes) {
    response += bytes;
    return stay_connected();
  };
  const curl_write_callback take = [](char* bytes, size_t /*one*/, size_t count,
                                      void* taker) -> size_t {
    return (*static_cast<decltype(keep)*>(taker))({bytes, count}) ? count : 0;
  };
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROXY, "");
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, take);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &keep);
  curl_easy_perform(curl.get());
  return response;
}

TEST(Serving, ConcurrentClientsMatchSequentialGeneration) {
  constexpr int32_t kClients = 6;
  curl_global_init(CURL_GLOBAL_DEFAULT);
  const TinyModel tiny({.layers = 1});
  Model model(ModelFiles(tiny.path()),
              {.context = 64, .batch = 3, .activations = Activations::float32});
  std::vector<Generation> alone;
  for (int32_t client = 0; client < kClients; ++client) {
    std::vector<int32_t> prompt(35, 7);
    prompt.push_back(client);
    alone.push_back(model.generate(Input::token_ids(prompt), {.max_new_tokens = kNewTokens}));
  }

  Server server({.port = 0});
  auto serving = std::async(std::launch::async, [&] { model.serve(server); });
  const auto ask = [url = server.url() + "/v1/completions"](const Generation& expected) {
    Json request = Json::Object{{"prompt", Json::array_of(expected.prompt_token_ids)},
                                {"max_tokens", kNewTokens},
                                {"return_token_ids", true}};
    EXPECT_THAT(post(url, request),
                testing::HasSubstr("\"token_ids\":" + Json::array_of(expected.token_ids).dump()));
    request.set("stream", true);
    post(url, request, [] { return false; });
    request.set("temperature", -1);
    EXPECT_THAT(post(url, request), testing::HasSubstr("invalid_request_error"));
  };
  std::vector<std::future<void>> clients;
  clients.reserve(alone.size());
  for (const Generation& expected : alone)
    clients.push_back(std::async(std::launch::async, ask, expected));
  for (std::future<void>& client : clients) client.get();
  server.stop();
  serving.get();
  EXPECT_EQ(
      model.generate(Input::token_ids(alone[0].prompt_token_ids), {.max_new_tokens = kNewTokens})
          .token_ids,
      alone[0].token_ids);
}

TEST(Serving, DrainingAnswersWhatWasAccepted) {
  const TinyModel tiny({.layers = 1});
  const ModelFiles files(tiny.path());
  Server server({.port = 0});
  Model model(files, files.plan({.context = 64}, files.prepare_serving(server.options(), 64)));
  auto serving = std::async(std::launch::async, [&] { model.serve(server); });
  const std::string url = server.url() + "/v1/completions";
  const Json request = Json::Object{{"prompt", Json::Array{7}},
                                    {"max_tokens", 20},
                                    {"n", 20},
                                    {"ignore_eos", true},
                                    {"stream", true}};
  const auto drain = [&] {
    server.drain();
    return true;
  };
  const std::string response = post(url, request, drain);
  EXPECT_THAT(response, testing::HasSubstr("\"index\":19"));
  EXPECT_THAT(response, testing::Not(testing::HasSubstr("error")));
  EXPECT_THAT(response, testing::EndsWith("[DONE]\n\n"));
  serving.get();
  EXPECT_EQ(post(url, request), "");
}

TEST(Serving, APortThatIsTakenIsRefusedAtOnce) {
  const Server first({.port = 0});
  EXPECT_TRUE(first.is_local());
  EXPECT_THAT([&] { Server({.port = first.options().port}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("--port")));
}

}  // namespace
}  // namespace shardfit::test
