// A device wrapper that miscomputes, corrupts incoming copies, or acts as a lost device.

#include <algorithm>
#include <map>

#include "base/faults.h"
#include "device/blocking.h"
#include "device/cuda/gpu.h"
#include "drill/faulty.h"

namespace shardfit::drill {
namespace {

struct Twins final : Program {
  std::unique_ptr<Program> right;
  std::unique_ptr<Program> wrong;
};

// Follows each matmul with an in-place soft cap, which makes its output wrong.
std::vector<Op> with_wrong_products(const std::vector<Op>& ops) {
  std::vector<Op> spoilt;
  const auto squash = [&](const auto* product) {
    if (product == nullptr) return;
    spoilt.emplace_back(op::Unary{product->out, {UnaryOp::Kind::soft_cap, 0.5F}, product->out});
  };
  for (const Op& operation : ops) {
    spoilt.push_back(operation);
    squash(std::get_if<op::Linear>(&operation));
    squash(std::get_if<op::MoeFfn>(&operation));
  }
  return spoilt;
}

class FaultyDevice final : public Device, DeviceSampler {
 public:
  FaultyDevice(std::unique_ptr<Device> device, const DeviceName& name, const std::vector<Cue>& cues)
      : device_(std::move(device)), name_(name) {
    for (const Cue& cue : cues) {
      const bool is_own = cue.act.device == name;
      const bool both_are_gpus = !name.is_host() && !cue.act.device.is_host();
      if (cue.act.kind == Act::Kind::lost && (is_own || both_are_gpus)) losses_.push_back(cue);
      if (cue.act.kind == Act::Kind::miscompute && is_own) miscomputes_.push_back(cue);
      if (cue.act.is_of_link() && is_own) spoilers_[cue.act.from].emplace_back(cue);
    }
  }

  Device& backend() override { return device_->backend(); }
  DeviceSampler* sampler() override { return device_->sampler() == nullptr ? nullptr : this; }

  std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) override {
    auto twins = std::make_unique<Twins>();
    if (!miscomputes_.empty()) twins->wrong = alive().prepare(with_wrong_products(ops), call);
    twins->right = alive().prepare(std::move(ops), call);
    return twins;
  }

  void run(Program& program, const Launch& launch) override {
    const auto& twins = static_cast<Twins&>(program);
    alive().run(std::ranges::any_of(miscomputes_, &Cue::has_come) ? *twins.wrong : *twins.right,
                launch);
  }

  void copy(Device& source, const Region& from, const Region& to) override {
    auto& sender = dynamic_cast<FaultyDevice&>(source);
    const auto spoilers = spoilers_.find(sender.name_);
    if (spoilers == spoilers_.end()) return alive().copy(sender.alive(), from, to);
    alive().record(Queue::copy).wait();
    std::vector<std::byte> payload(from.bytes);
    download_sync(sender.alive(), from, std::span(payload));
    for (Spoiler& spoiler : spoilers->second) spoiler.pass(payload);
    upload_sync(*device_, std::span(payload), to);
  }

  Buffer allocate(uint64_t bytes, uint64_t dense_bytes) override {
    return alive().allocate(bytes, dense_bytes);
  }
  std::unique_ptr<PinnedMemory> pin(std::span<std::byte> memory) override {
    return alive().pin(memory);
  }
  void upload(std::span<const std::byte> from, const Region& to) override {
    alive().upload(from, to);
  }
  void download(const Region& from, std::span<std::byte> to) override {
    alive().download(from, to);
  }
  void scan(const Region& region) override { alive().scan(region); }
  void add_checksum(const Region& region, uint64_t factor, const Region& total) override {
    alive().add_checksum(region, factor, total);
  }
  void read(const File& file, uint64_t offset, const Region& to) override {
    alive().read(file, offset, to);
  }
  Event record(Queue queue) override { return alive().record(queue); }
  void await(Queue queue, const Event& event) override { alive().await(queue, event); }

 private:
  SampleResult sample(const Region& scores, const Region& workspace, const Sampling& sampling,
                      std::span<const TokenId> penalized, double uniform) override {
    return alive().sampler()->sample(scores, workspace, sampling, penalized, uniform);
  }

  Device& alive() {
    const auto loss = std::ranges::find_if(losses_, &Cue::has_come);
    if (loss == losses_.end()) return *device_;
    // Both queues are drained, because a lost device must not touch memory afterwards.
    for (const Queue queue : {Queue::copy, Queue::compute}) device_->record(queue).wait();
    const std::string cause = std::string(kVariable) + " says so";
    if (!name_.is_host()) cuda::fail_as_lost(loss->act.device.index, cause);
    throw_fault_error(name_.text() + " is lost: " + cause, {{Fault::Kind::lost, name_.text()}});
  }

  std::unique_ptr<Device> device_;
  DeviceName name_;
  std::vector<Cue> losses_;
  std::vector<Cue> miscomputes_;
  std::map<DeviceName, std::vector<Spoiler>> spoilers_;  // By source device.
};

}  // namespace

std::unique_ptr<Device> make_faulty_device(std::unique_ptr<Device> device, const DeviceName& name,
                                           const std::vector<Cue>& cues) {
  return std::make_unique<FaultyDevice>(std::move(device), name, cues);
}

}  // namespace shardfit::drill
