// The recursive-descent parser for Jinja2 expressions. The statement parser derives from it.
#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace shardfit::text::jinja {

class ExpressionParser {
 protected:
  explicit ExpressionParser(Program& program)
      : program_(program), tokens_(tokenize(program.source, program.name)) {}

  /// Limits the parser's recursion depth.
  class DepthGuard {
   public:
    explicit DepthGuard(ExpressionParser& parser);
    DepthGuard(const DepthGuard&) = delete;
    DepthGuard& operator=(const DepthGuard&) = delete;
    ~DepthGuard() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(size_t ahead = 0) const;
  const Token& take() { return tokens_[position_++]; }
  /// Whether a name or symbol with this spelling comes next.
  bool at(std::string_view spelling, size_t ahead = 0) const;
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  std::string_view expect_name();
  [[noreturn]] void syntax_error(std::string_view problem) const;
  [[noreturn]] void fail_expected(std::string_view wanted) const;

  /// Creates an expression with the line number of the last consumed token.
  Expression* make(Expression::Kind kind, std::vector<Expression*> operands = {});
  Expression* make_named(Expression::Kind kind, std::string_view name,
                         std::vector<Expression*> operands = {});
  Expression* make_constant(const Value& value);

  Expression* parse_expression();
  /// Parses one expression, or a tuple of comma-separated expressions.
  Expression* parse_tuple(bool with_conditional = true);
  /// Parses a filter's name and arguments.
  Expression* parse_filter(Expression* subject);

  Program& program_;
  size_t position_ = 0;

 private:
  Expression* parse_logic(Expression::Kind kind);
  Expression* parse_not();
  Expression* parse_comparison();
  Expression* parse_binary(int precedence);
  Expression* parse_unary();
  Expression* parse_filters_and_tests(Expression* subject);
  Expression* parse_test(Expression* subject);
  Expression* parse_postfix(Expression* receiver);
  Expression* parse_subscript(Expression* receiver);
  Expression* parse_arguments(Expression* call);
  Expression* parse_primary();
  Expression* parse_name();
  Expression* parse_number();
  Expression* parse_items(Expression::Kind kind, std::string_view close);

  std::vector<Token> tokens_;
  int depth_ = 0;
};

}  // namespace shardfit::text::jinja
