#include "text/jinja/scope.h"

namespace shardfit::text::jinja {
namespace {

Slot allocate_slot(Scope& scope, Scope::Symbol& name) {
  if (!name.assigned) name.index = scope.frame->frame_size++;
  name.assigned = true;
  return {scope.level, name.index};
}

bool is_mentioned(const Scope* scope, std::string_view name) {
  // The outermost scope holds the globals and is not part of the template.
  while (scope->parent != nullptr && !scope->names.contains(name)) scope = scope->parent;
  return scope->parent != nullptr;
}

}  // namespace

Scopes::Scopes() : current_(&scopes_.emplace_back()) {}

const Scope& Scopes::open(bool with_frame) {
  Scope& scope = scopes_.emplace_back();
  scope.parent = current_;
  scope.frame = with_frame ? &scope : current_->frame;
  scope.level = current_->level + (with_frame ? 1 : 0);
  current_ = &scope;
  return scope;
}

void Scopes::read(std::string_view name, Slot& slot) {
  current_->names.try_emplace(name);
  uses_.push_back({current_, name, &slot});
}

void Scopes::assign(std::string_view name, Slot& slot, bool parameter) {
  const auto [entry, first] = current_->names.try_emplace(name);
  if (first) entry->second.assigned_first = current_->open_branches == 0;
  if (parameter) entry->second.parameter = true;
  slot = allocate_slot(*current_, entry->second);
}

Slot Scopes::find(Scope* scope, std::string_view name) {
  for (; scope->parent != nullptr; scope = scope->parent) {
    const auto found = scope->names.find(name);
    if (found != scope->names.end() && found->second.assigned) break;
  }
  return allocate_slot(*scope, scope->names[name]);
}

void Scopes::resolve() {
  for (const Use& use : uses_) *use.slot = find(use.scope, use.name);
  for (Scope& scope : scopes_) {
    if (scope.parent == nullptr) continue;
    for (const auto& [name, entry] : scope.names) {
      if (!entry.assigned || entry.parameter) continue;
      const bool copied = !entry.assigned_first || is_mentioned(scope.parent, name);
      scope.locals.push_back(
          {entry.index, copied ? std::optional(find(scope.parent, name)) : std::nullopt});
    }
  }
}

}  // namespace shardfit::text::jinja
