// Tests that an output folder appears only at commit, and that other runs and files are unharmed.
#include "checkpoint/writer/output_folder.h"

#include "support/scratch.h"

namespace shardfit {
namespace {

using test::error_of;
using test::ScratchFolder;
using testing::HasSubstr;

class OutputFolderTest : public testing::Test {
 protected:
  ScratchFolder scratch;
  fs::path source = scratch.write("source/config.json", "{}").parent_path();
  fs::path target = scratch.path() / "out";

  void finish(OutputFolder& folder) {
    write_file(folder.path() / "config.json", "new");
    folder.commit({});
  }
  auto entries() const { return std::distance(fs::directory_iterator(scratch.path()), {}); }
};

TEST_F(OutputFolderTest, AppearsOnlyAtCommit) {
  OutputFolder folder(target / "", {source});
  EXPECT_FALSE(fs::exists(target));
  finish(folder);
  EXPECT_EQ(read_file(target / "config.json", 9), "new");
  EXPECT_EQ(entries(), 2);
}

TEST_F(OutputFolderTest, LeavesNothingWithoutACommit) {
  write_file(OutputFolder(target, {source}).path() / "part", "x");
  EXPECT_EQ(entries(), 1);
}

TEST_F(OutputFolderTest, ASecondRunIsRefusedAndHarmsNothing) {
  OutputFolder first(target, {source});
  write_file(first.path() / "part", "x");
  EXPECT_THAT(error_of([&] { OutputFolder(target, {source, true}); }), HasSubstr("another run"));
  finish(first);
  EXPECT_TRUE(fs::exists(target / "part"));
}

TEST_F(OutputFolderTest, KeepsAFolderThatAppearedMeanwhile) {
  OutputFolder folder(target, {source});
  scratch.write("out/notes.txt", "mine");
  finish(folder);
  EXPECT_EQ(read_file(target / "config.json", 9), "new");
  EXPECT_EQ(read_file(target / "notes.txt", 9), "mine");
}

TEST_F(OutputFolderTest, AnEarlierResultThatIsTheTeacherIsNotReplaced) {
  scratch.write(".out.shardfit-partial/config.json", "{}");
  scratch.write(".out.shardfit-partial/.shardfit-finished",
                R"({"version": 1, "mode": 448, "files": {"config.json": "config.json"}})");
  const OutputFolder::Options options{.source = source, .overwrite = true, .teacher = target};
  EXPECT_THAT(error_of([&] { OutputFolder(target, options); }), HasSubstr("is being read"));
}

}  // namespace
}  // namespace shardfit
