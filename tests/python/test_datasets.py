"""Rows and data sets give the ids of transformers and tokenizers, in bounded memory."""

import contextlib
import csv
import io
import json
import os
import random
import resource
import threading

import pytest
from program import run, write_rows
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

MIB = 1 << 20
USER = {"role": "user", "content": "Why is the sky blue?"}
ANSWER = {"role": "assistant", "content": "Light scatters. 空は青い"}
TEMPLATE_WITH_BOS = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message | tojson }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ mood | default('plain') }}:{% endif %}"""


def drive(*args, **options):
    """The ids that the driver printed, and its peak resident bytes."""
    done = run(*args, program="data_driver", **options)
    ids = [json.loads(line) for line in done.stdout.splitlines()]
    return ids, int(done.stderr.split()[-1]) * 1024


def samples(model, path, length=2048, count=10**9, **options):
    return drive(model, "samples", path, length, count, **options)[0]


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json"))


@pytest.fixture(scope="module")
def bos_model(smollm2, tmp_path_factory):
    """A model whose post-processor and template both add the BOS."""
    backend = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    folder = tmp_path_factory.mktemp("bos_model")
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATE_WITH_BOS,
    ).save_pretrained(folder)
    return folder


def random_texts(count):
    rng = random.Random(1)
    pieces = ["The", " sky", " 1234", "  ", "\n", "\n\n", ",", ";", '"', "\\", "\t", "}", "é", "😀"]
    return ["".join(rng.choices(pieces, k=rng.randrange(1, 200))) for _ in range(count)]


@pytest.mark.parametrize("model", ["smollm2", "bos_model"])
def test_rows_equal_transformers(model, request, tmp_path):
    folder = request.getfixturevalue(model)
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    parts = [{"type": "text", "text": text} for text in ("Why is", "the sky blue?")]
    chat = [{"role": "system", "content": "Be brief.", "name": None}, USER, ANSWER, USER]
    rows = [
        {"text": USER["content"]},
        {"text": ""},
        {"input_ids": [5, 0, 7]},
        {"prompt": USER["content"]},
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": chat, "tools": tools, "chat_template_kwargs": {"mood": "glad"}},
        {"prompt": USER["content"], "completion": ANSWER["content"]},
    ]

    def expected(generate):
        def templated(messages, **options):
            return oracle.apply_chat_template(messages, add_generation_prompt=generate, **options)

        encodings = [
            oracle(USER["content"]),
            oracle(""),
            rows[2],
            templated([USER]),
            templated([{"role": "user", "content": "Why is\nthe sky blue?"}]),
            templated(chat, tools=tools, mood="glad"),
            templated([USER] if generate else [USER, ANSWER]),
        ]
        return [encoding["input_ids"] for encoding in encodings]

    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert drive(folder, "rows", "-", stdin=path.read_text())[0] == expected(generate=True)
    assert samples(folder, path) == expected(generate=False)


def as_csv(rows, **dialect):
    output = io.StringIO()
    writer = csv.DictWriter(output, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


WRITERS = {
    "rows.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "compact.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "commas.csv": as_csv,
    "semicolons.csv": lambda rows: as_csv(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": lambda rows: as_csv(rows, delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_python_writes_gives_the_ids_of_tokenizers(name, smollm2, tokenizer, tmp_path):
    texts = random_texts(500)
    rows = [{"id": index, "text": text} for index, text in enumerate(texts)]
    (tmp_path / name).write_text(WRITERS[name](rows), encoding="utf-8-sig")
    assert samples(smollm2, tmp_path / name, 64) == [tokenizer.encode(t).ids[:64] for t in texts]


def test_plain_text_is_windows_of_one_run(bos_model, tokenizer, tmp_path):
    text = "".join(random_texts(1000))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    windows = [[1, *ids[start : start + 511]] for start in range(0, len(ids) - 510, 511)]
    (tmp_path / "book.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert samples(bos_model, tmp_path / "book.txt", 512) == windows
    assert samples(bos_model, "-", 512, stdin=text) == windows


# A file's start, and what repeats after it.
ENDLESS = {
    "a.jsonl": ("", '{"text": "The sky is blue."}\n'),
    "a.json": ("[", '{"text": "The sky is blue."},'),
    "a.csv": ("id,text\n", "1,The sky is blue.\n"),
    "a.txt": ("", "The sky is blue. "),
}


@pytest.fixture(scope="module")
def small_model(tokenizer, tmp_path_factory):
    """The peak of loading a real tokenizer would hide a reader's memory."""
    backend = Tokenizer.from_str(tokenizer.to_str())
    backend.train_from_iterator(["The sky is blue."])
    folder = tmp_path_factory.mktemp("small_model")
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", ENDLESS)
def test_memory_does_not_grow_with_the_file(name, small_model, tmp_path):
    start, unit = ENDLESS[name]
    path = tmp_path / name
    path.write_text(start + unit * 100)
    few, least = drive(small_model, "samples", path, 64, 4)
    path.write_text(start + unit * (8 * MIB // len(unit)))
    os.truncate(path, 2048 * MIB)
    for count in (4, 10_000 if name == "a.txt" else 100_000):
        ids, peak = drive(small_model, "samples", path, 64, count)
        assert (len(ids), ids[:4]) == (count, few)
        assert peak - least < 2 * MIB


def feed_until_closed(path, start, unit, written):
    with contextlib.suppress(BrokenPipeError), open(path, "wb", buffering=0) as pipe:
        pipe.write(start.encode())
        while True:
            written.append(pipe.write(unit.encode() * (65536 // len(unit))))


def read_endless(model, path, start, unit, **options):
    """Takes four samples from a pipe that never ends. Returns the run and the bytes it took."""
    os.mkfifo(path)
    written = []
    feeder = threading.Thread(target=feed_until_closed, args=(path, start, unit, written))
    feeder.daemon = True
    feeder.start()
    done = run(model, "samples", path, 2048, 4, program="data_driver", **options)
    feeder.join()
    return done, sum(written)


@pytest.mark.parametrize("name", ENDLESS)
def test_four_samples_read_only_the_start(name, smollm2, tmp_path):
    done, taken = read_endless(smollm2, tmp_path / name, *ENDLESS[name])
    assert len(done.stdout.splitlines()) == 4
    assert taken < MIB


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("a.jsonl", '{"text": "', "a"),
        ("a.json", '[{"text": ', "\n"),
        ("a.csv", 'text\n"', "a"),
        ("a.csv", 'text\n"', "\n"),
    ],
)
def test_an_endless_row_names_the_limit_within_a_second(name, start, unit, smollm2, tmp_path):
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    done, taken = read_endless(smollm2, tmp_path / name, start, unit, status=2)
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 1
    assert f"{name} line" in done.stderr
    assert "limit of 64.0 MiB" in done.stderr
    assert 63 * MIB < taken < 65 * MIB
