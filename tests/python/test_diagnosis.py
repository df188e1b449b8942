"""`verify` and `doctor` name what is broken, and nothing else raises an alarm."""

import json
import platform
import re

import pytest
import torch
from families import SETTINGS, make_family, size_of
from launchers import mpirun
from program import SHIM, run, run_json, write_rows
from test_faults import FAULTS, PLACEMENTS, SPLIT, THREE, inject
from tiny import edit_weights, make_model, some_tokens

X86 = platform.machine() == "x86_64"


@pytest.mark.parametrize("placement", [(), ("--max-memory", "cpu=170000"), *PLACEMENTS.values()])
def test_a_healthy_placement_verifies(placement, llama):
    result = run_json("verify", llama, *placement)
    assert (result["ok"], result["faults"], result["first_divergence"]) == (True, [], None)
    assert result["max_logit_error"] < 1e-3
    layers = [f"model.layers.{n}" for n in range(4)]
    modules = ["model.embed_tokens", *layers, "model.norm", "lm_head"]
    assert [block["module"] for block in result["blocks"]] == modules


def test_a_real_model_verifies_in_a_job_and_in_words(smollm2):
    assert run_json("verify", smollm2, "--tp", 2, launcher=mpirun(2))["ok"]
    assert "gives the right results" in run("verify", smollm2, *SPLIT, "--quantize", "W4A16").stdout


def test_gpus_verify(llama):
    assert run_json("verify", llama, "--devices", "0,1", "--tp", 2, env=SHIM)["ok"]


@pytest.mark.parametrize("kind", FAULTS)
def test_verify_names_the_fault_and_the_first_block_after_it(kind, llama):
    stored = run_json("plan", llama, *SPLIT)["device_map"]
    first = next(module for module, device in stored.items() if device == "cpu:1")
    done = run("verify", llama, *SPLIT, "--json", env=inject(kind), status=4)
    result = json.loads(done.stdout)
    assert (result["ok"], result["faults"]) == (False, [FAULTS[kind][1]])
    if kind != "lost":
        assert (result["first_divergence"]["module"], result["first_divergence"]["device"]) == (
            first,
            "cpu:1",
        )
        assert first in done.stderr
    assert (
        result["max_logit_error"] is None
        if kind in ("nan", "lost")
        else result["max_logit_error"] > 1e-3
    )
    for launcher in ((), mpirun(2)):
        result = run_json("verify", llama, "--tp", 2, env=inject(kind), launcher=launcher, status=4)
        assert result["faults"] == [FAULTS[kind][1]]


def test_verify_names_the_rank_that_is_at_fault_and_one_that_fails_later(llama):
    for device in ("cpu:0", "cpu:1"):
        env = {"SHARDFIT_FAULT": f"kind=miscompute,device={device},after_tokens=2"}
        result = run_json("verify", llama, "--tp", 2, env=env, status=4)
        assert result["first_divergence"]["device"] == result["faults"][0]["device"] == device


def test_verify_keeps_to_the_peak_that_it_shows(smollm2):
    done = run("verify", smollm2, "--max-memory", "cpu=8MiB", launcher=("time", "-f", "%M"))
    shown = float(re.search(r"Peak host memory is at most ([\d.]+) MiB", done.stderr)[1])
    assert int(done.stderr.split()[-1]) / 1024 <= shown


def test_doctor_times_every_device_and_link_for_the_planner(llama, tmp_path):
    devices = ("--max-memory", "0=2MiB,1=2MiB,cpu=16MiB")
    result = run_json("doctor", *devices, env=SHIM)
    assert (result["ok"], result["faults"]) == (True, [])
    assert [device["name"] for device in result["devices"]] == ["cuda:0", "cuda:1", "cpu"]
    assert all(
        device["flops"] > 0 < device["read_bytes_per_second"] for device in result["devices"]
    )
    assert len({(link["from"], link["to"]) for link in result["links"]}) == 6
    assert result["limits"]["driver"] == "CUDA 12.4, and it sees 2 GPUs"
    assert result["limits"]["mpi"] == result["limits"]["nccl"] == "available"

    (tmp_path / "hardware.json").write_text(json.dumps(result))
    plans = [
        run_json("plan", llama, "--devices", "cpu", *flags)["predicted_tokens_per_second"]
        for flags in ((), ("--hardware", tmp_path / "hardware.json"))
    ]
    assert plans[0] != plans[1]


def test_doctor_shows_the_limits_of_a_machine_without_gpus():
    shown = run("doctor", env={"SHARDFIT_ISA": "sse4" if X86 else "neon"}).stdout
    for fact in (
        "cpu ",
        "passed",
        "GB/s",
        "cgroup",
        "sse4" if X86 else "neon",
        "GPU driver",
        "MPI",
    ):
        assert fact in shown
    assert "no GPU cuda:0" in run("doctor", "--devices", "0", status=2).stderr


@pytest.mark.parametrize("kind", FAULTS)
def test_doctor_names_the_fault_and_times_the_rest(kind, llama, tmp_path):
    devices = ("--max-memory", "cpu:0=2MiB,cpu:1=2MiB,cpu:2=2MiB")
    result = run_json("doctor", *devices, env=inject(kind), status=4)
    assert (result["ok"], result["faults"]) == (False, [FAULTS[kind][1]])
    assert sum(not entry["ok"] for entry in result["devices"] + result["links"]) == 1
    assert "FAILED" in run("doctor", *devices, env=inject(kind), status=4).stdout

    # Shares of one host were each timed on all of its cores, so ranks would be no faster.
    (tmp_path / "hardware.json").write_text(json.dumps(result))
    planned = run("plan", llama, *devices, "--hardware", tmp_path / "hardware.json")
    assert "--tp" not in planned.stderr


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", *SETTINGS])
def test_no_healthy_run_raises_an_alarm(family, tmp_path):
    """With 11 families, that is 220 runs of `generate` and as many of `verify`."""
    folder = make_family(tmp_path / "model", family, dtype=torch.bfloat16)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": some_tokens(n)} for n in (1, 33)])
    size = size_of(folder)
    placements = [
        THREE,
        ("--max-memory", f"cpu:0={size // 3 + 90000},cpu:1={size // 4}"),
        ("--tp", 3),
        ("--tp", 2, "--pp", 2),
    ]
    for scheme in (None, "W4A16", "W8A8", "FP8_BLOCK", "MXFP4A16"):
        for placement in placements:
            flags = (*placement, "--strict", *(("--quantize", scheme) if scheme else ()))
            done = run("generate", folder, "--input", rows, "--max-new-tokens", 8, *flags, "--json")
            assert [json.loads(line)["recoveries"] for line in done.stdout.splitlines()] == [[], []]
            assert run_json("verify", folder, *flags)["ok"]


@pytest.mark.parametrize("scale", [0, 1e-6, 30])
def test_the_size_of_the_logits_raises_no_alarm(scale, tmp_path):
    folder = make_model(tmp_path / "model", num_hidden_layers=12)
    edit_weights(folder, lambda tensors: [tensor.mul_(scale) for tensor in tensors.values()])
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}])
    for placement in PLACEMENTS.values():
        run("generate", folder, "--input", rows, "--max-new-tokens", 4, "--strict", *placement)
        assert run_json("verify", folder, *placement)["ok"]
