#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "text/chat_template.h"
#include "text/data/turns.h"

namespace shardfit::text {

/// The reasoning of an assistant's message: in a key of its own, or at the start of its content.
class Reasoning {
 public:
  /// The markup around reasoning, as a family of models writes it.
  struct Tags {
    std::string_view open;
    std::string_view close;
    std::string_view gap;  ///< Before the answer.
  };

  /// Nothing if the message has none.
  static std::optional<Reasoning> find(const Json& message, const ChatTemplate& chat);

  /// The message with other text in place of its reasoning.
  Json replaced_in(Json message, const std::string& text) const;
  /// Whether a rendering of that message shows `text` as its reasoning.
  bool is_shown(std::string_view rendered, std::string_view text) const;
  Json removed_from(Json message) const;

  /// False if neither the message nor the template shows how the model marks reasoning.
  bool can_be_inserted() const { return tags_ != nullptr; }
  /// Puts it at the start of an answer that was rendered without it. `prompt` opens that answer.
  void insert(Turn& turn, std::string_view prompt) const;

 private:
  const Tags* tags_ = nullptr;
  bool is_in_content_ = false;
  std::string text_;  // Between the tags.
  std::string gap_;
  std::string answer_;
};

}  // namespace shardfit::text
