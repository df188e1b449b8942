"""Which tokens a text gets and which end an answer, by the files of a model and an adapter."""

import json
from itertools import pairwise

import pytest
from byte_models import CHAT, TAGS, VOCABULARY, byte_model, make_recite, save_tokenizer
from program import run, run_json, run_rows, write_rows
from serving import CHAT as CHAT_PATH
from serving import COMPLETIONS, serve
from tiny import FLOAT, edit_json, load, their_greedy
from training import random_adapter
from transformers import AutoTokenizer

QUESTION = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize("end", ["<eos>", "<end>"], ids=["the tokenizer's", "the template's"])
def test_an_end_token_that_no_config_declares_stops_the_answer(end, tmp_path):
    tokenizer = byte_model(tmp_path, eos_token_id=1)
    make_recite(tmp_path, tokenizer.encode(f"<assistant>ab{end}<user>c", add_special_tokens=False))
    ask = ("generate", tmp_path, "--prompt", "q", "--max-new-tokens", 5)
    found = run_json(*ask)
    assert (found["text"], found["finish_reason"]) == ("ab", "stop")
    assert run_json(*ask, "--ignore-eos")["text"] == "abc"
    with serve(tmp_path) as server:
        assert server.ask(CHAT_PATH, {"messages": QUESTION})["usage"]["completion_tokens"] == 3


def test_without_an_eos_token_a_text_ends_with_the_declared_one(tmp_path):
    byte_model(tmp_path / "model", eos_token_id=7)
    edit_json(tmp_path / "model/tokenizer_config.json", drop=["eos_token"])
    ids = AutoTokenizer.from_pretrained(tmp_path / "model").encode("ab")
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "ab"}, {"input_ids": [*ids, 7]}])
    ask = ("--dataset", data, "--output", tmp_path / "out", "--learning-rate", 0)
    first, second = run_rows("finetune", tmp_path / "model", *ask)
    assert (first["loss"], first["tokens"]) == (second["loss"], 3)


LISTED = {
    "300": {"content": "<late>", "special": False, "lstrip": True},
    "264": {"content": "<new>", "special": True},
    "258": {"content": "<end>", "special": True, "rstrip": True},
}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": LISTED}),
        ("tokenizer_config.json", {"pad_token": "<new>", "additional_special_tokens": ["<late>"]}),
        ("special_tokens_map.json", {"pad_token": {"content": "<new>", "lstrip": True}}),
        ("added_tokens.json", {"<late>": 265, "<new>": 264}),
    ],
)
def test_tokens_that_only_other_files_list_get_the_ids_of_transformers(name, values, tmp_path):
    save_tokenizer(tmp_path)
    if not (tmp_path / name).exists():
        (tmp_path / name).write_text("{}")
    edit_json(tmp_path / name, **values)
    text = "a <new> b <late> c <end> d"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text}])
    assert json.loads(run(tmp_path, "rows", rows, program="data_driver").stdout) == expected
    assert 264 in expected


def test_generation_config_is_applied_or_named(tmp_path):
    tokenizer = byte_model(tmp_path)
    prompt = tokenizer.encode("q")
    banned = their_greedy(load(tmp_path), prompt, 3)
    expected = their_greedy(load(tmp_path), prompt, 7, suppress_tokens=banned)
    settings = {"max_new_tokens": 7, "suppress_tokens": [*banned, VOCABULARY]}
    edit_json(tmp_path / "generation_config.json", **settings, guidance_scale=2, top_h=0.4)
    ask = ("generate", tmp_path, "--raw", "--prompt", "q", "--json", *FLOAT)
    done = run(*ask)
    assert json.loads(done.stdout)["token_ids"] == expected
    assert "guidance_scale" in done.stderr and "top_h" in done.stderr
    assert json.loads(run(*ask, "--max-new-tokens", 2).stdout)["token_ids"] == expected[:2]

    make_recite(tmp_path, tokenizer.encode("qaba", add_special_tokens=False))
    edit_json(tmp_path / "generation_config.json", drop=["suppress_tokens"], presence_penalty=9)
    penalized = json.loads(run(*ask).stdout)["token_ids"]
    assert len(set(penalized)) == 7
    with serve(tmp_path) as server:
        assert server.tokens("q", None) == penalized
        found = server.ask(COMPLETIONS, {"prompt": "q", "presence_penalty": 0})
        assert found["choices"][0]["text"] == "abababa"


@pytest.mark.parametrize("own", ["all", "template", "tokenizer"])
def test_an_adapter_brings_its_tokenizer_and_template(own, tmp_path):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    byte_model(model)
    random_adapter(model, adapter)
    source = CHAT if own == "tokenizer" else CHAT.replace("<end>", "<done><own>")
    tags = TAGS if own == "template" else [*TAGS[::-1], "<own>"]
    tokenizer = save_tokenizer(tmp_path / "wanted", source, tags)
    names = {"template": "chat_template*", "tokenizer": "tokenizer*", "all": "*"}[own]
    for path in (tmp_path / "wanted").glob(names):
        path.rename(adapter / path.name)

    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    ask = ("generate", model, "--adapter", adapter, "--prompt", "q", "--max-new-tokens", 1)
    assert run_json(*ask)["prompt_token_ids"] == expected
    if own != "all":
        return
    with serve(model, "--adapter", adapter) as server:
        assert server.ask("/tokenize", {"messages": QUESTION})["tokens"] == expected
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": "A"}])
    ask = (model, "--adapter", adapter, "--dataset", data)
    assert run_json("eval", *ask)["tokens"] == len(expected) + 3
    assert run_rows("finetune", *ask, "--output", tmp_path / "out")[0]["tokens"] == 3


def test_an_adapter_stops_at_the_end_tokens_that_it_was_trained_on(tmp_path):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    calls = "{{ '[%s]<done>' % m.tool_calls[0].name if m.tool_calls else '<end>' }}"
    tokenizer = byte_model(model, CHAT.replace("<end>", calls))
    make_recite(model, tokenizer.encode("<assistant>a<done>bc", add_special_tokens=False))
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [*QUESTION, call]}])
    ask = ("--dataset", data, "--output", adapter, "--learning-rate", 0, "--quantize", "W8A16")
    run("finetune", model, *ask)
    ask = ("generate", model, "--prompt", "q", "--max-new-tokens", 4)
    assert run(*ask).stdout == "abc\n"
    done = run(*ask, "--adapter", adapter)
    assert done.stdout == "a\n" and "trained with --quantize W8A16" in done.stderr


TEXT = {"type": "string"}
PROPERTIES = {
    "any": ({"anyOf": [TEXT, {"type": "null"}]}, "4711", "4711"),
    "none": ({"oneOf": [TEXT, {"type": "null"}]}, "None", None),
    "ref": ({"$ref": "#/$defs/code"}, "12", "12"),
    "enum": ({"enum": ["1", "2"]}, "1", "1"),
    "count": ({"enum": [1, 2]}, "1", 1),
    "loop": ({"$ref": "#/$defs/loop"}, "[3]", [3]),
    "free": (True, "5", 5),
}


def test_a_tool_property_needs_no_type(tmp_path):
    values = "".join(f"<parameter={k}>\n{v[1]}\n</parameter>" for k, v in PROPERTIES.items())
    call = f"<tool_call><function=f>{values}</function></tool_call>"
    byte_model(tmp_path)
    tokenizer = save_tokenizer(tmp_path, "{{ tools | length }}" + CHAT)
    tokenizer.add_tokens([call])
    tokenizer.save_pretrained(tmp_path)
    make_recite(tmp_path, tokenizer.convert_tokens_to_ids(["<assistant>", call, "<end>"]))
    schema = {
        "properties": {name: case[0] for name, case in PROPERTIES.items()},
        "$defs": {"code": {"allOf": [TEXT]}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}},
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with serve(tmp_path) as server:
        answer = server.ask(CHAT_PATH, {"messages": QUESTION, "tools": tools})
    found = answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(found) == {name: case[2] for name, case in PROPERTIES.items()}


def test_a_full_chat_drops_its_history_in_large_steps(tmp_path):
    tokenizer = byte_model(tmp_path)
    make_recite(tmp_path, tokenizer.encode("<assistant>a<end>", add_special_tokens=False))
    ask = ("chat", tmp_path, "--context", 200, "--max-new-tokens", 8, "--system", "s")
    questions = "".join(f"{number}\n" for number in range(10, 70))
    prompts = [turn["prompt_token_ids"] for turn in run_rows(*ask, stdin=questions)]
    restarts = sum(b[: len(a)] != a for a, b in pairwise(prompts))
    assert len(prompts) == 60 and 1 <= restarts <= 5
    assert all(len(ids) <= 192 and ids[:4] == prompts[0][:4] for ids in prompts)
