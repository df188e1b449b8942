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

/// What the hub says of one file.
struct FileInfo {
  enum class State {
    present,
    absent,
    unserved,  ///< A bare 404: this server lacks the file, though the repository may have it.
  };

  State state = State::present;
  std::string commit;  ///< A hash, or empty.
  std::string etag;
  std::optional<uint64_t> size;
};

/// A refusal that no cached copy should hide.
class RevisionError : public InputError {
 public:
  using InputError::InputError;
};

/// Requests to one repository, with the hub's rules on redirects, tokens, retries and errors.
class Client {
 public:
  /// `brief` is one try, for a caller who can do without the answer.
  enum class Patience { brief, full };
  /// Takes the next bytes, and the size of the whole file if the server gave it.
  using Receiver = std::function<void(std::string_view bytes, std::optional<uint64_t> file_size)>;

  Client(Settings settings, std::string repo, Reporter reporter);

  const std::string& origin() const { return endpoint_.origin; }

  FileInfo describe(const std::string& revision, const std::string& file,
                    Patience patience = Patience::full);

  /// Delivers bytes [begin, end) of a file, or up to its end, once each and in order, however often
  /// the connection breaks. The result has no ETag.
  FileInfo get(const std::string& commit, const std::string& file, uint64_t begin, uint64_t end,
               const Receiver& receiver, Patience patience = Patience::full);

  /// Throws the error for an id that names no repository.
  [[noreturn]] void reject_repo(std::string_view why) const;

 private:
  struct Answer {
    Reply reply;
    std::string origin;
    std::string commit;   ///< From the first reply on the way that named one.
    bool listed = false;  ///< A redirect on the way described the file.
  };

  Url locate(const std::string& revision, const std::string& file) const;
  Answer follow(Request request);
  FileInfo interpret(const Answer& answer, const std::string& revision, const std::string& file);
  [[noreturn]] void refuse(const Answer& answer, const std::string& revision,
                           const std::string& file) const;
  /// Waits before retry number `retry` (from 0), or gives up.
  void pause(const NetworkError& error, int retry) const;
  std::string access_cure() const;
  /// A server's text may echo the token.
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
