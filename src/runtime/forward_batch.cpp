#include "runtime/forward_batch.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardfit {
namespace {

template <typename T>
void upload(Device& device, const std::vector<T>& values, const Region& to) {
  device.upload(std::as_bytes(std::span(values)), to.part(0, values.size() * sizeof(T)));
}

void add_page(std::vector<Range>& page_ranges, int64_t page) {
  if (page_ranges.empty() || page < page_ranges.back().begin || page > page_ranges.back().end) {
    page_ranges.push_back({page, page});
  }
  page_ranges.back().end = std::max(page_ranges.back().end, page + 1);
}

}  // namespace

ForwardBatch::ForwardBatch(const ModelConfig& model_config, const RuntimeConfig& config)
    : model_config_(model_config), config_(config), per_slot_(config.batch) {
  snapshot_copies_.reserve(4 * config.batch);
  records_.reserve(config.chunk_tokens);
  outputs_.reserve(config.chunk_tokens);
  for (const Rotary& rotary : model_config.rotaries) {
    rope_angles_.emplace_back().reserve(config.chunk_tokens * rotary.width());
  }
  page_tables_.reserve(config.max_pages());
  page_ranges_.reserve(std::max(config.max_pages(), config.chunk_tokens));
}

void ForwardBatch::validate_and_reserve(std::span<const BatchToken> tokens, KvPool& kv_pool) {
  if (tokens.empty() || std::ssize(tokens) > config_.chunk_tokens) {
    fail<Error>("a forward call takes 1 to {} tokens, not {}", config_.chunk_tokens, tokens.size());
  }
  for (SlotId id = 0; id < kv_pool.count(); ++id) per_slot_[id] = kv_pool.length(id);
  for (const BatchToken& token : tokens) {
    const bool is_valid = token.id >= 0 && token.id < model_config_.vocabulary && token.slot >= 0 &&
                          token.slot < kv_pool.count() && token.position < config_.context &&
                          token.position == per_slot_[token.slot]++;
    if (is_valid) continue;
    fail<Error>("token {} cannot take position {} of sequence {}", token.id, token.position,
                token.slot);
  }
  for (SlotId id = 0; id < kv_pool.count(); ++id) {
    if (kv_pool.reserve(id, per_slot_[id])) continue;
    fail("the sequences need more than the KV pool's {} tokens; raise --kv-tokens",
         config_.pages() * kPageTokens);
  }
}

void ForwardBatch::set(std::span<const BatchToken> tokens, KvPool& kv_pool, WeightSet weights) {
  validate_and_reserve(tokens, kv_pool);
  weights_ = weights;
  kv_pool.take_copies(snapshot_copies_);
  for (const BatchToken& token : tokens) {
    kv_pool.append(
        token.slot, token.id,
        weights == WeightSet::exact && !model_config_.depends_on_length(token.known_length));
  }
  records_.clear();
  outputs_.clear();
  page_tables_.clear();
  std::ranges::fill(per_slot_, -1);
  for (const BatchToken& token : tokens) {
    int64_t& table = per_slot_[token.slot];
    if (table < 0) {
      table = std::ssize(page_tables_);
      const std::span<const int32_t> pages = kv_pool.pages(token.slot);
      page_tables_.insert(page_tables_.end(), pages.begin(), pages.end());
    }
    if (token.wants_logits) outputs_.push_back(static_cast<int32_t>(records_.size()));
    records_.push_back(
        {token.id, static_cast<int32_t>(token.position), static_cast<int32_t>(table), token.slot});
  }
  for (size_t i = 0; i < rope_angles_.size(); ++i) {
    const Rotary& rotary = model_config_.rotaries[i];
    rope_angles_[i].resize(tokens.size() * rotary.width());
    for (size_t row = 0; row < tokens.size(); ++row) {
      rotary.angles(tokens[row].position, tokens[row].known_length,
                    std::span(rope_angles_[i]).subspan(row * rotary.width(), rotary.width()));
    }
  }
}

void ForwardBatch::broadcast(Transport& transport) {
  std::array sizes = {records_.size(), outputs_.size(), page_tables_.size(),
                      snapshot_copies_.size(), static_cast<size_t>(weights_)};
  transport.broadcast(std::as_writable_bytes(std::span(sizes)));
  const auto broadcast_vector = [&](auto& values, size_t size) {
    values.resize(size);
    transport.broadcast(std::as_writable_bytes(std::span(values)));
  };
  broadcast_vector(records_, sizes[0]);
  broadcast_vector(outputs_, sizes[1]);
  broadcast_vector(page_tables_, sizes[2]);
  if (sizes[3] > 0) broadcast_vector(snapshot_copies_, sizes[3]);
  snapshot_copies_.resize(sizes[3]);
  weights_ = static_cast<WeightSet>(sizes[4]);
  for (size_t i = 0; i < rope_angles_.size(); ++i)
    broadcast_vector(rope_angles_[i], sizes[0] * model_config_.rotaries[i].width());
}

void ForwardBatch::copy_to(Device& device, const Arena& arena) const {
  upload(device, records_, arena.call.tokens);
  upload(device, outputs_, arena.call.outputs);
  upload(device, page_tables_, arena.call.page_tables);
  for (size_t i = 0; i < rope_angles_.size(); ++i)
    upload(device, rope_angles_[i], arena.rope_angles[i]);
}

std::span<const Range> ForwardBatch::pages_held(int32_t pages_per_ring) {
  page_ranges_.clear();
  if (pages_per_ring == 0) {
    for (const int32_t page : page_tables_) add_page(page_ranges_, page);
    return page_ranges_;
  }
  for (int64_t id = 0; id < config_.batch; ++id) {
    if (per_slot_[id] >= 0)
      page_ranges_.push_back({id * pages_per_ring, (id + 1) * pages_per_ring});
  }
  return page_ranges_;
}

std::span<const Range> ForwardBatch::pages_written(int32_t pages_per_ring) {
  page_ranges_.clear();
  for (const TokenRecord& token : records_) {
    add_page(page_ranges_, pages_per_ring > 0
                               ? ring_page(pages_per_ring, token.sequence, token.position)
                               : page_tables_[token.page_table + token.position / kPageTokens]);
  }
  return page_ranges_;
}

}  // namespace shardfit
