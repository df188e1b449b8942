"""Speculative decoding gives the tokens that the model gives without it."""

import json
import shutil
from collections import Counter

import pytest
import torch
from byte_models import byte_model
from families import make_family, size_of
from launchers import mpirun
from program import SHIM, run, run_json, run_rows
from serving import COMPLETIONS, serve
from tiny import FLOAT, edit_weights, load, make_model, some_tokens, their_greedy, their_logits

FAMILIES = ["llama", "qwen3_moe", "gemma3_text", "gemma4_text", "qwen3_5_text", "deepseek_v3"]
METHODS = ["ngram", "substitute", "draft_model"]
# Repeated tokens give `ngram` something to propose.
PROMPTS = [some_tokens(length, length, vocabulary=12) for length in (5, 40, 23)]
NEW_TOKENS = 48
SAMPLED = ("--temperature", 0.8, "--top-k", 4, "--repetition-penalty", 1.1, "--seed", 3)


def blur(tensors):
    generator = torch.Generator().manual_seed(0)
    for tensor in tensors.values():
        tensor *= 1 + 0.05 * torch.randn(tensor.shape, generator=generator)


def drafter_for(folder):
    """A copy with slightly different weights agrees on some tokens, but not on all."""
    draft = shutil.copytree(folder, folder.with_name(folder.name + "-draft"))
    edit_weights(draft, blur)
    return draft


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a model's folder, its draft model and transformers' answers, each made once."""
    known = {}

    def get(family):
        if family not in known:
            folder = (make_model if family == "llama" else make_family)(
                tmp_path_factory.mktemp(family) / "model", family
            )
            answers = [their_greedy(load(folder), prompt, NEW_TOKENS) for prompt in PROMPTS]
            known[family] = folder, drafter_for(folder), answers
        return known[family]

    return get


def flags_of(method, draft):
    return ("--draft-model", draft) if method == "draft_model" else ("--speculate", method)


def generate(folder, *flags, prompts=PROMPTS, **options):
    rows = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in prompts)
    ask = ("--input", "-", "--max-new-tokens", NEW_TOKENS, "--ignore-eos", *FLOAT)
    return run_rows("generate", folder, *ask, *flags, stdin=rows, **options)


def tokens_of(rows):
    return [row["token_ids"] for row in rows]


def total(rows, key):
    return sum(row["speculation"][key] for row in rows)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_drafter_leaves_the_tokens_as_they_are(family, method, made):
    folder, draft, answers = made(family)
    plain = generate(folder, "--speculate", "off", *SAMPLED)
    assert [row["speculation"] for row in plain] == [None] * len(PROMPTS)
    for length in ((), ("--draft-tokens", 3), ("--draft-tokens", 16, "--batch", 1)):
        flags = (*flags_of(method, draft), *length)
        greedy, sampled = generate(folder, *flags), generate(folder, *flags, *SAMPLED)
        assert tokens_of(greedy) == answers
        assert tokens_of(sampled) == tokens_of(plain)
        assert {row["speculation"]["method"] for row in greedy} == {method}
        if length:
            least = 0 if method == "ngram" else 1
            assert least <= total(greedy + sampled, "accepted") < total(greedy + sampled, "drafted")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_it_works_in_every_placement(family, method, made, tmp_path):
    folder, draft, answers = made(family)
    flags = (*flags_of(method, draft), "--draft-tokens", 4)
    on_disk = tmp_path / "map.json"
    on_disk.write_text(json.dumps({"": "disk", "model.layers.0": "cpu"}))
    for placement, env in [
        (("--device-map", on_disk), {}),
        (("--device-map", on_disk), {"SHARDFIT_DIRECT_IO": 1}),
        (("--devices", "cpu:0,cpu:1", "--device-map", "balanced"), {}),
        (("--tp", 2), {}),
        (("--pp", 2), {}),
    ]:
        rows = generate(folder, *flags, *placement, env=env)
        assert tokens_of(rows) == answers, placement
        assert total(rows, "drafted") > 0


@pytest.mark.parametrize(
    ("family", "method"), [("qwen3_5_text", "substitute"), ("llama", "draft_model")]
)
def test_gpus_draft_and_roll_back(family, method, made):
    folder, draft, answers = made(family)
    flags = ("--devices", "0,1", "--device-map", "balanced", "--draft-tokens", 4)
    flags += (*flags_of(method, draft), "--max-new-tokens", 16)
    rows = generate(folder, *flags, prompts=PROMPTS[:1], env=SHIM)
    assert tokens_of(rows) == [answers[0][:16]]
    assert 0 < total(rows, "accepted") < total(rows, "drafted")


@pytest.mark.parametrize("method", ["substitute", "draft_model"])
def test_processes_draft(method, made):
    folder, draft, answers = made("qwen3_5_text")
    flags = (*flags_of(method, draft), "--draft-tokens", 4, "--tp", 2)
    found = generate(folder, *flags, launcher=mpirun(2))
    assert tokens_of(found) == answers and total(found, "accepted") > 0


@pytest.mark.parametrize("method", METHODS)
def test_a_recovery_in_the_middle_of_an_answer_changes_nothing(method, made):
    folder, draft, answers = made("llama")
    split = ("--devices", "cpu:0,cpu:1", "--device-map", "balanced", "--draft-tokens", 4)
    env = {"SHARDFIT_FAULT": "kind=lost,device=cpu:1,after_tokens=20"}
    rows = generate(folder, *flags_of(method, draft), *split, env=env)
    assert tokens_of(rows) == answers and rows[-1]["recoveries"]


@pytest.mark.parametrize("method", ["substitute", "draft_model"])
def test_a_server_gives_the_same_logprobs_penalties_and_stops(method, tmp_path):
    byte_model(folder := tmp_path / "model")
    body = {"prompt": "abcabcabc", "max_tokens": 40, "logprobs": 2, "seed": 1, "temperature": 0.7}
    body |= {"frequency_penalty": 0.2, "presence_penalty": 0.1, "ignore_eos": True}
    body["logit_bias"] = {str(token): 30 for token in range(70, 90)}

    def answers(*flags):
        with serve(folder, *FLOAT, *flags) as served:
            whole = served.ask(COMPLETIONS, body)["choices"][0]
            stopped = served.ask(COMPLETIONS, body | {"stop": whole["text"][20:23]})
            return whole, stopped["choices"][0], served.metric("accepted_tokens_total")

    *expected, none = answers("--speculate", "off")
    *found, accepted = answers(*flags_of(method, drafter_for(folder)), "--draft-tokens", 5)
    assert none == 0 < accepted and found[1]["finish_reason"] == "stop"
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["text"] == theirs["text"]
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(
            theirs["logprobs"]["token_logprobs"], abs=1e-3
        )


def test_sampled_tokens_follow_the_distribution_of_transformers(made):
    """A chi-squared test of the second and third new tokens, which a drafter proposes."""
    folder, draft, _ = made("llama")
    model, prompt, count = load(folder), PROMPTS[0], 600
    chances = {(): 1.0}
    for _ in range(3):
        longer = {}
        for path, chance in chances.items():
            top = their_logits(model, [*prompt, *path])[-1].topk(2)
            for token, share in zip(top.indices, top.values.softmax(0), strict=True):
                longer[(*path, int(token))] = chance * float(share)
        chances = longer
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 1, "top_k": 2, "n": count}
    body |= {"seed": 1, "ignore_eos": True, "return_token_ids": True}
    with serve(folder, *FLOAT, "--draft-model", draft, "--draft-tokens", 2) as served:
        choices = served.ask(COMPLETIONS, body)["choices"]
        assert 0 < served.metric("accepted_tokens_total") < served.metric("drafted_tokens_total")
    seen = Counter(tuple(choice["token_ids"][:3]) for choice in choices)
    assert seen.keys() <= chances.keys()
    statistic = sum((seen[path] - count * p) ** 2 / (count * p) for path, p in chances.items())
    assert statistic < 24.3  # Seven degrees of freedom exceed this once in a thousand.


def test_drafts_stop_when_they_are_rejected(made, tmp_path):
    folder, _, answers = made("llama")
    unrelated = make_model(tmp_path / "other", num_hidden_layers=1)
    rows = generate(folder, "--draft-model", unrelated)
    assert tokens_of(rows) == answers
    assert total(rows, "drafted") < len(PROMPTS) * NEW_TOKENS / 4


def test_a_real_model_copies_its_input_in_few_steps(smollm2):
    text = "The ferry leaves the northern pier at dawn, and it returns only after the market shuts."
    ask = ("generate", smollm2, "--raw", "--prompt", f"{text}\n{text}\nThe", "--max-new-tokens", 16)
    (auto,), (off,) = run_rows(*ask, *FLOAT), run_rows(*ask, *FLOAT, "--speculate", "off")
    assert auto["token_ids"] == off["token_ids"]
    assert auto["speculation"]["method"] == "ngram" and auto["speculation"]["accepted"] >= 10


def test_substitutes_are_the_default_only_if_the_disk_is_slow_and_the_answer_long(llama, tmp_path):
    slow = tmp_path / "slow.json"
    slow.write_text(json.dumps({"devices": [{"name": "disk", "read_bytes_per_second": 1e6}]}))
    budget = ("--max-memory", f"cpu={size_of(llama) * 3 // 4}", "--context", 64)
    plan = run_json("plan", llama, *budget, "--hardware", slow)
    assert (plan["speculation"]["method"], plan["substitutes"]) == ("substitute", "offloaded")
    off = run_json("plan", llama, *budget, "--hardware", slow, "--speculate", "off")
    asked = run_json("plan", llama, *budget, "--hardware", slow, "--speculate", "substitute")
    rate = "predicted_tokens_per_second"
    assert plan[rate] == off[rate] < asked[rate]
    assert run_json("plan", llama, *budget)["substitutes"] == "none"

    short = ("--input", "-", "--max-new-tokens", 2, "--hardware", slow)
    assert (
        run_json("plan", llama, *budget, *short, stdin='{"input_ids": [1]}')["substitutes"]
        == "none"
    )
    assert run_json("plan", llama, "--speculate", "substitute")["substitutes"] == "all"


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_plan_keeps_its_drafter(method, made, tmp_path):
    folder, draft, answers = made("llama")
    flags = (*flags_of(method, draft), "--draft-tokens", 2, "--context", 128, *FLOAT)
    (tmp_path / "plan.json").write_text(run("plan", folder, *flags, "--json").stdout)
    ask = ("--plan", tmp_path / "plan.json", "--input", "-", "--max-new-tokens", NEW_TOKENS)
    row = json.dumps({"input_ids": PROMPTS[1]})
    (found,) = run_rows("generate", folder, *ask, "--ignore-eos", stdin=row)
    assert found["token_ids"] == answers[1] and found["speculation"]["method"] == method


def test_both_models_share_one_budget(made):
    folder, draft, _ = made("llama")
    budget = size_of(folder) * 7 // 4
    flags = ("--draft-model", draft, "--max-memory", f"cpu={budget}", "--context", 32)
    plan = run_json("plan", folder, *flags)
    drafter = plan["speculation"]["draft_plan"]
    assert drafter["offloaded_bytes"] == 0 < plan["offloaded_bytes"]
    assert plan["devices"][0]["total_bytes"] + drafter["devices"][0]["total_bytes"] <= budget


def test_a_default_context_makes_room_for_the_drafter(smollm2):
    pair = ("plan", smollm2, "--draft-model", smollm2, "--max-memory")
    resident, streamed = (run_json(*pair, f"cpu={size}MiB") for size in (600, 100))
    assert resident["offloaded_bytes"] == 0 and 256 <= resident["context"] < 4096
    assert any(f"to {streamed['context']} tokens" in note for note in streamed["notes"])
    substituted = run_json(*pair[:2], "--speculate", "substitute", "--max-memory", "cpu=300MiB")
    assert substituted["substitutes"] == "all"


@pytest.mark.parametrize(
    "flags", [("cpu=200MiB",), ("cpu=400MiB",), ("cpu=600MiB", "--context", 8192)]
)
def test_every_suggestion_counts_the_drafter(flags, smollm2):
    ask = ("plan", smollm2, "--draft-model", smollm2, "--no-offload", "--max-memory", *flags)
    suggestions = run_json(*ask, status=3)["suggestions"]
    assert len(suggestions) >= 2
    for suggestion in suggestions:
        assert run_json(*ask, *suggestion["flags"])["fits"]


def test_a_gpu_is_started_once_for_both_models(llama):
    ask = ("plan", llama, "--max-memory", "0=1GiB")
    alone, pair = (run_json(*ask, *flags) for flags in ((), ("--draft-model", llama)))
    assert 0 < pair["host_overhead_bytes"] - alone["host_overhead_bytes"] < 16 << 20


def test_bad_requests_are_refused_by_name(llama, tmp_path):
    byte_model(ours := tmp_path / "ours")
    other = shutil.copytree(ours, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    run("compress", llama, "--scheme", "W4A16", "--output", tmp_path / "small")
    for model, flags, cause in [
        (ours, ("--draft-model", other), "another tokenizer"),
        (llama, ("--draft-model", ours), "another tokenizer"),
        (llama, ("--draft-model", llama, "--speculate", "ngram"), "cannot go with --speculate"),
        (llama, ("--speculate", "mtp"), "multi-token prediction head"),
        (llama, ("--draft-tokens", 17), "--draft-tokens"),
        (llama, ("--speculate", "ngram", "--activations", "checkpoint"), "--activations"),
        (tmp_path / "small", ("--speculate", "substitute"), "quantized already"),
    ]:
        assert cause in run("plan", model, *flags, status=2).stderr
