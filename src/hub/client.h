// The Hugging Face Hub client: file metadata and ranged downloads for one repository.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "hub/http.h"
#include "hub/settings.h"
#include "shardfit/reporter.h"

namespace shardfit::hub {

/// The metadata of one file on the hub, like huggingface_hub's `HfFileMetadata`.
struct FileInfo {
  enum class State {
    present,
    absent,
    unserved,  ///< A 404 with no error code. The repository may still have the file.
  };

  State state = State::present;
  std::string commit;  ///< The commit hash, or empty if the server sent none.
  std::string etag;
  std::optional<uint64_t> size;
};

/// The hub says that the revision does not exist. Callers must not fall back to the cache.
class RevisionError : public InputError {
 public:
  using InputError::InputError;
};

/// Sends requests for one repository. It applies the hub's rules for redirects, tokens, retries and
/// errors.
class Client {
 public:
  /// Use `single_attempt` when the caller can continue without the response.
  enum class Patience { brief, full };
  /// Receives the next bytes, and the size of the whole file if the server sent it.
  using Receiver = std::function<void(std::string_view bytes, std::optional<uint64_t> file_size)>;

  Client(Settings settings, std::string repo, Reporter reporter);

  const std::string& origin() const { return endpoint_.origin; }

  FileInfo describe(const std::string& revision, const std::string& file,
                    Patience patience = Patience::full);

  /// Passes bytes [begin, end) of a file to `receiver`, stopping early at the end of the file. Each
  /// byte arrives once and in order, even across reconnections. The result has no ETag.
  FileInfo get(const std::string& commit, const std::string& file, uint64_t begin, uint64_t end,
               const Receiver& receiver, Patience patience = Patience::full);

  /// Throws the error for an id that names no repository.
  [[noreturn]] void reject_repo(std::string_view why) const;

 private:
  struct Answer {
    Reply reply;
    std::string origin;
    std::string commit;   ///< From the first response that named a commit.
    bool listed = false;  ///< A redirect carried the file's metadata.
  };

  Url locate(const std::string& revision, const std::string& file) const;
  Answer follow(Request request);
  FileInfo interpret(const Answer& answer, const std::string& revision, const std::string& file);
  [[noreturn]] void refuse(const Answer& answer, const std::string& revision,
                           const std::string& file) const;
  /// Sleeps before retry number `retry` (counted from 0). Throws when no retries are left.
  void pause(const NetworkError& error, int retry) const;
  std::string access_cure() const;
  /// Returns `text`, or a placeholder if the server echoed the token in it.
  std::string redacted(std::string_view text) const;

  Settings settings_;
  std::string repo_;
  Reporter reporter_;
  Url endpoint_;
  std::optional<Token> token_;
  Http http_;
  bool has_answered_ = false;
};

}  // namespace shardfit::hub
