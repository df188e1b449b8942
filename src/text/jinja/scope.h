#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace shardfit::text::jinja {

/// Where a variable lives: in the frame of the template (level 0) or of an enclosing macro.
struct Slot {
  int level = 0;
  int index = 0;
};

/// The template, a macro, one round of a loop, or a block whose text is captured. What is assigned
/// in a scope stays in it.
struct Scope {
  struct Name {
    bool assigned = false;
    bool parameter = false;
    /// Its first mention is an assignment outside every `if`.
    bool assigned_first = false;
    int index = 0;
  };
  /// A variable that starts as a copy of an outer one, or else undefined.
  struct Local {
    int index;
    std::optional<Slot> outer;
  };

  Scope* parent = nullptr;
  /// The scope whose frame holds this one's variables.
  Scope* frame = this;
  int level = 0;
  int frame_size = 0;
  int open_branches = 0;
  std::map<std::string_view, Name> names;
  std::vector<Local> locals;
};

/// Gives every variable a slot, by jinja2's rules, while a template is parsed. Those rules depend
/// on all that a scope mentions, so the slots are only written by `resolve`.
class Scopes {
 public:
  Scopes();

  Scope& current() { return *current_; }
  const Scope& open(bool with_frame = false);
  void close() { current_ = current_->parent; }

  void read(std::string_view name, Slot& slot);
  void assign(std::string_view name, Slot& slot, bool parameter = false);
  void resolve();

  /// The outermost scope. It names the variables that the caller gives.
  const Scope& given() const { return scopes_.front(); }

 private:
  struct Use {
    Scope* scope;
    std::string_view name;
    Slot* slot;
  };
  Slot find(Scope* scope, std::string_view name);

  std::deque<Scope> scopes_;
  Scope* current_;
  std::vector<Use> uses_;
};

}  // namespace shardfit::text::jinja
