"""Training's targets are the assistant's tokens and its end token, and nothing else."""

import json
import re

import pytest
import torch
from byte_models import CHAT, byte_model, save_tokenizer
from program import run, run_json, run_rows, write_rows
from tiny import FLOAT, load
from training import check_steps


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def template(turn, opening="<assistant>", start="", end=""):
    return (
        f"<bos>{start}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% else %}}{end}{{% endif %}}"
    )


def targets(folder, rows):
    """For each row its error, or its sequences with the targets in « and »."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def marked(sample):
        answers = sample["answers"] or [True] * len(sample["ids"])
        texts = [tokenizer.decode([id], skip_special_tokens=False) for id in sample["ids"]]
        pieces = (f"«{t}»" if is_on else t for t, is_on in zip(texts, answers, strict=True))
        return "".join(pieces).replace("»«", "")

    path = write_rows(folder / "rows.jsonl", rows)
    lines = run(folder, "targets", path, program="data_driver").stdout.splitlines()
    found = map(json.loads, lines)
    return [row if isinstance(row, str) else [marked(sample) for sample in row] for row in found]


TWO_TURNS = [user("a"), assistant("B"), user("c"), assistant("D")]
REASONED = [user("a"), assistant("<think>\nR\n</think>\n\nB")]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x":  1}'}}
RESULT = {"role": "tool", "content": "r", "tool_call_id": "1"}
TOOL_LOOP = [user("a"), assistant(None, tool_calls=[CALL]), RESULT, assistant("B")]
CALLS = "{% for c in m.tool_calls %}[{{ c.function.arguments | tojson }}]{% endfor %}"

WITH_CALLS = template("<{{ m.role }}>{{ m.content }}" + CALLS + "<end>\n")
# The traits below are those of published templates, which the comments name.
# Qwen3: only the last turn has a reasoning block, even an empty one.
LAST_REASONS = template(
    "<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>\n"
)
# R1: every turn loses its reasoning, and the generation prompt opens it.
NEVER_REASONS = template(
    "<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{{ '<eos>' if m.role == 'assistant' }}",
    opening="<assistant><think>\n",
)
# Gemma 4: calls, their results and the answer share one turn.
ONE_TURN = template(
    "{% if m.role != 'tool' %}"
    "{% set results = m.tool_responses or (messages[loop.index:loop.index + 1]"
    " | selectattr('role', 'eq', 'tool') | map(attribute='content') | list) %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<{{ m.role }}>{% endif %}"
    + CALLS
    + "{{ '<tool>' if m.tool_calls }}{% for r in results %}({{ r }}){% endfor %}{{ m.content }}"
    "{{ '<end>\n' if m.content }}{% endif %}",
    opening="{{ '<assistant><hint>' if messages[-1].role == 'user' }}",
)
# GLM: the token that opens the next turn ends this one.
NO_END = template("<{{ m.role }}>{{ m.content }}" + CALLS)
# gpt-oss: only the last turn ends with the token that stops generation.
LAST_STOPS = template(
    "<{{ m.role }}>{{ m.content }}{{ '<eos>' if loop.last and m.role == 'assistant' else '<end>' }}"
)
# Mistral: the system message goes into the user's turn, if that is the last.
MOVES_SYSTEM = template(
    "{% if m.role == 'user' %}({{ messages[0].content if loop.last }}{{ m.content }})"
    "{% elif m.role == 'assistant' %}{{ m.content }}<eos>{% endif %}",
    opening="",
)
# DeepSeek-V3: a call needs null content and arguments as text, and only a second one ends the turn.
TEXT_ARGUMENTS = template(
    "<{{ m.role }}>{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ c.function.arguments + '</call>' }}{{ '<eos>' if not loop.first }}{% endfor %}"
    "{% else %}{{ m.content }}{{ '<eos>' if m.role == 'assistant' }}{% endif %}"
)
READS_PARTS = template(
    "<{{ m.role }}>{% if m.content is string or m.role == 'system' %}{{ m.content }}{% else %}"
    "{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}<end>"
)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


CASES = {
    "the newline after the end token": (
        CHAT,
        TWO_TURNS,
        ["<user>a<end>\n<assistant>«B<end>»\n<user>c<end>\n<assistant>«D<end>»\n"],
    ),
    "an EOS after the whole text": (
        template("<{{ m.role }}>{{ m.content }}<end>\n", end="<eos>"),
        TWO_TURNS,
        ["<user>a<end>\n<assistant>«B<end>»\n<user>c<end>\n<assistant>«D<end>»\n<eos>"],
    ),
    "an opening after every text": (
        template("<{{ m.role }}>{{ m.content }}<eos>", end="<assistant>"),
        TWO_TURNS[:2],
        ["<user>a<eos><assistant>«B<eos>»<assistant>"],
    ),
    "an opening with other white space": (
        template("<{{ m.role }}>{{ m.content }}<end>", opening=" <assistant>"),
        TWO_TURNS,
        ["<user>a<end><assistant>«B<end>»<user>c<end> <assistant>«D<end>»"],
    ),
    "an instruction within the opening": (
        template("<{{ m.role }}>{{ m.content }}<end>", opening="<system>Answer.<assistant>"),
        TWO_TURNS[:2],
        ["<user>a<end><system>Answer.<assistant>«B<end>»"],
    ),
    "an empty reasoning block": (
        LAST_REASONS,
        TWO_TURNS,
        ["<user>a<end>\n<assistant>«B<end>»\n<user>c<end>\n<assistant>«<think></think>D<end>»\n"],
    ),
    "reasoning that later turns drop": (
        LAST_REASONS,
        [user("a"), assistant("B", reasoning_content="R"), user("c"), assistant("D", thinking="S")],
        [
            "<user>a<end>\n<assistant>«<think>R</think>B<end>»\n",
            "<user>a<end>\n<assistant>B<end>\n<user>c<end>\n<assistant>«<think>S</think>D<end>»\n",
        ],
    ),
    "reasoning in the content, where the template reads a key": (
        LAST_REASONS,
        REASONED,
        ["<user>a<end>\n<assistant>«<think>\nR\n</think>\n\nB<end>»\n"],
    ),
    "reasoning that the template always drops": (
        NEVER_REASONS,
        REASONED,
        ["<user>a<assistant><think>\n«R\n</think>\n\nB<eos>»"],
    ),
    "the same in a key": (
        NEVER_REASONS,
        [user("a"), assistant("B", reasoning_content="R")],
        ["<user>a<assistant><think>\n«R\n</think>\n\nB<eos>»"],
    ),
    "an answer that starts like the prompt's end": (
        NEVER_REASONS,
        [user("a"), assistant("<thing>")],
        ["<user>a<assistant>«<thing><eos>»"],
    ),
    "arguments as text": (
        WITH_CALLS,
        TOOL_LOOP,
        ['<user>a<end>\n<assistant>«[{"x": 1}]<end>»\n<tool>r<end>\n<assistant>«B<end>»\n'],
    ),
    "a template that wants them so": (
        TEXT_ARGUMENTS,
        TOOL_LOOP[:2],
        ['<user>a<assistant>«{"x":  1}</call><eos>»'],
    ),
    "a call without an end token": (
        template("<{{ m.role }}>{{ m.content }}" + CALLS + "{{ '<end>' if m.content }}"),
        TOOL_LOOP[:2],
        ['<user>a<end><assistant>«[{"x": 1}]<end>»'],
    ),
    "a result within the turn": (
        ONE_TURN,
        TOOL_LOOP,
        ['<user>a<end>\n<assistant>«[{"x": 1}]<tool>»(r)«B<end>»\n'],
    ),
    "an answer that the template moves past the result": (
        ONE_TURN,
        [user("a"), assistant("B", tool_calls=[CALL]), RESULT],
        ['<user>a<end>\n<assistant>«[{"x": 1}]<tool>»(r)«B<end>»\n'],
    ),
    "a result within the message": (
        ONE_TURN,
        [user("a"), assistant("B", tool_calls=[CALL], tool_responses=["r"])],
        ['<user>a<end>\n<assistant>«[{"x": 1}]<tool>»(r)«B<end>»\n'],
    ),
    "no end token": (
        NO_END,
        TOOL_LOOP,
        ['<user>a<assistant>«[{"x": 1}]<tool>»r<assistant>«B<user>»'],
    ),
    "no tokens at all": (
        template("{{ m.role }}: {{ m.content }}\n", opening="assistant:"),
        TWO_TURNS[:2],
        ["user: a\nassistant:« B<eos>»"],
    ),
    "another end token in the history": (
        LAST_STOPS,
        TWO_TURNS,
        [
            "<user>a<end><assistant>«B<eos>»",
            "<user>a<end><assistant>B<end><user>c<end><assistant>«D<eos>»",
        ],
    ),
    "a system message that moves": (
        MOVES_SYSTEM,
        [{"role": "system", "content": "s"}, *TWO_TURNS],
        ["(sa)«B<eos>»", "(a)B<eos>(sc)«D<eos>»"],
    ),
    "an answer first": (CHAT, [assistant("B")], ["<assistant>«B<end>»\n"]),
    "a weight of 0": (
        CHAT,
        [user("a", weight=0), assistant("B", weight=0), user("c"), assistant("D", weight=1.0)],
        ["<user>a<end>\n<assistant>B<end>\n<user>c<end>\n<assistant>«D<end>»\n"],
    ),
    "parts for a string": (
        CHAT,
        [user(parts("Add these", "12", "30")), assistant(parts("4", "2"))],
        ["<user>Add these\n12\n30<end>\n<assistant>«4\n2<end>»\n"],
    ),
    "parts where they are read": (
        READS_PARTS,
        [{"role": "system", "content": parts("s", "t")}, user(parts("a", "b")), assistant("C")],
        ["<system>s\nt<end><user>(a)(b)<end><assistant>«C<end>»"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_targets_of_templates(name, tmp_path):
    source, messages, expected = CASES[name]
    save_tokenizer(tmp_path, source)
    assert targets(tmp_path, [{"messages": messages}]) == [["<bos>" + text for text in expected]]


def test_other_names_for_the_parts_of_a_row(tmp_path):
    save_tokenizer(tmp_path)
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "B"}]
    named = [{"role": "Human", "content": "a"}, {"role": "gpt", "content": "B"}]
    rows = [
        {"system": "s", "messages": TWO_TURNS[:2]},
        {"system": "s", "messages": [{"role": "system", "content": "s"}, *TWO_TURNS[:2]]},
        {"system": "s", "prompt": "a", "response": "B", "weight": 1, "label": True},
        {"system_prompt": "s", "messages": named, "tools": "[]"},
        {"System": "s", "conversations": shared},
    ]
    expected = ["<bos><system>s<end>\n<user>a<end>\n<assistant>«B<end>»\n"]
    assert targets(tmp_path, rows) == [expected] * len(rows)


def test_text_ends_with_one_eos_and_starts_with_one_bos(tmp_path):
    save_tokenizer(tmp_path, None)
    rows = [
        {"text": "a"},
        {"text": "<bos>a<eos>", "response": "a"},
        {"prompt": "2 + 2 =", "completion": " 4"},
        {"prompt": "<bos>2 + 2 =", "completion": " 4<eos>"},
    ]
    assert targets(tmp_path, rows) == [["«<bos>a<eos>»"]] * 2 + [["<bos>2 + 2 =« 4<eos>»"]] * 2


def test_masks_and_packing_of_ids(tmp_path):
    ids = save_tokenizer(tmp_path).encode("abcd", add_special_tokens=False)
    columns = [
        ({"assistant_masks": [0, 1, 1, 0]}, ["a«bc»d"]),
        ({"completion_mask": [False, False, True, True]}, ["ab«cd»"]),
        ({"assistant_masks": [0, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}, ["ab«c»d"]),
        ({"completion_mask": [0, 0, 1, 1], "attention_mask": [0, 1, 1, 1]}, ["b«cd»"]),
        ({"labels": [-100, ids[1], -100, -100], "completion_mask": [0, 1, 1, 1]}, ["a«b»cd"]),
        ({"seq_lengths": [2, 2], "completion_mask": [0, 1, 0, 1]}, ["a«b»", "c«d»"]),
        ({"position_ids": [0, 1, 2, 0]}, ["«abc»", "«d»"]),
    ]
    rows = [{"input_ids": ids, **more} for more, _ in columns]
    assert targets(tmp_path, rows) == [expected for _, expected in columns]


def test_what_training_cannot_follow_is_refused_by_name(tmp_path):
    save_tokenizer(tmp_path)
    pair = {"prompt": "a", "completion": "B"}
    rows = {
        "weight": {"messages": [user("a"), assistant("B", weight=0.5)]},
        "mask": {"messages": [user("a"), assistant("B", Mask=True)]},
        "loss": {"messages": [user("a"), assistant([{"type": "text", "text": "B", "loss": 0}])]},
        "input": {**pair, "input": "more"},
        "train": {"messages": [user("a", train=True), assistant("B")]},
        "function_call": {"messages": [user("a"), assistant("", function_call={"name": "f"})]},
        "content": {"messages": [user("a"), {"role": "assistant", "text": "B"}]},
        "tool_calls": {"messages": TOOL_LOOP},
        "tool_responses": {"messages": [user("a"), assistant("B", tool_responses=["r"])]},
        "reasoning_content": {"messages": [user("a"), assistant("B", reasoning_content="R")]},
        "system": {"text": "a", "system": "s"},
        "response": {**pair, "response": "C"},
        "history": {**pair, "history": [["c", "D"]]},
        "rejected": {**pair, "rejected": "C"},
        "label": {**pair, "label": False},
        "sample_weight": {**pair, "sample_weight": 2},
        "images": {**pair, "images": ["a.png"]},
        "loss_mask": {"text": "a", "loss_mask": [0, 1]},
        "assistant_masks": {"input_ids": [1, 2], "assistant_masks": [1]},
        "seq_lengths": {"input_ids": [1, 2], "seq_lengths": [1, 2]},
        "position_ids": {"input_ids": [1, 2], "position_ids": [0, 5]},
    }
    for line, (key, error) in enumerate(zip(rows, targets(tmp_path, rows.values()), strict=True)):
        assert f"line {line + 1}: " in error and f"'{key}'" in error


def test_context_that_the_template_leaves_out_is_named(tmp_path):
    save_tokenizer(tmp_path)
    rows = [{"messages": TWO_TURNS, "tools": [{"name": "f"}]}] * 2
    done = run(tmp_path, "targets", write_rows(tmp_path / "rows", rows), program="data_driver")
    assert done.stderr.count("never shows 'tools'") == 1


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoner")
    return folder, byte_model(folder, LAST_REASONS)


def test_the_sequences_of_a_row_share_one_update_and_no_attention(reasoner, tmp_path):
    folder, tokenizer = reasoner
    _, messages, texts = CASES["reasoning that later turns drop"]
    sequences = []
    for text in texts:
        ids, labels = [], []
        for index, piece in enumerate(re.split("[«»]", "<bos>" + text)):
            ids += (more := tokenizer.encode(piece, add_special_tokens=False))
            labels += more if index % 2 else [-100] * len(more)
        sequences.append((ids, labels))
    model = load(folder)
    count = sum(label != -100 for _, labels in sequences for label in labels)
    loss = sum(
        model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=count).loss
        for ids, labels in sequences
    )
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    packed = {
        "input_ids": [id for ids, _ in sequences for id in ids],
        "labels": [label for _, labels in sequences for label in labels],
        "seq_lengths": [len(ids) for ids, _ in sequences],
    }
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages}, packed])
    ask = ("--dataset", data, "--output", tmp_path / "out", "--learning-rate", 0, "--full", *FLOAT)
    expected = {"loss": loss.item(), "tokens": count, "grad_norm": norm.item()}
    check_steps(run_rows("finetune", folder, *ask), [expected] * 2)


def test_rows_that_are_truncated_are_counted(reasoner, tmp_path):
    chat = {"messages": [*TWO_TURNS[:2], user("c" * 40), assistant("D")]}
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "short"}, {"text": "a" * 40}, chat])
    ask = (reasoner[0], "--dataset", data, "--max-seq-length", 32)
    for done in run("finetune", *ask, "--output", tmp_path / "out"), run("eval", *ask):
        assert "2 of 3 rows are truncated" in done.stderr and "line 2" in done.stderr


def test_eval_scores_the_tokens_that_are_trained(tmp_path):
    tokenizer = byte_model(tmp_path, NEVER_REASONS)
    trained = "<bos><user>a<assistant><think>\nR\n</think>\n\nB<eos>"
    rows = (
        {"messages": REASONED},
        {"input_ids": tokenizer.encode(trained, add_special_tokens=False)},
    )
    found = [
        run_json("eval", tmp_path, "--dataset", write_rows(tmp_path / "rows.jsonl", [row]))
        for row in rows
    ]
    assert found[0] == found[1]
