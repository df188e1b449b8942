"""The KV pool that a server's sequences share, and the prefixes that it keeps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from families import make_family
from program import run, run_json
from serving import COMPLETIONS, serve
from tiny import FLOAT, load, some_tokens, their_greedy


def cached_of(served, model, prompt):
    body = {"prompt": prompt, "max_tokens": 4, "return_token_ids": True}
    answer = served.ask(COMPLETIONS, body)
    assert answer["choices"][0]["token_ids"] == their_greedy(model, prompt, 4)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_pool_takes_what_the_budget_leaves(smollm2):
    flags = ("--batch", 8, "--context", 8192)
    plan = run_json("plan", smollm2, *flags, "--max-memory", "cpu=1GiB", "--no-offload")
    assert 8192 < plan["kv_tokens"] < 8 * 8192
    assert plan["devices"][0]["total_bytes"] > 0.98 * 2**30
    assert run_json("plan", smollm2, *flags, "--max-memory", "cpu=4GiB")["kv_tokens"] == 8 * 8192
    assert run_json("plan", smollm2, *flags, "--kv-tokens", 9600)["kv_tokens"] == 9600
    too_large = (*flags, "--max-memory", "cpu=1GiB", "--kv-tokens", 8 * 8192)
    assert "--kv-tokens 8192" in run("plan", smollm2, *too_large, status=3).stderr


def test_preempted_requests_only_wait_longer_and_one_too_large_is_refused(llama):
    model, prompts = load(llama), [some_tokens(10 + 3 * seed, seed) for seed in range(6)]
    with serve(llama, *FLOAT, "--context", 256, "--kv-tokens", 112) as served:
        with ThreadPoolExecutor(len(prompts)) as clients:
            answers = clients.map(lambda ids: served.tokens(ids, 60, ignore_eos=True), prompts)
            assert "112" in served.refusal(COMPLETIONS, {"prompt": some_tokens(120)})
        assert list(answers) == [their_greedy(model, prompt, 60) for prompt in prompts]


def test_more_conversations_stay_cached_than_there_are_slots(llama):
    model, prompts = load(llama), [some_tokens(36, seed) for seed in range(4)]
    with serve(llama, *FLOAT, "--context", 256, "--batch", 1) as served:
        assert [cached_of(served, model, prompt) for prompt in prompts] == [0] * 4
        assert [cached_of(served, model, [*prompt, 1]) for prompt in prompts] == [32] * 4


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
@pytest.mark.parametrize("placement", [(), ("--pp", 2)], ids=["alone", "stages"])
def test_a_turn_that_rewrites_the_last_answer_starts_from_a_snapshot(family, placement, tmp_path):
    folder = make_family(tmp_path / "model", family)
    model, prompt = load(folder), some_tokens(70)
    with serve(folder, *FLOAT, "--context", 256, "--batch", 1, *placement) as served:
        for turn in range(2):
            served.tokens(prompt, 50, ignore_eos=True)
            stable, prompt = len(prompt) - 8, [*prompt[:-3], *some_tokens(30, 1 + turn)]
            assert cached_of(served, model, prompt) == stable
