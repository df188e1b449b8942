// Builds the gated delta-net, the linear attention of Qwen3-Next and Qwen3.5.

#include "model/mixers.h"

namespace shardfit::mixer {
namespace {

using Parts = std::vector<StepWriter::Part>;

/// Splits a projection's output into `parts`. The output holds a piece of every part for the first
/// key head, then for the second, and so on.
std::vector<ValueId> ungrouped(StepWriter& writer, ValueId all, const Parts& parts,
                               int64_t key_heads) {
  std::vector<ValueId> values;
  StridedSlice stripes{writer.width(all) / key_heads};
  for (const StepWriter::Part& part : parts) {
    stripes.columns = Range{0, part.outputs.size / key_heads}.shifted(stripes.columns.end);
    values.push_back(writer.take(part.module, all, stripes));
  }
  return values;
}

}  // namespace

ValueId delta_net(StepWriter& writer, const std::string& module, ValueId x) {
  const DeltaNetSpec& net = writer.spec().delta_net;
  const DeltaNetShape& heads = net.heads;
  const auto in = [&](const char* child) { return module + "." + child; };
  const Dimension keys{Axis::kv_heads, heads.key_heads * heads.key_dim};
  const Dimension values{Axis::query_heads, heads.value_heads * heads.value_dim};
  const Dimension each_head{Axis::query_heads, heads.value_heads};
  const Parts mixed = {{in("in_proj_qkv.queries"), keys},
                       {in("in_proj_qkv.keys"), keys},
                       {in("in_proj_qkv.values"), values}};
  const Parts others = {
      {in("in_proj_z"), values}, {in("in_proj_b"), each_head}, {in("in_proj_a"), each_head}};

  std::vector<ValueId> qkv;
  std::vector<ValueId> zba;
  if (net.grouped) {
    const std::vector<ValueId> both =
        writer.projections("", x, false,
                           {{in("in_proj_qkvz"), {Axis::kv_heads, 2 * keys.size + 2 * values.size}},
                            {in("in_proj_ba"), {Axis::kv_heads, 2 * each_head.size}}});
    qkv = ungrouped(writer, both[0], {mixed[0], mixed[1], mixed[2], others[0]}, heads.key_heads);
    zba = ungrouped(writer, both[1], {others[1], others[2]}, heads.key_heads);
    zba.insert(zba.begin(), qkv.back());
  } else {
    qkv = writer.projections(in("in_proj_qkv"), x, false, mixed);
    zba = writer.projections("", x, false, others);
  }

  const std::vector<ParameterId> taps = writer.binder().taps(in("conv1d"), net.taps, mixed);
  for (size_t i = 0; i < mixed.size(); ++i) {
    const int state = writer.add_state({.fixed_floats = (net.taps - 1) * mixed[i].outputs.size});
    qkv[i] = writer.map(step::Convolve{state}, mixed[i].module + ".convolved", {qkv[i]}, {taps[i]});
  }
  const step::Delta kind{writer.add_state({.fixed_floats = heads.floats()}), heads};
  ValueId read =
      writer.add(kind, in("recalled"), values.size, {qkv[0], qkv[1], qkv[2], zba[2], zba[1]},
                 {writer.binder().plain(in("A_log"), {each_head}),
                  writer.binder().plain(in("dt_bias"), {each_head})});
  read = writer.norm(in("norm"), read, {Axis::head_dim, heads.value_dim},
                     {writer.spec().norm.epsilon});
  return writer.map(step::Gate{}, in("gated"), {zba[0], read});
}

}  // namespace shardfit::mixer
