"""Each family and wrapper against transformers in float32."""

import json
from pathlib import Path

import pytest
import torch
from families import GEMMA_EXPERTS, TOLERANCE, check_everywhere, make_family, make_wrapped, size_of
from huggingface_hub import hf_hub_download
from program import run, run_json, run_rows, write_rows
from tiny import (
    FLOAT,
    edit_json,
    edit_weights,
    largest_error,
    load,
    mean_kl,
    our_logits,
    random_model,
    some_tokens,
    their_greedy,
    their_logits,
)
from tokenizers import Tokenizer
from transformers import AutoConfig

TOKENS = some_tokens(40)
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "qwen3_moe": {},
    "qwen3_moe-fused-renormalized": {"fused": True, "norm_topk_prob": True, "attention_bias": True},
    "qwen3_moe-dense-layers-sliding": {
        "num_hidden_layers": 6,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [5],
        "use_sliding_window": True,
        "sliding_window": 8,
    },
    "qwen3_moe-ragged-sharded-bf16": {
        "moe_intermediate_size": 27,
        "dtype": torch.bfloat16,
        "shard_size": "50KB",
    },
    "mixtral": {},
    "mixtral-fused-sliding-all-chosen": {
        "fused": True,
        "sliding_window": 8,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {},
    "gpt_oss-narrow-bf16": {
        "intermediate_size": 41,
        "num_experts_per_tok": 1,
        "swiglu_alpha": 1.1,
        "attention_bias": False,
        "dtype": torch.bfloat16,
    },
    "gemma2": {"tie_word_embeddings": True},
    "gemma2-no-caps": {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3_text": {"tie_word_embeddings": True},
    "gemma3_text-scaled-capped": {
        "rope_parameters": {
            "full_attention": {**LINEAR, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 4.0,
    },
    "phi3": {},
    "phi3-partial-sliding": {"partial_rotary_factor": 0.75, "sliding_window": 8},
    "gpt2": {},
    "gpt2-by-depth-f16": {
        "n_inner": 100,
        "scale_attn_by_inverse_layer_idx": True,
        "dtype": torch.float16,
    },
    "gpt2-unscaled-untied": {"scale_attn_weights": False, "tie_word_embeddings": False},
    "gpt_neox": {},
    "gpt_neox-sequential-tied-f16": {
        "use_parallel_residual": False,
        "attention_bias": False,
        "hidden_act": "gelu_fast",
        "tie_word_embeddings": True,
        "rope_parameters": {**YARN, "partial_rotary_factor": 1.0},
        "dtype": torch.float16,
    },
    "qwen3_5_text": {"tie_word_embeddings": True},
    "qwen3_5_text-biased-scaled-bf16": {
        "attention_bias": True,
        "linear_conv_kernel_dim": 3,
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 9,
        "linear_value_head_dim": 7,
        "layer_types": ["full_attention", "linear_attention"] * 2,
        "rope_parameters": {**YARN, "partial_rotary_factor": 0.5},
        "dtype": torch.bfloat16,
    },
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "qwen3_next-dense-layers-unnormalized": {"mlp_only_layers": [0, 3], "norm_topk_prob": False},
    "gemma4_text": {"tie_word_embeddings": True},
    "gemma4_text-experts-doubled": {**GEMMA_EXPERTS, "use_double_wide_mlp": True},
    "gemma4_text-large": {
        **GEMMA_EXPERTS,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_bias": True,
        "final_logit_softcapping": 4.0,
    },
    "deepseek_v3": {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.8}},
    "deepseek_v3-lite-fused": {
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "rope_interleave": False,
        "attention_bias": True,
        "rms_norm_eps": 1e-2,
        "fused": True,
    },
}
PLAIN = [name for name in MODELS if "-" not in name]


def make(name, scratch):
    return make_family(scratch / "model", name.split("-")[0], **MODELS[name])


def check(folder, scratch, *flags, prefill=30):
    ours = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", prefill, *flags)
    assert largest_error(ours, their_logits(load(folder), TOKENS, prefill)) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_families_match_in_every_placement(name, tmp_path):
    check_everywhere(make(name, tmp_path), tmp_path)


@pytest.mark.parametrize("name", PLAIN)
def test_a_batch_gives_each_row_its_own_answer(name, tmp_path):
    folder = make(name, tmp_path)
    prompts = [some_tokens(count, seed=count) for count in (1, 50, 7, 20, 50)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": prompt} for prompt in prompts])
    found = run_rows(
        "generate", folder, "--input", rows, "--batch", 3, "--max-new-tokens", 6, *FLOAT
    )
    model = load(folder)
    assert [row["token_ids"] for row in found] == [their_greedy(model, p, 6) for p in prompts]


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2"])
@pytest.mark.parametrize("flags", [[], ["--kv-cache", 8]])
def test_sinks_and_caps_stay_close_with_a_small_cache(name, flags, tmp_path):
    # With every expert chosen, rounding cannot tip a token to another.
    folder = make_family(tmp_path / "model", name, num_experts_per_tok=6)
    ours = our_logits(folder, TOKENS, tmp_path, "--prefill", 30, *flags)
    assert 0 < mean_kl(their_logits(load(folder), TOKENS), ours) < 1e-2


@pytest.mark.parametrize("spelling", ["longrope", "su"])
def test_phi3_takes_long_factors_past_its_original_length(spelling, tmp_path):
    scaling = {
        "type": "longrope",
        "short_factor": [1 + i / 10 for i in range(4)],
        "long_factor": [2.0 + i for i in range(4)],
    }
    older = {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 32}
    folder = make_family(tmp_path / "model", "phi3", rope_scaling=dict(scaling), **older)
    check(folder, tmp_path, prefill=20)
    scaling["type"] = spelling
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_scaling=scaling, **older)
    check(folder, tmp_path, prefill=36)


OLDER_CONFIGS = {
    "gemma3_text": {
        "rope_theta": 900.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": LINEAR,
        "sliding_window_pattern": 2,
    },
    "gpt_oss": {"rope_theta": 900.0, "experts_per_token": 2},
    "gemma2": {"rope_theta": 900.0, "hidden_act": "gelu"},
    # transformers reads only the family's own two keys.
    "gpt_neox": {
        "rotary_emb_base": 900,
        "rotary_pct": 0.5,
        "rope_theta": 50.0,
        "partial_rotary_factor": 1.0,
        "rope_scaling": LINEAR,
    },
}


@pytest.mark.parametrize("name", OLDER_CONFIGS)
def test_older_spellings_of_a_config_match(name, tmp_path):
    folder = make(name, tmp_path)
    newer = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    edit_json(folder / "config.json", drop=newer, **OLDER_CONFIGS[name])
    check(folder, tmp_path)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_gpt_neox_takes_the_gelu_that_its_config_names(activation, tmp_path):
    # `fused` also stores the LM head as `lm_head`, and not as `embed_out`.
    folder = make_family(tmp_path / "model", "gpt_neox", hidden_act=activation, fused=True)
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT)
    # The two kinds of GELU differ by little more than the usual tolerance.
    assert largest_error(ours, their_logits(load(folder), TOKENS)) < TOLERANCE / 10


WRAPPED = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "internvl": "qwen3_moe",
    "llava": "llama",
    "llava_next": "mistral",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "vipllava": "phi3",
}


@pytest.mark.parametrize("wrapper", WRAPPED)
@pytest.mark.parametrize("fused", [False, True], ids=["as published", "as in memory"])
def test_the_text_model_of_a_wrapper_matches(wrapper, fused, tmp_path):
    check(make_wrapped(tmp_path / "model", wrapper, WRAPPED[wrapper], fused), tmp_path)


def test_a_wrapper_matches_in_every_placement_and_its_head_has_no_cap(tmp_path):
    capped = {"final_logit_softcapping": 2.0}
    check_everywhere(
        make_wrapped(tmp_path / "model", "gemma3", "gemma3_text", text=capped), tmp_path
    )


@pytest.mark.parametrize("family", [*PLAIN, "llama", "mistral", "qwen2", "qwen3"])
def test_what_a_config_omits_has_the_default_of_transformers(family, tmp_path):
    hidden = {"gpt2": 48, "gpt_neox": 512}.get(family, 64)  # A multiple of its number of heads.
    sizes = {"vocab_size": 256, "hidden_size": hidden, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": 8, "moe_intermediate_size": 8, "num_local_experts": 12}
    sizes |= {"pad_token_id": None, "model_type": family}
    if family.startswith(("qwen3_5", "qwen3_next")):
        sizes |= {"num_hidden_layers": 4, "num_experts": sizes.pop("num_local_experts")}
    if family == "gemma4_text":
        sizes |= {"num_hidden_layers": 7, "vocab_size_per_layer_input": 256}
    if family == "deepseek_v3":
        sizes |= {"first_k_dense_replace": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        sizes |= {"num_local_experts": 32}
    random_model(AutoConfig.for_model(**sizes)).save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(sizes))
    check(tmp_path / "model", tmp_path)


def test_a_nested_config_may_omit_its_family_and_its_heads(tmp_path):
    text = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    folder = make_wrapped(tmp_path / "model", "gemma3", "gemma3_text", text=text)
    kept = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window")
    full = json.loads((folder / "config.json").read_text())["text_config"]
    short = {key: full[key] for key in kept} | {"rope_scaling": LINEAR}
    edit_json(folder / "config.json", drop=["tie_word_embeddings"], text_config=short)
    check(folder, tmp_path)


def test_a_wrapper_may_hold_a_text_model_without_a_head(tmp_path):
    folder = make_wrapped(tmp_path / "model", "gemma3", "gemma3_text")
    edit_weights(folder, lambda t: t.update({k.replace(".model.", "."): t.pop(k) for k in list(t)}))
    check(folder, tmp_path)


def test_towers_take_no_memory(tmp_path):
    wrapped = make_wrapped(tmp_path / "wrapped", "llava_next", "llama")
    plans = [run_json("plan", f) for f in (wrapped, make_family(tmp_path / "text", "llama"))]
    assert plans[0]["devices"][0]["weights_bytes"] == plans[1]["devices"][0]["weights_bytes"]


@pytest.mark.parametrize("name", [*PLAIN, "qwen3_moe-fused-renormalized", "gemma3", "llava_next"])
@pytest.mark.parametrize("share", [2, 6])
def test_an_exported_map_loads_in_transformers(name, share, tmp_path):
    if name in WRAPPED:
        folder = make_wrapped(tmp_path / "model", name, WRAPPED[name])
    else:
        folder = make(name, tmp_path)
    path, flags = tmp_path / "map.json", ["--max-memory", f"cpu={size_of(folder) // share}"]
    run("plan", folder, *flags, "--context", 16, "--export-device-map", path)
    device_map = json.loads(path.read_text())
    assert "disk" in device_map.values()
    model = load(folder, device_map=device_map, offload_folder=tmp_path / "offload")
    names = dict(model.named_modules()) | dict(model.named_parameters())
    assert device_map.keys() <= names.keys()
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT, "--device-map", path)
    assert largest_error(ours, their_logits(model, TOKENS)) < TOLERANCE


@pytest.mark.parametrize(
    ("repository", "more_files", "tolerance"),
    [
        # Its file has no `transformer.` prefix, and holds each block's mask.
        ("openai-community/gpt2", ["generation_config.json"], 5e-3),
        # It has the older RoPE keys, and holds each block's mask and RoPE frequencies.
        # Its logits exceed 1000, and transformers in float32 is 1e-2 from itself in float64.
        ("EleutherAI/pythia-70m", [], 3e-2),
    ],
    ids=["gpt2", "gpt_neox"],
)
def test_a_real_model_matches(repository, more_files, tolerance, tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors", *more_files):
        folder = Path(hf_hub_download(repository, name)).parent
    text = "The sky is blue because air scatters short waves of light more than long ones. At dusk,"
    model = load(folder)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected, size = their_logits(model, tokens), size_of(folder)
    for flags in ([], ["--max-memory", f"cpu:0={size * 3 // 8},cpu:1={size * 2 // 7}"]):
        ours = our_logits(folder, tokens, tmp_path, *FLOAT, "--prefill", len(tokens) - 4, *flags)
        assert largest_error(ours, expected) < tolerance
    # With a bf16 KV cache, Pythia's divergence would be 0.1.
    assert mean_kl(expected, our_logits(folder, tokens, tmp_path)) < 1e-3
    # With int8 inputs, GPT-2's LM head would give 0.02, and Pythia's blocks 0.008.
    small = ("--quantize", "W4A16", "--quantize-head", "W4A16")
    exact = our_logits(folder, tokens, tmp_path, *small, *FLOAT)
    assert mean_kl(exact, our_logits(folder, tokens, tmp_path, *small)) < 0.005
    found = run_json("generate", folder, "--raw", "--prompt", text, "--max-new-tokens", 8, *FLOAT)
    assert found["token_ids"] == their_greedy(model, tokens, 8)


def test_phi3_computes_its_cache_anew_when_an_answer_grows_long(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = make_family(
        tmp_path / "model", "phi3", rope_scaling=scaling, original_max_position_embeddings=32
    )
    prompt = some_tokens(28)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": prompt}])
    (row,) = run_rows("generate", folder, "--input", rows, "--max-new-tokens", 16, *FLOAT)
    assert row["token_ids"] == their_greedy(load(folder), prompt, 16)
