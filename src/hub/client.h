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
struct FileMetadata {
  enum class State {
    present,
    entry_not_found,
    not_on_server,  ///< A 404 with no error code. The repository may still have the file.
  };

  State state = State::present;
  std::string commit;  ///< The commit hash, or empty if the server sent none.
  std::string etag;
  std::optional<uint64_t> size;
};

/// The hub says that the revision does not exist. Callers must not fall back to the cache.
class RevisionNotFoundError : public InputError {
 public:
  using InputError::InputError;
};

/// Sends requests for one repository. It applies the hub's rules for redirects, tokens, retries and
/// errors.
class Client {
 public:
  /// Use `single_attempt` when the caller can continue without the response.
  enum class RetryPolicy { single_attempt, with_backoff };
  /// Receives the next bytes, and the size of the whole file if the server sent it.
  using Receiver = std::function<void(std::string_view bytes, std::optional<uint64_t> file_size)>;

  Client(Settings settings, std::string repo, Reporter reporter);

  const std::string& origin() const { return endpoint_.origin; }

  FileMetadata get_metadata(const std::string& revision, const std::string& file,
                            RetryPolicy policy = RetryPolicy::with_backoff);

  /// Passes bytes [begin, end) of a file to `receiver`, stopping early at the end of the file. Each
  /// byte arrives once and in order, even across reconnections. The result has no ETag.
  FileMetadata get(const std::string& commit, const std::string& file, uint64_t begin, uint64_t end,
                   const Receiver& receiver, RetryPolicy policy = RetryPolicy::with_backoff);

  [[noreturn]] void fail_repo_not_found(std::string_view why) const;

 private:
  struct FinalResponse {
    Response response;
    std::string origin;
    std::string commit;                  ///< From the first response that named a commit.
    bool redirect_has_metadata = false;  ///< A redirect carried the file's metadata.
  };

  Url resolve_url(const std::string& revision, const std::string& file) const;
  FinalResponse send_following_redirects(Request request);
  FileMetadata to_metadata(const FinalResponse& result, const std::string& revision,
                           const std::string& file);
  [[noreturn]] void raise_for_status(const FinalResponse& result, const std::string& revision,
                                     const std::string& file) const;
  /// Sleeps before retry number `retry` (counted from 0). Throws when no retries are left.
  void back_off(const NetworkError& error, int retry) const;
  std::string access_hint() const;
  /// Returns `text`, or a placeholder if the server echoed the token in it.
  std::string redacted(std::string_view text) const;

  Settings settings_;
  std::string repo_;
  Reporter reporter_;
  Url endpoint_;
  std::optional<Token> token_;
  HttpSession http_;
  bool has_responded_ = false;
};

}  // namespace shardfit::hub
