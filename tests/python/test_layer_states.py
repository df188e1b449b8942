"""Fixed states, shared caches and latent caches: their sizes, their homes and their reuse."""

import json

import pytest
from families import GEMMA_EXPERTS, TOLERANCE, make_family, size_of
from launchers import speeds
from program import SHIM, run, run_json
from serving import COMPLETIONS, serve
from tiny import (
    FLOAT,
    largest_error,
    load,
    mean_kl,
    our_logits,
    some_tokens,
    their_greedy,
    their_logits,
)

TOKENS = some_tokens(70)
MODELS = {
    "qwen3_5_text": {},
    "qwen3_next": {},
    "gemma4_text": {},
    "gemma4_text-experts": GEMMA_EXPERTS,
    "deepseek_v3": {},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a model's folder and transformers' logits, each made once."""
    known = {}

    def get(name):
        if name not in known:
            folder = make_family(tmp_path_factory.mktemp(name), name.split("-")[0], **MODELS[name])
            known[name] = folder, their_logits(load(folder), TOKENS)
        return known[name]

    return get


def error_of(made, name, scratch, *flags, **options):
    folder, expected = made(name)
    ours = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", 66, *flags, **options)
    return largest_error(ours, expected)


def caches(folder, context, *flags):
    plan = run_json("plan", folder, "--context", context, *FLOAT, *flags)
    return [device["kv_cache_bytes"] for device in plan["devices"]]


def test_only_the_full_attention_of_a_hybrid_grows_with_the_context(made):
    folder, _ = made("qwen3_5_text")
    each_token = 2 * 2 * 32 * 4  # Keys and values of one layer's two heads.
    fixed = 3 * (4 * 16 * 24 + 3 * (2 * 2 * 16 + 4 * 24)) * 4
    for context, batch in ((64, 1), (512, 1), (512, 3)):
        assert caches(folder, context, "--batch", batch) == [batch * (fixed + context * each_token)]


@pytest.mark.parametrize(("flag", "each"), [("f32", 40 * 4), ("16", 40 * 2), ("8", 40 + 4)])
def test_a_latent_cache_holds_one_short_vector_for_each_token(flag, each, made, tmp_path):
    folder, expected = made("deepseek_v3")
    assert caches(folder, 256, "--kv-cache", flag) == [4 * 256 * each]
    assert caches(folder, 256, "--kv-cache", flag, "--tp", 2) == [4 * 256 * each] * 2
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT, "--prefill", 60, "--kv-cache", flag)
    assert mean_kl(expected, ours) < 1e-2


def test_layers_that_share_a_cache_work_on_any_split(made, tmp_path):
    folder, _ = made("gemma4_text")
    sliding, full = (2 * 2 * head * 64 * 4 for head in (8, 16))
    path = tmp_path / "map.json"
    for others, expected in [
        ([], [sliding + full]),
        ([3, 4], [sliding + full, full]),
        ([1, 3, 4], [sliding, full]),
        ([0, 3], [sliding + full] * 2),
    ]:
        path.write_text(json.dumps({"": "cpu:0"} | {f"model.layers.{i}": "cpu:1" for i in others}))
        flags = ("--devices", "cpu:0,cpu:1", "--device-map", path)
        assert [size for size in caches(folder, 64, *flags) if size] == expected
        assert error_of(made, "gemma4_text", tmp_path, *flags) < TOLERANCE
    for stages in (2, 5):
        assert error_of(made, "gemma4_text", tmp_path, "--pp", stages) < TOLERANCE


def test_a_shared_window_outlasts_a_prompt_of_several_chunks(tmp_path):
    folder = make_family(tmp_path / "model", "gemma4_text", max_position_embeddings=2048)
    tokens = some_tokens(1500)
    ours = our_logits(folder, tokens, tmp_path, *FLOAT, "--prefill", 1490)
    assert largest_error(ours, their_logits(load(folder), tokens)) < TOLERANCE
    assert caches(folder, 1600) < [2 * 2 * (8 + 16) * 1600 * 4]


def test_the_per_layer_embedding_is_the_first_to_leave(tmp_path):
    shape = {"vocab_size_per_layer_input": 16384, "tie_word_embeddings": True}
    folder = make_family(tmp_path / "model", "gemma4_text", **shape)
    flags = ("--max-memory", f"cpu={size_of(folder) // 2}", "--context", len(TOKENS))
    stores = run_json("plan", folder, *flags)["device_map"]
    assert [key for key in stores if stores[key] == "disk"] == ["model.embed_tokens_per_layer"]
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT, "--prefill", 66, *flags)
    assert largest_error(ours, their_logits(load(folder), TOKENS)) < TOLERANCE

    budgets = ("--max-memory", f"0={size_of(folder) // 2},cpu=1GiB")
    stores = run_json("plan", folder, *flags, *budgets)["device_map"]
    assert [key for key in stores if stores[key] != "cuda:0"] == ["model.embed_tokens_per_layer"]


def test_that_embedding_goes_to_disk_before_a_block_goes_to_the_host(tmp_path):
    shape = {"vocab_size_per_layer_input": 2**16, "hidden_size": 1024, "intermediate_size": 2048}
    folder = make_family(tmp_path / "model", "gemma4_text", **shape)
    size = size_of(folder)
    flags = ("--max-memory", f"0={size * 19 // 20},cpu={size // 8}", "--context", 64)
    stores = run_json("plan", folder, *flags)["device_map"]
    assert stores["model.embed_tokens_per_layer"] == "disk"
    assert {stores[key] for key in stores if "embed_tokens" not in key} == {"cuda:0"}


def test_training_needs_no_room_for_an_embedding_on_disk(tmp_path):
    folder = make_family(tmp_path / "model", "gemma4_text", vocab_size_per_layer_input=2**17)
    flags = ("--for", "finetune", "--lora-rank", 2, "--max-seq-length", 32)
    plan = run_json("plan", folder, *flags, "--max-memory", f"cpu={size_of(folder) // 2}")
    assert plan["device_map"]["model.embed_tokens_per_layer"] == "disk"


@pytest.mark.parametrize("name", MODELS)
def test_gpus_match_also_with_states_offloaded_to_the_host(name, made, tmp_path):
    both = ("--devices", "0,1", "--device-map", "balanced")
    assert error_of(made, name, tmp_path, *both, env=SHIM) < TOLERANCE

    flags = ("--max-memory", "0=450000,cpu=8MiB", *speeds(tmp_path, 5e7), "--context", len(TOKENS))
    plan = run("plan", made(name)[0], *flags, *FLOAT, "--json", env=SHIM).stdout
    routes = {(entry["prefill"], entry["decode"]) for entry in json.loads(plan)["placements"]}
    assert ("cuda:0", "cpu") in routes
    (tmp_path / "plan.json").write_text(plan)
    ask = ("--prefill", 66, "--plan", tmp_path / "plan.json")
    ours = our_logits(made(name)[0], TOKENS, tmp_path, *ask, env=SHIM)
    assert largest_error(ours, made(name)[1]) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "deepseek_v3"])
def test_a_server_reuses_as_much_as_the_state_allows(name, made):
    folder, _ = made(name)
    model = load(folder)
    with serve(folder, *FLOAT, "--context", 128, "--batch", 2) as served:

        def cached_of(prompt):
            body = {"prompt": prompt, "max_tokens": 4, "return_token_ids": True}
            answer = served.ask(COMPLETIONS, body)
            assert answer["choices"][0]["token_ids"] == their_greedy(model, prompt, 4)
            return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        first = TOKENS[:40]
        assert cached_of(first) == 0
        assert cached_of([*first, *their_greedy(model, first, 4), 7, 8]) == 43
        assert cached_of([*first[:36], 9, 9]) == (32 if name == "qwen3_5_text" else 36)
