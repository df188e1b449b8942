// Jinja2's filters for lists and dicts.

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace shardfit::text::jinja {
namespace {

std::vector<std::string_view> split_names(Sandbox& box, const Value& names, char separator) {
  box.step(2 * names.text().size());
  return split(names.text(), separator);
}

// Looks up a filter's `attribute` argument in an item. It is a key, an index or a dotted path.
Value pick(Sandbox& box, Value item, const Value& attribute, const Value& fallback = None()) {
  box.step();
  const auto descend = [&](const Value& key) {
    item = get_item(box, item, key);
    if (item.is<Undefined>() && !fallback.is<None>()) item = fallback;
  };
  if (attribute.is_text()) {
    for (const std::string_view part : split_names(box, attribute, '.')) {
      const std::optional<int64_t> index = parse_integer(part);
      descend(index && !part.starts_with('-') ? Value(*index) : part);
    }
  } else if (!attribute.is<None>()) {
    descend(attribute);
  }
  return item;
}

Value sort_key(Sandbox& box, const Value& item, const Value& case_sensitive,
               const Value& attribute) {
  const Value key = pick(box, item, attribute);
  return key.is_text() && !case_sensitive.truth() ? with_case(box, key, Case::lower) : key;
}

template <typename KeyOf>
Value sorted(Sandbox& box, const Items& items, bool reverse, const KeyOf& key_of) {
  std::pmr::vector<std::pair<Value, Value>> keyed(items.size, &box);
  for (int64_t i = 0; i < items.size; ++i) keyed[i] = {key_of(items[i]), items[i]};
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& a, const auto& b) {
    const std::partial_ordering order = compare(box, a.first, b.first);
    return reverse ? std::is_gt(order) : std::is_lt(order);
  });
  Values result(items.size, &box);
  for (int64_t i = 0; i < items.size; ++i) result[i] = keyed[i].second;
  return make_sequence(box, Sequence::list, keep(box, std::move(result)));
}

Value sort(const Call& call) {
  Sandbox& box = call.box;
  Values attributes({call.get(2)}, &box);
  if (call.get(2).is_text()) {
    const auto names = split_names(box, call.get(2), ',');
    attributes.assign(names.begin(), names.end());
  }
  return sorted(box, iterate(box, call.self), call.get(0).truth(), [&](const Value& item) {
    Values keys(attributes, &box);
    for (Value& key : keys) key = sort_key(box, item, call.get(1), key);
    return make_sequence(box, Sequence::list, keep(box, std::move(keys)));
  });
}

Value dictsort(const Call& call) {
  const std::string_view by = call.get(1, "key").text();
  if (by != "key" && by != "value") fail("'dictsort' sorts by 'key' or 'value', not {}", quote(by));
  return sorted(call.box, call.self.dict().pairs(), call.get(2).truth(), [&](const Value& pair) {
    return sort_key(call.box, pair, call.get(0), by == "key" ? 0 : 1);
  });
}

template <Operator kBetter>
Value extreme(const Call& call) {
  const Items items = iterate(call.box, call.self);
  Value best;
  Value best_key;
  for (int64_t i = 0; i < items.size; ++i) {
    const Value key = sort_key(call.box, items[i], call.get(0), call.get(1));
    if (i != 0 && !operate(call.box, kBetter, key, best_key).truth()) continue;
    best = items[i];
    best_key = key;
  }
  return best;
}

Value generator(Sandbox& box, Values&& values) {
  return make_sequence(box, Sequence::generator, keep(box, std::move(values)));
}

Value unique(const Call& call) {
  const Items items = iterate(call.box, call.self);
  Dict seen(call.box);
  Values kept(&call.box);
  for (int64_t i = 0; i < items.size; ++i) {
    seen.set(sort_key(call.box, items[i], call.get(0), call.get(1)), None());
    if (seen.size() > std::ssize(kept)) kept.push_back(items[i]);
  }
  return generator(call.box, std::move(kept));
}

// Calls the filter or test that is named by the argument at `position`, with the later arguments.
class Delegate {
 public:
  Delegate(const Call& call, size_t place, const Builtin* (*find)(std::string_view),
           std::string_view kind)
      : box_(call.box),
        builtin_(supported(find(call.get(place).text()), kind, call.get(place).text())),
        arguments_(call.box) {
    const Values& given = call.arguments.positional;
    arguments_.positional.assign(given.begin() + place + 1, given.end());
    arguments_.named = call.arguments.named;
  }
  Value operator()(const Value& item) const { return invoke(box_, builtin_, item, arguments_); }

 private:
  Sandbox& box_;
  const Builtin& builtin_;
  Arguments arguments_;
};

Value map(const Call& call) {
  Sandbox& box = call.box;
  const Items items = call.self.truth() ? iterate(box, call.self) : Items();
  Values results(items.size, &box);
  const Value* attribute = call.arguments.find("attribute");
  if (attribute != nullptr && call.arguments.positional.empty()) {
    const Value* given = call.arguments.find("default");
    const Value fallback = given != nullptr ? *given : None();
    for (int64_t i = 0; i < items.size; ++i) results[i] = pick(box, items[i], *attribute, fallback);
  } else if (items.size != 0) {
    const Delegate filter(call, 0, find_filter, "filter");
    for (int64_t i = 0; i < items.size; ++i) results[i] = filter(items[i]);
  }
  return generator(box, std::move(results));
}

template <bool kWanted, bool kByAttribute>
Value select(const Call& call) {
  const Items items = call.self.truth() ? iterate(call.box, call.self) : Items();
  const size_t test_place = kByAttribute ? 1 : 0;
  const size_t given = call.arguments.positional.size();
  if (given < test_place) fail("{} needs the name of an attribute", quote(call.builtin.name));
  std::optional<Delegate> test;
  if (given > test_place && items.size != 0) test.emplace(call, test_place, find_test, "test");
  Values kept(&call.box);
  for (int64_t i = 0; i < items.size; ++i) {
    const Value subject = pick(call.box, items[i], kByAttribute ? call.get(0) : None());
    if ((test ? (*test)(subject) : subject).truth() == kWanted) kept.push_back(items[i]);
  }
  return generator(call.box, std::move(kept));
}

Value join(const Call& call) {
  const std::string_view separator = to_string(call.box, call.get(0, "")).text();
  const Items items = iterate(call.box, call.self);
  Writer out(call.box);
  for (int64_t i = 0; i < items.size; ++i) {
    out << (i == 0 ? "" : separator)
        << to_string(call.box, pick(call.box, items[i], call.get(1))).text();
  }
  return out.keep();
}

Value sum(const Call& call) {
  const Items items = iterate(call.box, call.self);
  Value total = call.get(1, 0);
  for (int64_t i = 0; i < items.size; ++i) {
    total = operate(call.box, Operator::add, total, pick(call.box, items[i], call.get(0)));
  }
  return total;
}

Sequence* as_generator(const Value& value) {
  Sequence* sequence = value.to<Sequence>();
  return sequence != nullptr && sequence->kind == Sequence::generator ? sequence : nullptr;
}

Value first(const Call& call) {
  if (call.self.is_text()) return get_item(call.box, call.self.text(), 0);
  const Items items = iterate(call.box, call.self);
  if (items.size == 0) return {};
  if (Sequence* rest = as_generator(call.self)) rest->items = items.slice(1, items.size - 1);
  return items[0];
}

Value last(const Call& call) {
  if (call.self.is_text()) return get_item(call.box, call.self, -1);
  if (as_generator(call.self) != nullptr) call.self.reject_as_not("a list");
  const Items items = iterate(call.box, call.self);
  return items.size == 0 ? Value() : items[items.size - 1];
}

Value reverse(const Call& call) {
  if (call.self.is_text()) return get_slice(call.box, call.self, None(), None(), -1);
  const auto kind = as_generator(call.self) != nullptr ? Sequence::list : Sequence::generator;
  return make_sequence(call.box, kind, iterate(call.box, call.self).reversed());
}

Value items_filter(const Call& call) {
  return make_sequence(call.box, Sequence::generator,
                       call.self.is<Undefined>() ? Items() : call.self.dict().pairs());
}

Value list(const Call& call) {
  return make_sequence(call.box, Sequence::list, iterate(call.box, call.self));
}

Value count(const Call& call) {
  return length(call.box, call.self);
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
