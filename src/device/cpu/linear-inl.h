// Matrix products. Included by kernels.cpp once for each instruction set.
//
// Weights are used as they are stored, so loading is a plain read and a streamed piece runs as fast
// as a resident one. "Tokens" are the rows of the input; "columns" are those of the output, one for
// each row of the weight; "depth" is what is summed over.

/// One product, with its pointers moved to the first token and column.
template <typename Stored>
struct Product {
  const float* in;
  const Stored* weights;
  float* out;
  int64_t tokens;
  int64_t columns;
  int64_t depth;
  int64_t out_stride;
};

/// Applies the bias and the epilogue to sums that are still in the cache.
void finish(const op::Linear& linear, Range tokens, Range columns) {
  const int64_t first = linear.first_column + columns.begin;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    float* out = host_row(linear.out, token) + first;
    if (linear.bias) {
      with_stored(*linear.bias, [&](const auto* bias) HWY_ATTR {
        for_each_vector(columns.size(), [&](auto d, int64_t i) HWY_ATTR {
          hn::StoreU(hn::Add(hn::LoadU(d, out + i), widen(d, bias + columns.begin + i)), d,
                     out + i);
        });
      });
    }
    if (linear.epilogue != Epilogue::none) {
      apply_epilogue(linear.epilogue, host_row(linear.other, token) + first, out, out,
                     columns.size());
    }
  }
}

#include "device/cpu/linear_direct-inl.h"
#include "device/cpu/linear_panel-inl.h"

void linear(const op::Linear& linear, const Team& team) {
  const Launch& launch = team.call.launch;
  with_stored(linear.weight, [&]<typename Stored>(const Stored* weights) HWY_ATTR {
    const Product<Stored> product{.in = host_row(linear.in, launch.first_input_row(linear)),
                                  .weights = weights,
                                  .out = host_row(linear.out, 0) + linear.first_column,
                                  .tokens = launch.count(linear.out.rows),
                                  .columns = linear.weight.matrix.rows,
                                  .depth = linear.weight.matrix.columns,
                                  .out_stride = linear.out.width};
    if (product.tokens <= kDirectRows) {
      multiply_directly(linear, product, team);
    } else {
      multiply_by_panels(linear, product, team);
    }
  });
}
