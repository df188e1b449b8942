#include "comm/link.h"

#include "device/host_call.h"

namespace shardfit {
namespace {

class HostLink final : public Link {
 public:
  HostLink(Transport& transport, Range group, Device& device, bool is_staged)
      : transport_(transport),
        group_(group),
        device_(device),
        staged_(is_staged ? Transport::kParcelFloats : 0) {}

  void sum(const Region& in, const Region& out) override {
    in_parcels(in.bytes, Transport::kParcelBytes, [&](uint64_t first, uint64_t bytes) {
      const std::span<const float> addend = fetch(in.part(first, bytes));
      store(out.part(first, bytes),
            [&](std::span<float> floats) { transport_.add_up(group_, addend, floats); });
    });
  }

  void send(int to, const Region& region) override {
    in_parcels(region.bytes, Transport::kParcelBytes, [&](uint64_t first, uint64_t bytes) {
      transport_.send(to, std::as_bytes(fetch(region.part(first, bytes))));
    });
  }

  void receive(int from, const Region& region) override {
    settle();
    in_parcels(region.bytes, Transport::kParcelBytes, [&](uint64_t first, uint64_t bytes) {
      store(region.part(first, bytes), [&](std::span<float> floats) {
        transport_.receive(from, std::as_writable_bytes(floats));
      });
    });
  }

 private:
  bool is_direct() const { return staged_.empty(); }
  void settle() { device_.record(Queue::compute).wait(); }

  std::span<float> on_host(const Region& region) {
    return {is_direct() ? reinterpret_cast<float*>(host_address(region)) : staged_.data(),
            region.bytes / sizeof(float)};
  }

  std::span<const float> fetch(const Region& region) {
    if (!is_direct()) device_.download(region, std::as_writable_bytes(on_host(region)));
    settle();
    return on_host(region);
  }

  template <typename Fill>
  void store(const Region& region, const Fill& fill) {
    fill(on_host(region));
    if (is_direct()) return;
    device_.upload(std::as_bytes(on_host(region)), region);
    settle();
  }

  Transport& transport_;
  Range group_;
  Device& device_;
  std::vector<float> staged_;
};

}  // namespace

std::unique_ptr<Link> make_direct_link(Transport& transport, Range group, Device& device) {
  return std::make_unique<HostLink>(transport, group, device, false);
}

std::unique_ptr<Link> make_staged_link(Transport& transport, Range group, Device& device) {
  return std::make_unique<HostLink>(transport, group, device, true);
}

}  // namespace shardfit
