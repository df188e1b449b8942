// A communicator wrapper that corrupts the data on chosen links between ranks.

#include <bit>

#include "device/blocking.h"
#include "fault_injection/faulty.h"

namespace shardfit::fault_injection {
namespace {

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

}  // namespace

std::unique_ptr<Communicator> make_faulty_communicator(std::unique_ptr<Communicator> communicator,
                                                       const RankContext& context,
                                                       const std::vector<Trigger>& triggers) {
  return std::make_unique<FaultyCommunicator>(std::move(communicator), context, triggers);
}

}  // namespace shardfit::fault_injection
