// SHA-1 and SHA-256 digests, and verification of a download against its ETag.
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
  /// Finalizes the digest and returns it in hexadecimal. Call it only once.
  std::string hex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

/// Returns the hexadecimal SHA-256 of a byte range. The range is clipped to the end of the file.
std::string sha256_of(const File& file, uint64_t offset, uint64_t bytes);

/// Checks a file of `size` bytes against its ETag. The ETag may be a SHA-256, a git blob SHA-1, or
/// the plain SHA-1 that artifact proxies send. Any other ETag says nothing about the contents, so
/// it always matches.
class Checksum {
 public:
  Checksum(std::string etag, uint64_t size);
  void update(std::string_view bytes);
  /// Finalizes the digests and compares them with the ETag. Call it only once.
  bool matches();

 private:
  std::string etag_;
  std::vector<Digest> candidates_;
};

}  // namespace shardfit::hub
