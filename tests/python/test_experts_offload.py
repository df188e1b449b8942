"""Experts apart from their blocks: what is read, what it costs, and what is exported."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from program import command, run, run_json, run_rows, write_rows
from safetensors.torch import load_file
from test_memory import peak_of
from tiny import (
    FLOAT,
    edit_weights,
    largest_error,
    load,
    make_model,
    our_logits,
    some_tokens,
    their_greedy,
    their_logits,
)
from transformers import AutoModelForCausalLM

EXPERT_BYTES = 3 * 64 * 256 * 4


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    shape = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    return make_model(folder, "qwen3_moe", head_dim=16, **shape)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def a_third(folder):
    return "--max-memory", f"cpu={size_of(folder) // 3}"


def bytes_read(*args):
    """By the kernel's count, which a process keeps until it is reaped."""
    with subprocess.Popen(command(*args), stdout=subprocess.DEVNULL) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        count = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
    assert process.returncode == 0
    return count


@torch.no_grad()
def chosen_experts(folder, tokens):
    scores = load(folder)(torch.tensor([tokens]), output_router_logits=True).router_logits
    return [set(layer.topk(4).indices.flatten().tolist()) for layer in scores]


@pytest.mark.parametrize("flags", [[], ["--quantize", "W8A16"]], ids=["stored", "quantized"])
def test_only_the_experts_that_are_routed_to_are_read(flags, moe, tmp_path):
    tokens = some_tokens(3)
    routed = sum(map(len, chosen_experts(moe, tokens)))
    budget = size_of(moe) // (12 if flags else 3)
    ask = ["logits", moe, "--tokens", ",".join(map(str, tokens)), "--prefill", 1, *FLOAT, *flags]
    ask += ["--max-memory", f"cpu={budget}", "--output", tmp_path / "logits"]
    others = size_of(moe) - 4 * 64 * EXPERT_BYTES
    experts = (bytes_read(*ask) - others) / EXPERT_BYTES
    # A quantized expert is read again from the spill file, at a quarter of the size.
    assert experts == pytest.approx(routed * (1.26 if flags else 1), abs=2)


def test_a_third_of_the_size_gives_the_same_answers_within_the_prediction(moe, tmp_path):
    prompts = [some_tokens(count, seed=count) for count in (1, 5, 40)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": prompt} for prompt in prompts])
    ask = [moe, "--input", rows, "--max-new-tokens", 30, *FLOAT, *a_third(moe)]
    plan = run_json("plan", *ask)
    on_disk = {module for module, store in plan["device_map"].items() if store == "disk"}
    assert on_disk - {"model.embed_tokens"} == {f"model.layers.{i}.mlp.experts" for i in range(4)}
    peak, output = peak_of("generate", *ask, "--json")
    assert peak <= plan["predicted_peak_rss_bytes"]
    model = load(moe)
    answers = [json.loads(line)["token_ids"] for line in output.splitlines()]
    assert answers == [their_greedy(model, prompt, 30) for prompt in prompts]


def test_bench_reports_the_bytes_that_a_token_reads(moe):
    sizes = ["--prompt-tokens", 0, "--new-tokens", 100, "--repetitions", 1]
    assert run_json("bench", moe, *sizes)["disk_bytes_per_token"] == 0
    read = run_json("bench", moe, *sizes, *a_third(moe))["disk_bytes_per_token"]
    assert 0 < read < 0.75 * 4 * 4 * EXPERT_BYTES


def test_a_saved_plan_and_an_exported_map_run(moe, tmp_path):
    tokens, exported, saved = some_tokens(20), tmp_path / "map.json", tmp_path / "plan.json"
    ask = ["plan", moe, *a_third(moe), "--context", 64, *FLOAT]
    assert "model.layers.0-3.mlp.experts disk, runs on cpu" in run(*ask).stdout
    saved.write_text(run(*ask, "--json", "--export-device-map", exported).stdout)
    theirs = AutoModelForCausalLM.from_pretrained(
        moe, device_map=json.loads(exported.read_text()), offload_folder=tmp_path / "offload"
    )
    expected = their_logits(theirs, tokens)
    for flags in (["--plan", saved], ["--device-map", exported, *FLOAT]):
        assert largest_error(our_logits(moe, tokens, tmp_path, *flags), expected) < 1e-3


def test_a_damaged_expert_on_disk_is_named_when_it_is_first_chosen(moe, tmp_path):
    folder = tmp_path / "fp8"
    run("compress", moe, "--scheme", "FP8_DYNAMIC", "--output", folder)
    [shard] = folder.glob("*.safetensors")
    assert "model.layers.0.mlp.experts.0.up_proj.weight_scale" in load_file(shard)
    ask = ["--input", write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5]}]), *FLOAT]
    ask += ["--max-new-tokens", 1, *a_third(folder)]
    chosen = chosen_experts(moe, [5])[0]

    def damaged(expert):
        name = f"model.layers.0.mlp.experts.{expert}.up_proj.weight"
        copy = shutil.copytree(folder, tmp_path / f"damaged {expert}")
        edit_weights(copy, lambda tensors: tensors[name].view(torch.uint8)[3].fill_(0x7F))
        return copy, name

    copy, _ = damaged(min(set(range(64)) - chosen))
    assert run_rows("generate", copy, *ask) == run_rows("generate", folder, *ask)
    copy, name = damaged(min(chosen))
    assert f"'{name}' holds a code that means NaN" in run("generate", copy, *ask, status=2).stderr
