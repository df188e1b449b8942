#include <curl/curl.h>
#include <gmock/gmock.h>

#include <future>

#include "base/json.h"
#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

constexpr int64_t kNewTokens = 6;

/// With `leaves`, the client hangs up on the first bytes.
std::string post(const std::string& url, const Json& request, bool leaves = false) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  const std::string body = request.dump();
  std::string answer;
  const curl_write_callback take = [](char* bytes, size_t /*one*/, size_t count,
                                      void* kept) -> size_t {
    if (kept == nullptr) return 0;
    static_cast<std::string*>(kept)->append(bytes, count);
    return count;
  };
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROXY, "");
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, take);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, leaves ? nullptr : &answer);
  curl_easy_perform(curl.get());
  return answer;
}

TEST(Serving, ClientsAtOnceGetWhatEachWouldAlone) {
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
    post(url, request, true);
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

TEST(Serving, APortThatIsTakenIsRefusedAtOnce) {
  const Server first({.port = 0});
  EXPECT_TRUE(first.is_local());
  EXPECT_THAT([&] { Server({.port = first.options().port}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("--port")));
}

}  // namespace
}  // namespace shardfit::test
