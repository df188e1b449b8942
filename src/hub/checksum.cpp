#include "hub/checksum.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardfit::hub {
namespace {

void check_openssl(bool succeeded) {
  if (!succeeded) fail<IoError>("OpenSSL cannot compute a checksum; check its configuration");
}

}  // namespace

Digest::Digest(Kind kind) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const EVP_MD* algorithm = kind == Kind::sha1 ? EVP_sha1() : EVP_sha256();
  check_openssl(context_ && EVP_DigestInit_ex(context_.get(), algorithm, nullptr) == 1);
}

Digest& Digest::update(std::string_view bytes) {
  check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

std::string Digest::hex() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  check_openssl(EVP_DigestFinal_ex(context_.get(), digest.data(), &size) == 1);
  std::string text;
  for (unsigned i = 0; i < size; ++i) text += fmt::format("{:02x}", digest[i]);
  return text;
}

Digest& Digest::update(const File& file, uint64_t offset, uint64_t bytes) {
  constexpr uint64_t kChunkBytes = uint64_t{1} << 16;
  std::string chunk;
  for (const uint64_t end = std::min(offset + bytes, file.size()); offset < end;
       offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, end - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(chunk)));
    update(chunk);
  }
  return *this;
}

}  // namespace shardfit::hub
