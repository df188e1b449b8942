// Builds the gated delta-net, the linear attention of Qwen3-Next and Qwen3.5.

#include "model/layers/sublayers.h"

namespace shardfit {

ActivationId gated_delta_net(GraphBuilder& builder, const std::string& module, ActivationId x) {
  using Parts = std::vector<GraphBuilder::Part>;
  const DeltaNetConfig& net = builder.config().delta_net;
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

  std::vector<ActivationId> qkv;
  std::vector<ActivationId> zba;
  if (net.grouped) {
    const std::vector<ActivationId> both = builder.projections(
        "", x, false,
        {{in("in_proj_qkvz"), {Axis::kv_heads, 2 * keys.size + 2 * values.size}},
         {in("in_proj_ba"), {Axis::kv_heads, 2 * each_head.size}}});
    qkv = builder.deinterleave(both[0], {mixed[0], mixed[1], mixed[2], others[0]}, heads.key_heads);
    zba = builder.deinterleave(both[1], {others[1], others[2]}, heads.key_heads);
    zba.insert(zba.begin(), qkv.back());
  } else {
    qkv = builder.projections(in("in_proj_qkv"), x, false, mixed);
    zba = builder.projections("", x, false, others);
  }

  const std::vector<ParameterId> conv_weights =
      builder.binder().conv_weights(in("conv1d"), net.conv_kernel_size, mixed);
  for (size_t i = 0; i < mixed.size(); ++i) {
    const int state = builder.graph().add_state(
        {.recurrent_floats = (net.conv_kernel_size - 1) * mixed[i].outputs.size});
    qkv[i] = builder.add_same_width(node::CausalConv1d{state}, mixed[i].module + ".convolved",
                                    {qkv[i]}, {conv_weights[i]});
  }
  const node::GatedDeltaNet kind{builder.graph().add_state({.recurrent_floats = heads.floats()}),
                                 heads};
  ActivationId output =
      builder.add(kind, in("recalled"), values.size, {qkv[0], qkv[1], qkv[2], zba[2], zba[1]},
                  {builder.binder().plain(in("A_log"), {each_head}),
                   builder.binder().plain(in("dt_bias"), {each_head})});
  output = builder.norm(in("norm"), output, {Axis::head_dim, heads.value_dim},
                        {builder.config().norm.epsilon});
  return builder.add_same_width(node::Gate{}, in("gated"), {zba[0], output});
}

}  // namespace shardfit
