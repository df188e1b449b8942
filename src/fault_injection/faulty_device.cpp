// A device wrapper that miscomputes, corrupts incoming copies, or acts as a lost device.

#include <algorithm>
#include <map>

#include "base/faults.h"
#include "device/blocking.h"
#include "device/cuda/gpu.h"
#include "fault_injection/faulty.h"

namespace shardfit::fault_injection {
namespace {

struct ProgramPair final : Program {
  std::unique_ptr<Program> correct;
  std::unique_ptr<Program> faulty;
};

// Follows each matmul with an in-place soft cap, which makes its output wrong.
std::vector<Op> with_wrong_matmuls(const std::vector<Op>& ops) {
  std::vector<Op> corrupted;
  const auto squash = [&](const auto* matmul) {
    if (matmul == nullptr) return;
    corrupted.emplace_back(op::Unary{matmul->out, {UnaryOp::Kind::soft_cap, 0.5F}, matmul->out});
  };
  for (const Op& operation : ops) {
    corrupted.push_back(operation);
    squash(std::get_if<op::Linear>(&operation));
    squash(std::get_if<op::MoeFfn>(&operation));
  }
  return corrupted;
}

class FaultyDevice final : public Device, DeviceSampler {
 public:
  FaultyDevice(std::unique_ptr<Device> device, const DeviceName& name,
               const std::vector<Trigger>& triggers)
      : device_(std::move(device)), name_(name) {
    for (const Trigger& trigger : triggers) {
      const bool is_own = trigger.fault.device == name;
      const bool both_are_gpus = !name.is_host() && !trigger.fault.device.is_host();
      if (trigger.fault.kind == FaultSpec::Kind::lost && (is_own || both_are_gpus))
        losses_.push_back(trigger);
      if (trigger.fault.kind == FaultSpec::Kind::miscompute && is_own)
        miscomputes_.push_back(trigger);
      if (trigger.fault.is_link_fault() && is_own)
        corruptors_[trigger.fault.from].emplace_back(trigger);
    }
  }

  Device& backend() override { return device_->backend(); }
  DeviceSampler* sampler() override { return device_->sampler() == nullptr ? nullptr : this; }

  std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) override {
    auto programs = std::make_unique<ProgramPair>();
    if (!miscomputes_.empty()) programs->faulty = alive().prepare(with_wrong_matmuls(ops), call);
    programs->correct = alive().prepare(std::move(ops), call);
    return programs;
  }

  void run(Program& program, const Launch& launch) override {
    const auto& programs = static_cast<ProgramPair&>(program);
    alive().run(std::ranges::any_of(miscomputes_, &Trigger::has_fired) ? *programs.faulty
                                                                       : *programs.correct,
                launch);
  }

  void copy(Device& source, const Region& from, const Region& to) override {
    auto& sender = dynamic_cast<FaultyDevice&>(source);
    const auto corruptors = corruptors_.find(sender.name_);
    if (corruptors == corruptors_.end()) return alive().copy(sender.alive(), from, to);
    alive().record(Queue::copy).wait();
    std::vector<std::byte> payload(from.bytes);
    download_sync(sender.alive(), from, std::span(payload));
    for (Corruptor& corruptor : corruptors->second) corruptor.apply(payload);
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
    const auto loss = std::ranges::find_if(losses_, &Trigger::has_fired);
    if (loss == losses_.end()) return *device_;
    // Both queues are drained, because a lost device must not touch memory afterwards.
    for (const Queue queue : {Queue::copy, Queue::compute}) device_->record(queue).wait();
    const std::string cause = std::string(kFaultVariable) + " says so";
    if (!name_.is_host()) cuda::fail_as_lost(loss->fault.device.index, cause);
    throw_fault_error(name_.text() + " is lost: " + cause, {{Fault::Kind::lost, name_.text()}});
  }

  std::unique_ptr<Device> device_;
  DeviceName name_;
  std::vector<Trigger> losses_;
  std::vector<Trigger> miscomputes_;
  std::map<DeviceName, std::vector<Corruptor>> corruptors_;  // By source device.
};

}  // namespace

std::unique_ptr<Device> make_faulty_device(std::unique_ptr<Device> device, const DeviceName& name,
                                           const std::vector<Trigger>& triggers) {
  return std::make_unique<FaultyDevice>(std::move(device), name, triggers);
}

}  // namespace shardfit::fault_injection
