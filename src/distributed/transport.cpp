#include "distributed/transport.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardfit {

void Transport::send(int to, std::span<const std::byte> bytes) {
  for_each_fragment(bytes.size(), kFragmentBytes, [&](uint64_t first, uint64_t count) {
    send_fragment(to, bytes.subspan(first, count));
  });
}

void Transport::receive(int from, std::span<std::byte> bytes) {
  for_each_fragment(bytes.size(), kFragmentBytes, [&](uint64_t first, uint64_t count) {
    receive_fragment(from, bytes.subspan(first, count));
  });
}

void Transport::broadcast(std::span<std::byte> bytes) {
  if (rank_ != 0) return receive(0, bytes);
  for (int to = 1; to < size_; ++to) send(to, bytes);
}

void Transport::all_reduce(Range group, std::span<const float> in, std::span<float> out) {
  if (group.size() == 1) {
    if (in.data() != out.data()) std::ranges::copy(in, out.begin());
    return;
  }
  for_each_fragment(in.size(), kFragmentFloats, [&](uint64_t first, uint64_t count) {
    all_reduce_fragment(group, in.subspan(first, count), out.subspan(first, count));
  });
}

void Transport::send_text(int to, std::string_view text) {
  uint64_t length = text.size();
  send(to, as_message(length));
  send(to, std::as_bytes(std::span(text)));
}

std::string Transport::receive_text(int from) {
  uint64_t length = 0;
  receive(from, as_message(length));
  std::string text(length, '\0');
  receive(from, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string Transport::broadcast_text(std::string_view text) {
  if (rank_ != 0) return receive_text(0);
  for (int to = 1; to < size_; ++to) send_text(to, text);
  return std::string(text);
}

std::vector<std::string> Transport::gather_text(std::string_view text) {
  if (rank_ != 0) {
    send_text(0, text);
    return {};
  }
  std::vector<std::string> texts = {std::string(text)};
  for (int from = 1; from < size_; ++from) texts.push_back(receive_text(from));
  return texts;
}

std::string Transport::first_error(std::string_view text) {
  std::vector<std::string> texts = gather_text(text);
  std::erase(texts, "");
  return broadcast_text(texts.empty() ? "" : texts.front());
}

double Transport::all_reduce_scalar(double local) {
  if (rank_ != 0) send(0, as_message(local));
  for (int from = 1; rank_ == 0 && from < size_; ++from) {
    double remote = 0;
    receive(from, as_message(remote));
    local += remote;
  }
  broadcast(as_message(local));
  return local;
}

void check_matches_rank0(const Json::Object& local, Transport& ranks) {
  const Json remote = Json::parse(ranks.broadcast_text(Json(local).dump()), "rank 0's message");
  for (const auto& [difference, value] : local) {
    if (*remote.find(difference) != value)
      fail("it disagrees with rank 0, as it has {}", difference);
  }
}

void add_floats(const float* a, const float* b, std::span<float> out) {
  // A fixed-size local array cannot alias the inputs, so the compiler vectorizes the loop.
  std::array<float, 16> sums{};
  size_t first = 0;
  for (; first + sums.size() <= out.size(); first += sums.size()) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = a[first + i] + b[first + i];
    std::ranges::copy(sums, &out[first]);
  }
  for (; first < out.size(); ++first) out[first] = a[first] + b[first];
}

}  // namespace shardfit
