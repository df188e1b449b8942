// SHA-1 and SHA-256 digests.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/file.h"

struct evp_md_ctx_st;

namespace shardfit::hub {

class Digest {
 public:
  enum class Kind { sha1, sha256 };

  explicit Digest(Kind kind);
  Digest& update(std::string_view bytes);
  /// Adds a byte range, which is clipped to the end of the file.
  Digest& update(const File& file, uint64_t offset, uint64_t bytes);
  /// Finalizes the digest and returns it in hexadecimal. Call it only once.
  std::string hex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

inline std::string sha256_of(const File& file, uint64_t offset, uint64_t bytes) {
  return Digest(Digest::Kind::sha256).update(file, offset, bytes).hex();
}

}  // namespace shardfit::hub
