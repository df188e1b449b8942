"""Qwen3.5, Gemma 4 and DeepSeek V3 in the forms in which they are published and compressed."""

import json
import shutil

import pytest
import torch
from calibration import HELD_OUT, calibrate
from families import GEMMA_EXPERTS, TOLERANCE, make_family, make_wrapped
from program import run, run_json, write_rows
from quantized import TOKENS, by_llm_compressor, fp8_blocks, gptq, rewrite, upstream_logits
from safetensors.torch import load_file
from tiny import (
    FLOAT,
    edit_json,
    edit_weights,
    largest_error,
    load,
    mean_kl,
    our_logits,
    their_logits,
)
from training import random_adapter, refusal, with_adapter

W4 = ("--scheme", "W4A16", "--group-size", 16)
LINEARS = r".*layers.*_proj(_\w+)?\.weight"


def check(folder, expected, scratch, *flags):
    ours = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", 30, *flags)
    assert largest_error(ours, expected) < TOLERANCE, flags


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text", "qwen3_next"])
def test_ragged_blocks_of_fp8_match(family, tmp_path):
    base = make_family(tmp_path / "base", family)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    folder, model = rewrite(base, tmp_path / "model", fp8_blocks([32, 32]), config, LINEARS)
    expected = their_logits(model, TOKENS)
    for flags in ([], ["--tp", 3], ["--max-memory", "cpu=170000"]):
        check(folder, expected, tmp_path, *flags)


def test_the_latent_is_rounded_as_the_input_of_its_expansion(tmp_path):
    base = make_family(tmp_path / "base", "deepseek_v3", first_k_dense_replace=4, kv_lora_rank=128)
    targets = ["re:.*kv_b_proj"]
    folder = by_llm_compressor(base, tmp_path / "model", scheme="FP8_BLOCK", targets=targets)
    exact, rounded = upstream_logits(folder), upstream_logits(folder, rounded=True)
    for flags in ([], ["--tp", 2]):
        ours = our_logits(folder, TOKENS, tmp_path, "--activations", "checkpoint", *flags)
        assert mean_kl(rounded, ours) < mean_kl(rounded, exact) / 4


def test_latent_attention_takes_reordered_columns(tmp_path):
    base = make_family(tmp_path / "base", "deepseek_v3")
    folder, model = rewrite(base, tmp_path / "model", *gptq(group_size=16, desc_act=True), LINEARS)
    for flags in ([], ["--tp", 2]):
        check(folder, their_logits(model, TOKENS), tmp_path, *flags)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    folder = make_family(tmp_path / "model", "deepseek_v3", n_group=1, topk_group=1)
    expected = their_logits(load(folder), TOKENS)
    edit_json(folder / "config.json", model_type="kimi_k2", num_nextn_predict_layers=0)
    check(folder, expected, tmp_path)


def test_gemma4_reads_its_first_spelling_and_skips_the_keys_that_it_shares(tmp_path):
    older = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 16}
    folder = make_family(tmp_path / "model", "gemma4_text", **older)
    edit_json(folder / "config.json", drop=["per_layer_config"], **older)
    unused = "model.layers.2.self_attn.k_proj.weight"
    edit_weights(folder, lambda tensors: tensors.update({unused: torch.ones(16, 64)}))
    check(folder, their_logits(load(folder), TOKENS), tmp_path)


def test_gptq_may_name_the_modules_that_it_left(tmp_path):
    base = make_family(tmp_path / "base", "qwen3_5_text")
    encode, config = gptq()
    config["dynamic"] = {"lm_head": {}, "-:.*attn.*": {}}
    folder, twin = rewrite(base, tmp_path / "model", encode, config, r".*mlp.*_proj\.weight")
    check(folder, their_logits(twin, TOKENS), tmp_path)


def test_the_head_of_gemma4s_wrapper_keeps_its_cap(tmp_path):
    text = {"final_logit_softcapping": 2.0, "tie_word_embeddings": True}
    folder = make_wrapped(tmp_path / "model", "gemma4", "gemma4_text", text=text)
    check(folder, their_logits(load(folder), TOKENS), tmp_path)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
def test_towers_and_mtp_layers_are_skipped_and_copied(family, method, tmp_path):
    folder, output = tmp_path / "model", tmp_path / "out"
    if family == "qwen3_5":
        make_wrapped(folder, family, "qwen3_5_text")
        module = "mtp"
        extra = {"mtp.fc.weight": (64, 128), "mtp.layers.0.mlp.up_proj.weight": (128, 64)}
    else:
        make_family(folder, family, num_nextn_predict_layers=1)
        module = "model.layers.4"
        extra = {f"{module}.eh_proj.weight": (64, 128), f"{module}.mlp.up_proj.weight": (128, 64)}
    expected = their_logits(load(folder), TOKENS)
    edit_weights(folder, lambda t: t.update({name: torch.randn(extra[name]) for name in extra}))
    check(folder, expected, tmp_path)
    plan = run_json("plan", folder, "--export-device-map", tmp_path / "map.json")
    assert any(module in note for note in plan["notes"])
    assert module not in json.loads((tmp_path / "map.json").read_text())

    if method == "gptq":
        calibrate(folder, output, *W4)
    else:
        run("compress", folder, "--output", output, *W4)
    before, after = (load_file(each / "model.safetensors") for each in (folder, output))
    idle = [name for name in before if name in extra or "visual" in name]
    assert all(torch.equal(before[name], after[name]) for name in idle)
    check(output, upstream_logits(output), tmp_path)


def test_compress_unstacks_experts(tmp_path):
    for fused in (True, False):
        folder = make_wrapped(tmp_path / f"{fused}", "qwen3_5_moe", "qwen3_5_moe_text", fused)
        run("compress", folder, "--output", tmp_path / f"out{fused}", *W4)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "True/model.safetensors"))
    check(tmp_path / "outTrue", upstream_logits(tmp_path / "outTrue"), tmp_path)
    check(tmp_path / "outTrue", upstream_logits(tmp_path / "outFalse"), tmp_path)


def test_gemma4s_experts_are_calibrated_and_pruning_keeps_them_stacked(tmp_path):
    # With every expert chosen, rounding cannot tip a token to another.
    folder = make_family(tmp_path / "model", "gemma4_text", **GEMMA_EXPERTS | {"top_k_experts": 6})
    report = calibrate(folder, tmp_path / "gptq", *W4, "--force")
    assert any("experts.0.up_proj" in module["name"] for module in report["modules"])
    assert any("Gemma 4's experts" in warning for warning in report["warnings"])
    run("compress", folder, "--output", tmp_path / "rtn", *W4, "--force")
    right = their_logits(load(folder), HELD_OUT)
    found = [our_logits(tmp_path / name, HELD_OUT, tmp_path, *FLOAT) for name in ("gptq", "rtn")]
    assert mean_kl(right, found[0]) < 0.8 * mean_kl(right, found[1])
    on_load = our_logits(folder, HELD_OUT, tmp_path, *FLOAT, "--quantize", *W4[1:])
    assert mean_kl(found[1], on_load) < 0.3 * mean_kl(right, on_load)

    calibrate(folder, tmp_path / "pruned", "--sparsity", 0.5)
    check(tmp_path / "pruned", their_logits(load(tmp_path / "pruned"), TOKENS), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "deepseek_v3"])
def test_an_adapter_runs_on_ranks_and_merges(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    adapter = random_adapter(folder, tmp_path / "adapter")
    expected = their_logits(with_adapter(load(folder), adapter), TOKENS)
    for flags in ([], ["--tp", 3], ["--max-memory", "cpu=200000"]):
        check(folder, expected, tmp_path, "--adapter", adapter, *flags)
    run("merge", folder, "--adapter", adapter, "--output", tmp_path / "merged")
    assert largest_error(their_logits(load(tmp_path / "merged"), TOKENS), expected) < TOLERANCE


def test_training_through_a_delta_net_is_refused(tmp_path):
    folder = make_family(tmp_path / "model", "qwen3_5_text")
    assert "delta-net" in refusal(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["image", "image_url", "audio", "input_audio", "video"])
def test_a_part_that_is_no_text_is_refused(kind, smollm2, tmp_path):
    folder = make_wrapped(tmp_path / "model", "qwen3_5", "qwen3_5_text")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, folder)
    content = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: "x"}]
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"messages": [{"role": "user", "content": content}]}]
    )
    assert f"type '{kind}'" in run("generate", folder, "--input", rows, status=2).stderr
