// Kernels for the layers with recurrent state: the causal convolution and the gated delta rule.

constexpr int64_t kConvColumns = 256;

void causal_conv1d(const op::CausalConv1d& conv, const WorkerContext& ctx) {
  const int64_t kernel_size = conv.kernel_size();
  const Range mine = ctx.worker.share(conv.out.width, kCacheLine / sizeof(float));
  HWY_ALIGN float by_age[DeltaNetShape::kMaxConvTaps][kConvColumns];
  for (int64_t first = mine.begin; first < mine.end; first += kConvColumns) {
    const int64_t columns = std::min(kConvColumns, mine.end - first);
    float piece[kConvColumns * DeltaNetShape::kMaxConvTaps];
    with_stored(conv.weight, [&](const auto* stored) HWY_ATTR {
      scale_row(stored + first * kernel_size, 1, piece, columns * kernel_size);
      for (int64_t age = 0; age < kernel_size; ++age) {
        for (int64_t i = 0; i < columns; ++i)
          by_age[age][i] = piece[(i + 1) * kernel_size - 1 - age];
      }
    });
    for (int64_t row = 0; row < ctx.call.launch.tokens; ++row) {
      const TokenRecord& token = ctx.call.token(row);
      const int64_t ages = std::min<int64_t>(kernel_size, token.position + 1);
      float* history[DeltaNetShape::kMaxConvTaps];
      for (int64_t age = 0; age < ages; ++age)
        history[age] = host_conv_state(conv, token, age) + first;
      const float* in = host_row(conv.in, row) + first;
      float* out = host_row(conv.out, row) + first;
      prefetch(in, Range{0, columns}.shifted(2 * conv.in.width).scaled(sizeof(float)));
      for_each_vector(columns, [&](auto d, int64_t i) HWY_ATTR {
        const auto newest = hn::LoadU(d, in + i);
        auto sum = hn::Mul(newest, hn::LoadU(d, by_age[0] + i));
        for (int64_t age = 1; age < ages; ++age) {
          sum = hn::MulAdd(hn::LoadU(d, history[age] + i), hn::LoadU(d, by_age[age] + i), sum);
        }
        hn::StoreU(newest, d, history[0] + i);
        hn::StoreU(times_sigmoid(d, sum, sum), d, out + i);
      });
    }
  }
}

/// The chunked gated delta rule for one head of one sequence. Every token of a chunk reads the
/// state from before the chunk. It then accounts for the updates of earlier tokens in the chunk
/// through dot products with their keys. The state is thus read and written once per chunk, in
/// register tiles. A chunk of one token is the plain recurrence.
class DeltaChunk {
 public:
  static constexpr int64_t kTokens = 2 * kTileTokens;

  DeltaChunk(const op::GatedDeltaNet& delta, int64_t head, float* state)
      : delta_(delta),
        head_(head),
        state_(state),
        key_dim_(delta.heads.key_dim),
        value_dim_(delta.heads.value_dim),
        rate_(std::exp(host_value(delta.a_log, head))),
        dt_bias_(host_value(delta.dt_bias, head)) {}

  void run(Range rows) {
    rows_ = rows;
    prepare();
    int64_t column = 0;
    for (; column + kTileColumns <= value_dim_; column += kTileColumns) {
      update<kTileVectors, Floats>(column);
    }
    for (; column + kLanes <= value_dim_; column += kLanes) update<1, Floats>(column);
    for (; column < value_dim_; ++column) update<1, OneFloat>(column);
  }

 private:
  // Rows are padded so that they do not map to the same CPU cache sets.
  static constexpr int64_t kStride = DeltaNetShape::kMaxKeyDim + 16;

  float* key(int64_t token) { return keys_and_queries_[2 * token]; }
  float* query(int64_t token) { return keys_and_queries_[2 * token + 1]; }

  float dot(const float* a, const float* b) const {
    const Floats d;
    Vector sums = hn::Zero(d);
    int64_t i = 0;
    for (; i + kLanes <= key_dim_; i += kLanes)
      sums = hn::MulAdd(hn::Load(d, a + i), hn::Load(d, b + i), sums);
    return std::inner_product(a + i, a + key_dim_, b + i, sum_of(d, sums));
  }

  void normalize(const Operand& operand, int64_t token, float length, float* out) const {
    const float* in =
        host_row(operand, rows_.begin + token) + delta_.heads.key_head_of(head_) * key_dim_;
    scale_row(in, length / std::sqrt(sum_of_squares(in, key_dim_) + DeltaNetShape::kEpsilon), out,
              key_dim_);
  }

  /// Prefetches the next chunk's part of an operand. The rows are too far apart for the hardware
  /// prefetcher.
  void fetch_ahead(const Operand& operand, int64_t token, Range columns) const {
    prefetch(host_row(operand, rows_.begin + token),
             columns.shifted(kTokens * operand.width).scaled(sizeof(float)));
  }

  HWY_NOINLINE void prepare() {
    // Flushes tiny factors to zero, because subnormals are slow.
    const auto decayed = [](float retained, float decay) {
      return retained * decay < 1e-18F ? 0 : retained * decay;
    };
    const int64_t key_head = delta_.heads.key_head_of(head_);
    float retained[kTokens];  // The fraction of each token's update that remains at token t.
    for (int64_t t = 0; t < rows_.size(); ++t) {
      if (rows_.size() == kTokens) {
        fetch_ahead(delta_.keys, t, Range{key_head, key_head + 1}.scaled(key_dim_));
        fetch_ahead(delta_.queries, t, Range{key_head, key_head + 1}.scaled(key_dim_));
        fetch_ahead(delta_.values, t, Range{head_, head_ + 1}.scaled(value_dim_));
      }
      normalize(delta_.keys, t, 1, key(t));
      normalize(delta_.queries, t, 1 / std::sqrt(static_cast<float>(key_dim_)), query(t));
      const float dt = host_row(delta_.dt, rows_.begin + t)[head_] + dt_bias_;
      const float decay = std::exp(-rate_ * (dt > 20 ? dt : std::log1p(std::exp(dt))));
      beta_[t] = 1 / (1 + std::exp(-host_row(delta_.beta, rows_.begin + t)[head_]));
      state_decay_[t] = decayed(t == 0 ? 1 : state_decay_[t - 1], decay);
      for (int64_t s = 0; s <= t; ++s) {
        retained[s] = s == t ? 1 : decayed(retained[s], decay);
        if (s < t) key_overlaps_[t][s] = retained[s] * dot(key(t), key(s));
        query_overlaps_[t][s] = retained[s] * dot(query(t), key(s));
      }
    }
    for (int64_t t = 0; t < rows_.size(); ++t)
      scale_row(key(t), retained[t], decayed_keys_[t], key_dim_);
  }

  template <int Vectors, class D>
  HWY_NOINLINE void update(int64_t column) {
    constexpr int64_t kStep = hn::MaxLanes(D());
    constexpr int64_t kWidth = Vectors * kStep;
    const D d;
    const int64_t tokens = rows_.size();
    const int64_t key_dim = key_dim_;
    const int64_t stride = value_dim_;
    float* const state = state_ + column;

    HWY_ALIGN float recalled[2 * kTokens][kWidth];
    for (int64_t first = 0; first < 2 * tokens; first += kTileTokens) {
      with_constant<kTileTokens / 2>(tokens - first / 2, [&](auto pairs) HWY_ATTR {
        RegisterTile<2 * pairs(), Vectors, D> tile;
        tile.clear();
        for (int64_t i = 0; i < key_dim; ++i)
          tile.add_outer(keys_and_queries_[first] + i, kStride, state + i * stride);
        tile.store(recalled[first], kWidth);
      });
    }

    HWY_ALIGN float written[kTokens][kWidth];
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t at = head_ * stride + column;
      const float* values = host_row(delta_.values, rows_.begin + t) + at;
      float* out = host_row(delta_.out, rows_.begin + t) + at;
      const auto retained = hn::Set(d, state_decay_[t]);
      for (int64_t i = 0; i < kWidth; i += kStep) {
        auto residual =
            hn::NegMulAdd(retained, hn::Load(d, recalled[2 * t] + i), hn::LoadU(d, values + i));
        auto read = hn::Mul(retained, hn::Load(d, recalled[2 * t + 1] + i));
        for (int64_t s = 0; s < t; ++s) {
          const auto earlier = hn::Load(d, written[s] + i);
          residual = hn::NegMulAdd(hn::Set(d, key_overlaps_[t][s]), earlier, residual);
          read = hn::MulAdd(hn::Set(d, query_overlaps_[t][s]), earlier, read);
        }
        const auto own = hn::Mul(residual, hn::Set(d, beta_[t]));
        hn::Store(own, d, written[t] + i);
        hn::StoreU(hn::MulAdd(hn::Set(d, query_overlaps_[t][t]), own, read), d, out + i);
      }
    }

    const auto rewrite = [&](int64_t first, auto rows) HWY_ATTR {
      RegisterTile<rows(), Vectors, D> tile;
      tile.load(state + first * stride, stride);
      SHARDFIT_UNROLLED
      for (auto& sum : tile.sums) sum = hn::Mul(sum, hn::Set(d, state_decay_[tokens - 1]));
      for (int64_t t = 0; t < tokens; ++t) tile.add_outer(decayed_keys_[t] + first, 1, written[t]);
      tile.store(state + first * stride, stride);
    };
    int64_t first = 0;
    for (; first + 4 <= key_dim; first += 4) rewrite(first, std::integral_constant<int, 4>());
    for (; first < key_dim; ++first) rewrite(first, std::integral_constant<int, 1>());
  }

  const op::GatedDeltaNet& delta_;
  int64_t head_;
  float* state_;
  int64_t key_dim_;
  int64_t value_dim_;
  float rate_;
  float dt_bias_;

  Range rows_;
  HWY_ALIGN float keys_and_queries_[2 * kTokens][kStride];
  HWY_ALIGN float decayed_keys_[kTokens][kStride];  // Each key, decayed to the end of the chunk.
  float beta_[kTokens];
  float state_decay_[kTokens];
  float key_overlaps_[kTokens][kTokens];
  float query_overlaps_[kTokens][kTokens];
};

void gated_delta_net(const op::GatedDeltaNet& delta, const WorkerContext& ctx) {
  const HostCall& call = ctx.call;
  const int64_t heads = delta.heads.value_heads;
  const int64_t floats = delta.heads.head_floats();
  for (int64_t task = ctx.claim(); task < delta.sequences() * heads; task = ctx.claim()) {
    float* state = host_state(delta, task / heads, task % heads);
    DeltaChunk chunk(delta, task % heads, state);
    const auto is_own = [&](int64_t row) {
      return row < call.launch.tokens && call.token(row).sequence == task / heads;
    };
    bool is_cached = false;
    for (int64_t row = 0; row < call.launch.tokens; ++row) {
      if (!is_own(row)) continue;
      if (call.token(row).position == 0) {
        std::fill_n(state, floats, 0.0F);
      } else if (!is_cached) {  // Reading the state in order is much faster than by columns.
        prefetch(state, Range{0, floats}.scaled(sizeof(float)));
      }
      is_cached = true;
      const int64_t first = row;
      while (row + 1 - first < DeltaChunk::kTokens && is_own(row + 1)) ++row;
      chunk.run({first, row + 1});
    }
  }
}
