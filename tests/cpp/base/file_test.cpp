// Tests file reads, atomic writes and their error messages.
#include "base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <thread>

#include "base/limits.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Makes writes fail past `bytes` of a file, as on a full disk.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &previous_);
    const rlimit lowered{bytes, previous_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &lowered);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    ::setrlimit(RLIMIT_FSIZE, &previous_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit previous_{};
};

class FileTest : public testing::Test {
 protected:
  std::vector<fs::path> entries() const {
    return {fs::directory_iterator(folder.path()), fs::directory_iterator()};
  }

  const ScratchFolder folder;
  const fs::path path = folder.path() / "data.bin";
};

TEST_F(FileTest, ReadsAtAnOffsetUntilTheFileIsTruncated) {
  write_file(path, "0123456789");
  const File file = File::open_to_read(path);
  std::string bytes(4, ' ');
  const auto read = [&] { file.read_at(6, std::as_writable_bytes(std::span(bytes))); };
  read();
  EXPECT_EQ(bytes, "6789");
  fs::resize_file(path, 8);
  EXPECT_THAT(error_of<IoError>(read), HasSubstr(path.string() + " was truncated"));
}

TEST_F(FileTest, AWrongPathIsTheUsersError) {
  EXPECT_THAT(error_of([&] { read_file(path, kMiB); }),
              HasSubstr(path.string() + ": No such file"));
  EXPECT_THAT(error_of([&] { read_file(folder.path(), kMiB); }), HasSubstr("Is a directory"));
}

TEST_F(FileTest, RefusesAFilePastTheLimitWithoutReadingIt) {
  write_file(path, "12345");
  EXPECT_EQ(read_file(path, 5), "12345");
  EXPECT_THAT(error_of([&] { read_file(path, 4); }), HasSubstr("limit of 4 B"));
  fs::resize_file(path, 64 * kGiB);
  EXPECT_THAT(error_of([&] { read_file(path, kMiB); }), HasSubstr("limit of 1.0 MiB"));
}

TEST_F(FileTest, RejectsAGitLfsPointer) {
  write_file(path, "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n");
  EXPECT_THAT(error_of([&] { read_file(path, kMiB); }),
              AllOf(HasSubstr(path.string()), HasSubstr("git lfs pull")));
}

TEST_F(FileTest, ReadsAPipeToItsEndOrToTheLimit) {
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  const std::string bytes(100'000, 'x');
  const auto through_pipe = [&](uint64_t limit) {
    const std::jthread writer([&] { File(path, O_WRONLY).write(bytes); });
    return read_file(path, limit);
  };
  EXPECT_EQ(through_pipe(bytes.size()), bytes);
  EXPECT_THAT(error_of([&] { through_pipe(bytes.size() - 1); }), HasSubstr("limit"));
}

TEST_F(FileTest, AFullDiskIsAnIoErrorWithAHint) {
  errno = ENOSPC;
  EXPECT_THAT(error_of<IoError>([&] { fail_on_file("write", path); }),
              AllOf(HasSubstr(path.string()), HasSubstr("free some disk space")));
}

TEST_F(FileTest, AnAtomicFileReplacesItsTargetAtCommit) {
  write_file(path, "old");
  AtomicFile file(path);
  file.write("ne");
  file.write("w");
  EXPECT_EQ(read_file(path, kMiB), "old");
  file.commit();
  EXPECT_EQ(read_file(path, kMiB), "new");
  EXPECT_THAT(entries(), ElementsAre(path));
}

TEST_F(FileTest, AnAbandonedAtomicFileLeavesNothing) {
  AtomicFile(path).write("half");
  EXPECT_THAT(entries(), IsEmpty());
}

TEST_F(FileTest, AFullDiskKeepsTheOldFileAndNamesIt) {
  write_file(path, "old");
  const std::string message = error_of<IoError>([&] {
    const FullDisk disk(1000);
    write_file(path, std::string(2000, 'x'));
  });
  EXPECT_THAT(message, HasSubstr(path.string()));
  EXPECT_EQ(read_file(path, kMiB), "old");
  EXPECT_THAT(entries(), ElementsAre(path));
}

TEST_F(FileTest, WritingIntoAMissingFolderNamesTheTarget) {
  const fs::path target = folder.path() / "missing/out.json";
  EXPECT_THAT(error_of([&] { write_file(target, "x"); }),
              HasSubstr(target.string() + ": No such file"));
}

TEST_F(FileTest, AnAtomicFileNeverReplacesAPipeOrAFolder) {
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  for (const fs::path& target : {path, folder.path()}) {
    EXPECT_THAT(error_of([&] { write_file(target, "x"); }), HasSubstr("not a regular file"));
  }
  EXPECT_TRUE(fs::is_fifo(path));
}

TEST_F(FileTest, ANewFileHasTheModeThatTheUmaskAllows) {
  const mode_t previous = ::umask(027);
  write_file(path, "x");
  ::umask(previous);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms{0640});
}

}  // namespace
}  // namespace shardfit::test
