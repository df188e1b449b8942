// Parses pre-tokenized rows: `input_ids`, and the columns that TRL's SFTTrainer reads with them.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/data/formats.h"

namespace shardfit::text {
namespace {

constexpr std::array<std::string_view, 7> kTokenColumns = {
    "labels",    "assistant_masks", "assistant_mask", "completion_mask",
    "loss_mask", "position_ids",    "seq_lengths"};

// A JsonField for each item would take many times the memory of a long row.
Row::Ids parse_ids(const JsonField& field) {
  const auto* items = field.json().get_if<Json::Array>();
  if (items == nullptr) field.reject("must be a list of token ids, such as [1, 2, 3]");
  Row::Ids ids;
  ids.reserve(items->size());
  for (const Json& item : *items) {
    double id = -1;
    if (const auto* whole = item.get_if<int64_t>()) id = static_cast<double>(*whole);
    if (const auto* real = item.get_if<double>()) id = *real;
    if (id < 0 || id >= limits::kVocabulary || std::trunc(id) != id) {
      field.reject(fmt::format("has {} at index {}; a token id is a whole number from 0 to {}",
                               excerpt(item.dump(), 60), ids.size(), limits::kVocabulary - 1));
    }
    ids.push_back(static_cast<TokenId>(id));
  }
  return ids;
}

std::vector<bool> parse_mask(const Json& mask, size_t length, std::string_view where) {
  const auto* items = mask.get_if<Json::Array>();
  const auto is_set = [](const Json& bit) { return bit == 1 || bit == 1.0 || bit == true; };
  const auto is_bit = [&](const Json& bit) {
    return is_set(bit) || bit == 0 || bit == 0.0 || bit == false;
  };
  if (items == nullptr || items->size() != length || !std::ranges::all_of(*items, is_bit))
    fail("{} must have a 0 or a 1 for each of 'input_ids'", where);
  std::vector<bool> bits(length);
  std::transform(items->begin(), items->end(), bits.begin(), is_set);
  return bits;
}

template <typename Items>
Items without_padding(const Items& items, const std::vector<bool>& attended) {
  Items kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (attended[i]) kept.push_back(items[i]);
  }
  return kept;
}

const Json* column_of(const Row& row, std::string_view key) {
  const auto found = std::ranges::find(row.columns, key, &Json::Object::value_type::first);
  return found == row.columns.end() ? nullptr : &found->second;
}

const Json::Array& one_for_each_id(const Row& row, const Json& column, std::string_view key) {
  const auto* items = column.get_if<Json::Array>();
  if (items == nullptr || items->size() != std::get<Row::Ids>(row.content).size())
    fail("'{}' must be a list as long as 'input_ids'", key);
  return *items;
}

std::vector<bool> mask_from_labels(const Row& row, const Json& column) {
  constexpr int64_t kIgnored = -100;
  const auto& ids = std::get<Row::Ids>(row.content);
  const Json::Array& labels = one_for_each_id(row, column, "labels");
  std::vector<bool> targets(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const double label = JsonField(labels[i], "'labels'").number();
    targets[i] = label == ids[i];
    if (!targets[i] && label != kIgnored)
      fail("'labels' must repeat 'input_ids', or be -100, but has {} at index {}", label, i);
  }
  return targets;
}

std::vector<Range> sequences_by_length(const Json& lengths, int64_t total) {
  std::vector<Range> sequences;
  int64_t end = 0;
  for (const JsonField& length : JsonField(lengths, "'seq_lengths'").items()) {
    sequences.push_back({end, end + length.integer(1, INT32_MAX)});
    end = sequences.back().end;
  }
  if (end != total || total == 0)
    fail("'seq_lengths' adds up to {}, but 'input_ids' has {} tokens", end, total);
  return sequences;
}

std::vector<Range> sequences_by_position(const Json::Array& positions) {
  std::vector<Range> sequences = {{}};
  for (int64_t i = 0; i < std::ssize(positions); ++i) {
    const int64_t position = JsonField(positions[i], "'position_ids'").integer(0, INT32_MAX);
    if (position == 0 && i > 0) sequences.push_back({i, i});
    if (position != sequences.back().size())
      fail("'position_ids' must count from 0 in each sequence, but has {} at index {}", position,
           i);
    ++sequences.back().end;
  }
  return sequences;
}

// Returns whether each token is a training target, or nothing if the row has neither labels nor
// masks. As in TRL, labels take precedence over the masks from which they were built.
std::vector<bool> read_loss_mask(const Row& row) {
  if (const Json* labels = column_of(row, "labels")) return mask_from_labels(row, *labels);
  const size_t length = std::get<Row::Ids>(row.content).size();
  std::vector<bool> targets;
  for (const auto& [key, column] : row.columns) {
    if (key.find("mask") == std::string::npos) continue;
    const std::vector<bool> mask = parse_mask(column, length, quote(key));
    targets.resize(length, true);
    for (size_t i = 0; i < length; ++i) targets[i] = targets[i] && mask[i];
  }
  return targets;
}

// Returns the sequences that are packed into the row. They must not attend to each other.
std::vector<Range> packed_sequences(const Row& row) {
  const int64_t total = std::ssize(std::get<Row::Ids>(row.content));
  if (const Json* lengths = column_of(row, "seq_lengths"))
    return sequences_by_length(*lengths, total);
  if (const Json* positions = column_of(row, "position_ids"))
    return sequences_by_position(one_for_each_id(row, *positions, "position_ids"));
  return {{0, total}};
}

}  // namespace

bool is_token_column(std::string_view key) {
  return std::ranges::count(kTokenColumns, key) > 0;
}

Row parse_token_row(const JsonField& row, std::string where) {
  Row::Ids ids = parse_ids(row["input_ids"]);
  const JsonField mask = find_ignoring_case(row, "attention_mask");
  const std::vector<bool> attended =
      mask.given() ? parse_mask(mask.json(), ids.size(), mask.where()) : std::vector<bool>();
  Json::Object columns;
  for (const std::string_view key : kTokenColumns) {
    const JsonField column = find_ignoring_case(row, key);
    if (!column.given()) continue;
    if (!mask.given() || key == "seq_lengths") {
      columns.emplace_back(key, column.json());
      continue;
    }
    const auto* items = column.json().get_if<Json::Array>();
    if (items == nullptr || items->size() != ids.size())
      column.reject("must be a list as long as 'input_ids' and 'attention_mask'");
    columns.emplace_back(key, without_padding(*items, attended));
  }
  if (mask.given()) ids = without_padding(ids, attended);
  return {std::move(ids), std::move(where), std::move(columns)};
}

std::vector<Sample> token_samples(const Row& row, RowUse use) {
  const auto& ids = std::get<Row::Ids>(row.content);
  const std::vector<bool> targets =
      use == RowUse::train ? read_loss_mask(row) : std::vector<bool>();
  std::vector<Sample> samples;
  for (const auto [begin, end] : packed_sequences(row)) {
    Sample& sample = samples.emplace_back(Sample{.ids = {ids.begin() + begin, ids.begin() + end}});
    if (!targets.empty()) sample.loss_mask.assign(targets.begin() + begin, targets.begin() + end);
  }
  return samples;
}

}  // namespace shardfit::text
