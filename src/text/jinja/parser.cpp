// Parses the statements of a template: `if`, `for`, `set`, `macro` and the other block tags.

#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/template.h"

namespace shardfit::text::jinja {
namespace {

class Parser : ExpressionParser {
 public:
  explicit Parser(Program& program) : ExpressionParser(program) {}

  void run() {
    program_.main.scope = &scopes_.open();
    program_.main.body = parse_body({});
    scopes_.resolve();
  }

 private:
  void expect_close() {
    if (peek().kind != Token::tag_end) fail_expected("the end of the tag");
    take();
  }

  // Parses statements up to a tag named in `ends`, and leaves that name unconsumed. The last name
  // in `ends` is the block's closing tag.
  Body parse_body(std::initializer_list<std::string_view> ends) {
    const DepthGuard guard = descend();
    const int first_line = peek().line;
    if (ends.size() != 0) {
      accept(":");
      expect_close();
    }
    Body body;
    while (peek().kind != Token::eof) {
      const Token& token = take();
      if (token.kind == Token::text) {
        body.push_back({Output{make_constant(token.spelling)}});
        continue;
      }
      if (token.kind == Token::variable_begin) {
        body.push_back({Output{parse_tuple()}});
      } else if (std::any_of(ends.begin(), ends.end(), [&](auto end) { return at(end); })) {
        return body;
      } else {
        body.push_back(parse_statement(ends));
      }
      expect_close();
    }
    if (ends.size() != 0) {
      fail_at(program_.name, first_line, "a block is not closed; add " + quote(ends.end()[-1]));
    }
    return body;
  }

  Statement parse_statement(std::initializer_list<std::string_view> ends) {
    if (accept("if")) return {parse_if()};
    if (accept("for")) return {parse_for()};
    if (accept("set")) return {parse_set()};
    if (accept("macro")) return {parse_macro()};
    if (accept("filter")) return {Output{parse_capture("endfilter", true)}};
    if (accept("generation")) return {Output{parse_capture("endgeneration")}};
    if (at("break") || at("continue")) {
      if (!in_loop_) {
        syntax_error(quote(peek().spelling) +
                     " is only supported directly in a 'for' or in its 'if's");
      }
      return {take().spelling == "break" ? ControlFlow::break_loop : ControlFlow::continue_loop};
    }
    if (peek().kind != Token::name) fail_expected("the name of a tag");
    if (peek().spelling.starts_with("end") || at("else") || at("elif")) {
      fail_expected(ends.size() != 0 ? quote(ends.end()[-1]) : "a tag that opens a block");
    }
    syntax_error(fmt::format("the tag {} is not supported", quote(peek().spelling)));
  }

  If parse_if() {
    If statement;
    ++scopes_.current().open_branches;
    do {
      statement.branches.push_back({parse_tuple(false), parse_body({"elif", "else", "endif"})});
    } while (accept("elif"));
    if (accept("else")) statement.branches.push_back({nullptr, parse_body({"endif"})});
    take();
    --scopes_.current().open_branches;
    return statement;
  }

  // Parses an assignment target: a name, `namespace.name`, or a tuple of targets.
  Expression* parse_target() {
    const DepthGuard guard = descend();
    std::vector<Expression*> parts;
    bool several = false;
    do {
      if (several && (at(")") || at("in"))) break;
      if (accept("(")) {
        parts.push_back(parse_target());
        expect(")");
      } else {
        parts.push_back(make_named(Expression::variable, expect_name()));
        if (accept("."))
          parts.back() = make_named(Expression::attribute, expect_name(), {parts.back()});
      }
      several = several || at(",");
    } while (accept(","));
    return several ? make(Expression::tuple, parts) : parts[0];
  }

  Expression* declare(Expression* target, bool parameter = false) {
    if (target->kind == Expression::variable) {
      scopes_.assign(target->name, target->slot, parameter);
    } else if (target->kind == Expression::attribute) {
      scopes_.read(target->operands[0]->name, target->operands[0]->slot);
    } else {
      for (Expression* part : target->operands) declare(part, parameter);
    }
    return target;
  }

  Expression* copy_target(const Expression* target) {
    Expression* copy = &program_.expressions.emplace_back(*target);
    for (Expression*& part : copy->operands) part = copy_target(part);
    return copy;
  }

  For parse_for() {
    For loop;
    Expression* target = parse_target();
    expect("in");
    loop.iterable = parse_tuple(false);
    if (accept("if")) {
      scopes_.open();
      loop.filter_target = declare(copy_target(target), true);
      loop.filter = parse_expression();
      scopes_.close();
    }
    if (at("recursive")) syntax_error("'recursive' loops are not supported; use a macro");
    loop.block.scope = &scopes_.open();
    loop.target = declare(target, true);
    scopes_.assign("loop", loop.loop, true);
    loop.block.body = parse_scope({"else", "endfor"}, true);
    if (accept("else")) loop.else_block = {&scopes_.open(), parse_scope({"endfor"}, in_loop_)};
    take();
    return loop;
  }

  // Parses the body of the current scope, then closes that scope.
  Body parse_scope(std::initializer_list<std::string_view> ends, bool in_loop) {
    const bool was_in_loop = std::exchange(in_loop_, in_loop);
    Body body = parse_body(ends);
    in_loop_ = was_in_loop;
    scopes_.close();
    return body;
  }

  Assign parse_set() {
    Expression* target = parse_target();
    const Expression* value = accept("=") ? parse_tuple() : parse_capture("endset", accept("|"));
    return {declare(target), value};
  }

  Expression* parse_capture(std::string_view end, bool filtered = false) {
    Block& block = program_.captures.emplace_back();
    Expression* value = make(Expression::capture);
    value->block = &block;
    for (; filtered; filtered = accept("|")) value = parse_filter(value);
    block = {&scopes_.open(), parse_scope({end}, false)};
    take();
    return value;
  }

  Macro parse_macro() {
    Macro macro;
    macro.target = declare(make_named(Expression::variable, expect_name()));
    macro.block.scope = &scopes_.open(true);
    expect("(");
    while (!accept(")")) {
      macro.parameters.push_back({declare(make_named(Expression::variable, expect_name()), true),
                                  accept("=") ? parse_expression() : nullptr});
      if (!at(")") && !accept(",")) fail_expected("',' or ')'");
    }
    macro.block.body = parse_scope({"endmacro"}, false);
    take();
    return macro;
  }

  Scopes& scopes_ = program_.scopes;
  bool in_loop_ = false;
};

}  // namespace

std::shared_ptr<const Program> parse(std::string_view source, std::string name) {
  if (source.size() > limits::kTemplateSourceBytes) {
    fail("{} has {} bytes, above the limit of {} MiB for a template", name, source.size(),
         limits::kTemplateSourceBytes / kMiB);
  }
  if (!is_utf8(source)) fail("{} is not UTF-8; save it in that encoding", name);
  auto program = std::make_shared<Program>();
  program->name = std::move(name);
  program->source = with_line_feeds(source);
  if (program->source.ends_with('\n')) program->source.pop_back();  // As Jinja2 does.
  Parser(*program).run();
  return program;
}

}  // namespace shardfit::text::jinja
