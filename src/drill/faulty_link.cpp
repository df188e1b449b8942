// A communicator wrapper that corrupts the data on chosen links between ranks.

#include <bit>

#include "device/blocking.h"
#include "drill/faulty.h"

namespace shardfit::drill {
namespace {

class FaultyLink final : public Communicator {
 public:
  FaultyLink(std::unique_ptr<Communicator> link, const RankContext& post,
             const std::vector<Cue>& cues)
      : link_(std::move(link)), post_(post) {
    for (const Cue& cue : cues) {
      if (!cue.act.is_of_link()) continue;
      for (int from = 0; from < post.mesh.ranks(); ++from) {
        if (post.device_names[from] != cue.act.from) continue;
        for (int to = 0; to < post.mesh.ranks(); ++to) {
          if (post.device_names[to] == cue.act.device) wires_.push_back({from, to, Spoiler(cue)});
        }
      }
    }
  }

  // An all-reduce does not expose each rank's input. The bad link's sender therefore also sends its
  // input over the transport, and the receiver adds the error that corrupting it would cause.
  void all_reduce(const Region& in, const Region& out) override {
    std::vector<float> errors;
    for (BadWire& wire : wires_) {
      if (!post_.group().contains(wire.from) || !post_.group().contains(wire.to)) continue;
      if (wire.from == post_.rank()) {
        const std::vector<float> part = floats_in(in);
        post_.transport.send(wire.to, std::as_bytes(std::span(part)));
      }
      if (wire.to == post_.rank()) {
        errors.resize(in.bytes / sizeof(float));
        add_errors(wire, errors);
      }
    }
    link_->all_reduce(in, out);
    if (errors.empty()) return;
    std::vector<float> sums = floats_in(out);
    for (size_t i = 0; i < sums.size(); ++i) {
      if (errors[i] != 0) sums[i] += errors[i];
    }
    upload_sync(post_.device, std::span(sums), out);
  }

  void send(int to, const Region& region) override { link_->send(to, region); }

  void receive(int from, const Region& region) override {
    link_->receive(from, region);
    for (BadWire& wire : wires_) {
      if (wire.from != from || wire.to != post_.rank()) continue;
      std::vector<float> payload = floats_in(region);
      wire.spoiler.pass(std::as_writable_bytes(std::span(payload)));
      upload_sync(post_.device, std::span(payload), region);
    }
  }

 private:
  struct BadWire {
    int from = 0;
    int to = 0;
    Spoiler spoiler;
  };

  std::vector<float> floats_in(const Region& region) const {
    std::vector<float> floats(region.bytes / sizeof(float));
    download_sync(post_.device, region, std::span(floats));
    return floats;
  }

  void add_errors(BadWire& wire, std::span<float> errors) const {
    std::vector<float> part(errors.size());
    post_.transport.receive(wire.from, std::as_writable_bytes(std::span(part)));
    std::vector<float> spoilt = part;
    wire.spoiler.pass(std::as_writable_bytes(std::span(spoilt)));
    for (size_t i = 0; i < errors.size(); ++i) {
      if (std::bit_cast<uint32_t>(spoilt[i]) == std::bit_cast<uint32_t>(part[i])) continue;
      errors[i] += spoilt[i] - part[i];
    }
  }

  std::unique_ptr<Communicator> link_;
  RankContext post_;
  std::vector<BadWire> wires_;
};

}  // namespace

std::unique_ptr<Communicator> make_faulty_link(std::unique_ptr<Communicator> link,
                                               const RankContext& post,
                                               const std::vector<Cue>& cues) {
  return std::make_unique<FaultyLink>(std::move(link), post, cues);
}

}  // namespace shardfit::drill
