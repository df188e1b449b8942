// Known answers for the ops of one rank of a sharded model.
#pragma once

#include <gmock/gmock.h>

#include <cmath>

#include "regions.h"

namespace shardfit::test {

/// The op suite trusts `reference`. This check uses answers that were worked out independently.
inline void expect_known_shard_answers(Device& device) {
  constexpr int64_t kTokens = 3;
  const auto value = [&](const std::vector<float>& rows) {
    return Operand{filled(device, rows), RowKind::tokens, std::ssize(rows) / kTokens};
  };
  const auto unwritten = [&](int64_t width) { return value(std::vector(kTokens * width, NAN)); };
  const auto one_expert = [&](float weight) {
    return op::MoeFfn::Projection{{filled(device, std::vector{weight}), {Encoding::f32, 1, 1}}};
  };
  const op::Embedding embed{
      .weight = {filled(device, std::vector{7.0F, 1.0F}), {Encoding::f32, 2, 1}},
      .out = unwritten(1),
      .local_rows = {5, 7}};
  // This rank holds the last of three experts. The first token routes to it, the second does not,
  // and the third has no finite scores.
  const op::Route route{value({0, 9, 9, 9, 9, 0, NAN, NAN, NAN}), {2, true, {2, 3}}, unwritten(4)};
  // The gate is so large that SiLU is the identity.
  const op::MoeFfn experts{.in = embed.out,
                           .routed = route.out,
                           .num_experts = 1,
                           .gate = one_expert(50),
                           .up = one_expert(1),
                           .down = one_expert(3),
                           .out = unwritten(2)};
  const op::MoeCombine combine{experts.out, route.out, unwritten(1)};
  const op::CopyColumns copy{combine.out, {0, 1}, 1, unwritten(3)};
  const auto program = device.prepare(
      {embed, route, experts, combine, copy},
      {.tokens = filled(device, std::vector<TokenRecord>{{.id = 6}, {.id = 7}, {.id = 4}}),
       .workspace = filled(device, std::vector<char>(4096))});
  device.run(*program, {kTokens});

  using testing::ElementsAre;
  EXPECT_THAT(floats_in(device, embed.out.region), ElementsAre(1, 0, 0));
  EXPECT_THAT(floats_in(device, route.out.region.part(0, 4 * sizeof(RoutedExpert))),
              ElementsAre(-1, 0.5, 0, 0.5, -1, 0.5, -1, 0.5));
  EXPECT_THAT(floats_in(device, copy.out.region),
              ElementsAre(0, testing::FloatEq(75), 0, 0, 0, 0, 0, testing::IsNan(), 0));
}

}  // namespace shardfit::test
