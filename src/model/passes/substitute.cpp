#include "model/passes/substitute.h"

#include "quant/scheme.h"

namespace shardfit {
namespace {

// Small groups with zero points agree with the original on about 91% of tokens. Symmetric groups of
// 128 agree on 79%, which halves the tokens that one pass accepts.
constexpr Scheme kSubstituteScheme{
    .name = "W4A16_ASYM", .encoding = Encoding::uint4, .group = 32, .zero_points = true};

bool gets_substitute(const Parameter& parameter) {
  return parameter.dimensions.size() == 2 && !parameter.never_quantized && !parameter.is_lora() &&
         !is_quantized(parameter.source().matrix.encoding) &&
         bits_of(parameter.matrix.encoding) > bits_of(kSubstituteScheme.encoding);
}

}  // namespace

Matrix substitute_matrix(const Parameter& parameter) {
  if (!gets_substitute(parameter)) return parameter.matrix;
  const ShardSlice slice = parameter.local_slice();
  return kSubstituteScheme.matrix_for(parameter.source().matrix)
      .slice(slice.rows)
      .slice_columns(slice.columns);
}

void use_substitute(Parameter& parameter) {
  if (!gets_substitute(parameter)) return;
  const Matrix full = kSubstituteScheme.matrix_for(parameter.source().matrix);
  parameter.matrix = substitute_matrix(parameter);
  parameter.scheme.emplace(kSubstituteScheme).group = full.scaling.group;
  if (parameter.shard_slice) parameter.shard_slice->full = full;
}

Graph with_substitutes(Graph model) {
  std::ranges::for_each(model.parameters, use_substitute);
  return model;
}

}  // namespace shardfit
