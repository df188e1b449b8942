// Resolves a template's variable names to frame slots at parse time, by Jinja2's scoping rules.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace shardfit::text::jinja {

/// A variable's location in the frame of the template (level 0) or of an enclosing macro.
struct Slot {
  int level = 0;
  int index = 0;
};

/// The scope of the template, a macro, a loop iteration or a captured block. Assignments are not
/// visible outside their scope.
struct Scope {
  struct Symbol {
    bool assigned = false;
    bool parameter = false;
    /// Whether the name first appears in an assignment outside every `if`.
    bool assigned_first = false;
    int index = 0;
  };
  /// A variable that starts as a copy of `outer`, or as undefined if `outer` is empty.
  struct Local {
    int index;
    std::optional<Slot> outer;
  };

  Scope* parent = nullptr;
  /// The scope whose frame stores this scope's variables.
  Scope* frame = this;
  int level = 0;
  int frame_size = 0;
  int open_branches = 0;
  std::map<std::string_view, Symbol> names;
  std::vector<Local> locals;
};

/// Assigns a slot to every variable while a template is parsed. In Jinja2, the variable that a read
/// refers to depends on all names in the scope, including later ones. Reads therefore get their
/// slots only in `resolve`.
class Scopes {
 public:
  Scopes();

  Scope& current() { return *current_; }
  const Scope& open(bool with_frame = false);
  void close() { current_ = current_->parent; }

  void read(std::string_view name, Slot& slot);
  void assign(std::string_view name, Slot& slot, bool parameter = false);
  void resolve();

  /// The outermost scope. It holds the names that the caller or the global functions must supply.
  const Scope& globals() const { return scopes_.front(); }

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
