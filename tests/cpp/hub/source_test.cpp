#include "hub/source.h"

#include <sys/stat.h>

#include "support/scratch.h"

namespace shardfit::hub {
namespace {

using test::error_of;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class SourceTest : public testing::Test {
 protected:
  std::unique_ptr<Source> open() const { return open_source(folder.path(), "", {}); }

  test::ScratchFolder folder;
  test::ScopedVariable offline{"HF_HUB_OFFLINE", "1"};
};

TEST_F(SourceTest, ReadsAFolder) {
  const auto path = folder.write("sub/file", "0123456789");
  const auto source = open();
  EXPECT_EQ(source->commit(), std::nullopt);
  EXPECT_EQ(source->size("sub/file"), 10U);
  EXPECT_EQ(source->fetch("sub/file", 10), path);
  EXPECT_EQ(source->read("sub/file", 2, 3), "234");
  EXPECT_EQ(source->read("sub/file", 8, UINT64_MAX), "89");
  EXPECT_EQ(source->read("sub/file", UINT64_MAX, 2), "");
  EXPECT_THAT(error_of([&] { source->fetch("sub/file", 9); }), HasSubstr("limit of 9 B"));
}

TEST_F(SourceTest, AMissingFileIsAnErrorOnlyToRead) {
  EXPECT_EQ(open()->size("none"), std::nullopt);
  EXPECT_EQ(open()->fetch("none"), std::nullopt);
  EXPECT_THAT(error_of([&] { open()->read("none", 0, 1); }), HasSubstr("has no 'none'"));
}

TEST_F(SourceTest, RefusesWhatIsNotARegularFile) {
  ASSERT_EQ(::mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(error_of([&] { open()->fetch("pipe"); }), HasSubstr("not a regular file"));
}

TEST_F(SourceTest, RefusesALinkToNothing) {
  std::filesystem::create_symlink("../../blobs/gone", folder.path() / "generation_config.json");
  EXPECT_THAT(error_of([&] { open()->fetch("generation_config.json"); }), HasSubstr("broken link"));
}

TEST_F(SourceTest, RefusesNamesThatLeadOutside) {
  for (const char* name : {"", "..", "../x", "a/../../x", "/x", "a\\..\\x", "a\nb"}) {
    EXPECT_THAT(error_of([&] { open()->size(name); }), HasSubstr("outside the model's folder"));
    if (*name == '\0') continue;
    EXPECT_THAT(error_of([&] { open_source("org/model", name, {}); }), HasSubstr("not the name"));
  }
}

TEST_F(SourceTest, WarnsThatAFolderHasNoRevisions) {
  std::vector<std::string> warnings;
  open_source(folder.path(), "v2", {[&](std::string_view text) { warnings.emplace_back(text); }});
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("revision is ignored")));
}

TEST_F(SourceTest, AFilePathErrorSuggestsItsFolder) {
  const auto file = folder.write("model/model.safetensors", "");
  EXPECT_THAT(error_of([&] { open_source(file, "", {}); }),
              HasSubstr("folder, such as '" + file.parent_path().string() + "'"));
}

TEST_F(SourceTest, AMistypedPathErrorMentionsFolderAndHubId) {
  for (const char* model :
       {"", "./typo", "/no/such", "a/b/c", "a b", "a--b", "x.git", "org/typo"}) {
    EXPECT_THAT(error_of([&] { open_source(model, "", {}); }),
                AllOf(HasSubstr("neither a folder"), HasSubstr("nor a hub")));
  }
}

}  // namespace
}  // namespace shardfit::hub
