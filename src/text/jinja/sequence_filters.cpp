// Jinja2's filters for lists and dicts.

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace shardfit::text::jinja {
namespace {

std::vector<std::string_view> split_names(Sandbox& sandbox, const Value& names, char separator) {
  sandbox.charge_steps(2 * names.text().size());
  return split(names.text(), separator);
}

// Looks up a filter's `attribute` argument in an item. It is a key, an index or a dotted path.
Value lookup_attribute(Sandbox& sandbox, Value item, const Value& attribute,
                       const Value& fallback = None()) {
  sandbox.charge_steps();
  const auto descend = [&](const Value& key) {
    item = get_item(sandbox, item, key);
    if (item.is<Undefined>() && !fallback.is<None>()) item = fallback;
  };
  if (attribute.is_text()) {
    for (const std::string_view part : split_names(sandbox, attribute, '.')) {
      const std::optional<int64_t> index = parse_integer(part);
      descend(index && !part.starts_with('-') ? Value(*index) : part);
    }
  } else if (!attribute.is<None>()) {
    descend(attribute);
  }
  return item;
}

Value sort_key(Sandbox& sandbox, const Value& item, const Value& case_sensitive,
               const Value& attribute) {
  const Value key = lookup_attribute(sandbox, item, attribute);
  return key.is_text() && !case_sensitive.is_truthy() ? with_case(sandbox, key, Case::lower) : key;
}

template <typename KeyOf>
Value sorted(Sandbox& sandbox, const Items& items, bool reverse, const KeyOf& key_of) {
  std::pmr::vector<std::pair<Value, Value>> keyed(items.size, &sandbox);
  for (int64_t i = 0; i < items.size; ++i) keyed[i] = {key_of(items[i]), items[i]};
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& a, const auto& b) {
    const std::partial_ordering order = compare(sandbox, a.first, b.first);
    return reverse ? std::is_gt(order) : std::is_lt(order);
  });
  Values result(items.size, &sandbox);
  for (int64_t i = 0; i < items.size; ++i) result[i] = keyed[i].second;
  return store_sequence(sandbox, Sequence::list, std::move(result));
}

Value sort(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  Values attributes({call.argument(2)}, &sandbox);
  if (call.argument(2).is_text()) {
    const auto names = split_names(sandbox, call.argument(2), ',');
    attributes.assign(names.begin(), names.end());
  }
  return sorted(sandbox, iterate(sandbox, call.self), call.argument(0).is_truthy(),
                [&](const Value& item) {
                  Values keys(attributes, &sandbox);
                  for (Value& key : keys) key = sort_key(sandbox, item, call.argument(1), key);
                  return store_sequence(sandbox, Sequence::list, std::move(keys));
                });
}

Value dictsort(const Call& call) {
  const std::string_view by = call.argument(1, "key").text();
  if (by != "key" && by != "value") fail("'dictsort' sorts by 'key' or 'value', not {}", quote(by));
  return sorted(call.sandbox, call.self.dict().pairs(), call.argument(2).is_truthy(),
                [&](const Value& pair) {
                  return sort_key(call.sandbox, pair, call.argument(0), by == "key" ? 0 : 1);
                });
}

template <Operator kBetter>
Value extreme(const Call& call) {
  const Items items = iterate(call.sandbox, call.self);
  Value best;
  Value best_key;
  for (int64_t i = 0; i < items.size; ++i) {
    const Value key = sort_key(call.sandbox, items[i], call.argument(0), call.argument(1));
    if (i != 0 && !apply_operator(call.sandbox, kBetter, key, best_key).is_truthy()) continue;
    best = items[i];
    best_key = key;
  }
  return best;
}

Value unique(const Call& call) {
  const Items items = iterate(call.sandbox, call.self);
  Dict seen(call.sandbox);
  Values kept(&call.sandbox);
  for (int64_t i = 0; i < items.size; ++i) {
    seen.set(sort_key(call.sandbox, items[i], call.argument(0), call.argument(1)), None());
    if (seen.size() > std::ssize(kept)) kept.push_back(items[i]);
  }
  return store_sequence(call.sandbox, Sequence::generator, std::move(kept));
}

// Returns the filter or test that the argument at `position` names, bound to the later arguments.
std::function<Value(const Value&)> named_builtin(const Call& call, size_t position,
                                                 const Builtin* (*find)(std::string_view),
                                                 std::string_view kind) {
  const std::string_view name = call.argument(position).text();
  const Builtin& builtin = require_supported(find(name), kind, name);
  const Values& given = call.arguments.positional;
  Arguments rest(call.sandbox);
  rest.positional.assign(given.begin() + position + 1, given.end());
  rest.keywords = call.arguments.keywords;
  return [&call, &builtin, rest = std::move(rest)](const Value& item) {
    return invoke(call.sandbox, builtin, item, rest);
  };
}

Value map(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  const Items items = call.self.is_truthy() ? iterate(sandbox, call.self) : Items();
  Values results(items.size, &sandbox);
  const Value* attribute = call.arguments.find("attribute");
  if (attribute != nullptr && call.arguments.positional.empty()) {
    const Value* given = call.arguments.find("default");
    const Value fallback = given != nullptr ? *given : None();
    for (int64_t i = 0; i < items.size; ++i)
      results[i] = lookup_attribute(sandbox, items[i], *attribute, fallback);
  } else if (items.size != 0) {
    const auto filter = named_builtin(call, 0, find_filter, "filter");
    for (int64_t i = 0; i < items.size; ++i) results[i] = filter(items[i]);
  }
  return store_sequence(sandbox, Sequence::generator, std::move(results));
}

template <bool kWanted, bool kByAttribute>
Value select(const Call& call) {
  const Items items = call.self.is_truthy() ? iterate(call.sandbox, call.self) : Items();
  const size_t test_position = kByAttribute ? 1 : 0;
  const size_t given = call.arguments.positional.size();
  if (given < test_position) fail("{} needs the name of an attribute", quote(call.builtin.name));
  std::function<Value(const Value&)> test;
  if (given > test_position && items.size != 0)
    test = named_builtin(call, test_position, find_test, "test");
  Values kept(&call.sandbox);
  for (int64_t i = 0; i < items.size; ++i) {
    const Value subject =
        lookup_attribute(call.sandbox, items[i], kByAttribute ? call.argument(0) : None());
    if ((test ? test(subject) : subject).is_truthy() == kWanted) kept.push_back(items[i]);
  }
  return store_sequence(call.sandbox, Sequence::generator, std::move(kept));
}

Value join(const Call& call) {
  const std::string_view separator = to_string(call.sandbox, call.argument(0, "")).text();
  const Items items = iterate(call.sandbox, call.self);
  Writer out(call.sandbox);
  for (int64_t i = 0; i < items.size; ++i) {
    out << (i == 0 ? "" : separator)
        << to_string(call.sandbox, lookup_attribute(call.sandbox, items[i], call.argument(1)))
               .text();
  }
  return out.store();
}

Value sum(const Call& call) {
  const Items items = iterate(call.sandbox, call.self);
  Value total = call.argument(1, 0);
  for (int64_t i = 0; i < items.size; ++i) {
    total = apply_operator(call.sandbox, Operator::add, total,
                           lookup_attribute(call.sandbox, items[i], call.argument(0)));
  }
  return total;
}

Value first(const Call& call) {
  if (call.self.is_text()) return get_item(call.sandbox, call.self.text(), 0);
  const Items items = iterate(call.sandbox, call.self);
  if (items.size == 0) return {};
  if (Sequence* rest = as_sequence(call.self, Sequence::generator))
    rest->items = items.slice(1, items.size - 1);
  return items[0];
}

Value last(const Call& call) {
  if (call.self.is_text()) return get_item(call.sandbox, call.self, -1);
  if (as_sequence(call.self, Sequence::generator) != nullptr) call.self.fail_expected("a list");
  const Items items = iterate(call.sandbox, call.self);
  return items.size == 0 ? Value() : items[items.size - 1];
}

Value reverse(const Call& call) {
  if (call.self.is_text()) return get_slice(call.sandbox, call.self, None(), None(), -1);
  const auto kind =
      as_sequence(call.self, Sequence::generator) != nullptr ? Sequence::list : Sequence::generator;
  return make_sequence(call.sandbox, kind, iterate(call.sandbox, call.self).reversed());
}

Value items_filter(const Call& call) {
  return make_sequence(call.sandbox, Sequence::generator,
                       call.self.is<Undefined>() ? Items() : call.self.dict().pairs());
}

Value list(const Call& call) {
  return make_sequence(call.sandbox, Sequence::list, iterate(call.sandbox, call.self));
}

Value count(const Call& call) {
  return length(call.sandbox, call.self);
}

constexpr Builtin kSequenceFilters[] = {
    {"count", count},
    {"dictsort", dictsort, 0, {"case_sensitive", "by", "reverse"}},
    {"first", first},
    {"items", items_filter},
    {"join", join, 0, {"d", "attribute"}},
    {"last", last},
    {"length", count},
    {"list", list},
    {"map", map, Builtin::kVariadic},
    {"max", extreme<Operator::greater>, 0, {"case_sensitive", "attribute"}},
    {"min", extreme<Operator::less>, 0, {"case_sensitive", "attribute"}},
    {"reject", select<false, false>, Builtin::kVariadic},
    {"rejectattr", select<false, true>, Builtin::kVariadic},
    {"reverse", reverse},
    {"select", select<true, false>, Builtin::kVariadic},
    {"selectattr", select<true, true>, Builtin::kVariadic},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"sum", sum, 0, {"attribute", "start"}},
    {"unique", unique, 0, {"case_sensitive", "attribute"}},
};

}  // namespace

const Builtin* find_sequence_filter(std::string_view name) {
  return find_in(kSequenceFilters, name);
}

}  // namespace shardfit::text::jinja
