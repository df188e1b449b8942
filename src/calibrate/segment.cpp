#include "calibrate/segment.h"

#include "base/error.h"
#include "calibrate/leg_model.h"
#include "calibrate/mirror.h"
#include "model/graph/dataflow.h"
#include "runtime/executor.h"

namespace shardfit {
namespace {

Placement placed(const Graph& part, RuntimeConfig sizing, DeviceName device) {
  if (!device.is_host()) sizing.gpu_workspace = full_speed_gpu_workspace(part, sizing);
  return {sizing, {{device}}, Assignment(part.units.size(), UnitPlacement{0})};
}

class Segment {
 public:
  Segment(const Graph& model, const Leg& leg, LegModel own, BlockWeights& weights,
          const RuntimeConfig& sizing, const Crew& crew)
      : model_(model),
        leg_(leg),
        crew_(crew),
        part_(std::move(own.part)),
        device_(crew.opener.open(crew.device)),
        mirror_(*device_, crew.device.is_host()),
        sequences_(make_kv_slots(part_, sizing)),
        inputs_(part_.config, sizing) {
    for (const PlacementUnit& unit : part_.units) {
      for (const ParameterId id : parameters_of(unit.nodes))
        part_.parameters[id].matrix = weights.matrix_of(own.origins[id]);
    }
    const Placement placement = placed(part_, sizing, crew.device);
    const MemoryProfile footprint(part_, placement.config);
    arena_ = Arena(*device_, 0, part_, placement, footprint);
    for (const auto& [id, region] : arena_.weights) {
      const Parameter& parameter = part_.parameters[id];
      for (int64_t expert = 0; expert < parameter.count(); ++expert) {
        const std::vector<std::byte> bytes =
            weights.bytes_of(own.origins[id], expert, parameter.matrix);
        upload_sync(*device_, std::span(bytes),
                    region.part(expert * stride_of(parameter), bytes.size()));
      }
    }
    stages_ = lower(part_, placement, Phase::decode, footprint, {arena_},
                    WeightFiles(part_, placement.units, {}), {});
    for (const Segment& stage : stages_)
      programs_.push_back(device_->prepare(stage.ops, arena_.call));
  }

  /// `first` is the offset of the sample's first token in the stores.
  void run(std::span<const TokenId> sample, Range positions, int64_t first, Spools& spools) {
    if (positions.begin == 0) sequences_.truncate(0, 0);
    std::vector<BatchToken> batch;
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      batch.push_back({sample[at], 0, at, std::ssize(sample), true});
    }
    inputs_.set(batch, sequences_);
    inputs_.copy_to(*device_, arena_);
    auto input = leg_.inputs.begin();
    auto output = leg_.outputs.begin();
    for (size_t index = 0; index < stages_.size(); ++index) {
      if (!stages_[index].ops.empty()) device_->run(*programs_[index], inputs_.launch());
      const std::optional<Segment::Communication>& exchange = stages_[index].communication;
      if (!exchange) continue;
      const ActivationId value = exchange->output ? *input++ : *output++;
      const Range tokens = positions.shifted(first);
      exchange->output
          ? receive(spools.at(value), tokens, exchange->output->region)
          : send(exchange->input->region, tokens, spools.at(value), model_.activations[value].name);
    }
    device_->record(Queue::compute).wait();
  }

 private:
  void receive(const Spool& spool, Range tokens, const Region& region) {
    const int64_t width = spool.width();
    const std::span<float> rows = mirror_.open(region, tokens.size() * width);
    crew_.share(tokens.size(), 1, [&](Range some) {
      spool.read(tokens.begin + some.begin, rows.subspan(some.begin * width, some.size() * width));
    });
    mirror_.send(region);
  }

  void send(const Region& region, Range tokens, Spool& spool, const std::string& name) {
    const int64_t width = spool.width();
    const std::span<const float> rows = mirror_.fetch(region, tokens.size() * width);
    crew_.share(tokens.size(), 1, [&](Range some) {
      const std::span<const float> own = rows.subspan(some.begin * width, some.size() * width);
      if (!crew_.rig.kernels->argmax(own).all_finite) {
        fail<CheckError>(
            "{} gives values that are not finite: the model overflows on the calibration data",
            name);
      }
      spool.write(tokens.begin + some.begin, own);
    });
  }

  const Graph& model_;
  const Leg& leg_;
  const Crew& crew_;
  Graph part_;
  std::unique_ptr<Device> device_;
  Mirror mirror_;
  Arena arena_;
  KvSlots sequences_;
  ForwardBatch inputs_;
  std::vector<Segment> stages_;
  std::vector<std::unique_ptr<Program>> programs_;
};

}  // namespace

RuntimeConfig leg_sizing(int64_t context, const Strides& strides, int threads) {
  return {.context = context,
          .threads = threads,
          .chunk_tokens = std::min(context, strides.call_tokens),
          .quantize_activations = true};
}

uint64_t leg_bytes(const Graph& model, const Leg& leg, const RuntimeConfig& sizing,
                   DeviceName device) {
  const Graph part = model_of(model, leg).part;
  const Placement placement = placed(part, sizing, device);
  const MemoryProfile footprint(part, placement.config);
  const ArenaLayout use = placement.arena_layouts(footprint).front();
  // Quantized weights are smaller, but need scratch for quantized inputs or decoded tiles.
  return use.total() + use.activations / 2 + (device.is_host() ? 0 : 32 * kMiB);
}

void run_leg(const Graph& model, const Leg& leg, BlockWeights& weights, const Samples& samples,
             Spools& spools, const RuntimeConfig& sizing, const Crew& crew) {
  Segment segment(model, leg, model_of(model, leg), weights, sizing, crew);
  int64_t first = 0;
  for (const std::vector<TokenId>& sample : samples) {
    for (int64_t at = 0; at < std::ssize(sample); at += sizing.chunk_tokens) {
      segment.run(sample, {at, std::min(at + sizing.chunk_tokens, std::ssize(sample))}, first,
                  spools);
    }
    first += std::ssize(sample);
    crew.ranks.check();
  }
}

}  // namespace shardfit
