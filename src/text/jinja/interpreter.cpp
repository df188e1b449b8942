// Renders a parsed template by walking its syntax tree.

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
  explicit Interpreter(Sandbox& sandbox) : sandbox_(sandbox) {}

  int line() const { return line_; }

  std::string run(const Program& program, const Dict& variables) {
    Frame& frame = make_frame(program.scopes.globals(), nullptr);
    for (const auto& [name, entry] : program.scopes.globals().names) {
      if (const Value* given = variables.find(name)) {
        frame.variables[entry.index] = *given;
      } else if (const Builtin* function = find_function(name)) {
        frame.variables[entry.index] = bind(sandbox_, *function, None());
      }
    }
    Writer out(sandbox_);
    enter(*program.main.scope, frame);
    execute(program.main.body, frame, out);
    return out.take();
  }

 private:
  /// The `loop` variable. As in Jinja2, the loop's `if` filter is evaluated lazily, so the body can
  /// change the variables that the filter reads.
  class LoopContext final : public Object {
   public:
    LoopContext(Interpreter& interpreter, const For& statement, Frame& frame, const Items& source)
        : interpreter_(interpreter),
          statement_(statement),
          frame_(frame),
          source_(source),
          filtered_(&interpreter.sandbox_) {}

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
    Value item(int64_t index) const {
      return statement_.filter ? filtered_[index] : source_[index];
    }

    int64_t count_up_to(int64_t wanted) {
      if (statement_.filter == nullptr) return source_.size;
      while (std::ssize(filtered_) < wanted && examined_ < source_.size) {
        const Value candidate = source_[examined_++];
        interpreter_.assign(*statement_.filter_target, candidate, frame_);
        if (interpreter_.evaluate(*statement_.filter, frame_).is_truthy())
          filtered_.push_back(candidate);
      }
      return std::ssize(filtered_);
    }

    Interpreter& interpreter_;
    const For& statement_;
    Frame& frame_;
    Items source_;
    Values filtered_;
    int64_t examined_ = 0;
    int64_t index_ = -1;
  };

  class Closure final : public Object {
   public:
    Closure(Interpreter& interpreter, const Macro& macro, Frame& frame)
        : interpreter_(interpreter), macro_(macro), frame_(frame) {}
    std::string_view name() const override { return macro_.target->name; }
    Value call(const Arguments& arguments) override {
      return interpreter_.call_macro(macro_, frame_, arguments);
    }

   private:
    Interpreter& interpreter_;
    const Macro& macro_;
    Frame& frame_;
  };

  // A macro may outlive the call that defined it, so frames live in the sandbox.
  Frame& make_frame(const Scope& scope, Frame* outer) {
    return *sandbox_.make<Frame>(outer, scope.level, Values(scope.frame_size, &sandbox_));
  }

  void enter(const Scope& scope, Frame& frame) {
    sandbox_.charge_steps(scope.locals.size());
    for (const Scope::Local& local : scope.locals) {
      frame.variables[local.index] = local.outer ? frame[*local.outer] : Value();
    }
  }

  ControlFlow execute(const Body& body, Frame& frame, Writer& out) {
    const DepthGuard guard = sandbox_.descend();
    ControlFlow flow = ControlFlow::normal;
    const Overloaded run_statement{
        [&](const Output& output) {
          out << to_string(sandbox_, evaluate(*output.value, frame)).text();
        },
        [&](const Assign& set) { assign(*set.target, evaluate(*set.value, frame), frame); },
        [&](const If& statement) { flow = execute(statement, frame, out); },
        [&](const For& loop) { flow = execute(loop, frame, out); },
        [&](const Macro& macro) {
          frame[macro.target->slot] = sandbox_.make<Closure>(*this, macro, frame);
        },
        [&](ControlFlow jump) { flow = jump; }};
    for (size_t i = 0; i < body.size() && flow == ControlFlow::normal; ++i) {
      std::visit(run_statement, body[i].content);
    }
    return flow;
  }

  ControlFlow execute(const If& statement, Frame& frame, Writer& out) {
    for (const If::Branch& branch : statement.branches) {
      if (branch.condition == nullptr || evaluate(*branch.condition, frame).is_truthy()) {
        return execute(branch.body, frame, out);
      }
    }
    return ControlFlow::normal;
  }

  ControlFlow execute(const For& statement, Frame& frame, Writer& out) {
    const Items source = iterate(sandbox_, evaluate(*statement.iterable, frame));
    auto* loop = sandbox_.make<LoopContext>(*this, statement, frame, source);
    // Jinja2 runs `else` unless some iteration reached the end of the body.
    bool completed = false;
    while (const std::optional<Value> item = loop->advance()) {
      enter(*statement.block.scope, frame);
      frame[statement.loop] = loop;
      assign(*statement.target, *item, frame);
      const ControlFlow flow = execute(statement.block.body, frame, out);
      if (flow == ControlFlow::break_loop) break;
      if (flow == ControlFlow::normal) completed = true;
    }
    if (completed || statement.else_block.scope == nullptr) return ControlFlow::normal;
    enter(*statement.else_block.scope, frame);
    return execute(statement.else_block.body, frame, out);
  }

  void assign(const Expression& target, const Value& value, Frame& frame) {
    const DepthGuard guard = sandbox_.descend();
    line_ = target.line;
    if (target.kind == Expression::variable) {
      frame[target.slot] = value;
    } else if (target.kind == Expression::attribute) {
      const Value receiver = evaluate(*target.operands[0], frame);
      if (!receiver.is<Namespace*>()) receiver.fail_expected("a namespace to set an attribute of");
      set_attribute(*receiver.as<Namespace*>(), target.name, value);
    } else {
      const Items parts = iterate(sandbox_, value);
      if (parts.size != std::ssize(target.operands)) {
        fail("cannot unpack {} values into {} names", parts.size, target.operands.size());
      }
      for (int64_t i = 0; i < parts.size; ++i) assign(*target.operands[i], parts[i], frame);
    }
  }

  Value capture(const Body& body, Frame& frame) {
    Writer out(sandbox_);
    execute(body, frame, out);
    return out.store();
  }

  Value call_macro(const Macro& macro, Frame& outer, const Arguments& arguments) {
    if (++call_depth_ > limits::kTemplateCallDepth) {
      fail("macro calls exceed the limit of {} levels", limits::kTemplateCallDepth);
    }
    Frame& frame = make_frame(*macro.block.scope, &outer);
    enter(*macro.block.scope, frame);
    size_t used = 0;
    std::vector<const Macro::Parameter*> missing;
    for (size_t i = 0; i < macro.parameters.size(); ++i) {
      const Expression& variable = *macro.parameters[i].variable;
      sandbox_.charge_steps(1 + arguments.keywords.size() * (1 + variable.name.size() / 32));
      const Value* given = i < arguments.positional.size() ? &arguments.positional[i]
                                                           : arguments.find(variable.name);
      if (given != nullptr) {
        frame[variable.slot] = *given;
        ++used;
      } else if (macro.parameters[i].default_value != nullptr) {
        missing.push_back(&macro.parameters[i]);
      }
    }
    if (used != arguments.positional.size() + arguments.keywords.size()) {
      fail("the macro {} is given an argument that it does not take", quote(macro.target->name));
    }
    for (const Macro::Parameter* parameter : missing) {
      assign(*parameter->variable, evaluate(*parameter->default_value, frame), frame);
    }
    const Value text = capture(macro.block.body, frame);
    --call_depth_;
    return text;
  }

  Value evaluate(const Expression& expression, Frame& frame) {
    line_ = expression.line;
    const DepthGuard guard = sandbox_.descend();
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
      case Expression::logical_and:
      case Expression::logical_or: {
        const Value left = evaluate(*operands[0], frame);
        const bool short_circuits = left.is_truthy() == (expression.kind == Expression::logical_or);
        return short_circuits ? left : evaluate(*operands[1], frame);
      }
      case Expression::comparison:
        return evaluate_comparison(expression, frame);
      case Expression::conditional:
        if (evaluate(*operands[1], frame).is_truthy()) return evaluate(*operands[0], frame);
        return operands.size() > 2 ? evaluate(*operands[2], frame) : Value();
      case Expression::capture:
        enter(*expression.block->scope, frame);
        return capture(expression.block->body, frame);
      default:
        return evaluate_operator(expression, frame);
    }
  }

  Value evaluate_operator(const Expression& expression, Frame& frame) {
    std::array<Value, 4> values;
    for (size_t i = 0; i < expression.operands.size(); ++i) {
      values[i] = evaluate(*expression.operands[i], frame);
    }
    line_ = expression.line;
    switch (expression.kind) {
      case Expression::attribute:
        return get_attribute(sandbox_, values[0], expression.name);
      case Expression::item:
        return get_item(sandbox_, values[0], values[1]);
      case Expression::slice:
        return get_slice(sandbox_, values[0], values[1], values[2], values[3]);
      case Expression::negative:
        return negate(values[0]);
      case Expression::positive:
        return values[0].is_integer() ? Value(values[0].integer()) : values[0].number();
      case Expression::logical_not:
        return !values[0].is_truthy();
      default:
        return apply_operator(sandbox_, expression.op, values[0], values[1]);
    }
  }

  Value evaluate_comparison(const Expression& chain, Frame& frame) {
    Value left = evaluate(*chain.operands[0], frame);
    for (const Expression* operand : std::span(chain.operands).subspan(1)) {
      const Value right = evaluate(*operand->operands[0], frame);
      line_ = operand->line;
      if (!apply_operator(sandbox_, operand->op, left, right).is_truthy()) return false;
      left = right;
    }
    return true;
  }

  Value evaluate_collection(const Expression& collection, Frame& frame) {
    Values items(collection.operands.size(), &sandbox_);
    for (size_t i = 0; i < items.size(); ++i) items[i] = evaluate(*collection.operands[i], frame);
    if (collection.kind != Expression::dict) {
      const auto kind = collection.kind == Expression::list ? Sequence::list : Sequence::tuple;
      return store_sequence(sandbox_, kind, std::move(items));
    }
    auto* dict = sandbox_.make<Dict>(sandbox_);
    for (size_t i = 0; i < items.size(); i += 2) dict->set(items[i], items[i + 1]);
    return dict;
  }

  Value evaluate_call(const Expression& call, Frame& frame) {
    const Value subject = evaluate(*call.operands[0], frame);
    Arguments arguments(sandbox_);
    for (const Expression* argument : std::span(call.operands).subspan(1)) {
      if (argument->kind == Expression::keyword) {
        arguments.keywords.emplace_back(argument->name, evaluate(*argument->operands[0], frame));
      } else {
        arguments.positional.push_back(evaluate(*argument, frame));
      }
    }
    line_ = call.line;
    if (call.kind != Expression::call) {
      const std::string_view kind = call.kind == Expression::filter ? "filter" : "test";
      return invoke(sandbox_, require_supported(call.builtin, kind, call.name), subject, arguments);
    }
    if (auto* callee = subject.to<Object>()) return callee->call(arguments);
    if (!subject.is<Undefined>()) subject.fail_expected("a function to call");
    const bool method = call.operands[0]->kind != Expression::variable;
    fail("the {} {} is not supported", method ? "method" : "function",
         quote(subject.as<Undefined>().name));
  }

  Sandbox& sandbox_;
  int line_ = 1;
  int call_depth_ = 0;
};

}  // namespace

std::string render(const Program& program, Sandbox& sandbox, const Dict& variables) {
  Interpreter interpreter(sandbox);
  try {
    return interpreter.run(program, variables);
  } catch (const InputError& error) {
    fail_at(program.name, interpreter.line(), error.what());
  }
}

}  // namespace shardfit::text::jinja
