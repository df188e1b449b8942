#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace shardfit::text::jinja {
namespace {

struct Sign {
  std::string_view spelling;
  Operator op;
  int precedence = 0;
};

constexpr Sign kComparisons[] = {
    {"==", Operator::equal},      {"!=", Operator::not_equal}, {"<", Operator::less},
    {"<=", Operator::less_equal}, {">", Operator::greater},    {">=", Operator::greater_equal},
    {"in", Operator::in},         {"not", Operator::not_in},
};

// All operators are left-associative. In Jinja2 that includes `**`.
constexpr Sign kArithmetic[] = {
    {"+", Operator::add, 1},      {"-", Operator::subtract, 1}, {"~", Operator::concatenate, 2},
    {"*", Operator::multiply, 3}, {"/", Operator::divide, 3},   {"//", Operator::floor_divide, 3},
    {"%", Operator::modulo, 3},   {"**", Operator::power, 4},
};

const Sign* find_sign(std::span<const Sign> signs, const Token& token) {
  if (token.kind != Token::symbol && token.kind != Token::name) return nullptr;
  for (const Sign& sign : signs) {
    if (sign.spelling == token.spelling) return &sign;
  }
  return nullptr;
}

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  constexpr int kDeepest = 64;
  if (depth_ == kDeepest) {
    parser.reject(
        fmt::format("tags and brackets are nested deeper than the limit of {} levels", kDeepest));
  }
  ++depth_;
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

bool ExpressionParser::at(std::string_view spelling, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::name || token.kind == Token::symbol) && token.spelling == spelling;
}

bool ExpressionParser::accept(std::string_view spelling) {
  if (!at(spelling)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) reject_as_not(quote(spelling));
}

std::string_view ExpressionParser::expect_name() {
  if (peek().kind != Token::name) reject_as_not("a name");
  return take().spelling;
}

void ExpressionParser::reject(std::string_view problem) const {
  fail_at(program_.name, peek().line, problem);
}

void ExpressionParser::reject_as_not(std::string_view wanted) const {
  reject(fmt::format("expected {}, not {}", wanted, quote(peek().spelling)));
}

Expression* ExpressionParser::make(Expression::Kind kind, std::vector<Expression*> operands) {
  return &program_.expressions.emplace_back(
      Expression{kind, tokens_[position_ - 1].line, std::move(operands)});
}

Expression* ExpressionParser::make_named(Expression::Kind kind, std::string_view name,
                                         std::vector<Expression*> operands) {
  Expression* made = make(kind, std::move(operands));
  made->name = name;
  return made;
}

Expression* ExpressionParser::make_constant(const Value& value) {
  Expression* made = make(Expression::constant);
  made->value = value;
  return made;
}

Expression* ExpressionParser::parse_tuple(bool with_choice) {
  const auto parse_item = [&] {
    return with_choice ? parse_expression() : parse_logic(Expression::disjunction);
  };
  Expression* first = parse_item();
  if (!at(",")) return first;
  Expression* tuple = make(Expression::tuple, {first});
  while (accept(",") && peek().kind != Token::close && !at(")")) {
    tuple->operands.push_back(parse_item());
  }
  return tuple;
}

Expression* ExpressionParser::parse_expression() {
  const Level level(*this);
  Expression* value = parse_logic(Expression::disjunction);
  while (accept("if")) {
    value = make(Expression::choice, {value, parse_logic(Expression::disjunction)});
    if (accept("else")) value->operands.push_back(parse_expression());
  }
  return value;
}

Expression* ExpressionParser::parse_logic(Expression::Kind kind) {
  const bool either = kind == Expression::disjunction;
  const auto parse_side = [&] {
    return either ? parse_logic(Expression::conjunction) : parse_negation();
  };
  Expression* left = parse_side();
  while (accept(either ? "or" : "and")) left = make(kind, {left, parse_side()});
  return left;
}

Expression* ExpressionParser::parse_negation() {
  if (!accept("not")) return parse_comparison();
  const Level level(*this);
  return make(Expression::negation, {parse_negation()});
}

Expression* ExpressionParser::parse_comparison() {
  Expression* first = parse_binary(1);
  if (find_sign(kComparisons, peek()) == nullptr) return first;
  Expression* chain = make(Expression::comparison, {first});
  while (const Sign* sign = find_sign(kComparisons, peek())) {
    take();
    if (sign->op == Operator::not_in) expect("in");
    chain->operands.push_back(make(Expression::link, {parse_binary(1)}));
    chain->operands.back()->op = sign->op;
  }
  return chain;
}

Expression* ExpressionParser::parse_binary(int precedence) {
  Expression* left = parse_filters_and_tests(parse_unary());
  while (const Sign* sign = find_sign(kArithmetic, peek())) {
    if (sign->precedence < precedence) break;
    take();
    left = make(Expression::binary, {left});
    left->op = sign->op;
    left->operands.push_back(parse_binary(sign->precedence + 1));
  }
  return left;
}

Expression* ExpressionParser::parse_unary() {
  if (!at("-") && !at("+")) return parse_postfix(parse_primary());
  const Level level(*this);
  const auto kind = take().spelling == "-" ? Expression::negative : Expression::positive;
  return make(kind, {parse_unary()});
}

Expression* ExpressionParser::parse_filters_and_tests(Expression* subject) {
  while (true) {
    if (accept("|")) {
      subject = parse_filter(subject);
    } else if (accept("is")) {
      subject =
          accept("not") ? make(Expression::negation, {parse_test(subject)}) : parse_test(subject);
    } else if (at("(")) {
      subject = parse_arguments(make(Expression::call, {subject}));
    } else {
      return subject;
    }
  }
}

Expression* ExpressionParser::parse_filter(Expression* subject) {
  Expression* filter = make_named(Expression::filter, expect_name(), {subject});
  filter->builtin = find_filter(filter->name);
  return at("(") ? parse_arguments(filter) : filter;
}

Expression* ExpressionParser::parse_test(Expression* subject) {
  Expression* test = make_named(Expression::test, expect_name(), {subject});
  test->builtin = find_test(test->name);
  if (at("(")) return parse_arguments(test);
  // One argument needs no brackets: `is divisibleby 3`.
  const bool operand = peek().kind != Token::close && peek().kind != Token::symbol;
  if ((operand || at("[") || at("{")) && !at("else") && !at("or") && !at("and")) {
    if (at("is")) reject("tests cannot be chained; put the first in brackets");
    test->operands.push_back(parse_postfix(parse_primary()));
  }
  return test;
}

Expression* ExpressionParser::parse_postfix(Expression* owner) {
  while (true) {
    if (accept(".")) {
      owner = peek().kind == Token::integer
                  ? make(Expression::item, {owner, parse_number()})
                  : make_named(Expression::attribute, expect_name(), {owner});
    } else if (accept("[")) {
      owner = parse_subscript(owner);
      expect("]");
    } else if (at("(")) {
      owner = parse_arguments(make(Expression::call, {owner}));
    } else {
      return owner;
    }
  }
}

Expression* ExpressionParser::parse_subscript(Expression* owner) {
  const auto parse_bound = [&] {
    return at(":") || at("]") ? make_constant(None()) : parse_expression();
  };
  Expression* start = at(":") ? make_constant(None()) : parse_tuple();
  if (!accept(":")) return make(Expression::item, {owner, start});
  Expression* stop = parse_bound();
  Expression* step = accept(":") ? parse_bound() : make_constant(None());
  return make(Expression::slice, {owner, start, stop, step});
}

Expression* ExpressionParser::parse_arguments(Expression* call) {
  expect("(");
  while (!accept(")")) {
    if (at("*") || at("**")) reject("unpacking arguments with '*' or '**' is not supported");
    if (peek().kind == Token::name && at("=", 1)) {
      const std::string_view name = expect_name();
      take();
      call->operands.push_back(make_named(Expression::keyword, name, {parse_expression()}));
    } else if (call->operands.back()->kind == Expression::keyword) {
      reject("an argument without a name follows one with a name");
    } else {
      call->operands.push_back(parse_expression());
    }
    if (!at(")") && !accept(",")) reject_as_not("',' or ')'");
  }
  return call;
}

Expression* ExpressionParser::parse_primary() {
  if (peek().kind == Token::name) return parse_name();
  if (peek().kind == Token::integer || peek().kind == Token::real) return parse_number();
  if (peek().kind == Token::string) {
    std::string& text = program_.strings.emplace_back();
    while (peek().kind == Token::string) text += unescape(take(), program_.name);
    return make_constant(std::string_view(text));
  }
  if (accept("[")) return parse_items(Expression::list, "]");
  if (accept("{")) return parse_items(Expression::dict, "}");
  if (!accept("(")) reject_as_not("an expression");
  Expression* inside = at(")") ? make(Expression::tuple) : parse_tuple();
  expect(")");
  return inside;
}

Expression* ExpressionParser::parse_name() {
  if (accept("true") || accept("True")) return make_constant(true);
  if (accept("false") || accept("False")) return make_constant(false);
  if (accept("none") || accept("None")) return make_constant(None());
  const Scope& frame = *program_.scopes.current().frame;
  if (frame.level > 0 && (at("varargs") || at("kwargs") || at("caller"))) {
    const auto found = frame.names.find(peek().spelling);
    if (found == frame.names.end() || !found->second.assigned) {
      reject(quote(peek().spelling) + " is not supported; name the macro's parameters");
    }
  }
  Expression* variable = make_named(Expression::variable, take().spelling);
  program_.scopes.read(variable->name, variable->slot);
  return variable;
}

Expression* ExpressionParser::parse_number() {
  std::string digits(peek().spelling);
  std::erase(digits, '_');
  const int base = digits.starts_with("0x")   ? 16
                   : digits.starts_with("0o") ? 8
                   : digits.starts_with("0b") ? 2
                                              : 10;
  const char* begin = digits.data() + (base == 10 ? 0 : 2);
  const char* end = digits.data() + digits.size();
  const bool whole = peek().kind == Token::integer;
  int64_t integer = 0;
  double real = 0;
  const auto parsed =
      whole ? std::from_chars(begin, end, integer, base) : std::from_chars(begin, end, real);
  if (parsed.ec != std::errc() || parsed.ptr != end) reject_as_not("a number that fits 64 bits");
  take();
  return make_constant(whole ? Value(integer) : Value(real));
}

Expression* ExpressionParser::parse_items(Expression::Kind kind, std::string_view close) {
  Expression* items = make(kind);
  while (!accept(close)) {
    items->operands.push_back(parse_expression());
    if (kind == Expression::dict) {
      expect(":");
      items->operands.push_back(parse_expression());
    }
    if (!at(close) && !accept(",")) reject_as_not("',' or " + quote(close));
  }
  return items;
}

}  // namespace shardfit::text::jinja
