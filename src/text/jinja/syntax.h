// The abstract syntax tree of a template.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/scope.h"
#include "text/jinja/value.h"

namespace shardfit::text::jinja {

struct Statement;
using Body = std::vector<Statement>;

struct Block {
  const Scope* scope = nullptr;
  Body body;
};

struct Expression {
  enum Kind {
    constant,
    variable,
    list,
    tuple,
    dict,       ///< Alternating keys and values.
    attribute,  ///< `receiver.name`
    item,       ///< `receiver[key]`
    slice,      ///< `receiver[start:stop:step]`
    call,       ///< The callee, then arguments.
    filter,     ///< The subject, then arguments.
    test,       ///< The subject, then arguments.
    keyword,    ///< The argument `name=value`.
    negative,
    positive,
    logical_not,
    logical_and,
    logical_or,
    binary,
    comparison,  ///< The first operand, then a `comparison_operand` for each other.
    comparison_operand,
    conditional,  ///< The value, the condition and an optional `else` value.
    capture,      ///< The text that `block` writes.
  };

  Kind kind;
  int line;
  std::vector<Expression*> operands;
  std::string_view name;
  Value value;
  Slot slot;
  Operator op = Operator::add;
  /// Null for an unsupported filter or test, which is an error only if it is evaluated.
  const Builtin* builtin = nullptr;
  const Block* block = nullptr;
};

struct Output {
  const Expression* value;
};

struct Assign {
  const Expression* target;
  const Expression* value;
};

struct If {
  struct Branch {
    const Expression* condition;  ///< Null for `else`.
    Body body;
  };
  std::vector<Branch> branches;
};

struct For {
  const Expression* iterable = nullptr;
  /// The loop's `if` filter sees each item before the body does, so it has its own variables.
  const Expression* filter_target = nullptr;
  const Expression* filter = nullptr;
  const Expression* target = nullptr;
  Slot loop;
  Block block;
  Block else_block;
};

struct Macro {
  struct Parameter {
    const Expression* variable;
    const Expression* default_value;  ///< May be null.
  };
  const Expression* target = nullptr;
  std::vector<Parameter> parameters;
  Block block;
};

/// How the execution of a body ended. As a statement, it is `break` or `continue`.
enum class ControlFlow { normal, continue_loop, break_loop };

struct Statement {
  std::variant<Output, Assign, If, For, Macro, ControlFlow> content;
};

/// A parsed template. Its members point at each other, so it must not be moved.
struct Program {
  std::string name;
  std::string source;
  Scopes scopes;
  Block main;
  // Nodes are stored flat, so that freeing a long chain of operators does not recurse.
  std::deque<Expression> expressions;
  std::deque<Block> captures;
  std::deque<std::string> strings;
};

}  // namespace shardfit::text::jinja
