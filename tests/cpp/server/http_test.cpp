// Tests request parsing, the access policy and LazyText, without sockets.
#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "server/access_policy.h"
#include "server/lazy_text.h"
#include "server/request_reader.h"

namespace shardfit::server {
namespace {

TEST(RequestReader, GivesTheSameBodiesHoweverTheBytesAreCut) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<std::string> sent;
    std::string bytes;
    for (int i = 0; i < 3; ++i) {
      std::string& body = sent.emplace_back();
      std::string chunks;
      for (uint32_t left = random() % 4; left > 0; --left) {
        const std::string chunk(1 + random() % 300, "a\r\n0"[random() % 4]);
        body += chunk;
        chunks += fmt::format("{:x}\r\n{}\r\n", chunk.size(), chunk);
      }
      bytes += "POST /x?y HTTP/1.1\r\nHost: localhost\r\n";
      bytes += random() % 2 == 0 ? fmt::format("Content-Length: {}\r\n\r\n{}", body.size(), body)
                                 : "Transfer-Encoding: chunked\r\n\r\n" + chunks + "0\r\n\r\n";
    }

    RequestReader reader(1024);
    std::vector<std::string> found;
    for (size_t at = 0, size = 0; at < bytes.size(); at += size) {
      size = 1 + random() % (1 + round);
      reader.add(std::string_view(bytes).substr(at, size));
      ASSERT_LE(reader.bytes(), at + size);
      for (auto state = reader.next(); state != RequestReader::ParseState::needs_more;
           state = reader.next()) {
        ASSERT_EQ(reader.request().path, "/x");
        if (state == RequestReader::ParseState::complete) found.push_back(reader.take().body);
      }
    }
    ASSERT_EQ(found, sent);
    ASSERT_EQ(reader.bytes(), 0);
  }
}

TEST(RequestReader, RefusesALineThatNeverEnds) {
  for (const char* start : {"GET /", "GET / HTTP/1.1\r\nA: ",
                            "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;"}) {
    RequestReader reader(1024);
    reader.add(start);
    const auto send_on = [&] {
      for (int i = 0; i < 70; ++i) {
        reader.next();
        reader.add(std::string(1024, 'a'));
      }
    };
    EXPECT_THROW(send_on(), HttpError) << start;
  }
}

TEST(AccessPolicy, RejectsNamesThatOnlyContainAnAllowedName) {
  const AccessPolicy access({.allow_origin = {"https://good.test"}, .allow_host = {"good.test"}},
                            {"127.0.0.1", 8000, true});
  const std::vector<std::string> pieces = {"localhost", "127.0.0.1", "[::1]", "good.test", ":8000",
                                           "http://",   "https://",  ".",     "@",         "/",
                                           ":",         "#",         " ",     "-"};
  std::mt19937 random(1);
  const auto some = [&] {
    std::string text;
    for (uint32_t left = random() % 4; left > 0; --left) text += pieces[random() % pieces.size()];
    return text;
  };
  EXPECT_FALSE(access.rejection_reason({.host = "good.test:1", .origin = "https://good.test"}));
  for (int round = 0; round < 5000; ++round) {
    const std::string name = some() + "evil.test" + (round % 2 == 0 ? "" : ":8000");
    ASSERT_TRUE(access.rejection_reason({.host = name})) << name;
    ASSERT_TRUE(access.rejection_reason({.origin = "https://" + name})) << name;
    ASSERT_EQ(access.cors_headers({.origin = name}), "") << name;
  }
}

TEST(AccessPolicy, AServerForOtherMachinesTakesAnyNameUntilOneIsGiven) {
  const Address everywhere{"0.0.0.0", 8000, false};
  const AccessPolicy open({}, everywhere);
  EXPECT_FALSE(open.rejection_reason({.host = "llm:8000"}));
  EXPECT_TRUE(open.rejection_reason({.host = "llm:8000", .origin = "http://llm:8000"}));
  const AccessPolicy named({.allow_host = {"llm"}}, everywhere);
  EXPECT_FALSE(named.rejection_reason({.host = "llm:8000"}));
  EXPECT_FALSE(named.rejection_reason({.host = "192.0.2.1:8000"}));
  EXPECT_TRUE(named.rejection_reason({.host = "other:8000"}));
  EXPECT_FALSE(
      AccessPolicy({.allow_origin = {"*"}}, everywhere).rejection_reason({.origin = "null"}));
}

TEST(LazyText, GivesWhatWasAddedHoweverItIsTaken) {
  std::mt19937 random(1);
  LazyText text;
  std::string expected;
  std::string taken;
  for (int round = 0; round < 2000; ++round) {
    const size_t count = random() % 4;
    const std::string plain(random() % 3 == 0 ? 0 : random() % 6000, 'a' + round % 26);
    text.add(plain).add(LazyText::array(
        count, [](size_t i) { return std::to_string(i); }, 100));
    expected += plain + "[" + std::string("0,1,2").substr(0, count == 0 ? 0 : 2 * count - 1) + "]";
    taken += text.take(random() % 4000);
  }
  EXPECT_EQ(taken + text.take(SIZE_MAX), expected);
  EXPECT_EQ(text.bytes(), 0);
}

}  // namespace
}  // namespace shardfit::server
