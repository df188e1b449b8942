#include "text/jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/unicode.h"

namespace shardfit::text::jinja {
namespace {

void check_overflow(bool overflowed) {
  if (overflowed) fail("an integer exceeds the limit of 64 bits");
}

int64_t integer_power(Sandbox& sandbox, int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent != 0; exponent /= 2) {
    sandbox.charge_steps();
    if (exponent % 2 != 0) check_overflow(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) check_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

int64_t integer_arithmetic(Sandbox& sandbox, Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  if (op == Operator::power) return integer_power(sandbox, a, b);
  if (op == Operator::floor_divide || op == Operator::modulo) {
    if (b == -1) return op == Operator::modulo ? 0 : negate(a).integer();
    const bool round_down = a % b != 0 && (a < 0) != (b < 0);
    return op == Operator::modulo ? a % b + (round_down ? b : 0) : a / b - (round_down ? 1 : 0);
  }
  check_overflow(op == Operator::add        ? __builtin_add_overflow(a, b, &result)
                 : op == Operator::subtract ? __builtin_sub_overflow(a, b, &result)
                                            : __builtin_mul_overflow(a, b, &result));
  return result;
}

double float_arithmetic(Sandbox& sandbox, Operator op, double a, double b) {
  if (op == Operator::add) return a + b;
  if (op == Operator::subtract) return a - b;
  if (op == Operator::multiply) return a * b;
  if (op == Operator::divide) return a / b;
  if (op == Operator::power) {
    const double result = std::pow(a, b);
    if (!std::isfinite(result) && std::isfinite(a) && std::isfinite(b)) {
      fail("{} ** {} is not a finite real number", a, b);
    }
    return result;
  }
  sandbox.charge_steps(100);  // `fmod` loops once per bit of exponent difference.
  const double rest = std::fmod(a, b);
  const bool round_down = rest != 0 && (rest < 0) != (b < 0);
  if (op == Operator::modulo) return round_down ? rest + b : std::copysign(rest, b);
  const double quotient = std::round((a - rest) / b) - (round_down ? 1 : 0);
  return quotient != 0 ? quotient : std::copysign(0.0, a / b);
}

Value arithmetic(Sandbox& sandbox, Operator op, const Value& left, const Value& right) {
  if (!right.is_truthy() &&
      (op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo)) {
    fail("division by zero");
  }
  if (left.is_integer() && right.is_integer() && op != Operator::divide &&
      (op != Operator::power || right.integer() >= 0)) {
    return integer_arithmetic(sandbox, op, left.integer(), right.integer());
  }
  return float_arithmetic(sandbox, op, left.number(), right.number());
}

std::string_view join_texts(Sandbox& sandbox, std::string_view head, std::string_view tail) {
  check_text_size(head.size() + tail.size());
  const auto bytes =
      sandbox.concatenate(std::as_bytes(std::span(head)), std::as_bytes(std::span(tail)));
  return bytes.empty() ? ""
                       : std::string_view(reinterpret_cast<const char*>(&bytes[0]), bytes.size());
}

Items repeated(Sandbox& sandbox, const Items& items, int64_t times) {
  // The clamp prevents overflow. A count that large exceeds the step limit anyway.
  Values copies(items.size * std::clamp<int64_t>(times, 0, limits::kTemplateSteps * 2), &sandbox);
  for (int64_t i = 0; i < std::ssize(copies); ++i) copies[i] = items[i % items.size];
  return store_items(sandbox, std::move(copies));
}

Items join_items(Sandbox& sandbox, const Items& head, const Items& tail) {
  const auto bytes_of = [&](const Items& items) {
    if (items.size == 0) return std::span<const std::byte>();
    const Items dense =
        items.array != nullptr && items.stride == 1 ? items : repeated(sandbox, items, 1);
    return std::as_bytes(std::span(dense.array + dense.first, dense.size));
  };
  const auto bytes = sandbox.concatenate(bytes_of(head), bytes_of(tail));
  return {reinterpret_cast<const Value*>(bytes.data()), head.size + tail.size};
}

Value repeat_text(Sandbox& sandbox, const Value& value, int64_t times) {
  const std::string_view text = value.text();
  const size_t size = text.size() * std::clamp<int64_t>(times, 0, limits::kTemplateOutputBytes + 1);
  check_text_size(size);
  auto* copies = static_cast<char*>(sandbox.allocate(size, 1));
  for (size_t done = text.copy(copies, size); done < size; done *= 2) {
    std::copy_n(copies, std::min(done, size - done), copies + done);
  }
  return value.with_text({copies, size});
}

Value combine(Sandbox& sandbox, Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) return arithmetic(sandbox, op, left, right);
  const Sequence* a = left.to<Sequence>();
  const Sequence* b = right.to<Sequence>();
  if (op == Operator::add && left.is_text() && right.is_text()) {
    if (!left.is<Markup>() && !right.is<Markup>())
      return join_texts(sandbox, left.text(), right.text());
    return Markup{
        join_texts(sandbox, escape_html(sandbox, left).text(), escape_html(sandbox, right).text())};
  }
  if (a != nullptr && a->is_list_or_tuple()) {
    if (op == Operator::add && b != nullptr && a->kind == b->kind) {
      return make_sequence(sandbox, a->kind, join_items(sandbox, a->items, b->items));
    }
    if (op == Operator::multiply && right.is_integer()) {
      return make_sequence(sandbox, a->kind, repeated(sandbox, a->items, right.integer()));
    }
  }
  if (op == Operator::multiply && left.is_text())
    return repeat_text(sandbox, left, right.integer());
  if (op == Operator::modulo && left.is<std::string_view>()) {
    return format_with_percent(sandbox, left.text(), right);
  }
  static constexpr std::array kSymbols = {"+", "-", "*", "/", "//", "%", "**"};
  fail("cannot apply {} to {} and {}", kSymbols[static_cast<int>(op)], left.type_description(),
       right.type_description());
}

bool has_item(Sandbox& sandbox, const Value& whole, const Value& part) {
  if (whole.is_text()) return search(sandbox, whole.text(), part.text()) != std::string_view::npos;
  if (whole.is<const Dict*>()) return whole.dict().find(part) != nullptr;
  const Items items = iterate(sandbox, whole);
  for (int64_t i = 0; i < items.size; ++i) {
    if (equal(sandbox, items[i], part)) return true;
  }
  return false;
}

// Scans from the start for a non-negative index and from the end for a negative one.
Value character_at(Sandbox& sandbox, const Value& receiver, int64_t index) {
  std::string_view text = receiver.text();
  if (index >= 0) {
    const size_t skipped = prefix_bytes(text, index);
    sandbox.charge_bytes(skipped * 2);
    text = first_character(text.substr(skipped));
  } else {
    for (; index < -1 && !text.empty(); ++index) {
      sandbox.charge_steps();
      text.remove_suffix(last_character(text).size());
    }
    text = last_character(text);
  }
  return text.empty() ? Value() : receiver.with_text(text);
}

const Value* find_member(const Value& receiver, const Value& key) {
  if (const auto* dict = receiver.to<const Dict>()) return dict->find(key);
  if (const auto* ns = receiver.to<Namespace>()) return ns->attributes.find(key);
  return nullptr;
}

struct Slice {
  int64_t start;
  int64_t count;
  int64_t step;
};

Slice resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is<None>() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) fail("the step of a slice cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto resolve_bound = [&](const Value& bound, int64_t fallback) {
    if (bound.is<None>()) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = resolve_bound(start, stride > 0 ? lowest : highest);
  const int64_t span = resolve_bound(stop, stride > 0 ? highest : lowest) - first;
  return {first, std::max<int64_t>(0, (span + stride - (stride > 0 ? 1 : -1)) / stride), stride};
}

}  // namespace

Value apply_operator(Sandbox& sandbox, Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::concatenate:
      return join_texts(sandbox, to_string(sandbox, left).text(), to_string(sandbox, right).text());
    case Operator::equal:
      return equal(sandbox, left, right);
    case Operator::not_equal:
      return !equal(sandbox, left, right);
    case Operator::less:
      return std::is_lt(compare(sandbox, left, right));
    case Operator::less_equal:
      return std::is_lteq(compare(sandbox, left, right));
    case Operator::greater:
      return std::is_gt(compare(sandbox, left, right));
    case Operator::greater_equal:
      return std::is_gteq(compare(sandbox, left, right));
    case Operator::in:
      return has_item(sandbox, right, left);
    case Operator::not_in:
      return !has_item(sandbox, right, left);
    default:
      if (op == Operator::multiply && left.is_integer() && !right.is_number()) {
        return combine(sandbox, op, right, left);
      }
      return combine(sandbox, op, left, right);
  }
}

Value negate(const Value& number) {
  if (!number.is_integer()) return -number.number();
  check_overflow(number.integer() == INT64_MIN);
  return -number.integer();
}

int64_t length(Sandbox& sandbox, const Value& value) {
  if (value.is_text()) {
    sandbox.charge_bytes(2 * value.text().size());
    return count_characters(value.text());
  }
  if (as_sequence(value, Sequence::generator) != nullptr) value.fail_expected("a list");
  return iterate(sandbox, value).size;
}

Value get_attribute(Sandbox& sandbox, const Value& receiver, std::string_view name) {
  if (receiver.is<Undefined>())
    fail("cannot read {} of {}", quote(name), receiver.type_description());
  if (auto* object = receiver.to<Object>()) return object->attribute(name);
  if (const Builtin* method = find_method(receiver, name)) {
    return method->run == nullptr ? Undefined{name} : bind(sandbox, *method, receiver);
  }
  const Value* member = find_member(receiver, name);
  return member != nullptr ? *member : Undefined{name};
}

Value get_item(Sandbox& sandbox, const Value& receiver, const Value& key) {
  if (key.is_text()) {
    const Value* member = find_member(receiver, key);
    return member != nullptr ? *member : get_attribute(sandbox, receiver, key.text());
  }
  if (receiver.is<Undefined>()) fail("cannot read an item of {}", receiver.type_description());
  if (key.is_integer() && receiver.is_text()) return character_at(sandbox, receiver, key.integer());
  if (key.is_integer() && has_indices(receiver)) {
    const Items& items = receiver.to<Sequence>()->items;
    const int64_t index = key.integer() + (key.integer() < 0 ? items.size : 0);
    return index >= 0 && index < items.size ? items[index] : Value();
  }
  if (key.is<const Dict*>() || as_sequence(key, Sequence::list) != nullptr) return {};
  const Value* member = find_member(receiver, key);
  return member != nullptr ? *member : Value();
}

Value get_slice(Sandbox& sandbox, const Value& receiver, const Value& start, const Value& stop,
                const Value& step) {
  if (!receiver.is_text() && !has_indices(receiver))
    receiver.fail_expected("a list or a string to slice");
  const Slice slice = resolve_slice(length(sandbox, receiver), start, stop, step);
  if (const Sequence* sequence = receiver.to<Sequence>()) {
    return make_sequence(sandbox, sequence->kind,
                         sequence->items.slice(slice.start, slice.count, slice.step));
  }
  if (slice.step == 1) {
    sandbox.charge_bytes(2 * (slice.start + slice.count));
    const std::string_view rest =
        receiver.text().substr(prefix_bytes(receiver.text(), slice.start));
    return receiver.with_text(rest.substr(0, prefix_bytes(rest, slice.count)));
  }
  const Items characters = iterate(sandbox, receiver).slice(slice.start, slice.count, slice.step);
  Writer out(sandbox);
  for (int64_t i = 0; i < characters.size; ++i) out << characters[i].text();
  return receiver.with_text(out.store());
}

size_t search(Sandbox& sandbox, std::string_view text, std::string_view part, size_t start) {
  if (part.size() > text.size() - start) return std::string_view::npos;
  if (part.empty()) return start;
  const auto* found = static_cast<const char*>(
      memmem(text.data() + start, text.size() - start, part.data(), part.size()));
  const size_t end = found != nullptr ? found - text.data() : text.size();
  sandbox.charge_steps();
  // In the worst case, searching for a longer substring is several times slower than a copy.
  sandbox.charge_bytes((end - start + part.size()) * (part.size() > 3 ? 3 : 1));
  return found != nullptr ? end : std::string_view::npos;
}

}  // namespace shardfit::text::jinja
