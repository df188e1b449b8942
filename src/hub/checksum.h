#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <vector>
#include "base/file.h"

struct evp_md_ctx_st;

namespace shardfit::hub {

class Digest {
 public:
  enum class Kind { sha1, sha256 };

  explicit Digest(Kind kind);
  void update(std::string_view bytes);
  /// Ends the digest.
  std::string hex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

/// The SHA-256 of as much of a range as the file has.
std::string digest_of(const File& file, uint64_t offset, uint64_t bytes);

/// Checks a file of `size` bytes against its ETag: a SHA-256, a git SHA-1, or a plain SHA-1 as
/// artifact proxies send. Any other ETag says nothing about the contents, and so matches.
class Checksum {
 public:
  Checksum(std::string etag, uint64_t size);
  void update(std::string_view bytes);
  /// Ends the check.
  bool matches();

 private:
  std::string etag_;
  std::vector<Digest> candidates_;
};

}  // namespace shardfit::hub
