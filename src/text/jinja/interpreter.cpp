// Renders a parsed template by walking its syntax tree.

#include <algorithm>

#include "base/error.h"
#include "base/overloaded.h"
#include "text/jinja/lexer.h"
#include "text/jinja/print.h"
#include "text/jinja/syntax.h"
#include "text/jinja/template.h"

namespace shardfit::text::jinja {
namespace {

/// The variables of the template, or of one call of a macro.
struct Frame {
  Frame* outer;
  int level;
  Values variables;

  Value& operator[](Slot slot) {
    Frame* frame = this;
    while (frame->level != slot.level) frame = frame->outer;
    return frame->variables[slot.index];
  }
};

class Interpreter {
 public:
  explicit Interpreter(Sandbox& box) : box_(box) {}

  int line() const { return line_; }
  std::string run(const Program& program, const Dict& variables);

 private:
  class Loop;
  class Closure;

  Frame& make_frame(const Scope& scope, Frame* outer);
  void enter(const Scope& scope, Frame& frame);
  Flow execute(const Body& body, Frame& frame, Writer& out);
  Flow execute(const If& statement, Frame& frame, Writer& out);
  Flow execute(const For& statement, Frame& frame, Writer& out);
  void assign(const Expression& target, const Value& value, Frame& frame);
  Value capture(const Body& body, Frame& frame);
  Value call_macro(const Macro& macro, Frame& outer, const Arguments& arguments);

  Value evaluate(const Expression& expression, Frame& frame);
  Value evaluate_operator(const Expression& expression, Frame& frame);
  Value evaluate_comparison(const Expression& chain, Frame& frame);
  Value evaluate_collection(const Expression& collection, Frame& frame);
  Value evaluate_call(const Expression& call, Frame& frame);

  Sandbox& box_;
  int line_ = 1;
  int call_depth_ = 0;
};

/// The `loop` variable. As in Jinja2, the loop's `if` filter is evaluated lazily, so the body can
/// change the variables that the filter reads.
class Interpreter::Loop final : public Object {
 public:
  Loop(Interpreter& owner, const For& statement, Frame& frame, const Items& source)
      : owner_(owner), statement_(statement), frame_(frame), source_(source), kept_(&owner.box_) {}

  std::string_view name() const override { return "loop"; }
  Value call(const Arguments& /*arguments*/) override {
    fail("calling 'loop' is not supported; use a macro");
  }

  Value attribute(std::string_view name) override {
    if (name == "index0") return index_;
    if (name == "index") return index_ + 1;
    if (name == "first") return index_ == 0;
    if (name == "last") return !has(index_ + 1);
    if (name == "previtem" && index_ > 0) return item(index_ - 1);
    if (name == "nextitem" && has(index_ + 1)) return item(index_ + 1);
    if (name == "length") return count_up_to(source_.size);
    if (name == "revindex") return count_up_to(source_.size) - index_;
    if (name == "revindex0") return count_up_to(source_.size) - index_ - 1;
    if (name == "depth" || name == "depth0") return name == "depth" ? 1 : 0;
    return Undefined{name};
  }

  std::optional<Value> advance() {
    if (!has(index_ + 1)) return std::nullopt;
    return item(++index_);
  }

 private:
  bool has(int64_t index) { return count_up_to(index + 1) > index; }
  Value item(int64_t index) const { return statement_.filter ? kept_[index] : source_[index]; }

  int64_t count_up_to(int64_t wanted) {
    if (statement_.filter == nullptr) return source_.size;
    while (std::ssize(kept_) < wanted && examined_ < source_.size) {
      const Value candidate = source_[examined_++];
      owner_.assign(*statement_.filter_target, candidate, frame_);
      if (owner_.evaluate(*statement_.filter, frame_).truth()) kept_.push_back(candidate);
    }
    return std::ssize(kept_);
  }

  Interpreter& owner_;
  const For& statement_;
  Frame& frame_;
  Items source_;
  Values kept_;
  int64_t examined_ = 0;
  int64_t index_ = -1;
};

class Interpreter::Closure final : public Object {
 public:
  Closure(Interpreter& owner, const Macro& macro, Frame& frame)
      : owner_(owner), macro_(macro), frame_(frame) {}
  std::string_view name() const override { return macro_.target->name; }
  Value call(const Arguments& arguments) override {
    return owner_.call_macro(macro_, frame_, arguments);
  }

 private:
  Interpreter& owner_;
  const Macro& macro_;
  Frame& frame_;
};

std::string Interpreter::run(const Program& program, const Dict& variables) {
  Frame& frame = make_frame(program.scopes.given(), nullptr);
  for (const auto& [name, entry] : program.scopes.given().names) {
    if (const Value* given = variables.find(name)) {
      frame.variables[entry.index] = *given;
    } else if (const Builtin* function = find_function(name)) {
      frame.variables[entry.index] = bind(box_, *function, None());
    }
  }
  Writer out(box_);
  enter(*program.main.scope, frame);
  execute(program.main.body, frame, out);
  return out.take();
}

// A macro may outlive the call that defined it, so frames live in the sandbox.
Frame& Interpreter::make_frame(const Scope& scope, Frame* outer) {
  return *box_.make<Frame>(outer, scope.level, Values(scope.frame_size, &box_));
}

void Interpreter::enter(const Scope& scope, Frame& frame) {
  box_.step(scope.locals.size());
  for (const Scope::Local& local : scope.locals) {
    frame.variables[local.index] = local.outer ? frame[*local.outer] : Value();
  }
}

Flow Interpreter::execute(const Body& body, Frame& frame, Writer& out) {
  const Sandbox::Level level(box_);
  Flow flow = Flow::onward;
  const Overloaded run_statement{
      [&](const Print& print) { out << to_string(box_, evaluate(*print.value, frame)).text(); },
      [&](const Set& set) { assign(*set.target, evaluate(*set.value, frame), frame); },
      [&](const If& choice) { flow = execute(choice, frame, out); },
      [&](const For& loop) { flow = execute(loop, frame, out); },
      [&](const Macro& macro) {
        frame[macro.target->slot] = box_.make<Closure>(*this, macro, frame);
      },
      [&](Flow jump) { flow = jump; }};
  for (size_t i = 0; i < body.size() && flow == Flow::onward; ++i) {
    std::visit(run_statement, body[i].content);
  }
  return flow;
}

Flow Interpreter::execute(const If& statement, Frame& frame, Writer& out) {
  for (const If::Branch& branch : statement.branches) {
    if (branch.condition == nullptr || evaluate(*branch.condition, frame).truth()) {
      return execute(branch.body, frame, out);
    }
  }
  return Flow::onward;
}

Flow Interpreter::execute(const For& statement, Frame& frame, Writer& out) {
  const Items source = iterate(box_, evaluate(*statement.source, frame));
  auto* loop = box_.make<Loop>(*this, statement, frame, source);
  // Jinja2 runs `else` unless some iteration reached the end of the body.
  bool completed = false;
  while (const std::optional<Value> item = loop->advance()) {
    enter(*statement.block.scope, frame);
    frame[statement.loop] = loop;
    assign(*statement.target, *item, frame);
    const Flow flow = execute(statement.block.body, frame, out);
    if (flow == Flow::leave_loop) break;
    if (flow == Flow::onward) completed = true;
  }
  if (completed || statement.otherwise.scope == nullptr) return Flow::onward;
  enter(*statement.otherwise.scope, frame);
  return execute(statement.otherwise.body, frame, out);
}

void Interpreter::assign(const Expression& target, const Value& value, Frame& frame) {
  const Sandbox::Level level(box_);
  line_ = target.line;
  if (target.kind == Expression::variable) {
    frame[target.slot] = value;
  } else if (target.kind == Expression::attribute) {
    const Value owner = evaluate(*target.operands[0], frame);
    if (!owner.is<Namespace*>()) owner.reject_as_not("a namespace to set an attribute of");
    set_attribute(*owner.as<Namespace*>(), target.name, value);
  } else {
    const Items parts = iterate(box_, value);
    if (parts.size != std::ssize(target.operands)) {
      fail("cannot unpack {} values into {} names", parts.size, target.operands.size());
    }
    for (int64_t i = 0; i < parts.size; ++i) assign(*target.operands[i], parts[i], frame);
  }
}

Value Interpreter::capture(const Body& body, Frame& frame) {
  Writer out(box_);
  execute(body, frame, out);
  return out.keep();
}

Value Interpreter::call_macro(const Macro& macro, Frame& outer, const Arguments& arguments) {
  if (++call_depth_ > limits::kTemplateCallDepth) {
    fail("macro calls pass the limit of {} levels", limits::kTemplateCallDepth);
  }
  Frame& frame = make_frame(*macro.block.scope, &outer);
  enter(*macro.block.scope, frame);
  size_t used = 0;
  std::vector<const Macro::Parameter*> missing;
  for (size_t i = 0; i < macro.parameters.size(); ++i) {
    const Expression& variable = *macro.parameters[i].variable;
    box_.step(1 + arguments.named.size() * (1 + variable.name.size() / 32));
    const Value* given =
        i < arguments.positional.size() ? &arguments.positional[i] : arguments.find(variable.name);
    if (given != nullptr) {
      frame[variable.slot] = *given;
      ++used;
    } else if (macro.parameters[i].fallback != nullptr) {
      missing.push_back(&macro.parameters[i]);
    }
  }
  if (used != arguments.positional.size() + arguments.named.size()) {
    fail("the macro {} is given an argument that it does not take", quote(macro.target->name));
  }
  for (const Macro::Parameter* parameter : missing) {
    assign(*parameter->variable, evaluate(*parameter->fallback, frame), frame);
  }
  const Value text = capture(macro.block.body, frame);
  --call_depth_;
  return text;
}

Value Interpreter::evaluate(const Expression& expression, Frame& frame) {
  line_ = expression.line;
  const Sandbox::Level level(box_);
  const auto& operands = expression.operands;
  switch (expression.kind) {
    case Expression::constant:
      return expression.value;
    case Expression::variable: {
      const Value& value = frame[expression.slot];
      return value.is<Undefined>() ? Undefined{expression.name} : value;
    }
    case Expression::list:
    case Expression::tuple:
    case Expression::dict:
      return evaluate_collection(expression, frame);
    case Expression::call:
    case Expression::filter:
    case Expression::test:
      return evaluate_call(expression, frame);
    case Expression::conjunction:
    case Expression::disjunction: {
      const Value left = evaluate(*operands[0], frame);
      const bool settled = left.truth() == (expression.kind == Expression::disjunction);
      return settled ? left : evaluate(*operands[1], frame);
    }
    case Expression::comparison:
      return evaluate_comparison(expression, frame);
    case Expression::choice:
      if (evaluate(*operands[1], frame).truth()) return evaluate(*operands[0], frame);
      return operands.size() > 2 ? evaluate(*operands[2], frame) : Value();
    case Expression::capture:
      enter(*expression.block->scope, frame);
      return capture(expression.block->body, frame);
    default:
      return evaluate_operator(expression, frame);
  }
}

Value Interpreter::evaluate_operator(const Expression& expression, Frame& frame) {
  std::array<Value, 4> values;
  for (size_t i = 0; i < expression.operands.size(); ++i) {
    values[i] = evaluate(*expression.operands[i], frame);
  }
  line_ = expression.line;
  switch (expression.kind) {
    case Expression::attribute:
      return get_attribute(box_, values[0], expression.name);
    case Expression::item:
      return get_item(box_, values[0], values[1]);
    case Expression::slice:
      return get_slice(box_, values[0], values[1], values[2], values[3]);
    case Expression::negative:
      return negate(values[0]);
    case Expression::positive:
      return values[0].is_integer() ? Value(values[0].integer()) : values[0].number();
    case Expression::negation:
      return !values[0].truth();
    default:
      return operate(box_, expression.op, values[0], values[1]);
  }
}

Value Interpreter::evaluate_comparison(const Expression& chain, Frame& frame) {
  Value left = evaluate(*chain.operands[0], frame);
  for (const Expression* link : std::span(chain.operands).subspan(1)) {
    const Value right = evaluate(*link->operands[0], frame);
    line_ = link->line;
    if (!operate(box_, link->op, left, right).truth()) return false;
    left = right;
  }
  return true;
}

Value Interpreter::evaluate_collection(const Expression& collection, Frame& frame) {
  Values items(collection.operands.size(), &box_);
  for (size_t i = 0; i < items.size(); ++i) items[i] = evaluate(*collection.operands[i], frame);
  if (collection.kind != Expression::dict) {
    const auto kind = collection.kind == Expression::list ? Sequence::list : Sequence::tuple;
    return make_sequence(box_, kind, keep(box_, std::move(items)));
  }
  auto* dict = box_.make<Dict>(box_);
  for (size_t i = 0; i < items.size(); i += 2) dict->set(items[i], items[i + 1]);
  return dict;
}

Value Interpreter::evaluate_call(const Expression& call, Frame& frame) {
  const Value subject = evaluate(*call.operands[0], frame);
  Arguments arguments(box_);
  for (const Expression* argument : std::span(call.operands).subspan(1)) {
    if (argument->kind == Expression::keyword) {
      arguments.named.emplace_back(argument->name, evaluate(*argument->operands[0], frame));
    } else {
      arguments.positional.push_back(evaluate(*argument, frame));
    }
  }
  line_ = call.line;
  if (call.kind != Expression::call) {
    const std::string_view kind = call.kind == Expression::filter ? "filter" : "test";
    return invoke(box_, supported(call.builtin, kind, call.name), subject, arguments);
  }
  if (auto* callee = subject.to<Object>()) return callee->call(arguments);
  if (!subject.is<Undefined>()) subject.reject_as_not("a function to call");
  const bool method = call.operands[0]->kind != Expression::variable;
  fail("the {} {} is not supported", method ? "method" : "function",
       quote(subject.as<Undefined>().name));
}

}  // namespace

std::string render(const Program& program, Sandbox& box, const Dict& variables) {
  Interpreter interpreter(box);
  try {
    return interpreter.run(program, variables);
  } catch (const InputError& error) {
    fail_at(program.name, interpreter.line(), error.what());
  }
}

}  // namespace shardfit::text::jinja
