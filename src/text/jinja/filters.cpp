// Jinja2's filters for strings and numbers.

#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace shardfit::text::jinja {
namespace {

Value string_filter(const Call& call) {
  return to_string(call.sandbox, call.self);
}

// Unlike the method, the filter starts a word only after a space, a hyphen or a bracket.
Value title(const Call& call) {
  Writer out(call.sandbox);
  const auto ends_word = [](std::string_view character) {
    return is_space(character) || character.find_first_of("-({[<") == 0;
  };
  for (std::string_view rest = string_filter(call).text(); !rest.empty();) {
    const std::string_view first = take_character(rest);
    const std::string_view tail = rest;
    while (!ends_word(first) && !rest.empty() && !ends_word(first_character(rest))) {
      call.sandbox.charge_decoding(take_character(rest));
    }
    out << with_case(call.sandbox, first, Case::upper).text()
        << with_case(call.sandbox, tail.substr(0, tail.size() - rest.size()), Case::lower).text();
  }
  return out.store();
}

Value trim_filter(const Call& call) {
  return strip(call.sandbox, string_filter(call), call.argument(0), true, true);
}

Value replace_filter(const Call& call) {
  return replace(call.sandbox, string_filter(call).text(),
                 to_string(call.sandbox, call.argument(0)).text(),
                 to_string(call.sandbox, call.argument(1)).text(),
                 call.argument(2).is<None>() ? -1 : call.argument(2).integer());
}

// `width` is either the indentation string or a number of spaces.
std::string_view indentation(Sandbox& sandbox, const Value& width) {
  return (width.is_text() ? width : apply_operator(sandbox, Operator::multiply, " ", width)).text();
}

Value indent(const Call& call) {
  const std::string_view margin = indentation(call.sandbox, call.argument(0, 4));
  const Value ended = apply_operator(call.sandbox, Operator::add, call.self, "\n");
  Writer out(call.sandbox);
  bool first = true;
  for (const Value& line : split_lines(call.sandbox, ended, false)) {
    const bool indented =
        first ? call.argument(1).is_truthy() : line.is_truthy() || call.argument(2).is_truthy();
    out << (first ? "" : "\n") << (indented ? margin : "") << line.text();
    first = false;
  }
  return call.self.with_text(out.store());
}

Value format(const Call& call) {
  if (!call.arguments.keywords.empty()) fail("'format' with named arguments is not supported");
  const Values& values = call.arguments.positional;
  return apply_operator(
      call.sandbox, Operator::modulo, string_filter(call),
      make_sequence(call.sandbox, Sequence::tuple, {values.data(), std::ssize(values)}));
}

Value tojson(const Call& call) {
  JsonOptions options{.ensure_ascii = call.argument(0).is_truthy(),
                      .sort_keys = call.argument(3).is_truthy()};
  if (!call.argument(1).is<None>()) {
    options.indent = indentation(call.sandbox, call.argument(1));
    options.item_separator = ",";
  }
  if (!call.argument(2).is<None>()) {
    const Items separators = iterate(call.sandbox, call.argument(2));
    if (separators.size != 2) call.argument(2).fail_expected("two separators");
    options.item_separator = separators[0].text();
    options.key_separator = separators[1].text();
  }
  return to_json(call.sandbox, call.self, options);
}

Value or_default(const Call& call) {
  const bool missing =
      call.self.is<Undefined>() || (call.argument(1).is_truthy() && !call.self.is_truthy());
  return missing ? call.argument(0, "") : call.self;
}

// Strips what Python allows in a number: outer spaces, a plus sign and underscores between digits.
std::string normalize_number(Sandbox& sandbox, std::string_view text) {
  text = without_trailing_space(without_leading_space(sandbox.charge_decoding(text)));
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const auto digit_at = [&](size_t i) {
    return i < text.size() && text[i] >= '0' && text[i] <= '9';
  };
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '_' || !digit_at(i - 1) || !digit_at(i + 1)) plain += text[i];
  }
  return plain;
}

std::optional<double> as_float(Sandbox& sandbox, const Value& value) {
  if (value.is_number() || value.is<Undefined>()) return value.number();
  if (!value.is_text()) return std::nullopt;
  const std::string numeral = normalize_number(sandbox, value.text());
  double number = 0;
  const auto [end, error] =
      std::from_chars(numeral.data(), numeral.data() + numeral.size(), number);
  if (error == std::errc::invalid_argument || end != numeral.data() + numeral.size()) {
    return std::nullopt;
  }
  if (error != std::errc()) fail("{} is beyond the range of a float", quote(numeral));
  return number;
}

Value to_float(const Call& call) {
  const std::optional<double> number = as_float(call.sandbox, call.self);
  return number ? *number : call.argument(0, 0.0);
}

Value to_int(const Call& call) {
  if (call.self.is_integer()) return call.self.integer();
  if (call.self.is_text()) {
    if (const auto exact = parse_integer(normalize_number(call.sandbox, call.self.text())))
      return *exact;
  }
  const std::optional<double> number = as_float(call.sandbox, call.self);
  if (!number || !std::isfinite(*number)) return call.argument(0, 0);
  if (std::abs(*number) >= 0x1p63) fail("{} exceeds the limit of 64 bits of an integer", *number);
  return static_cast<int64_t>(*number);
}

Value absolute(const Call& call) {
  if (!call.self.is_integer()) return std::abs(call.self.number());
  return call.self.integer() < 0 ? negate(call.self) : call.self.integer();
}

Value round_filter(const Call& call) {
  constexpr int64_t kMaxDigits = 30;
  const int64_t digits = call.argument(0, 0).integer();
  if (digits < 0 || digits > kMaxDigits) {
    fail("'round' supports 0 to {} digits, not {}", kMaxDigits, digits);
  }
  if (call.self.is_integer()) return call.self.integer();
  // Printing rounds the exact binary value, as Python does.
  const std::string rounded = fmt::format("{:.{}f}", call.self.number(), digits);
  call.sandbox.charge_steps(4 * rounded.size());
  return as_float(call.sandbox, std::string_view(rounded)).value_or(0);
}

Value escape(const Call& call) {
  return escape_html(call.sandbox, call.self);
}

constexpr Builtin kFilters[] = {
    {"abs", absolute},
    {"capitalize", to_case<Case::capitalize>},
    {"d", or_default, 0, {"default_value", "boolean"}},
    {"default", or_default, 0, {"default_value", "boolean"}},
    {"e", escape},
    {"escape", escape},
    {"float", to_float, 0, {"default"}},
    {"format", format, Builtin::kVariadic},
    {"indent", indent, 0, {"width", "first", "blank"}},
    {"int", to_int, 0, {"default"}},
    {"lower", to_case<Case::lower>},
    {"replace", replace_filter, 2, {"old", "new", "count"}},
    {"round", round_filter, 0, {"precision"}},
    {"safe", [](const Call& call) -> Value { return Markup{string_filter(call).text()}; }},
    {"string", string_filter},
    {"title", title},
    {"tojson", tojson, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", trim_filter, 0, {"chars"}},
    {"upper", to_case<Case::upper>},
};

}  // namespace

const Builtin* find_filter(std::string_view name) {
  const Builtin* found = find_in(kFilters, name);
  return found != nullptr ? found : find_sequence_filter(name);
}

}  // namespace shardfit::text::jinja
