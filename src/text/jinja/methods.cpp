// The Python methods of strings, dicts and lists that templates may call.

#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/unicode.h"

namespace shardfit::text::jinja {
namespace {

std::string_view reversed_bytes(Sandbox& sandbox, std::string_view text) {
  auto* copy = static_cast<char*>(sandbox.allocate(text.size(), 1));
  std::reverse_copy(text.begin(), text.end(), copy);
  return {copy, text.size()};
}

// Returns the byte offsets of the non-overlapping occurrences of `part`, in search order. It finds
// at most `count`, or all if `count` is negative.
std::pmr::vector<size_t> occurrences(Sandbox& sandbox, std::string_view text, std::string_view part,
                                     int64_t count, bool from_end = false) {
  if (from_end && part.empty()) return {{text.size()}, &sandbox};
  if (from_end) {
    auto found =
        occurrences(sandbox, reversed_bytes(sandbox, text), reversed_bytes(sandbox, part), count);
    for (size_t& offset : found) offset = text.size() - part.size() - offset;
    return found;
  }
  std::pmr::vector<size_t> found(&sandbox);
  for (size_t at = 0;
       std::ssize(found) != count && (at = search(sandbox, text, part, at)) != kNotFound;) {
    found.push_back(at);
    if (at == text.size()) break;
    at += part.empty() ? first_character(text.substr(at)).size() : part.size();
  }
  return found;
}

// Removes characters from one end of `text` while they are `wanted`, and returns them.
template <typename Wanted>
std::string_view take_while(Sandbox& sandbox, std::string_view& text, bool from_end,
                            const Wanted& wanted) {
  const std::string_view whole = text;
  while (!text.empty()) {
    const std::string_view character = from_end ? last_character(text) : first_character(text);
    if (!wanted(sandbox.charge_decoding(character))) break;
    text = text.substr(from_end ? 0 : character.size(), text.size() - character.size());
  }
  return whole.substr(from_end ? text.size() : 0, whole.size() - text.size());
}

template <bool kFromEnd>
Value split_method(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  std::string_view text = call.self.text();
  const int64_t count = call.argument(1, -1).integer();
  Values parts(&sandbox);
  const auto add = [&](std::string_view part) { parts.push_back(call.self.with_text(part)); };
  if (call.argument(0).is<None>()) {
    const auto is_not_space = [](std::string_view character) { return !is_space(character); };
    for (take_while(sandbox, text, kFromEnd, is_space); !text.empty() && std::ssize(parts) != count;
         take_while(sandbox, text, kFromEnd, is_space)) {
      add(take_while(sandbox, text, kFromEnd, is_not_space));
    }
    if (!text.empty()) add(text);
  } else {
    const std::string_view separator = call.argument(0).text();
    if (separator.empty()) fail("cannot split at an empty separator");
    size_t begin = 0;
    size_t end = text.size();
    for (const size_t at : occurrences(sandbox, text, separator, count, kFromEnd)) {
      const size_t after = at + separator.size();
      add(kFromEnd ? text.substr(after, end - after) : text.substr(begin, at - begin));
      (kFromEnd ? end : begin) = kFromEnd ? at : after;
    }
    add(text.substr(begin, end - begin));
  }
  const Items items = store_items(sandbox, std::move(parts));
  return make_sequence(sandbox, Sequence::list, kFromEnd ? items.reversed() : items);
}

Value splitlines(const Call& call) {
  return store_sequence(call.sandbox, Sequence::list,
                        split_lines(call.sandbox, call.self, call.argument(0).is_truthy()));
}

template <bool kAtEnd>
bool has_affix(Sandbox& sandbox, std::string_view text, std::string_view affix) {
  sandbox.charge_steps();
  sandbox.charge_bytes(std::min(text.size(), affix.size()));
  return kAtEnd ? text.ends_with(affix) : text.starts_with(affix);
}

template <bool kAtEnd>
Value has_any_affix(const Call& call) {
  const Value wanted = call.argument(0);
  const Sequence* tuple = as_sequence(wanted, Sequence::tuple);
  const Items affixes = tuple != nullptr ? tuple->items : Items{&wanted, 1};
  for (int64_t i = 0; i < affixes.size; ++i) {
    if (has_affix<kAtEnd>(call.sandbox, call.self.text(), affixes[i].text())) return true;
  }
  return false;
}

template <bool kAtEnd>
Value remove_affix(const Call& call) {
  const std::string_view text = call.self.text();
  const std::string_view affix = call.argument(0).text();
  if (!has_affix<kAtEnd>(call.sandbox, text, affix)) return call.self;
  return call.self.with_text(text.substr(kAtEnd ? 0 : affix.size(), text.size() - affix.size()));
}

template <bool kFromEnd>
Value find(const Call& call) {
  const auto found =
      occurrences(call.sandbox, call.self.text(), call.argument(0).text(), 1, kFromEnd);
  return found.empty() ? -1 : length(call.sandbox, call.self.text().substr(0, found[0]));
}

Value count_parts(const Call& call) {
  return std::ssize(occurrences(call.sandbox, call.self.text(), call.argument(0).text(), -1));
}

// A string that is inserted into `Markup` gets HTML-escaped.
std::string_view inserted(const Call& call, const Value& string) {
  return (call.self.is<Markup>() ? escape_html(call.sandbox, string) : string).text();
}

Value replace_parts(const Call& call) {
  return call.self.with_text(replace(call.sandbox, call.self.text(), call.argument(0).text(),
                                     inserted(call, call.argument(1)),
                                     call.argument(2, -1).integer()));
}

Value join_method(const Call& call) {
  const Items items = iterate(call.sandbox, call.argument(0));
  Writer out(call.sandbox);
  for (int64_t i = 0; i < items.size; ++i) {
    out << (i == 0 ? "" : call.self.text()) << inserted(call, items[i]);
  }
  return call.self.with_text(out.store());
}

Value format_method(const Call& call) {
  if (call.self.is<Markup>()) fail("the method 'format' is not supported after the filter 'safe'");
  return format_with_braces(call.sandbox, call.self.text(), call.arguments);
}

template <bool (*kWanted)(std::string_view)>
Value consists_of(const Call& call) {
  std::string_view text = call.self.text();
  return !take_while(call.sandbox, text, false, kWanted).empty() && text.empty();
}

template <bool kLeft, bool kRight>
Value strip_ends(const Call& call) {
  return strip(call.sandbox, call.self, call.argument(0), kLeft, kRight);
}

Value get(const Call& call) {
  const Value* found = call.self.dict().find(call.argument(0));
  return found != nullptr ? *found : call.argument(1);
}

template <Sequence::Kind kKind, Items (Dict::*kPart)() const>
Value view(const Call& call) {
  return make_sequence(call.sandbox, kKind, (call.self.dict().*kPart)());
}

Value count_items(const Call& call) {
  const Items items = iterate(call.sandbox, call.self);
  int64_t count = 0;
  for (int64_t i = 0; i < items.size; ++i)
    count += equal(call.sandbox, items[i], call.argument(0)) ? 1 : 0;
  return count;
}

Value index_of_item(const Call& call) {
  const Items items = iterate(call.sandbox, call.self);
  for (int64_t i = 0; i < items.size; ++i) {
    if (equal(call.sandbox, items[i], call.argument(0))) return i;
  }
  fail("'index' did not find {} in the list", call.argument(0).type_description());
}

constexpr Builtin kStringMethods[] = {
    {"capitalize", to_case<Case::capitalize>},
    {"count", count_parts, 1, {"sub"}},
    {"endswith", has_any_affix<true>, 1, {"suffix"}},
    {"find", find<false>, 1, {"sub"}},
    {"format", format_method, Builtin::kVariadic},
    {"isalpha", consists_of<is_letter>},
    {"isdigit", consists_of<is_digit>},
    {"isspace", consists_of<is_space>},
    {"join", join_method, 1, {"iterable"}},
    {"lower", to_case<Case::lower>},
    {"lstrip", strip_ends<true, false>, 0, {"chars"}},
    {"removeprefix", remove_affix<false>, 1, {"prefix"}},
    {"removesuffix", remove_affix<true>, 1, {"suffix"}},
    {"replace", replace_parts, 2, {"old", "new", "count"}},
    {"rfind", find<true>, 1, {"sub"}},
    {"rsplit", split_method<true>, 0, {"sep", "maxsplit"}},
    {"rstrip", strip_ends<false, true>, 0, {"chars"}},
    {"split", split_method<false>, 0, {"sep", "maxsplit"}},
    {"splitlines", splitlines, 0, {"keepends"}},
    {"startswith", has_any_affix<false>, 1, {"prefix"}},
    {"strip", strip_ends<true, true>, 0, {"chars"}},
    {"title", to_case<Case::title>},
    {"upper", to_case<Case::upper>},
};

constexpr Builtin kDictMethods[] = {
    {"copy", [](const Call& call) { return call.self; }},
    {"get", get, 1, {"key", "default"}},
    {"items", view<Sequence::dict_items, &Dict::pairs>},
    {"keys", view<Sequence::dict_keys, &Dict::keys>},
    {"values", view<Sequence::dict_values, &Dict::values>},
    {"clear"},
    {"pop"},
    {"popitem"},
    {"setdefault"},
    {"update"},
};

constexpr Builtin kListMethods[] = {
    {"count", count_items, 1, {"value"}},
    {"index", index_of_item, 1, {"value"}},
};

}  // namespace

const Builtin* find_method(const Value& receiver, std::string_view name) {
  if (receiver.is_text()) return find_in(kStringMethods, name);
  if (receiver.is<const Dict*>()) return find_in(kDictMethods, name);
  return has_indices(receiver) ? find_in(kListMethods, name) : nullptr;
}

Value with_case(Sandbox& sandbox, const Value& string, Case wanted) {
  sandbox.charge_steps(string.text().size() + 1);
  return string.with_text(sandbox.store(change_case(string.text(), wanted)));
}

Value strip(Sandbox& sandbox, const Value& string, const Value& characters, bool left, bool right) {
  std::string_view text = string.text();
  const std::string_view set = characters.is<None>() ? "" : characters.text();
  const auto unwanted = [&](std::string_view character) {
    return characters.is<None>() ? is_space(character)
                                 : search(sandbox, set, character) != kNotFound;
  };
  if (left) take_while(sandbox, text, false, unwanted);
  if (right) take_while(sandbox, text, true, unwanted);
  return string.with_text(text);
}

Values split_lines(Sandbox& sandbox, const Value& string, bool keep_ends) {
  Values lines(&sandbox);
  for (std::string_view rest = string.text(); !rest.empty();) {
    const std::string_view line =
        take_while(sandbox, rest, false, [](std::string_view c) { return !is_line_break(c); });
    const size_t end = rest.starts_with("\r\n") ? 2 : first_character(rest).size();
    rest.remove_prefix(end);
    lines.push_back(string.with_text({line.data(), line.size() + (keep_ends ? end : 0)}));
  }
  return lines;
}

std::string_view replace(Sandbox& sandbox, std::string_view text, std::string_view old,
                         std::string_view replacement, int64_t count) {
  Writer out(sandbox);
  size_t done = 0;
  for (const size_t at : occurrences(sandbox, text, old, count)) {
    out << text.substr(done, at - done) << replacement;
    done = at + old.size();
  }
  return (out << text.substr(done)).store();
}

}  // namespace shardfit::text::jinja
