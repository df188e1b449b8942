#include "hub/checksum.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "hub/names.h"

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

void Digest::update(std::string_view bytes) {
  check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string Digest::hex() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  check_openssl(EVP_DigestFinal_ex(context_.get(), digest.data(), &size) == 1);
  std::string text;
  for (unsigned i = 0; i < size; ++i) text += fmt::format("{:02x}", digest[i]);
  return text;
}

std::string sha256_of(const File& file, uint64_t offset, uint64_t bytes) {
  constexpr uint64_t kChunkBytes = uint64_t{1} << 16;
  Digest digest(Digest::Kind::sha256);
  std::string chunk;
  for (const uint64_t end = std::min(offset + bytes, file.size()); offset < end;
       offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, end - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(chunk)));
    digest.update(chunk);
  }
  return digest.hex();
}

Checksum::Checksum(std::string etag, uint64_t size) : etag_(std::move(etag)) {
  if (!is_hash(etag_)) return;
  if (etag_.size() == 64) {
    candidates_.emplace_back(Digest::Kind::sha256);
  } else {
    candidates_.emplace_back(Digest::Kind::sha1).update(fmt::format("blob {}{}", size, '\0'));
    candidates_.emplace_back(Digest::Kind::sha1);
  }
}

void Checksum::update(std::string_view bytes) {
  for (Digest& digest : candidates_) digest.update(bytes);
}

bool Checksum::matches() {
  return candidates_.empty() || std::any_of(candidates_.begin(), candidates_.end(),
                                            [&](Digest& digest) { return digest.hex() == etag_; });
}

}  // namespace shardfit::hub
