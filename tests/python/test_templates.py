"""Chat templates against transformers, and their language against jinja2 as it is set up there."""

import json
import unicodedata
from pathlib import Path

import pytest
import template_cases as cases
from program import run
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template

TEMPLATES = sorted((Path(__file__).parent / "templates").glob("*.jinja"))
HELLO = [{"role": "user", "content": "Hello"}]


def drive(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    answers = run(program="template_driver", stdin=lines).stdout.split("\n")[:-1]
    return [json.loads(answer) for answer in answers]


def chat_request(folder, conversation, tools=None, add_generation_prompt=False, **variables):
    return {
        "folder": str(folder),
        "messages": conversation,
        "tools": tools,
        "add_generation_prompt": add_generation_prompt,
        "variables": variables,
    }


def check_chats(folder, tokenizer, chats):
    answers = drive(chat_request(folder, **chat) for chat in chats)
    for chat, answer in zip(chats, answers, strict=True):
        assert answer == {"text": tokenizer.apply_chat_template(**chat, tokenize=False)}


def check_sources(sources, variables=cases.VARIABLES):
    """Each gives jinja2's text, or fails where jinja2 does. Returns how many gave text."""
    answers = drive({"template": source, "variables": variables} for source in sources)
    for source, answer in zip(sources, answers, strict=True):
        try:
            expected = _compile_jinja_template(source).render(variables)
        except Exception as error:
            assert "error" in answer, (source, error)
        else:
            assert answer == {"text": expected}, source
    return sum("text" in answer for answer in answers)


def write_model(folder, files):
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())
    return PreTrainedTokenizerFast.from_pretrained(folder)


def test_smollm2(smollm2):
    chats = [chat for chat in map(cases.conversation, range(40)) if not chat["tools"]]
    check_chats(smollm2, AutoTokenizer.from_pretrained(smollm2), chats)


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_conversations(template, tmp_path):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    files = {"chat_template.jinja": template.read_text(), "tokenizer_config.json": tokens}
    turns = [{"role": role, "content": "word " * 40} for role in ("user", "assistant")]
    chats = [*map(cases.conversation, range(60)), {"conversation": turns * 5000}]
    check_chats(tmp_path, write_model(tmp_path, files), chats)


SHOW = "{{ [bos_token, eos_token, pad_token, image_token, marker, documents, tools] }}"
ADDED = {"__type": "AddedToken", "content": "<added>", "lstrip": False}
NAMED = [{"name": name, "template": name + SHOW} for name in ("rag", "tool_use", "default")]
OLDER = {"bos_token": {"content": "<old>"}, "eos_token": None, "pad_token": "<pad>"}
CONFIG = {"chat_template": SHOW, "bos_token": "<s>", "eos_token": ADDED, "add_bos_token": True}
LAYOUTS = {
    "config": {"tokenizer_config.json": CONFIG},
    "named": {"tokenizer_config.json": {**CONFIG, "chat_template": NAMED}},
    "named_without_tool_use": {"tokenizer_config.json": {"chat_template": NAMED[2:]}},
    "file_alone": {"chat_template.jinja": "a\r\nb\r\n"},
    "file_over_config": {
        "tokenizer_config.json": {**CONFIG, "chat_template": NAMED},
        "chat_template.jinja": "file" + SHOW,
    },
    "tool_file": {
        "chat_template.jinja": "plain",
        "additional_chat_templates/tool_use.jinja": "tools" + SHOW,
    },
    "older_tokens_win": {"tokenizer_config.json": CONFIG, "special_tokens_map.json": OLDER},
    "older_tokens_ignored": {
        "tokenizer_config.json": {**CONFIG, "added_tokens_decoder": {}},
        "special_tokens_map.json": OLDER,
    },
    "own_tokens": {
        "tokenizer_config.json": {
            **CONFIG,
            "image_token": "<image>",
            "extra_special_tokens": {"marker": "<mark>"},
        },
        "special_tokens_map.json": {"image_token": "<old>"},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_and_special_tokens(layout, tmp_path):
    extras = [{}, {"tools": []}, {"tools": [cases.WEATHER]}, {"bos_token": "mine"}]
    chats = [{"conversation": HELLO, **extra} for extra in extras]
    check_chats(tmp_path, write_model(tmp_path, LAYOUTS[layout]), chats)


def test_generated_expressions():
    assert check_sources([cases.expression_template(seed) for seed in range(2000)]) > 1600


def test_generated_statements():
    assert check_sources([cases.statement_template(seed) for seed in range(200)]) > 150


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_corners_of_the_language():
    sources = [
        r"{{ '\x41\u00e9\U0001F642\101\0\q\'' 'b' }}",
        "{{ 'a\\\nb' }}",
        "{{ [0x1F, 0o17, 0b11, 1_000, 1e3, 1.5E-7, 1e15, 1e22, -0.0, 0.1 + 0.2, [[1, 2]].0.1] }}",
        "{{ [1e308 * 10, 'nan'|float, '-inf'|float]|tojson }} {{ ['1_0'|int, '+3'|int] }}",
        "{{ -n ** 2 }} {{ 2 ** -1 }} {{ 1 ~ 2 * 3 ~ 4 }} {{ -n|abs }} {{ not n == 7 }} {{ 1, 2 }}",
        "{{ 9007199254740993 == 9007199254740992.0 }} {{ {1: 'a', 1.0: 'b', true: 'c'} }}",
        "{{ {'a': {'b': 1}}}} {{ '}}' }} {{ {(1, 2): 3}[1, 2] }} {{ () }} {{ '%}' }}",
        "{{ d['items'] is defined }} {{ {'items': 1}.items is callable }} {{ {'pop': 1}.pop }}",
        "{{ words.append is defined }} {{ d.update is defined }} {{ nothing.x is defined }}",
        "{% set g = words|select %}{{ g|first }}{{ g|list }}{{ g|list }}{{ g is sequence }}",
        "{% set a = 'x' * 300 ~ 'y' %}{% set b = a ~ 'b' %}{{ a ~ 'c' }}{{ b }}{{ a }}",
        "{% set a = [1] * 20 + [2] %}{% set b = a + [3] %}{{ a + [4] }}{{ b }}{{ a[::-2] + b }}",
        "{% for w in words %}{{ n }}{% endfor %}{% set n = 1 %}{{ n }}",
        "{% for w in words %}{{ n }}{% set n = w %}{{ n }}{% endfor %}{{ n }}",
        "{% set ns = namespace({'a': 1}, b=2) %}{% set ns.a, c = 3, 4 %}{{ ns }}{{ ns['b'] }}",
        "{% for (a, b), c in [((1, 2), 3)]: %}{{ a, b, c, loop.depth }}{% endfor %}",
        "{% macro f(a, b=a) %}{% macro g() %}{{ b }}{% endmacro %}{{ g() }}{% endmacro %}{{f(1)}}",
        "{% if false %}{{ s|unheard_of }}{% endif %}{% set größe = 1 %}{{ größe }}\n\n",
        "{{ strftime_now('%Y|%%|%z%Z|é') }} {{ strftime_now('%b %d %f')|length }}",
        "{{ ['<'|safe, '<'|safe + '<', ('<'|safe).join('&&'), '{1}{k}'.format(1, 2, k=3)] }}",
        "{{ n is in range(9) }} {{ nothing is sameas none }} {{ n is gt 3 }} {{ 2.675|round(2) }}",
    ]
    assert check_sources(sources) == len(sources)


def test_unicode():
    # Characters this old are known to every version of Python and of utf8proc.
    known = [
        character
        for character in map(chr, [*range(0x3400), *range(0xFB00, 0x10500), 0xE0001])
        if unicodedata.ucd_3_2_0.category(character) != "Cn"
    ]
    forms = ["upper()", "lower()", "capitalize()", "strip()", "splitlines()", "isalpha()"]
    forms = [f"[c.{form}]" for form in forms] + ["c|tojson", "c|tojson(ensure_ascii=true)"]
    sources = [f"{{% for c in text %}}{{{{ {form} }}}}\n{{% endfor %}}" for form in forms]
    assert check_sources(sources, {"text": "".join(known)}) == len(sources)


def test_a_template_that_reads_only_parts_gets_text_as_a_part(tmp_path):
    source = (
        "{% for message in messages %}{{ message.role }}: "
        "{{ message.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join }}"
        "{% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_text(source)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    expected = {"text": _compile_jinja_template(source).render(messages=parts)}
    assert "Hello" in expected["text"]
    assert drive(chat_request(tmp_path, chat) for chat in (HELLO, parts)) == [expected] * 2
