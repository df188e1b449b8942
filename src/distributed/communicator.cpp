#include "distributed/communicator.h"

#include "device/host_call.h"

namespace shardfit {
namespace {

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(Transport& transport, Range group, Device& device, bool is_staged)
      : transport_(transport),
        group_(group),
        device_(device),
        staging_buffer_(is_staged ? Transport::kFragmentFloats : 0) {}

  void all_reduce(const Region& in, const Region& out) override {
    for_each_fragment(in.bytes, Transport::kFragmentBytes, [&](uint64_t first, uint64_t bytes) {
      const std::span<const float> addend = fetch(in.part(first, bytes));
      store(out.part(first, bytes),
            [&](std::span<float> floats) { transport_.all_reduce(group_, addend, floats); });
    });
  }

  void send(int to, const Region& region) override {
    for_each_fragment(region.bytes, Transport::kFragmentBytes, [&](uint64_t first, uint64_t bytes) {
      transport_.send(to, std::as_bytes(fetch(region.part(first, bytes))));
    });
  }

  void receive(int from, const Region& region) override {
    synchronize();
    for_each_fragment(region.bytes, Transport::kFragmentBytes, [&](uint64_t first, uint64_t bytes) {
      store(region.part(first, bytes), [&](std::span<float> floats) {
        transport_.receive(from, std::as_writable_bytes(floats));
      });
    });
  }

 private:
  bool is_direct() const { return staging_buffer_.empty(); }
  void synchronize() { device_.record(Queue::compute).wait(); }

  std::span<float> on_host(const Region& region) {
    return {is_direct() ? reinterpret_cast<float*>(host_address(region)) : staging_buffer_.data(),
            region.bytes / sizeof(float)};
  }

  std::span<const float> fetch(const Region& region) {
    if (!is_direct()) device_.download(region, std::as_writable_bytes(on_host(region)));
    synchronize();
    return on_host(region);
  }

  template <typename Fill>
  void store(const Region& region, const Fill& fill) {
    fill(on_host(region));
    if (is_direct()) return;
    device_.upload(std::as_bytes(on_host(region)), region);
    synchronize();
  }

  Transport& transport_;
  Range group_;
  Device& device_;
  std::vector<float> staging_buffer_;
};

}  // namespace

std::unique_ptr<Communicator> make_host_communicator(Transport& transport, Range group,
                                                     Device& device, bool is_staged) {
  return std::make_unique<HostCommunicator>(transport, group, device, is_staged);
}

}  // namespace shardfit
