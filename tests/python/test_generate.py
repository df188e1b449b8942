"""generate, chat and tokenize as users run them."""

import json
import shutil
import signal
import subprocess

import pytest
import torch
from program import SMOLLM2, command, run, run_rows, write_rows
from tiny import FLOAT, edit_json, edit_weights, load, make_model, some_tokens, their_greedy
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoTokenizer

QUESTION = "Why is the sky blue?"


def generate(folder, *prompts, flags=(), **options):
    rows = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in prompts)
    return run_rows("generate", folder, "--input", "-", *FLOAT, *flags, stdin=rows, **options)


def test_smollm2_answers_as_transformers_does_in_half_the_memory_too(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = their_greedy(load(smollm2), prompt, 40)
    ask = ["generate", SMOLLM2, "--prompt", QUESTION, "--max-new-tokens", 40]
    (row,) = run_rows(*ask, *FLOAT)
    assert (row["prompt_token_ids"], row["token_ids"]) == (prompt, expected)
    assert row["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert row["recoveries"] == []

    resident, streamed = run(*ask), run(*ask, "--max-memory", "cpu:0=64MiB,cpu:1=64MiB")
    assert resident.stdout == streamed.stdout
    assert "disk" in streamed.stderr and "█" in streamed.stderr


def test_the_example_program_answers(smollm2):
    assert (
        "Paris" in run(smollm2, "What is the capital of France?", program="example_generate").stdout
    )


def test_chat_remembers_until_cleared(smollm2):
    turns = "My name is Ada.\r\n\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nUnread\n"
    rows = run_rows(
        "chat", smollm2, "--system", "Be brief.", "--max-new-tokens", 12, *FLOAT, stdin=turns
    )
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    roles = ["system", "user", "assistant", "user"]
    contents = ["Be brief.", "My name is Ada.", rows[0]["text"], "What is my name?"]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    for row, chat in zip(rows, (messages[:2], messages, messages[::3]), strict=True):
        assert (
            row["prompt_token_ids"]
            == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
    (cold,) = generate(smollm2, rows[1]["prompt_token_ids"], flags=["--max-new-tokens", 12])
    assert rows[1]["token_ids"] == cold["token_ids"]


def test_chat_past_a_sliding_window_answers_as_transformers_does(smollm2, tmp_path):
    folder = make_model(tmp_path / "model", "mistral", sliding_window=8, vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, folder)
    turns = "One.\nTwo.\nThree.\n/clear\nFour.\n"
    rows = run_rows("chat", folder, "--max-new-tokens", 40, *FLOAT, stdin=turns)
    model = load(folder)
    assert len(rows) == 4
    for row in rows:
        assert row["token_ids"] == their_greedy(model, row["prompt_token_ids"], 40)


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(smollm2):
    done = run(
        "chat",
        smollm2,
        "--context",
        64,
        "--max-new-tokens",
        8,
        "--json",
        stdin="Hello there.\n" * 3,
    )
    assert len(done.stdout.splitlines()) == 3
    assert "oldest turns are forgotten" in done.stderr


def test_a_batch_with_a_sliding_window_equals_each_row_alone(tmp_path):
    folder = make_model(tmp_path / "model", "mistral", sliding_window=8)
    prompts = [some_tokens(count, seed=count) for count in (40, 1, 5, 17, 2)]
    expected = [their_greedy(load(folder), prompt, 12) for prompt in prompts]
    for flags in ([], ["--batch", 2], ["--max-memory", "cpu=400000", "--batch", 5]):
        rows = generate(folder, *prompts, flags=["--max-new-tokens", 12, *flags])
        assert [row["token_ids"] for row in rows] == expected
        assert [row["prompt_token_ids"] for row in rows] == prompts


def test_the_repetition_penalty_matches(own_llama):
    edit_json(own_llama / "generation_config.json", repetition_penalty=1.5)
    prompt = some_tokens(20)
    (row,) = generate(own_llama, prompt, flags=["--max-new-tokens", 40])
    assert row["token_ids"] == their_greedy(load(own_llama), prompt, 40)


def test_sampling_follows_the_generation_config_and_the_seed(own_llama):
    edit_json(own_llama / "generation_config.json", do_sample=True, temperature=1.5, top_k=40)

    def answer(*flags):
        return generate(own_llama, [5, 6], flags=["--max-new-tokens", 30, *flags])[0]["token_ids"]

    assert answer("--seed", 1) == answer("--seed", 1) != answer("--seed", 2)
    assert answer() != answer()
    greedy = their_greedy(load(own_llama), [5, 6], 30)
    assert answer("--temperature", 0) == answer("--top-k", 1) == answer("--min-p", 1) == greedy


def scripted_model(folder, script):
    """A model that answers "<s>" with the tokens of `script`, then "</s>"."""
    vocabulary = {token: id for id, token in enumerate(["<unk>", "<s>", "</s>", *script])}
    make_model(folder, num_hidden_layers=1, eos_token_id=2)
    order = [1, *range(3, len(vocabulary)), 2]

    def rewire(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(1 if "norm" in name else 0)
        tensors["model.embed_tokens.weight"][:64] = torch.eye(64)
        tensors["lm_head.weight"][order[1:], order[:-1]] = 1

    edit_weights(folder, rewire)
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("script", "text"),
    [
        (["ok E", "N", "D!"], "ok "),
        (["ok E", "N"], "ok EN"),
        (["<0xF0>", "<0x9F>", "<0x98>", "<0x80>"], "😀"),
    ],
)
def test_streamed_text_equals_the_whole_and_ends_before_a_stop_string(script, text, tmp_path):
    ask = [
        "generate",
        scripted_model(tmp_path, script),
        "--raw",
        "--prompt",
        "",
        "--stop",
        "END",
        "--stop",
        "other",
    ]
    assert run(*ask).stdout == text + "\n"
    (row,) = run_rows(*ask)
    assert (row["text"], row["finish_reason"]) == (text, "stop")


def test_every_eos_of_the_generation_config_stops(tmp_path):
    folder = scripted_model(tmp_path, list("abcdef"))
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    (row,) = generate(folder, [1])
    assert (row["token_ids"], row["text"], row["finish_reason"]) == (
        [3, 4, 5, 6, 7],
        "abcd",
        "stop",
    )
    (row,) = generate(folder, [1], flags=["--ignore-eos", "--max-new-tokens", 9])
    assert (row["token_ids"][:7], row["finish_reason"]) == ([3, 4, 5, 6, 7, 8, 2], "length")


def test_tokenize_needs_only_the_tokenizer_and_adds_one_bos(tmp_path):
    folder = scripted_model(tmp_path / "model", list("ab"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    settings = {
        "chat_template": template,
        "bos_token": "<s>",
        "model_max_length": 1e30,
        "tokenizer_class": "BertTokenizer",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = [{"text": "ab"}, {"prompt": "ab"}, {"messages": [{"role": "user", "content": "ab"}]}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert [row["prompt_token_ids"] for row in run_rows("generate", folder, "--input", path)] == [
        [1, 3, 4]
    ] * 3
    (folder / "config.json").unlink()
    (folder / "model.safetensors").unlink()
    write_rows(path, [*rows, {"text": ""}, {"input_ids": []}])
    found = run_rows("tokenize", folder, "--input", path)
    assert found[:3] == [{"token_ids": [1, 3, 4], "decoded": "<s>ab"}] * 3
    assert [row["token_ids"] for row in found[3:]] == [[1], []]


@pytest.mark.parametrize("how", ["pipe", "sigterm"])
def test_a_closed_pipe_or_sigterm_ends_it_quietly(how, smollm2):
    ask = command(
        "generate", smollm2, "--prompt", QUESTION, "--max-new-tokens", 4000, "--ignore-eos"
    )
    with subprocess.Popen(ask, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.stdout.close() if how == "pipe" else process.terminate()
        assert process.wait(30) == -(signal.SIGPIPE if how == "pipe" else signal.SIGTERM)
        assert b"error" not in process.stderr.read()


def test_a_shard_truncated_in_mid_run_is_named(own_llama):
    rows = write_rows(own_llama / "rows.jsonl", [{"input_ids": [5, 6]}] * 2000)
    ask = command(
        "generate", own_llama, "--input", rows, "--json", "--batch", 1, "--max-memory", "cpu=400000"
    )
    with subprocess.Popen(
        ask, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert json.loads(process.stdout.readline())["token_ids"]
        with open(own_llama / "model.safetensors", "r+b") as shard:
            shard.truncate(10_000)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 1
    assert "model.safetensors was truncated" in errors
