"""Conversations, and seeded generators of templates, for test_templates.py."""

import random
import re

WEATHER = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": 'Tomorrow\'s "weather" in <city> & around, in °C',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Name\nof the city"},
                "days": {"type": "integer", "description": "How many", "default": 1},
                "unit": {"type": "string", "description": "Scale", "enum": ["C", "F"]},
                "hours": {"type": "array", "description": "When", "items": {"type": "number"}},
            },
            "required": ["city"],
        },
    },
}
ARGUMENTS = {"city": "Zürich", "days": 2, "hours": [6.5, 1e-7], "more": {"a": None, "b": True}}
TEXTS = ["Hi", "  two\nlines \u3000", "<think>\nhm\n</think>\n\nYes", 'it\'s "ß" 🙂', "", "{{ x }}"]


def tool_call(arguments):
    function = {"name": "forecast", "arguments": arguments}
    return {"id": "call00001", "type": "function", "function": function}


def conversation(seed):
    """Keyword arguments for `apply_chat_template`."""
    rng = random.Random(seed)
    tools = [WEATHER] if rng.random() < 0.5 else None
    messages = [{"role": "system", "content": rng.choice(TEXTS)}] * (rng.random() < 0.4)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": rng.choice(TEXTS)})
        if tools and rng.random() < 0.7:
            calls = [tool_call(rng.choice([ARGUMENTS, ARGUMENTS, '{"city": "Oslo"}']))]
            content = rng.choice([None, "", "Looking"])
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": "call00001", "content": "12"})
        messages.append({"role": "assistant", "content": rng.choice(TEXTS)})
        if rng.random() < 0.3:
            messages[-1][rng.choice(["reasoning", "thinking", "reasoning_content"])] = "So."
    prompt = rng.random() < 0.6
    return {
        "conversation": messages[:-1] if prompt else messages,
        "tools": tools,
        "add_generation_prompt": prompt,
        **rng.choice([{}, {"enable_thinking": False}, {"enable_thinking": True}]),
    }


VARIABLES = {
    "s": " Grüße, ΟΔΟΣ 🙂\tit's\n\n<b>\u2003",
    "n": 7,
    "x": -2.5,
    "nothing": None,
    "words": ["b", "A", "c", "a", ""],
    "rows": [{"k": "b", "v": 2}, {"k": "a", "v": 1.5}, {"k": "B"}],
    "d": {"z": 1, "a": [1, {"q": None}], "é": 'say "x"', "type": True},
}

# For each type, the ways to write it. A capital in angle brackets stands for another expression.
GRAMMAR = {
    "S": """s; 'a'; ''; ' '; 'b, a'; "it's"; '\\n'; 'ß'; ','; '12'; ' 1.5 '; d['é']; rows[0].k""",
    "I": "n; 0; 1; 2; 3; (-1); (-2); true; d.z",
    "F": "x; 0.5; 2.0; 1e16; 1e-5; 0.1; 123456.789",
    "L": "words; []; [3, 1, 2]; d.a; rows; (1, 'a'); ('b',)",
    "D": "d; {}; rows[1]; {'b': 1, 'A': 2}; {1: 2, none: 3}",
    "B": "true; false",
    "A": "nothing; missing; d.missing; none",
}
COMPOUNDS = {
    "S": """<S> + <S>; <A> ~ <A>; <S> * <I>; <S>[<I>:]; <S>[:<I>]; <S>[<I>:<I>:<I>]; <S>[::-1];
        <S>|trim; <S>|trim(<S>); <A>|upper; <S>|lower; <S>|title; <S>|capitalize; <A>|string;
        <S>.strip(); <S>.lstrip(<S>); <S>.rstrip(<S>); <S>.title(); <S>.replace(<S>, <S>);
        <S>|replace(<S>, <A>, <I>); <L>|join(<S>); <S>.join(words); <A>|tojson; <S>|indent(<I>);
        <A>|tojson(indent=<I>); <A>|tojson(ensure_ascii=true, sort_keys=<B>); <S>|reverse;
        <D>|tojson(separators=(<S>, <S>)); <S>|indent(<S>, <B>, blank=<B>); <S>.removeprefix(<S>);
        <S>.removesuffix(<S>); '%s=%r%%%d' % (<A>, <A>, <I>); '{}{{{}'.format(<A>, <A>);
        '%s!'|format(<A>); (<S>|safe + <S>) ~ ''; <A>|e ~ ''; rows|join('', attribute='v')""",
    "I": """<I> + <I>; <I> - <I> * <I>; <I> // <I>; <I> % <I>; n ** 2 ** 2; -<I>; <A>|length;
        <S>.find(<S>); <S>.rfind(<S>); <S>.count(<S>); <A>|int; <S>|int(5); <I>|abs; <F>|int;
        <L>.count(<A>); words.index(<S>); <L>|sum""",
    "F": "<F> + <I>; <F> * <F>; <I> / <I>; <F> // <F>; <F> % <I>; <A>|float; <F>|round(2); -<F>",
    "L": """[<A>, <A>]; (<A>, <A>); <L> + <L>; <I> * <L>; <L>[<I>:<I>]; <L>[::<I>]; <A>|list;
        <L>[<I>:<I>:<I>]; <S>.split(); <S>.split(<S>); <S>.split(none, <I>); <S>.rsplit(<S>, <I>);
        <S>.rsplit(maxsplit=<I>); <S>.splitlines(<B>); range(<I>, <I>, <I>)|list; <L>|sort;
        range(<I>)[<I>:]|list; <L>|sort(<B>, <B>); rows|sort(attribute='k'); <L>|unique|list;
        <L>|reverse|list; <L>|select|list; <L>|reject('eq', <A>)|list; <L>|map('upper')|list;
        <L>|map(attribute='v', default=<A>)|list; <L>|selectattr('k', 'in', <S>)|list;
        <L>|rejectattr('v')|list; <D>|dictsort; <D>|dictsort(<B>, 'value'); <D>|items|list;
        <D>.items()|list; <D>.keys()|list; [<D>.values()]""",
    "D": "{<S>: <A>, <I>: <A>}; dict(<D>, k=<A>); dict(a=<A>)",
    "B": """<A> == <A>; <A> != <A>; <S> < <S>; <I> <= <F> < <I>; <L> >= <L>; <A> in <A>; not <A>;
        <S> not in <S>; <A> is defined; <A> is not none; <A> is string; <A> is mapping;
        <A> is iterable; <A> is sequence; <A> is number; <A> is integer; <A> is boolean;
        <A> is float; <A> is true; <A> is false; <I> is odd; <I> is divisibleby <I>;
        <S>.startswith(<S>); <S>.endswith((<S>, <S>)); <S>.isdigit(); not <L>|select""",
    "A": """<S>; <S>; <I>; <F>; <L>; <L>; <D>; <B>; <A> or <A>; <A> and <A>; <A> if <A> else <A>;
        <A> if <B>; <A>[<I>]; <A>[<S>]; <A>.k; <A>|default(<A>); <A>|d(<A>, true); <A>|first;
        <A>|last; <L>|min; <L>|max; <D>.get(<S>); <D>.get(<A>, <A>); <A> + <A>""",
}


def expand(rng, form, depth):
    """`form` with an expression for each `<X>`."""
    return re.sub("<([A-Z])>", lambda found: expression(rng, found[1], depth), form)


def expression(rng, kind, depth):
    if depth <= 0 and kind == "A":
        kind = rng.choice(list(GRAMMAR))
    if depth <= 0 or rng.random() < 0.2:
        return rng.choice(GRAMMAR[kind].split(";")).strip()
    return "(" + expand(rng, rng.choice(COMPOUNDS[kind].split(";")).strip(), depth - 1) + ")"


def expression_template(seed):
    rng = random.Random(seed)
    return "{{ " + expression(rng, rng.choice("SSILLBAFD"), rng.randint(1, 3)) + " }}"


class Statements:
    """Nested tags that share a few names, with white space and its signs all around them."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.macros = []

    def pick(self, *choices):
        return self.rng.choice(choices)

    def space(self):
        return self.pick("", "", " ", "\n", "\n  ", " \r\n\t", "t\n\n", "\xa0", " u ", "\r")

    def tag(self, inside, marks="%%"):
        before, after = self.pick("", "", "-", "+"), self.pick("", "", "-", "+")
        after = after.strip("+") if marks == "{}" else after
        return f"{self.space()}{{{marks[0]}{before} {inside} {after}{marks[1]}}}{self.space()}"

    def name(self):
        return self.pick("a", "b", "n")

    def value(self, in_loop):
        values = [self.name(), self.name(), "ns.v", "ns.v % 2", "0", "'k'", f"{self.name()} ~ 1"]
        values += [f"{macro}({self.pick('', 'a', 'b=n', '1, 2')})" for macro in self.macros]
        fields = ["index", "index0", "first", "last", "length", "revindex0", "previtem", "nextitem"]
        return self.pick(*values, *[f"loop.{field}" for field in fields if in_loop])

    def body(self, depth, in_loop=False):
        return "".join(self.statement(depth, in_loop) for _ in range(self.rng.randint(1, 4)))

    def statement(self, depth, in_loop):
        tag, value = self.tag, self.value(in_loop)
        kind = self.rng.randrange(12 if depth else 6)
        if kind < 2:
            return tag(value, "{}")
        if kind == 2:
            return tag(f"set {self.name()} = {value}")
        if kind == 3:
            return tag(self.pick("set ns.v = ns.v + 1", f"set a, b = {value}, a"))
        if kind == 4:
            return tag("note", "##") + tag("raw").replace("+%", "%") + "{{ a }}" + tag("endraw")
        if kind == 5:
            jump = tag(self.pick("break", "continue")) if in_loop else "v"
            return tag(f"if {value}") + jump + tag("endif")
        if kind < 8:
            other = self.pick("else", f"elif {self.value(in_loop)}")
            first, second = self.body(depth - 1, in_loop), self.body(depth - 1, in_loop)
            return tag(f"if {value}") + first + tag(other) + second + tag("endif")
        if kind < 10:
            head = self.pick("a in words", "b in []", "a, b in d.items()", "n in 'xy'")
            head += self.pick("", "", " if ns.v % 3", " if a")
            other = tag("else") + self.body(0) if self.pick(True, False) else ""
            return tag(f"for {head}") + self.body(depth - 1, True) + other + tag("endfor")
        if kind == 10:
            head = self.pick("set a", "set b | upper", "filter trim | upper", "generation")
            return tag(head) + self.body(depth - 1) + tag("end" + head.split()[0])
        body = self.body(depth - 1)
        self.macros.append(f"m{len(self.macros)}")
        return tag(f"macro {self.macros[-1]}(a, b=n)") + body + tag("endmacro")


def statement_template(seed):
    return "{% set ns = namespace(v=0) %}" + Statements(seed).body(3)
