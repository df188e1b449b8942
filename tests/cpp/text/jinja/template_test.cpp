// Errors and limits of the template language. tests/python compares its results with jinja2's.

#include "text/jinja/template.h"

#include <random>

#include "base/strings.h"
#include "support/scratch.h"
#include "text/jinja/value.h"

namespace shardfit::text::jinja {
namespace {

using testing::HasSubstr;

std::string rendered(const std::string& source) {
  Sandbox sandbox;
  return render(*parse(source, "t"), sandbox, Dict(sandbox));
}

std::string render_error(const std::string& source) {
  return test::error_of([&] { rendered(source); });
}

std::string times(int count, const std::string& text) {
  return join(std::vector<std::string>(count, text), "");
}

// Runs `body` `count` times, after `ns.v` is set to `start`.
std::string looped(const std::string& start, int count, const std::string& body) {
  return "{% set ns = namespace(v=" + start + ") %}{% for i in range(" + std::to_string(count) +
         ") %}" + body + "{% endfor %}";
}

TEST(Template, RefusesWhatItLacksByNameAndLine) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include 'x' %}", "the tag 'include' is not supported"},
      {"{{ 'a'|wordwrap }}", "the filter 'wordwrap' is not supported"},
      {"{{ [1]|map('wordwrap')|list }}", "the filter 'wordwrap' is not supported"},
      {"{{ 1 is prime }}", "the test 'prime' is not supported"},
      {"{{ 'a'.zfill(3) }}", "the method 'zfill' is not supported"},
      {"{{ [].append(1) }}", "the method 'append' is not supported"},
      {"{{ lipsum() }}", "the function 'lipsum' is not supported"},
      {"{% for x in y recursive %}{% endfor %}", "'recursive' loops are not supported"},
      {"{% macro f() %}{{ varargs }}{% endmacro %}", "'varargs' is not supported"},
      {"{{ range(*x) }}", "unpacking arguments"},
      {"{{ '%5d' % 1 }}", "the format '%5d' is not supported"},
      {"{{ '{:>4}'.format(1) }}", "the format field '{:>4}'"},
      {"{{ '\\ud83d' }}", "the escape at"},
      {"{{ 1|int(base=2) }}", "'int' does not take the argument 'base'"},
      {"{{ 2 ** 63 }}", "an integer exceeds the limit of 64 bits"},
      {"{{ a.b }}", "cannot read 'b' of the undefined 'a'"},
      {"{{ 'a' + none }}", "cannot apply + to a string and none"},
      {"{{ raise_exception('No ' ~ 'system') }}",
       "the template refuses this conversation: No system"},
      {"{% if a %}\n\n", "a block is not closed; add 'endif'"},
      {"{% if a %}{% endfor %}", "expected 'endif', not 'endfor'"},
      {"{{ a\n\n", "a tag is not closed"},
      {"{{ f(a }} it's", "expected ',' or ')', not '}}'"},
      {"{{ 'a }}", "a string is not closed"},
      {"{# a", "a comment is not closed"},
      {"{% break %}", "'break' is only supported"},
  };
  for (const auto& [source, message] : cases) {
    EXPECT_THAT(render_error(std::string("a\r\n{# \n #}") + source),
                testing::StartsWith(std::string("t line 3: ") + message));
  }
  EXPECT_THAT(render_error("\xff"), HasSubstr("t is not UTF-8"));
}

TEST(Template, LimitsItsSource) {
  const std::string longest(limits::kTemplateSourceBytes, 'a');
  EXPECT_EQ(rendered(longest), longest);
  EXPECT_THAT(render_error(longest + "a"), HasSubstr("limit of 1 MiB"));
}

TEST(Template, LimitsCalls) {
  const std::string macro =
      "{% macro f(n) %}{% for i in [1] %}{% if n > 1 %}{{ f(n - 1)|trim ~ '' }}{% else %}end"
      "{% endif %}{% endfor %}{% endmacro %}";
  EXPECT_EQ(rendered(macro + "{{ f(128) }}"), "end");
  EXPECT_THAT(render_error(macro + "{{ f(129) }}"), HasSubstr("limit of 128 levels"));
}

TEST(Template, LimitsTheNestingOfSyntax) {
  for (const char* opening : {"(", "[", "-", "not ", "a(", "a[", "1 if 1 else "}) {
    EXPECT_THAT(render_error("{{ " + times(5000, opening) + " }}"),
                HasSubstr("limit of 64 levels"));
  }
  EXPECT_THAT(render_error("{{ " + times(5000, "{1:") + times(5002, "}")),
              HasSubstr("limit of 64 levels"));
  EXPECT_THAT(render_error(times(5000, "{% if 1 %}")), HasSubstr("limit of 64 levels"));
  EXPECT_THAT(render_error("{% set " + times(5000, "(") + " %}"), HasSubstr("limit of 64 levels"));
  for (const char* link : {"+1", "|abs", ".a", " or 1", "()", " if 1"}) {
    EXPECT_THAT(render_error("{{ 1" + times(5000, link) + " }}"),
                HasSubstr("limit of 2048 levels"));
  }
  EXPECT_EQ(rendered("{% if 0 %}" + times(5000, "{% elif 0 %}") + "{% else %}a{% endif %}"), "a");
}

TEST(Template, LimitsTheNestingOfValues) {
  const std::string deep = looped("()", 5000, "{% set ns.v = (ns.v,) %}");
  for (const char* use :
       {"ns.v", "ns.v|tojson", "ns.v == ns.v[0]", "ns.v < ns.v[0]", "{ns.v: 1}"}) {
    EXPECT_THAT(render_error(deep + "{{ " + use + " }}"), HasSubstr("limit of 2048 levels"));
  }
}

// LeakSanitizer checks the rest.
TEST(Template, SurvivesCycles) {
  const std::string cycle = "{% set ns = namespace() %}{% set ns.v = [ns] %}";
  EXPECT_EQ(rendered(cycle + "{{ ns.v[0].v[0] == ns }}"), "True");
  EXPECT_THAT(render_error(cycle + "{{ ns }}"), HasSubstr("limit of 2048 levels"));
  EXPECT_EQ(
      rendered("{% set ns = namespace() %}{% macro f(a) %}{% macro g() %}{{ a }}{% endmacro %}"
               "{% set ns.g = g %}{% endmacro %}{{ f('kept') }}{{ ns.g() }}"),
      "kept");
}

TEST(Template, LimitsTexts) {
  EXPECT_EQ(rendered("{{ 'a' * 2 ** 26 }}").size(), limits::kTemplateOutputBytes);
  for (const std::string& source :
       {std::string("{{ 'a' * 2 ** 26 }}b"), std::string("{{ 'ab' * 2 ** 62 }}"),
        std::string("{{ [1]|tojson(indent=2 ** 40) }}"),
        std::string("{{ ('a' * 9999).replace('a', 'b' * 9999) }}"),
        looped("'a'", 99, "{% set ns.v = ns.v ~ ns.v %}")}) {
    EXPECT_THAT(render_error(source), HasSubstr("output limit of 64 MiB")) << source;
  }
}

TEST(Template, LimitsSteps) {
  EXPECT_THAT(render_error("{{ range(100001) }}"), HasSubstr("limit of 100000 items"));
  for (const std::string& source :
       {looped("0", 100000, "{% for j in range(100000) %}{% endfor %}"),
        std::string("{{ [1, 2] * 2 ** 62 }}"), std::string("{{ ('a' * 2 ** 25)|list }}"),
        std::string("{{ ('a' * 2 ** 25)|upper }}"),
        looped("'a' * 2 ** 20", 100000, "{{ 'b' in ns.v }}"),
        looped("[1]", 99, "{% set ns.v = ns.v + ns.v %}")}) {
    EXPECT_THAT(render_error(source), HasSubstr("limit of 10M steps")) << source;
  }
}

// Copying in each iteration would exceed the step limit many times over.
TEST(Template, GrowsAndSlicesInLinearTime) {
  const std::string length = "{{ ns.v|length }}";
  EXPECT_EQ(rendered(looped("''", 20000, "{% set ns.v = ns.v ~ 'a' * 100 %}") + length), "2000000");
  EXPECT_EQ(rendered(looped("[]", 20000, "{% set ns.v = ns.v + [i] %}") + length), "20000");
  EXPECT_EQ(rendered(looped("[0] * 20001", 20000, "{% set ns.v = ns.v[::-1][1:] %}") + length),
            "1");
}

TEST(Template, AnyRunOfTokensRendersOrNamesALine) {
  const auto pieces =
      split("1 2.5 'é' x [ ] ( ) , : + - * ~ % | . is in not if else list }}{{", ' ');
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string source = "{{ ";
    for (auto count = random() % 6; count-- > 0;) {
      source.append(pieces[random() % pieces.size()]).append(" ");
    }
    try {
      EXPECT_TRUE(is_utf8(rendered(source + "}}"))) << source;
      ++accepted;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("t line 1: ")) << source;
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace shardfit::text::jinja
