"""Logits and greedy tokens against transformers in float32."""

import json
import shutil

import pytest
import torch
from families import TOLERANCE, check_everywhere
from program import run, run_json
from tiny import (
    FLOAT,
    edit_json,
    edit_weights,
    largest_error,
    load,
    make_model,
    mean_kl,
    our_logits,
    some_tokens,
    their_logits,
)

SLIDING = {"use_sliding_window": True, "sliding_window": 8}
FAMILIES = {
    "llama": {},
    "llama-tied-biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-ragged-f16": {
        "hidden_size": 60,
        "num_attention_heads": 6,
        "intermediate_size": 101,
        "vocab_size": 259,
        "dtype": torch.float16,
    },
    "llama-sharded-bf16": {"dtype": torch.bfloat16, "shard_size": "100KB", "head_dim": 24},
    "mistral": {"sliding_window": 8},
    "mistral-no-window": {"sliding_window": None, "num_key_value_heads": 4},
    "qwen2": {"sliding_window": 8, "num_key_value_heads": 1},
    "qwen2-sliding": {**SLIDING, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "attention_bias": True},
    "qwen3-layer-types": {
        **SLIDING,
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
}


@pytest.mark.parametrize("name", FAMILIES)
def test_families_match_in_every_placement(name, tmp_path):
    check_everywhere(make_model(tmp_path / "model", name.split("-")[0], **FAMILIES[name]), tmp_path)


SHORT = {"original_max_position_embeddings": 32}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": {"factor": 4.0, **SHORT},
    "yarn-tuned": {
        "factor": 4.0,
        "beta_fast": 4.0,
        "beta_slow": 0.5,
        "truncate": False,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
        **SHORT,
    },
    "yarn-attention": {"factor": 4.0, "attention_factor": 1.3, **SHORT},
    "longrope": {
        "factor": 4.0,
        "short_factor": [1 + i / 10 for i in range(8)],
        "long_factor": [2.0 + i for i in range(8)],
        **SHORT,
    },
}


@pytest.mark.parametrize("name", SCALINGS)
def test_rope_scalings_match_in_both_spellings(name, tmp_path):
    kind, scaling = name.split("-")[0], SCALINGS[name]
    folder = make_model(
        tmp_path / "model",
        max_position_embeddings=32 if kind == "dynamic" else 128,
        rope_parameters={"rope_type": kind, "rope_theta": 500.0, **scaling},
    )
    tokens = some_tokens(60)
    # Some scalings change past 32 tokens: in the middle of decoding, or for a whole chunked prompt.
    for prefill in (20, 50):
        ours = our_logits(
            folder, tokens, tmp_path, *FLOAT, "--prefill", prefill, "--max-memory", "cpu=850000"
        )
        assert largest_error(ours, their_logits(load(folder), tokens, prefill)) < TOLERANCE

    older = None if kind == "default" else {"type": kind, **scaling}
    edit_json(
        folder / "config.json",
        drop=["rope_parameters", "dtype"],
        rope_theta=500,
        rope_scaling=older,
        torch_dtype="float32",
    )
    assert torch.equal(
        our_logits(folder, tokens, tmp_path, *FLOAT, "--prefill", 50, "--max-memory", "cpu=850000"),
        ours,
    )


def test_mistral_with_layer_types_alternates(tmp_path):
    folder = make_model(tmp_path / "model", "mistral", sliding_window=8, head_dim=16)
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"] * 2)
    tokens = some_tokens(30)
    assert (
        largest_error(
            our_logits(folder, tokens, tmp_path, *FLOAT), their_logits(load(folder), tokens)
        )
        < TOLERANCE
    )


def test_a_long_context_matches(tmp_path):
    folder = make_model(
        tmp_path / "model", num_hidden_layers=2, num_key_value_heads=1, max_position_embeddings=4096
    )
    tokens = some_tokens(3000)
    ours = our_logits(folder, tokens, tmp_path, *FLOAT, "--prefill", 2990)
    assert largest_error(ours, their_logits(load(folder), tokens)) < TOLERANCE


@pytest.mark.parametrize(("flags", "bound"), [([], 1e-3), (["--kv-cache", 8], 1e-2)])
def test_small_caches_stay_close_even_with_huge_values(flags, bound, llama, own_llama, tmp_path):
    def rescale(tensors):
        for name, tensor in tensors.items():
            tensor *= 1e7 if "v_proj" in name else 1e-7 if "o_proj" in name else 1

    edit_weights(own_llama, rescale)
    tokens = some_tokens(60)
    expected = their_logits(load(llama), tokens)
    for folder in (llama, own_llama):
        assert (
            0
            < mean_kl(expected, our_logits(folder, tokens, tmp_path, "--prefill", 40, *flags))
            < bound
        )


def test_a_tied_config_with_a_different_head_uses_both(llama, own_llama, tmp_path):
    edit_json(own_llama / "config.json", tie_word_embeddings=True)
    tokens = some_tokens(10)
    assert (
        largest_error(
            our_logits(own_llama, tokens, tmp_path, *FLOAT), their_logits(load(llama), tokens)
        )
        < TOLERANCE
    )
    done = run("plan", own_llama, "--json")
    assert "they differ: both are used" in done.stderr
    assert json.loads(done.stdout)["devices"][0]["weights_bytes"] == 723_200


def test_a_tied_weight_stored_twice_or_as_the_head_counts_once(own_llama):
    edit_json(own_llama / "config.json", tie_word_embeddings=True)
    table = "model.embed_tokens.weight"
    for change in (lambda t: t["lm_head.weight"].copy_(t[table]), lambda t: t.pop(table)):
        edit_weights(own_llama, change)
        assert run_json("plan", own_llama)["devices"][0]["weights_bytes"] == 723_200 - 65_536


@pytest.fixture(scope="module")
def real(smollm2):
    from tokenizers import Tokenizer

    text = "The sky is blue because air scatters short waves of light more than long ones. " * 3
    tokens = (
        Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
        .encode(text + "At dusk, 7 × 6 = 42.")
        .ids
    )
    return tokens, their_logits(load(smollm2), tokens)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--devices", "cpu:0,cpu:1", "--device-map", "balanced"],
        ["--max-memory", "cpu:0=64MiB,cpu:1=64MiB"],
        ["--max-memory", "cpu=8MiB"],
    ],
    ids=["one device", "two", "two and disk", "all on disk"],
)
def test_smollm2_matches(flags, smollm2, real, tmp_path):
    tokens, expected = real
    ours = our_logits(smollm2, tokens, tmp_path, *FLOAT, "--prefill", len(tokens) - 8, *flags)
    assert largest_error(ours, expected) < TOLERANCE


@pytest.mark.parametrize(("flags", "bound"), [([], 1e-3), (["--kv-cache", 8], 1e-2)])
def test_smollm2_stays_close_with_a_small_cache(flags, bound, smollm2, real, tmp_path):
    tokens, expected = real
    assert mean_kl(expected, our_logits(smollm2, tokens, tmp_path, *flags)) < bound


def test_one_file_saved_over_shards_wins_over_their_index(tmp_path):
    folder = make_model(tmp_path / "model", shard_size="300KB", seed=1)
    shutil.copy(make_model(tmp_path / "newer") / "model.safetensors", folder)
    expected = their_logits(load(folder), [1, 2, 3])
    assert largest_error(our_logits(folder, [1, 2, 3], tmp_path, *FLOAT), expected) < TOLERANCE
    assert "not the index" in run("plan", folder).stderr
