#include "runtime/call_inputs.h"

#include <algorithm>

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

CallInputs::CallInputs(const Spec& spec, const Sizing& sizing)
    : spec_(spec), sizing_(sizing), per_sequence_(sizing.batch) {
  records_.reserve(sizing.chunk_tokens);
  outputs_.reserve(sizing.chunk_tokens);
  angles_.reserve(sizing.chunk_tokens * spec.head_dim);
  page_tables_.reserve(sizing.pages());
  pages_held_.reserve(sizing.pages());
  pages_written_.reserve(sizing.chunk_tokens);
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
    sequences.append(token.sequence, token.id, !spec_.rotary.depends_on_length(token.known_length));
  }
  records_.clear();
  outputs_.clear();
  page_tables_.clear();
  pages_held_.clear();
  pages_written_.clear();
  angles_.resize(tokens.size() * spec_.head_dim);
  std::ranges::fill(per_sequence_, -1);
  for (const BatchToken& token : tokens) {
    int64_t& table = per_sequence_[token.sequence];
    if (table < 0) {
      table = std::ssize(page_tables_);
      for (const int32_t page : sequences.pages(token.sequence)) {
        page_tables_.push_back(page);
        add_page(pages_held_, page);
      }
    }
    add_page(pages_written_, page_tables_[table + token.position / kPageTokens]);
    const size_t row = records_.size();
    if (token.wants_logits) outputs_.push_back(static_cast<int32_t>(row));
    records_.push_back(
        {token.id, static_cast<int32_t>(token.position), static_cast<int32_t>(table)});
    spec_.rotary.angles(token.position, token.known_length,
                        std::span(angles_).subspan(row * spec_.head_dim, spec_.head_dim));
  }
}

void CallInputs::send(Device& device, const CallRegions& regions) const {
  upload(device, records_, regions.tokens);
  upload(device, outputs_, regions.outputs);
  upload(device, angles_, regions.angles);
  upload(device, page_tables_, regions.page_tables);
}

}  // namespace shardfit
