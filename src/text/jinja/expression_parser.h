// The recursive-descent parser for Jinja2 expressions. The statement parser derives from it.
#pragma once

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace shardfit::text::jinja {

struct OperatorSyntax {
  std::string_view spelling;
  Operator op;
  int precedence = 0;
};

constexpr OperatorSyntax kComparisons[] = {
    {"==", Operator::equal},      {"!=", Operator::not_equal}, {"<", Operator::less},
    {"<=", Operator::less_equal}, {">", Operator::greater},    {">=", Operator::greater_equal},
    {"in", Operator::in},         {"not", Operator::not_in},
};

// All operators are left-associative. In Jinja2 that includes `**`.
constexpr OperatorSyntax kArithmetic[] = {
    {"+", Operator::add, 1},      {"-", Operator::subtract, 1}, {"~", Operator::concatenate, 2},
    {"*", Operator::multiply, 3}, {"/", Operator::divide, 3},   {"//", Operator::floor_divide, 3},
    {"%", Operator::modulo, 3},   {"**", Operator::power, 4},
};

inline const OperatorSyntax* find_operator(std::span<const OperatorSyntax> table,
                                           const Token& token) {
  if (token.kind != Token::symbol && token.kind != Token::name) return nullptr;
  for (const OperatorSyntax& syntax : table) {
    if (syntax.spelling == token.spelling) return &syntax;
  }
  return nullptr;
}

class ExpressionParser {
 protected:
  explicit ExpressionParser(Program& program)
      : program_(program), tokens_(tokenize(program.source, program.name)) {}

  DepthGuard descend() {
    constexpr int kMaxDepth = 64;
    if (depth_ == kMaxDepth) {
      syntax_error(fmt::format("tags and brackets are nested deeper than the limit of {} levels",
                               kMaxDepth));
    }
    return DepthGuard(depth_);
  }

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }

  const Token& take() { return tokens_[position_++]; }

  /// Whether a name or symbol with this spelling comes next.
  bool at(std::string_view spelling, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::name || token.kind == Token::symbol) && token.spelling == spelling;
  }

  bool accept(std::string_view spelling) {
    if (!at(spelling)) return false;
    take();
    return true;
  }

  void expect(std::string_view spelling) {
    if (!accept(spelling)) fail_expected(quote(spelling));
  }

  std::string_view expect_name() {
    if (peek().kind != Token::name) fail_expected("a name");
    return take().spelling;
  }

  [[noreturn]] void syntax_error(std::string_view problem) const {
    fail_at(program_.name, peek().line, problem);
  }

  [[noreturn]] void fail_expected(std::string_view wanted) const {
    syntax_error(fmt::format("expected {}, not {}", wanted, quote(peek().spelling)));
  }

  /// Creates an expression with the line number of the last consumed token.
  Expression* make(Expression::Kind kind, std::vector<Expression*> operands = {}) {
    return &program_.expressions.emplace_back(
        Expression{kind, tokens_[position_ - 1].line, std::move(operands)});
  }

  Expression* make_named(Expression::Kind kind, std::string_view name,
                         std::vector<Expression*> operands = {}) {
    Expression* made = make(kind, std::move(operands));
    made->name = name;
    return made;
  }

  Expression* make_constant(const Value& value) {
    Expression* made = make(Expression::constant);
    made->value = value;
    return made;
  }

  /// Parses one expression, or a tuple of comma-separated expressions.
  Expression* parse_tuple(bool with_conditional = true) {
    const auto parse_item = [&] {
      return with_conditional ? parse_expression() : parse_logic(Expression::logical_or);
    };
    Expression* first = parse_item();
    if (!at(",")) return first;
    Expression* tuple = make(Expression::tuple, {first});
    while (accept(",") && peek().kind != Token::tag_end && !at(")")) {
      tuple->operands.push_back(parse_item());
    }
    return tuple;
  }

  Expression* parse_expression() {
    const DepthGuard guard = descend();
    Expression* value = parse_logic(Expression::logical_or);
    while (accept("if")) {
      value = make(Expression::conditional, {value, parse_logic(Expression::logical_or)});
      if (accept("else")) value->operands.push_back(parse_expression());
    }
    return value;
  }

  Expression* parse_filter(Expression* subject) {
    Expression* filter = make_named(Expression::filter, expect_name(), {subject});
    filter->builtin = find_filter(filter->name);
    return at("(") ? parse_arguments(filter) : filter;
  }

  Program& program_;

 private:
  Expression* parse_logic(Expression::Kind kind) {
    const bool is_or = kind == Expression::logical_or;
    const auto parse_side = [&] {
      return is_or ? parse_logic(Expression::logical_and) : parse_not();
    };
    Expression* left = parse_side();
    while (accept(is_or ? "or" : "and")) left = make(kind, {left, parse_side()});
    return left;
  }

  Expression* parse_not() {
    if (!accept("not")) return parse_comparison();
    const DepthGuard guard = descend();
    return make(Expression::logical_not, {parse_not()});
  }

  Expression* parse_comparison() {
    Expression* first = parse_binary(1);
    if (find_operator(kComparisons, peek()) == nullptr) return first;
    Expression* chain = make(Expression::comparison, {first});
    while (const OperatorSyntax* syntax = find_operator(kComparisons, peek())) {
      take();
      if (syntax->op == Operator::not_in) expect("in");
      chain->operands.push_back(make(Expression::comparison_operand, {parse_binary(1)}));
      chain->operands.back()->op = syntax->op;
    }
    return chain;
  }

  Expression* parse_binary(int precedence) {
    Expression* left = parse_filters_and_tests(parse_unary());
    while (const OperatorSyntax* syntax = find_operator(kArithmetic, peek())) {
      if (syntax->precedence < precedence) break;
      take();
      left = make(Expression::binary, {left});
      left->op = syntax->op;
      left->operands.push_back(parse_binary(syntax->precedence + 1));
    }
    return left;
  }

  Expression* parse_unary() {
    if (!at("-") && !at("+")) return parse_postfix(parse_primary());
    const DepthGuard guard = descend();
    const auto kind = take().spelling == "-" ? Expression::negative : Expression::positive;
    return make(kind, {parse_unary()});
  }

  Expression* parse_filters_and_tests(Expression* subject) {
    while (true) {
      if (accept("|")) {
        subject = parse_filter(subject);
      } else if (accept("is")) {
        subject = accept("not") ? make(Expression::logical_not, {parse_test(subject)})
                                : parse_test(subject);
      } else if (at("(")) {
        subject = parse_arguments(make(Expression::call, {subject}));
      } else {
        return subject;
      }
    }
  }

  Expression* parse_test(Expression* subject) {
    Expression* test = make_named(Expression::test, expect_name(), {subject});
    test->builtin = find_test(test->name);
    if (at("(")) return parse_arguments(test);
    // One argument needs no brackets: `is divisibleby 3`.
    const bool operand = peek().kind != Token::tag_end && peek().kind != Token::symbol;
    if ((operand || at("[") || at("{")) && !at("else") && !at("or") && !at("and")) {
      if (at("is")) syntax_error("tests cannot be chained; put the first in brackets");
      test->operands.push_back(parse_postfix(parse_primary()));
    }
    return test;
  }

  Expression* parse_postfix(Expression* receiver) {
    while (true) {
      if (accept(".")) {
        receiver = peek().kind == Token::integer
                       ? make(Expression::item, {receiver, parse_number()})
                       : make_named(Expression::attribute, expect_name(), {receiver});
      } else if (accept("[")) {
        receiver = parse_subscript(receiver);
        expect("]");
      } else if (at("(")) {
        receiver = parse_arguments(make(Expression::call, {receiver}));
      } else {
        return receiver;
      }
    }
  }

  Expression* parse_subscript(Expression* receiver) {
    const auto parse_bound = [&] {
      return at(":") || at("]") ? make_constant(None()) : parse_expression();
    };
    Expression* start = at(":") ? make_constant(None()) : parse_tuple();
    if (!accept(":")) return make(Expression::item, {receiver, start});
    Expression* stop = parse_bound();
    Expression* step = accept(":") ? parse_bound() : make_constant(None());
    return make(Expression::slice, {receiver, start, stop, step});
  }

  Expression* parse_arguments(Expression* call) {
    expect("(");
    while (!accept(")")) {
      if (at("*") || at("**"))
        syntax_error("unpacking arguments with '*' or '**' is not supported");
      if (peek().kind == Token::name && at("=", 1)) {
        const std::string_view name = expect_name();
        take();
        call->operands.push_back(make_named(Expression::keyword, name, {parse_expression()}));
      } else if (call->operands.back()->kind == Expression::keyword) {
        syntax_error("an argument without a name follows one with a name");
      } else {
        call->operands.push_back(parse_expression());
      }
      if (!at(")") && !accept(",")) fail_expected("',' or ')'");
    }
    return call;
  }

  Expression* parse_primary() {
    if (peek().kind == Token::name) return parse_name();
    if (peek().kind == Token::integer || peek().kind == Token::real) return parse_number();
    if (peek().kind == Token::string) {
      std::string& text = program_.strings.emplace_back();
      while (peek().kind == Token::string) text += unescape(take(), program_.name);
      return make_constant(std::string_view(text));
    }
    if (accept("[")) return parse_items(Expression::list, "]");
    if (accept("{")) return parse_items(Expression::dict, "}");
    if (!accept("(")) fail_expected("an expression");
    Expression* inside = at(")") ? make(Expression::tuple) : parse_tuple();
    expect(")");
    return inside;
  }

  Expression* parse_name() {
    if (accept("true") || accept("True")) return make_constant(true);
    if (accept("false") || accept("False")) return make_constant(false);
    if (accept("none") || accept("None")) return make_constant(None());
    const Scope& frame = *program_.scopes.current().frame;
    if (frame.level > 0 && (at("varargs") || at("kwargs") || at("caller"))) {
      const auto found = frame.names.find(peek().spelling);
      if (found == frame.names.end() || !found->second.assigned) {
        syntax_error(quote(peek().spelling) + " is not supported; name the macro's parameters");
      }
    }
    Expression* variable = make_named(Expression::variable, take().spelling);
    program_.scopes.read(variable->name, variable->slot);
    return variable;
  }

  Expression* parse_number() {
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
    if (parsed.ec != std::errc() || parsed.ptr != end) fail_expected("a number that fits 64 bits");
    take();
    return make_constant(whole ? Value(integer) : Value(real));
  }

  Expression* parse_items(Expression::Kind kind, std::string_view close) {
    Expression* items = make(kind);
    while (!accept(close)) {
      items->operands.push_back(parse_expression());
      if (kind == Expression::dict) {
        expect(":");
        items->operands.push_back(parse_expression());
      }
      if (!at(close) && !accept(",")) fail_expected("',' or " + quote(close));
    }
    return items;
  }

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace shardfit::text::jinja
