#include <fmt/core.h>

#include <random>

#include "hub/http.h"
#include "hub/names.h"
#include "hub/response.h"
#include "support/scratch.h"

namespace shardfit::hub {
namespace {

using namespace std::chrono_literals;

TEST(Names, NoAcceptedPathLeavesItsFolder) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string name(random() % 8, '\0');
    for (char& c : name) c = "..//a"[random() % 5];
    if (!is_safe_relative_path(name)) continue;
    ++accepted;
    EXPECT_EQ((std::filesystem::path("/model") / name).lexically_normal(), "/model/" + name);
  }
  EXPECT_GT(accepted, 100);
}

TEST(Response, ReadsBackAnyRange) {
  std::mt19937_64 random(2);
  for (int round = 0; round < 1000; ++round) {
    const uint64_t size = (random() >> (2 + round % 60)) + 1;
    const uint64_t begin = random() % size;
    const Response response{
        206, {{"content-range", fmt::format("bytes {}-{}/{}", begin, size - 1, size)}}};
    const ContentRange range = response.content_range().value_or(ContentRange{});
    EXPECT_EQ(range.begin, begin);
    EXPECT_EQ(range.file_size, size);
  }
}

TEST(Response, RefusesMalformedRanges) {
  for (const char* range :
       {"", "bytes ", "bytes 5-9", "bytes -5-9/10", "bytes 11-12/10", "bytes */*", "bytes 0-1/x",
        "items 0-1/2", "bytes 0-1/99999999999999999999"}) {
    EXPECT_FALSE((Response{206, {{"content-range", range}}}.content_range())) << range;
  }
}

TEST(Response, ARateLimitCountsOnlyWhenItIsUsedUp) {
  const auto wait = [](const char* limit) {
    return Response{429, {{"ratelimit", limit}, {"retry-after", "7"}}}.retry_after();
  };
  EXPECT_EQ(wait("\"api\"; r=0; t=55"), 55s);
  EXPECT_EQ(wait("\"api\";r=3;t=55"), 7s);
}

TEST(Url, AnOriginIsTheSchemeHostAndPort) {
  const Url base{"https://hub.test/org/model", "https://hub.test"};
  const auto origin = [&](const char* to) { return Url::parse(to, &base).value_or(Url{}).origin; };
  for (const char* same : {"/a?b", "../a", "//hub.test/a", "HTTPS://user:word@HUB.test:443/"}) {
    EXPECT_EQ(origin(same), base.origin) << same;
  }
  EXPECT_EQ(origin("http://hub.test/"), "http://hub.test");
  EXPECT_EQ(origin("https://hub.test:8443/"), "https://hub.test:8443");
  EXPECT_EQ(origin("//store.hub.test/"), "https://store.hub.test");
  EXPECT_EQ(origin("https://hub.test@store.test/"), "https://store.test");
  EXPECT_EQ(origin("ftp://hub.test/"), "");
}

}  // namespace
}  // namespace shardfit::hub
