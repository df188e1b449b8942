#include "hub/settings.h"

#include <list>

#include "hub/client.h"
#include "support/scratch.h"

namespace shardfit::hub {
namespace {

class SettingsTest : public testing::Test {
 protected:
  SettingsTest() {
    for (const char* name :
         {"HF_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE",
          "TRANSFORMERS_OFFLINE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH",
          "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_PROFILE"}) {
      set(name, "");
    }
    set("HOME", home.path());
  }
  ~SettingsTest() override {
    while (!variables.empty()) variables.pop_back();
  }

  Settings set(const char* name, const std::string& value) {
    variables.emplace_back(name, value);
    return Settings::from_environment();
  }
  static std::string secret() { return Token::from_environment().value_or(Token{}).secret; }

  test::ScratchFolder home;
  std::list<test::ScopedVariable> variables;
};

TEST_F(SettingsTest, EachCacheVariableOverridesTheOneBefore) {
  EXPECT_EQ(Settings::from_environment().cache, home.path() / ".cache/huggingface/hub");
  EXPECT_EQ(set("XDG_CACHE_HOME", "/xdg").cache, "/xdg/huggingface/hub");
  EXPECT_EQ(set("HF_HOME", "~/hf").cache, home.path() / "hf/hub");
  EXPECT_EQ(set("HUGGINGFACE_HUB_CACHE", "$HOME/old").cache, home.path() / "old");
  EXPECT_EQ(set("HF_HUB_CACHE", "${HOME}/new").cache, home.path() / "new");
}

TEST_F(SettingsTest, EachTokenSourceOverridesTheOneBefore) {
  EXPECT_EQ(secret(), "");
  home.write(".cache/huggingface/token", "\xEF\xBB\xBFsaved\r\n");
  EXPECT_EQ(secret(), "saved");
  set("HF_TOKEN_PATH", home.write("other", "named"));
  EXPECT_EQ(secret(), "named");
  set("HUGGING_FACE_HUB_TOKEN", "old");
  EXPECT_EQ(secret(), "old");
  set("HF_TOKEN", " new\n");
  EXPECT_EQ(secret(), "new");
  set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  EXPECT_EQ(secret(), "");
}

TEST_F(SettingsTest, OnlyFourWordsMeanOffline) {
  EXPECT_EQ(set("TRANSFORMERS_OFFLINE", "1").offline, "TRANSFORMERS_OFFLINE");
  for (const char* yes : {"1", "ON", "Yes", "true"})
    EXPECT_TRUE(set("HF_HUB_OFFLINE", yes).offline);
  for (const char* no : {"0", "2", "y", "false"}) EXPECT_FALSE(set("HF_HUB_OFFLINE", no).offline);
}

TEST_F(SettingsTest, TheEndpointIsAnHttpUrl) {
  EXPECT_EQ(set("HF_ENDPOINT", "http://127.0.0.1/hub/").endpoint, "http://127.0.0.1/hub");
  for (const char* endpoint : {"127.0.0.1", "file:///hub"}) {
    const Settings settings = set("HF_ENDPOINT", endpoint);
    EXPECT_THAT(test::error_of([&] { Client(settings, "org/model", {}); }),
                testing::HasSubstr("HF_ENDPOINT must be"));
  }
}

}  // namespace
}  // namespace shardfit::hub
