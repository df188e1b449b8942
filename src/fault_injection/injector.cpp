#include "fault_injection/injector.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <map>

#include "base/faults.h"
#include "base/strings.h"
#include "device/blocking.h"
#include "device/cuda/gpu.h"
#include "fault_injection/script.h"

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

/// Miscomputes, corrupts incoming copies, or acts as a lost device. Any device that copies from
/// this device must be wrapped too.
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

/// Corrupts the data on chosen links between ranks. All ranks must be given the same triggers.
class FaultyCommunicator final : public Communicator {
 public:
  FaultyCommunicator(std::unique_ptr<Communicator> communicator, const RankContext& context,
                     const std::vector<Trigger>& triggers)
      : communicator_(std::move(communicator)), context_(context) {
    for (const Trigger& trigger : triggers) {
      if (!trigger.fault.is_link_fault()) continue;
      for (int from = 0; from < context.mesh.ranks(); ++from) {
        if (context.device_names[from] != trigger.fault.from) continue;
        for (int to = 0; to < context.mesh.ranks(); ++to) {
          if (context.device_names[to] == trigger.fault.device)
            bad_links_.push_back({from, to, Corruptor(trigger)});
        }
      }
    }
  }

  // An all-reduce does not expose each rank's input. The bad link's sender therefore also sends its
  // input over the transport, and the receiver adds the error that corrupting it would cause.
  void all_reduce(const Region& in, const Region& out) override {
    std::vector<float> errors;
    for (BadLink& link : bad_links_) {
      if (!context_.group().contains(link.from) || !context_.group().contains(link.to)) continue;
      if (link.from == context_.rank()) {
        const std::vector<float> part = floats_in(in);
        context_.transport.send(link.to, std::as_bytes(std::span(part)));
      }
      if (link.to == context_.rank()) {
        errors.resize(in.bytes / sizeof(float));
        add_errors(link, errors);
      }
    }
    communicator_->all_reduce(in, out);
    if (errors.empty()) return;
    std::vector<float> sums = floats_in(out);
    for (size_t i = 0; i < sums.size(); ++i) {
      if (errors[i] != 0) sums[i] += errors[i];
    }
    upload_sync(context_.device, std::span(sums), out);
  }

  void send(int to, const Region& region) override { communicator_->send(to, region); }

  void receive(int from, const Region& region) override {
    communicator_->receive(from, region);
    for (BadLink& link : bad_links_) {
      if (link.from != from || link.to != context_.rank()) continue;
      std::vector<float> payload = floats_in(region);
      link.corruptor.apply(std::as_writable_bytes(std::span(payload)));
      upload_sync(context_.device, std::span(payload), region);
    }
  }

 private:
  struct BadLink {
    int from = 0;
    int to = 0;
    Corruptor corruptor;
  };

  std::vector<float> floats_in(const Region& region) const {
    std::vector<float> floats(region.bytes / sizeof(float));
    download_sync(context_.device, region, std::span(floats));
    return floats;
  }

  void add_errors(BadLink& link, std::span<float> errors) const {
    std::vector<float> part(errors.size());
    context_.transport.receive(link.from, std::as_writable_bytes(std::span(part)));
    std::vector<float> corrupted = part;
    link.corruptor.apply(std::as_writable_bytes(std::span(corrupted)));
    for (size_t i = 0; i < errors.size(); ++i) {
      if (std::bit_cast<uint32_t>(corrupted[i]) == std::bit_cast<uint32_t>(part[i])) continue;
      errors[i] += corrupted[i] - part[i];
    }
  }

  std::unique_ptr<Communicator> communicator_;
  RankContext context_;
  std::vector<BadLink> bad_links_;
};

class ScriptedInjector final : public FaultInjector {
 public:
  explicit ScriptedInjector(const std::vector<FaultSpec>& faults) {
    for (const FaultSpec& fault : faults) triggers_.push_back({fault, &tokens});
  }

  std::unique_ptr<Device> wrap_device(std::unique_ptr<Device> device,
                                      const DeviceName& name) override {
    return std::make_unique<FaultyDevice>(std::move(device), name, triggers_);
  }
  std::unique_ptr<Communicator> wrap_communicator(std::unique_ptr<Communicator> communicator,
                                                  const RankContext& context) override {
    return std::make_unique<FaultyCommunicator>(std::move(communicator), context, triggers_);
  }

 private:
  std::vector<Trigger> triggers_;
};

}  // namespace

std::string script_from_environment() {
  return environment(kFaultVariable).value_or("");
}

std::shared_ptr<FaultInjector> make_injector(std::string_view script,
                                             std::span<const std::string> names,
                                             const Reporter& reporter) {
  const std::vector<FaultSpec> faults = parse_script(script);
  if (faults.empty()) return std::make_shared<FaultInjector>();
  for (const FaultSpec& fault : faults) {
    for (const DeviceName& name :
         {fault.device, fault.is_link_fault() ? fault.from : fault.device}) {
      if (std::ranges::count(names, name.text()) > 0) continue;
      reporter.warn(fmt::format("{} names {}, which is not in use", kFaultVariable, name.text()));
    }
  }
  return std::make_shared<ScriptedInjector>(faults);
}

}  // namespace shardfit::fault_injection
