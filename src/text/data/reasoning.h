// Finds the reasoning (such as a `<think>` block) in an assistant message, and restores it when a
// chat template drops it.
#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "text/chat_template.h"
#include "text/data/turns.h"

namespace shardfit::text {

/// The reasoning of an assistant message, which is in its own key or at the start of the content.
class Reasoning {
 public:
  /// The tags that a model family writes around reasoning.
  struct Tags {
    std::string_view open;
    std::string_view close;
    std::string_view gap;  ///< The text between the closing tag and the answer.
  };

  /// Returns nullopt if the message has no reasoning.
  static std::optional<Reasoning> find(const Json& message, const ChatTemplate& chat_template);

  /// Returns the message with its reasoning replaced by `text`.
  Json replaced_in(Json message, const std::string& text) const;
  /// Whether the chat template kept `text` as reasoning. `rendered` is the template's output for
  /// the message that `replaced_in` returned.
  bool is_shown(std::string_view rendered, std::string_view text) const;
  Json removed_from(Json message) const;

  /// False if neither the message nor the template shows how the model marks reasoning.
  bool can_be_inserted() const { return tags_ != nullptr; }
  /// Inserts the reasoning at the start of an answer that was rendered without it. `prompt` is the
  /// generation prompt for that answer.
  void insert(Turn& turn, std::string_view prompt) const;

 private:
  const Tags* tags_ = nullptr;
  bool is_in_content_ = false;
  std::string text_;  // The text between the tags.
  std::string gap_;
  std::string answer_;
};

}  // namespace shardfit::text
