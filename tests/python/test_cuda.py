"""The program on the shim's two GPUs, which run the CUDA plug-in's own sources on the host."""

import json
import os
import subprocess
import sys

import pytest
import torch
from launchers import speeds
from program import BIN, ROOT, SHIM, run, run_json, run_rows, write_rows
from quantized import SMALL, TOKENS, by_llm_compressor, gptq, rewrite, upstream_logits
from tiny import (
    FLOAT,
    edit_weights,
    largest_error,
    load,
    make_model,
    mean_kl,
    our_logits,
    some_tokens,
    their_greedy,
    their_logits,
)

MODELS = {
    "llama": {"dtype": torch.bfloat16, "tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"dtype": torch.float16, "sliding_window": 8, "intermediate_size": 101},
    "qwen3": {"head_dim": 24},
    "gemma2": {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {"partial_rotary_factor": 0.5, "pad_token_id": 0},
    "gpt2": {},
    "gpt_neox": {},
    # Each token takes all four experts: rounded inputs would turn near ties into other choices.
    "gpt_oss": {"head_dim": 16, "sliding_window": 8, "num_local_experts": 4},
}
MIB = 1 << 20


def homes_in(plan, module):
    entries = [entry for entry in plan["placements"] if module in entry["module"]]
    return {"{stored} {prefill} {decode}".format(**entry) for entry in entries}


@pytest.mark.parametrize("family", MODELS)
def test_logits_match_transformers(family, tmp_path):
    folder = make_model(tmp_path / "model", family, num_hidden_layers=2, **MODELS[family])
    tokens = some_tokens(70)
    expected = their_logits(load(folder), tokens)

    def found(*flags):
        return our_logits(folder, tokens, tmp_path, "--prefill", 67, *flags, env=SHIM)

    both = ["--devices", "0,1", "--device-map", "balanced"]
    assert largest_error(found(*both, *FLOAT), expected) < 1e-3
    assert mean_kl(expected, found("--devices", "cuda:1")) < 1e-3


def test_experts_that_the_gpu_cannot_hold_match_transformers(tmp_path):
    shape = {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    folder = make_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, head_dim=16, **shape)
    tokens = some_tokens(24)
    expected = their_logits(load(folder), tokens)
    homes = set()
    for link, host in ((1e4, "4MiB"), (1e12, "4MiB"), (1e12, "0")):
        flags = ["--max-memory", f"0=700000,cpu={host}", *speeds(tmp_path, link), *FLOAT]
        plan = run_json("plan", folder, *flags, "--context", len(tokens), env=SHIM)
        assert plan["device_map"]["model.layers.1.self_attn"] == "cuda:0"
        homes |= homes_in(plan, "layers.1.mlp.experts")
        found = our_logits(folder, tokens, tmp_path, "--prefill", 21, *flags, env=SHIM)
        assert largest_error(found, expected) < 1e-3
    assert homes == {"cpu cpu cpu", "cpu cuda:0 cuda:0", "disk cuda:0 cuda:0"}


def test_quantized_checkpoints_match_upstream(tmp_path):
    base = make_model(tmp_path / "base", **SMALL)

    def found(folder, activations):
        flags = ["--devices", "0", "--prefill", 38, "--activations", activations]
        return our_logits(folder, TOKENS, tmp_path, *flags, env=SHIM)

    folder, model = rewrite(base, tmp_path / "gptq", *gptq(desc_act=True))
    assert largest_error(found(folder, "float"), their_logits(model, TOKENS)) < 1e-3
    folder = by_llm_compressor(base, tmp_path / "fp8", scheme="FP8_DYNAMIC")
    exact, rounded = upstream_logits(folder), upstream_logits(folder, rounded=True)
    assert largest_error(found(folder, "float"), exact) < 1e-3
    assert mean_kl(exact, found(folder, "auto")) < 1e-3
    assert mean_kl(rounded, found(folder, "checkpoint")) < mean_kl(rounded, exact) / 4


@pytest.mark.parametrize(
    ("link", "home"), [(1e4, "cpu cpu cpu"), (5e7, "cpu cuda:0 cpu"), (1e12, "cpu cuda:0 cuda:0")]
)
def test_what_the_gpu_cannot_hold_runs_where_it_is_faster(llama, tmp_path, link, home):
    flags = ["--max-memory", "0=390000,cpu=4MiB", *speeds(tmp_path, link)]
    plan = run("plan", llama, *flags, "--context", 48, *FLOAT, "--json", env=SHIM).stdout
    assert homes_in(json.loads(plan), "layers") - {"cuda:0 cuda:0 cuda:0"} == {home}

    (tmp_path / "plan.json").write_text(plan)
    prompt = some_tokens(40)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": prompt}])
    ask = ["--input", rows, "--max-new-tokens", 4, "--plan", tmp_path / "plan.json"]
    [answer] = run_rows("generate", llama, *ask, env=SHIM)
    assert answer["token_ids"] == their_greedy(load(llama), prompt, 4)


@pytest.mark.parametrize(
    ("visible", "sizes"),
    [(None, [1024, 1536]), ("1", [1536]), ("GPU-bbbb,0", [1536, 1024]), ("", []), ("-1", [])],
)
def test_the_default_devices_are_the_visible_gpus_then_the_cpu(llama, visible, sizes):
    done = run("plan", llama, "--json", env={**SHIM, "CUDA_VISIBLE_DEVICES": visible})
    *gpus, cpu = json.loads(done.stdout)["devices"]
    assert done.stderr == ""
    assert cpu["name"] == "cpu"
    assert [gpu["name"] for gpu in gpus] == [f"cuda:{i}" for i in range(len(sizes))]
    assert [(gpu["budget_bytes"] + gpu["driver_reserve_bytes"]) // MIB for gpu in gpus] == sizes


def test_a_plan_shows_the_drivers_reserve(llama):
    shown = run("plan", llama, "--max-memory", "1=1MiB", env=SHIM).stdout
    assert "Outside the budget of cuda:1, the driver and other programs have 364.0 MiB" in shown


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({}, "there is no GPU cuda:1"),
        ({"SHARDFIT_CUDA_PLUGIN": BIN / "libshardfit_cuda.so"}, "there is no GPU cuda:1"),
        ({"SHARDFIT_CUDA_PLUGIN": "/no/such.so"}, "the CUDA plug-in does not load"),
        ({**SHIM, "CUDA_VISIBLE_DEVICES": ""}, "sees none with CUDA_VISIBLE_DEVICES=''"),
        ({**SHIM, "CUDA_VISIBLE_DEVICES": "1"}, "sees 1 with CUDA_VISIBLE_DEVICES='1'"),
    ],
)
def test_a_gpu_that_is_not_there_is_status_2_with_the_cause(llama, env, cause):
    for flags in (["--devices", "cuda:1"], ["--max-memory", "1=1GiB"]):
        assert cause in run("bench", llama, *flags, status=2, env=env).stderr


def test_a_broken_plug_in_is_a_warning_unless_only_the_cpu_is_asked_for(llama):
    broken = {"SHARDFIT_CUDA_PLUGIN": "/no/such.so"}
    assert "no GPU is used" in run("plan", llama, env=broken).stderr
    assert run("plan", llama, "--devices", "cpu", env=broken).stderr == ""


def test_nan_weights_on_a_gpu_are_status_4(own_llama, tmp_path):
    edit_weights(own_llama, lambda t: t["model.layers.1.self_attn.k_proj.weight"].fill_(torch.nan))
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}])
    ask = ["generate", own_llama, "--input", rows, "--devices", "0"]
    assert "not finite" in run_json(*ask, status=4, env=SHIM)["error"]


@pytest.mark.skipif(not (BIN / "libshardfit_cuda.so").exists(), reason="needs the CUDA toolkit")
def test_the_bundle_runs_anywhere_on_its_own_libraries(llama, tmp_path):
    def output(*command, **options):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    archive = output(ROOT / "scripts/bundle").strip()
    (tmp_path / "some where").mkdir()
    output("tar", "-xf", archive, "-C", tmp_path / "some where")
    bundle = tmp_path / "some where/shardfit-bundle"
    assert not list(bundle.rglob("*shim*"))
    for program in (bundle / "bin").iterdir():
        for line in output("ldd", program).splitlines():
            name, *place = line.split()
            from_host = name.startswith(("libc.", "libm.", "libdl.", "librt.", "libpthread."))
            from_host |= (
                name.startswith(("libresolv.", "libcublas", "libnccl")) or "=>" not in place
            )
            assert from_host or str(bundle) in line

    assert "lm_head" in output(bundle / "bin/shardfit", "plan", llama, env={})
    sizes = ["--shape", "tiny", "--prompt-tokens", "9", "--new-tokens", "2", "--rounds", "1"]
    check = [bundle / "check", "bench", *sizes, "--peer-device", "cpu", "--parts", "logits"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shown = run(*check[1:], program=check[0], env={**SHIM, "PATH": path}).stdout
    assert float(shown.split("  float")[1].split()[0]) < 1e-3
