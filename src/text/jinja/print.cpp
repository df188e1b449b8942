#include "text/jinja/print.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/unicode.h"

namespace shardfit::text::jinja {
namespace {

/// Formatting a number takes about as long as this many steps.
constexpr int kNumberSteps = 4;

// Writes `text`, replacing each character for which `escape` returns a non-empty string. Runs of
// characters that never need escaping are copied in bulk.
template <typename Escape>
void write_escaped(Writer& out, std::string_view text, bool keep_non_ascii, const Escape& escape) {
  const auto is_plain = [&](unsigned char c) {
    if (c >= 0x7f) return keep_non_ascii;
    return c >= ' ' && c != '"' && c != '\'' && c != '\\' && c != '&' && c != '<' && c != '>';
  };
  while (true) {
    const size_t plain = std::find_if_not(text.begin(), text.end(), is_plain) - text.begin();
    out.sandbox().charge_bytes(plain);
    out << text.substr(0, plain);
    text.remove_prefix(plain);
    if (text.empty()) return;
    out.sandbox().charge_steps(2);
    const std::string_view character = take_character(text);
    const std::string escaped = escape(character);
    out << (escaped.empty() ? character : escaped);
  }
}

std::string backslashed(char32_t code, std::u32string_view codes, std::string_view letters) {
  const size_t index = codes.find(code);
  return index == kNotFound ? "" : std::string{'\\', letters[index]};
}

void write_number(Writer& out, const Value& value) {
  out.sandbox().charge_steps(kNumberSteps);
  if (value.is<int64_t>()) {
    out << std::to_string(value.integer());
    return;
  }
  const std::string digits = std::isnan(value.number()) ? "nan" : fmt::format("{}", value.number());
  out << digits << (digits.find_first_of(".en") == kNotFound ? ".0" : "");
}

void write_string_repr(Writer& out, std::string_view text) {
  const std::string_view mark =
      text.find('\'') != kNotFound && text.find('"') == kNotFound ? "\"" : "'";
  out << mark;
  write_escaped(out, text, false, [&](std::string_view character) {
    if (character == mark) return "\\" + std::string(mark);
    const uint32_t code = code_point(character);
    std::string escaped = backslashed(code, U"\\\n\r\t", "\\nrt");
    if (!escaped.empty() || is_printable(character)) return escaped;
    return code <= 0xFF     ? fmt::format("\\x{:02x}", code)
           : code <= 0xFFFF ? fmt::format("\\u{:04x}", code)
                            : fmt::format("\\U{:08x}", code);
  });
  out << mark;
}

void write_repr(Writer& out, const Value& value);

void write_dict_repr(Writer& out, const Dict& dict) {
  out << "{";
  for (int64_t i = 0; i < dict.size(); ++i) {
    write_repr(out << (i == 0 ? "" : ", "), dict.keys()[i]);
    write_repr(out << ": ", dict.values()[i]);
  }
  out << "}";
}

void write_sequence_repr(Writer& out, const Sequence& sequence) {
  const bool tuple = sequence.kind == Sequence::tuple;
  if (sequence.kind == Sequence::dict_keys) out << "dict_keys(";
  if (sequence.kind == Sequence::dict_values) out << "dict_values(";
  if (sequence.kind == Sequence::dict_items) out << "dict_items(";
  out << (tuple ? "(" : "[");
  for (int64_t i = 0; i < sequence.items.size; ++i) {
    write_repr(out << (i == 0 ? "" : ", "), sequence.items[i]);
  }
  if (tuple && sequence.items.size == 1) out << ",";
  out << (tuple ? "" : "]") << (sequence.kind == Sequence::list ? "" : ")");
}

void write_repr(Writer& out, const Value& value) {
  const DepthGuard guard = out.sandbox().descend();
  const Sequence* sequence = value.to<Sequence>();
  if (value.is<Undefined>() || value.is<None>()) {
    out << (value.is<None>() ? "None" : "Undefined");
  } else if (value.is<bool>()) {
    out << (value.is_truthy() ? "True" : "False");
  } else if (value.is_number()) {
    write_number(out, value);
  } else if (value.is<Markup>()) {
    write_string_repr(out << "Markup(", value.text());
    out << ")";
  } else if (value.is_text()) {
    write_string_repr(out, value.text());
  } else if (value.is<const Dict*>()) {
    write_dict_repr(out, value.dict());
  } else if (const auto* ns = value.to<Namespace>()) {
    write_dict_repr(out << "<Namespace ", ns->attributes);
    out << ">";
  } else if (sequence != nullptr && sequence->kind != Sequence::range &&
             sequence->kind != Sequence::generator) {
    write_sequence_repr(out, *sequence);
  } else {
    fail("printing {} is not supported", value.type_description());
  }
}

class JsonPrinter {
 public:
  JsonPrinter(Writer& out, const JsonOptions& options) : out_(out), options_(options) {}

  void write(const Value& value, int depth) {
    const DepthGuard guard = out_.sandbox().descend();
    const Sequence* sequence = value.to<Sequence>();
    if (value.is_text()) {
      write_string(value.text());
    } else if (value.is<const Dict*>()) {
      write_object(value.dict(), depth);
    } else if (sequence != nullptr && sequence->is_list_or_tuple()) {
      write_items("[", "]", sequence->items.size, depth,
                  [&](int64_t i) { write(sequence->items[i], depth + 1); });
    } else {
      write_scalar(value);
    }
  }

 private:
  void write_scalar(const Value& value) {
    if (value.is<None>()) {
      out_ << "null";
    } else if (value.is<bool>()) {
      out_ << (value.is_truthy() ? "true" : "false");
    } else if (!value.is_number()) {
      fail("{} cannot be written as JSON", value.type_description());
    } else if (const double number = value.number(); !std::isfinite(number)) {
      out_ << (std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
    } else {
      write_number(out_, value);
    }
  }

  void write_string(std::string_view text) {
    write_escaped(out_ << "\"", text, !options_.ensure_ascii, [](std::string_view character) {
      const uint32_t code = code_point(character);
      std::string escaped = backslashed(code, U"\"\\\n\r\t\b\f", "\"\\nrtbf");
      if (!escaped.empty() || (code >= ' ' && code <= '~')) return escaped;
      if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    });
    out_ << "\"";
  }

  void write_object(const Dict& dict, int depth) {
    const Items keys = dict.keys();
    std::pmr::vector<int64_t> order(keys.size, &out_.sandbox());
    std::iota(order.begin(), order.end(), 0);
    if (options_.sort_keys) {
      std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
        return std::is_lt(compare(out_.sandbox(), keys[a], keys[b]));
      });
    }
    write_items("{", "}", keys.size, depth, [&](int64_t i) {
      if (const Value key = keys[order[i]]; key.is_text()) {
        write_string(key.text());
      } else {
        out_ << "\"";
        write_scalar(key);
        out_ << "\"";
      }
      out_ << options_.key_separator;
      write(dict.values()[order[i]], depth + 1);
    });
  }

  template <typename WriteItem>
  void write_items(std::string_view open, std::string_view close, int64_t count, int depth,
                   const WriteItem& write_item) {
    out_ << open;
    for (int64_t i = 0; i < count; ++i) {
      if (i != 0) out_ << options_.item_separator;
      break_line(depth + 1);
      write_item(i);
    }
    if (count != 0) break_line(depth);
    out_ << close;
  }

  void break_line(int depth) {
    if (!options_.indent) return;
    out_ << "\n";
    for (int i = 0; i < depth; ++i) out_ << *options_.indent;
  }

  Writer& out_;
  const JsonOptions& options_;
};

// Writes and consumes `pattern` up to the first of `marks`. Returns whether a mark was found.
bool write_until(Writer& out, std::string_view& pattern, std::string_view marks) {
  const std::string_view plain = pattern.substr(0, pattern.find_first_of(marks));
  out << out.sandbox().charge_decoding(plain);
  pattern.remove_prefix(plain.size());
  return !pattern.empty();
}

}  // namespace

Value to_string(Sandbox& sandbox, const Value& value) {
  if (value.is_text()) return value;
  if (value.is<Undefined>()) return "";
  Writer out(sandbox);
  write_repr(out, value);
  return out.store();
}

Value escape_html(Sandbox& sandbox, const Value& value) {
  if (value.is<Markup>()) return value;
  Writer out(sandbox);
  write_escaped(out, to_string(sandbox, value).text(), true, [](std::string_view character) {
    return character == "&"    ? "&amp;"
           : character == "<"  ? "&lt;"
           : character == ">"  ? "&gt;"
           : character == "'"  ? "&#39;"
           : character == "\"" ? "&#34;"
                               : "";
  });
  return Markup{out.store()};
}

std::string_view to_json(Sandbox& sandbox, const Value& value, const JsonOptions& options) {
  Writer out(sandbox);
  JsonPrinter(out, options).write(value, 0);
  return out.store();
}

std::string_view format_with_percent(Sandbox& sandbox, std::string_view pattern,
                                     const Value& values) {
  const Sequence* tuple = as_sequence(values, Sequence::tuple);
  const Items items = tuple != nullptr ? tuple->items : Items{&values, 1};
  int64_t used = 0;
  Writer out(sandbox);
  for (; write_until(out, pattern, "%"); pattern.remove_prefix(2)) {
    const std::string_view field = pattern.substr(0, 2);
    if (field == "%%") {
      out << "%";
      continue;
    }
    if (field != "%s" && field != "%r" && field != "%d") {
      fail("the format {} is not supported; use %s, %r or %d", quote(pattern));
    }
    if (used == items.size) fail("the format has more fields than it is given values");
    const Value value = items[used++];
    if (field == "%s") out << to_string(sandbox, value).text();
    if (field == "%r") write_repr(out, value);
    if (field == "%d") write_number(out, value.integer());
  }
  // Python treats anything subscriptable as a mapping, whose values may go unused.
  const bool mapping = values.is<const Dict*>() || values.is<Undefined>() ||
                       (tuple == nullptr && has_indices(values));
  if (used < items.size && !mapping) fail("the format has fewer fields than it is given values");
  return out.store();
}

std::string_view format_with_braces(Sandbox& sandbox, std::string_view pattern,
                                    const Arguments& arguments) {
  int64_t next = 0;
  Writer out(sandbox);
  while (write_until(out, pattern, "{}")) {
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      out << pattern.substr(0, 1);
      pattern.remove_prefix(2);
      continue;
    }
    const size_t end = pattern.find('}');
    if (end == 0 || end == kNotFound) fail("the format has a single brace at {}", quote(pattern));
    const std::string_view field = sandbox.charge_decoding(pattern.substr(1, end - 1));
    sandbox.charge_steps(arguments.keywords.size());
    const uint64_t index = field.empty() ? next++ : parse_integer(field).value_or(-1);
    const Value* value =
        index < arguments.positional.size() ? &arguments.positional[index] : arguments.find(field);
    if (value == nullptr) {
      fail("the format field {} has no value, or is not supported; use {{}}, {{0}} or {{name}}",
           quote(pattern.substr(0, end + 1)));
    }
    out << to_string(sandbox, *value).text();
    pattern.remove_prefix(end + 1);
  }
  return out.store();
}

}  // namespace shardfit::text::jinja
