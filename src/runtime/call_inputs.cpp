#include "runtime/call_inputs.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardfit {
namespace {

template <typename T>
void upload(Device& device, const std::vector<T>& values, const Region& to) {
  device.upload(std::as_bytes(std::span(values)), to.part(0, values.size() * sizeof(T)));
}

void add_page(std::vector<Range>& runs, int64_t page) {
  if (runs.empty() || page < runs.back().begin || page > runs.back().end) {
    runs.push_back({page, page});
  }
  runs.back().end = std::max(runs.back().end, page + 1);
}

}  // namespace

CallInputs::CallInputs(const ModelConfig& spec, const RuntimeConfig& sizing)
    : spec_(spec), sizing_(sizing), per_sequence_(sizing.batch) {
  records_.reserve(sizing.chunk_tokens);
  outputs_.reserve(sizing.chunk_tokens);
  for (const Rotary& rotary : spec.rotaries) {
    angles_.emplace_back().reserve(sizing.chunk_tokens * rotary.width());
  }
  page_tables_.reserve(sizing.pages());
  runs_.reserve(std::max(sizing.pages(), sizing.chunk_tokens));
}

void CallInputs::check(std::span<const BatchToken> tokens, const Sequences& sequences) {
  if (tokens.empty() || std::ssize(tokens) > sizing_.chunk_tokens) {
    fail<Error>("a forward call takes 1 to {} tokens, not {}", sizing_.chunk_tokens, tokens.size());
  }
  for (SequenceId id = 0; id < sequences.count(); ++id) per_sequence_[id] = sequences.length(id);
  for (const BatchToken& token : tokens) {
    const bool sound = token.id >= 0 && token.id < spec_.vocabulary && token.sequence >= 0 &&
                       token.sequence < sequences.count() && token.position < sizing_.context &&
                       token.position == per_sequence_[token.sequence]++;
    if (sound) continue;
    fail<Error>("token {} cannot take position {} of sequence {}", token.id, token.position,
                token.sequence);
  }
}

void CallInputs::set(std::span<const BatchToken> tokens, Sequences& sequences) {
  check(tokens, sequences);
  for (const BatchToken& token : tokens) {
    sequences.append(token.sequence, token.id, !spec_.depends_on_length(token.known_length));
  }
  records_.clear();
  outputs_.clear();
  page_tables_.clear();
  std::ranges::fill(per_sequence_, -1);
  for (const BatchToken& token : tokens) {
    int64_t& table = per_sequence_[token.sequence];
    if (table < 0) {
      table = std::ssize(page_tables_);
      const std::span<const int32_t> pages = sequences.pages(token.sequence);
      page_tables_.insert(page_tables_.end(), pages.begin(), pages.end());
    }
    if (token.wants_logits) outputs_.push_back(static_cast<int32_t>(records_.size()));
    records_.push_back({token.id, static_cast<int32_t>(token.position), static_cast<int32_t>(table),
                        token.sequence});
  }
  for (size_t i = 0; i < angles_.size(); ++i) {
    const Rotary& rotary = spec_.rotaries[i];
    angles_[i].resize(tokens.size() * rotary.width());
    for (size_t row = 0; row < tokens.size(); ++row) {
      rotary.angles(tokens[row].position, tokens[row].known_length,
                    std::span(angles_[i]).subspan(row * rotary.width(), rotary.width()));
    }
  }
}

void CallInputs::broadcast(Transport& transport) {
  std::array sizes = {records_.size(), outputs_.size(), page_tables_.size()};
  transport.broadcast(std::as_writable_bytes(std::span(sizes)));
  const auto share = [&](auto& values, size_t size) {
    values.resize(size);
    transport.broadcast(std::as_writable_bytes(std::span(values)));
  };
  share(records_, sizes[0]);
  share(outputs_, sizes[1]);
  share(page_tables_, sizes[2]);
  for (size_t i = 0; i < angles_.size(); ++i)
    share(angles_[i], sizes[0] * spec_.rotaries[i].width());
}

void CallInputs::send(Device& device, const Arena& arena) const {
  upload(device, records_, arena.call.tokens);
  upload(device, outputs_, arena.call.outputs);
  upload(device, page_tables_, arena.call.page_tables);
  for (size_t i = 0; i < angles_.size(); ++i) upload(device, angles_[i], arena.angles[i]);
}

std::span<const Range> CallInputs::pages_held(int32_t ring) {
  runs_.clear();
  if (ring == 0) {
    for (const int32_t page : page_tables_) add_page(runs_, page);
    return runs_;
  }
  for (int64_t id = 0; id < sizing_.batch; ++id) {
    if (per_sequence_[id] >= 0) runs_.push_back({id * ring, (id + 1) * ring});
  }
  return runs_;
}

std::span<const Range> CallInputs::pages_written(int32_t ring) {
  runs_.clear();
  for (const TokenRecord& token : records_) {
    add_page(runs_, ring > 0 ? ring_page(ring, token.sequence, token.position)
                             : page_tables_[token.page_table + token.position / kPageTokens]);
  }
  return runs_;
}

}  // namespace shardfit
