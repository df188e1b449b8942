#include "compress/calibration/subgraph_executor.h"

#include "base/error.h"
#include "compress/calibration/host_view.h"
#include "compress/calibration/standalone_graph.h"
#include "model/graph/dataflow.h"
#include "runtime/executor.h"

namespace shardfit {
namespace {

Placement single_device_placement(const Graph& graph, RuntimeConfig runtime_config,
                                  DeviceName device) {
  if (!device.is_host())
    runtime_config.gpu_workspace = full_speed_gpu_workspace(graph, runtime_config);
  return {runtime_config, {{device}}, Assignment(graph.units.size(), UnitPlacement{0})};
}

class SubgraphExecutor {
 public:
  SubgraphExecutor(const Graph& model, const Subgraph& subgraph, StandaloneGraph standalone,
                   BlockWeights& weights, const RuntimeConfig& runtime_config,
                   const CalibrationContext& ctx)
      : model_(model),
        subgraph_(subgraph),
        ctx_(ctx),
        graph_(std::move(standalone.graph)),
        device_(ctx.opener.open(ctx.device)),
        host_view_(*device_, ctx.device.is_host()),
        sequences_(make_kv_slots(graph_, runtime_config)),
        inputs_(graph_.config, runtime_config) {
    for (const PlacementUnit& unit : graph_.units) {
      for (const ParameterId id : parameters_of(unit.nodes))
        graph_.parameters[id].matrix = weights.matrix_of(standalone.original_ids[id]);
    }
    const Placement placement = single_device_placement(graph_, runtime_config, ctx.device);
    const MemoryProfile profile(graph_, placement.config);
    arena_ = Arena(*device_, 0, graph_, placement, profile);
    for (const auto& [id, region] : arena_.weights) {
      const Parameter& parameter = graph_.parameters[id];
      for (int64_t expert = 0; expert < parameter.count(); ++expert) {
        const std::vector<std::byte> bytes =
            weights.bytes_of(standalone.original_ids[id], expert, parameter.matrix);
        upload_sync(*device_, std::span(bytes),
                    region.part(expert * stride_of(parameter), bytes.size()));
      }
    }
    segments_ = lower(graph_, placement, Phase::decode, profile, {arena_},
                      WeightFiles(graph_, placement.units, {}), {});
    for (const Segment& segment : segments_)
      programs_.push_back(device_->prepare(segment.ops, arena_.call));
  }

  /// `first` is the offset of the sample's first token in the stores.
  void run(std::span<const TokenId> sample, Range positions, int64_t first,
           ActivationStores& stores) {
    if (positions.begin == 0) sequences_.truncate(0, 0);
    std::vector<BatchToken> batch;
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      batch.push_back({sample[at], 0, at, std::ssize(sample), true});
    }
    inputs_.set(batch, sequences_);
    inputs_.copy_to(*device_, arena_);
    auto input = subgraph_.inputs.begin();
    auto output = subgraph_.outputs.begin();
    for (size_t index = 0; index < segments_.size(); ++index) {
      if (!segments_[index].ops.empty()) device_->run(*programs_[index], inputs_.launch());
      const std::optional<Segment::Communication>& exchange = segments_[index].communication;
      if (!exchange) continue;
      const ActivationId activation = exchange->output ? *input++ : *output++;
      const Range tokens = positions.shifted(first);
      exchange->output ? receive(stores.at(activation), tokens, exchange->output->region)
                       : send(exchange->input->region, tokens, stores.at(activation),
                              model_.activations[activation].name);
    }
    device_->record(Queue::compute).wait();
  }

 private:
  void receive(const ActivationStore& store, Range tokens, const Region& region) {
    const int64_t width = store.width();
    const std::span<float> rows = host_view_.write_buffer(region, tokens.size() * width);
    ctx_.parallel_ranges(tokens.size(), 1, [&](Range some) {
      store.read(tokens.begin + some.begin, rows.subspan(some.begin * width, some.size() * width));
    });
    host_view_.upload(region);
  }

  void send(const Region& region, Range tokens, ActivationStore& store, const std::string& name) {
    const int64_t width = store.width();
    const std::span<const float> rows = host_view_.download(region, tokens.size() * width);
    ctx_.parallel_ranges(tokens.size(), 1, [&](Range some) {
      const std::span<const float> chunk = rows.subspan(some.begin * width, some.size() * width);
      if (!ctx_.env.kernels->argmax(chunk).all_finite) {
        fail<CheckError>(
            "{} gives values that are not finite: the model overflows on the calibration data",
            name);
      }
      store.write(tokens.begin + some.begin, chunk);
    });
  }

  const Graph& model_;
  const Subgraph& subgraph_;
  const CalibrationContext& ctx_;
  Graph graph_;
  std::unique_ptr<Device> device_;
  HostView host_view_;
  Arena arena_;
  KvSlots sequences_;
  ForwardBatch inputs_;
  std::vector<Segment> segments_;
  std::vector<std::unique_ptr<Program>> programs_;
};

}  // namespace

RuntimeConfig subgraph_runtime_config(int64_t context, const BatchSizes& batch_sizes, int threads) {
  return {.context = context,
          .threads = threads,
          .chunk_tokens = std::min(context, batch_sizes.forward_tokens),
          .quantize_activations = true};
}

uint64_t subgraph_bytes(const Graph& model, const Subgraph& subgraph,
                        const RuntimeConfig& runtime_config, DeviceName device) {
  const Graph graph = make_standalone_graph(model, subgraph).graph;
  const Placement placement = single_device_placement(graph, runtime_config, device);
  const MemoryProfile profile(graph, placement.config);
  const ArenaLayout layout = placement.arena_layouts(profile).front();
  // Quantized weights are smaller, but need scratch for quantized inputs or decoded tiles.
  return layout.total() + layout.activations / 2 + (device.is_host() ? 0 : 32 * kMiB);
}

void run_subgraph(const Graph& model, const Subgraph& subgraph, BlockWeights& weights,
                  const Samples& samples, ActivationStores& stores,
                  const RuntimeConfig& runtime_config, const CalibrationContext& ctx) {
  SubgraphExecutor executor(model, subgraph, make_standalone_graph(model, subgraph), weights,
                            runtime_config, ctx);
  int64_t first = 0;
  for (const std::vector<TokenId>& sample : samples) {
    for (int64_t at = 0; at < std::ssize(sample); at += runtime_config.chunk_tokens) {
      executor.run(sample, {at, std::min(at + runtime_config.chunk_tokens, std::ssize(sample))},
                   first, stores);
    }
    first += std::ssize(sample);
    ctx.ranks.check();
  }
}

}  // namespace shardfit
