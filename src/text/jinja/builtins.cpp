#include "text/jinja/builtins.h"

#include <algorithm>
#include <chrono>
#include <ctime>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace shardfit::text::jinja {
namespace {

void check_arguments(const Builtin& builtin, const Arguments& arguments) {
  const auto& names = builtin.parameters;
  const auto* end = std::find(names.begin(), names.end(), "");
  const int64_t given = std::ssize(arguments.positional);
  if (given > end - names.begin()) {
    fail("{} takes at most {} arguments, not {}", quote(builtin.name), end - names.begin(), given);
  }
  for (const auto& [name, value] : arguments.keywords) {
    if (std::find(names.begin() + given, end, name) == end) {
      fail("{} does not take the argument {} here", quote(builtin.name), quote(name));
    }
  }
  for (int64_t i = given; i < builtin.required; ++i) {
    if (arguments.find(names[i]) == nullptr) {
      fail("{} needs the argument {}", quote(builtin.name), quote(names[i]));
    }
  }
}

class BoundBuiltin final : public Object {
 public:
  BoundBuiltin(Sandbox& sandbox, const Builtin& builtin, const Value& self)
      : sandbox_(sandbox), builtin_(builtin), self_(self) {}
  std::string_view name() const override { return builtin_.name; }
  Value call(const Arguments& arguments) override {
    return invoke(sandbox_, builtin_, self_, arguments);
  }

 private:
  Sandbox& sandbox_;
  const Builtin& builtin_;
  Value self_;
};

Value range(const Call& call) {
  constexpr int64_t kMaxRange = 100'000;  // As in jinja2's sandbox.
  const bool from_zero = call.arguments.positional.size() == 1;
  const int64_t start = from_zero ? 0 : call.argument(0).integer();
  const int64_t stop = call.argument(from_zero ? 0 : 1).integer();
  const int64_t step = call.argument(2, 1).integer();
  if (step == 0) fail("the step of a range cannot be zero");
  const __int128_t count = (__int128_t{stop} - start + step - (step > 0 ? 1 : -1)) / step;
  if (count > kMaxRange) fail("a range exceeds the limit of {} items", kMaxRange);
  return make_sequence(call.sandbox, Sequence::range,
                       {nullptr, count < 0 ? 0 : static_cast<int64_t>(count),
                        static_cast<uint64_t>(start), static_cast<uint64_t>(step)});
}

Value dict_of(const Call& call) {
  const Values& sources = call.arguments.positional;
  if (sources.size() > 1) fail("{} takes at most one unnamed argument", quote(call.builtin.name));
  auto* made = call.sandbox.make<Dict>(call.sandbox);
  for (const Value& source : sources) {
    if (source.is<Undefined>()) source.fail_expected("a dict");
    const Items pairs =
        source.is<const Dict*>() ? source.dict().pairs() : iterate(call.sandbox, source);
    for (int64_t i = 0; i < pairs.size; ++i) {
      const Items pair = iterate(call.sandbox, pairs[i]);
      if (pair.size != 2) pairs[i].fail_expected("a key and a value");
      made->set(pair[0], pair[1]);
    }
  }
  for (const auto& [name, value] : call.arguments.keywords) made->set(name, value);
  return made;
}

Value make_namespace(const Call& call) {
  const Dict& given = dict_of(call).dict();
  auto* ns = call.sandbox.make<Namespace>(Dict(call.sandbox));
  for (int64_t i = 0; i < given.size(); ++i) {
    set_attribute(*ns, given.keys()[i], given.values()[i]);
  }
  return ns;
}

Value raise_exception(const Call& call) {
  const std::string_view message = to_string(call.sandbox, call.argument(0)).text();
  fail("the template refuses this conversation: {}",
       printable(message.substr(0, prefix_bytes(message, 2000))));
}

Value strftime_now(const Call& call) {
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  Writer out(call.sandbox);
  for (std::string_view rest = call.argument(0).text(); !rest.empty();) {
    call.sandbox.charge_steps(10);
    const size_t size = rest[0] == '%' ? rest.find_first_not_of("-_0^#EO", 1) : 0;
    const std::string field(
        rest.substr(0, size == rest.npos ? size : prefix_bytes(rest, size + 1)));
    rest.remove_prefix(call.sandbox.charge_decoding(field).size());
    // Python formats %f, %z and %Z itself. The last two are empty for a naive datetime.
    if (field == "%f") {
      out << fmt::format("{:06}",
                         now.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000);
    } else if (field != "%z" && field != "%Z") {
      std::array<char, 64> text{};
      out << std::string_view(text.data(),
                              strftime(text.data(), text.size(), field.c_str(), &local));
    }
  }
  return out.store();
}

constexpr Builtin kFunctions[] = {
    {"dict", dict_of, Builtin::kVariadic},
    {"namespace", make_namespace, Builtin::kVariadic},
    {"raise_exception", raise_exception, 1, {"message"}},
    {"range", range, 1, {"start", "stop", "step"}},
    {"strftime_now", strftime_now, 1, {"format"}},
};

template <typename... Types>
Value has_type(const Call& call) {
  return (call.self.is<Types>() || ...);
}

template <Operator kOperator>
constexpr Builtin comparison(std::string_view name) {
  return {name,
          [](const Call& c) { return apply_operator(c.sandbox, kOperator, c.self, c.argument(0)); },
          1,
          {"other"}};
}

Value has_remainder(const Call& call, const Value& divisor, int64_t remainder) {
  return equal(call.sandbox, apply_operator(call.sandbox, Operator::modulo, call.self, divisor),
               remainder);
}

Value is_sequence(const Call& call) {
  return has_indices(call.self) ||
         has_type<Undefined, std::string_view, Markup, const Dict*>(call).is_truthy();
}

constexpr Builtin kTests[] = {
    {"boolean", has_type<bool>},
    {"callable", has_type<Undefined, Object*>},
    {"defined", [](const Call& c) -> Value { return !c.self.is<Undefined>(); }},
    {"divisibleby", [](const Call& c) { return has_remainder(c, c.argument(0), 0); }, 1, {"num"}},
    {"escaped", has_type<Markup>},
    {"even", [](const Call& c) { return has_remainder(c, 2, 0); }},
    {"false", [](const Call& c) -> Value { return c.self.same_as(false); }},
    {"float", has_type<double>},
    {"integer", has_type<int64_t>},
    {"iterable", has_type<Undefined, std::string_view, Markup, const Dict*, Sequence*>},
    {"mapping", has_type<const Dict*>},
    {"none", has_type<None>},
    {"number", has_type<bool, int64_t, double>},
    {"odd", [](const Call& c) { return has_remainder(c, 2, 1); }},
    {"sameas", [](const Call& c) -> Value { return c.self.same_as(c.argument(0)); }, 1, {"other"}},
    {"sequence", is_sequence},
    {"string", has_type<std::string_view, Markup>},
    {"true", [](const Call& c) -> Value { return c.self.same_as(true); }},
    {"undefined", has_type<Undefined>},
    comparison<Operator::in>("in"),
    comparison<Operator::equal>("=="),
    comparison<Operator::equal>("eq"),
    comparison<Operator::equal>("equalto"),
    comparison<Operator::not_equal>("!="),
    comparison<Operator::not_equal>("ne"),
    comparison<Operator::less>("<"),
    comparison<Operator::less>("lt"),
    comparison<Operator::less>("lessthan"),
    comparison<Operator::less_equal>("<="),
    comparison<Operator::less_equal>("le"),
    comparison<Operator::greater>(">"),
    comparison<Operator::greater>("gt"),
    comparison<Operator::greater>("greaterthan"),
    comparison<Operator::greater_equal>(">="),
    comparison<Operator::greater_equal>("ge"),
};

}  // namespace

Value Call::argument(size_t index, const Value& fallback) const {
  if (index < arguments.positional.size()) return arguments.positional[index];
  const Value* named = arguments.find(builtin.parameters[index]);
  return named != nullptr ? *named : fallback;
}

Value invoke(Sandbox& sandbox, const Builtin& builtin, const Value& self,
             const Arguments& arguments) {
  const DepthGuard guard = sandbox.descend();
  sandbox.charge_steps(arguments.keywords.size());
  if (builtin.required != Builtin::kVariadic) check_arguments(builtin, arguments);
  return builtin.run({sandbox, builtin, self, arguments});
}

Value bind(Sandbox& sandbox, const Builtin& builtin, const Value& self) {
  return sandbox.make<BoundBuiltin>(sandbox, builtin, self);
}

const Builtin* find_in(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

const Builtin* find_function(std::string_view name) {
  return find_in(kFunctions, name);
}

const Builtin* find_test(std::string_view name) {
  return find_in(kTests, name);
}

const Builtin& require_supported(const Builtin* found, std::string_view kind,
                                 std::string_view name) {
  if (found == nullptr) fail("the {} {} is not supported", kind, quote(name));
  return *found;
}

void set_attribute(Namespace& ns, const Value& name, const Value& value) {
  if (name.text().starts_with('_')) {
    fail("a namespace cannot hold {}; drop the leading underscore", quote(name.text()));
  }
  ns.attributes.set(name, value);
}

}  // namespace shardfit::text::jinja
