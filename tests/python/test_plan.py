"""plan, and the files that go in and out of it."""

import json
import shutil

import pytest
import torch
from mock_hub import MockHub
from program import ROOT, run, run_json, run_rows, write_rows
from tiny import (
    FLOAT,
    SHAPE,
    edit_json,
    edit_weights,
    largest_error,
    load,
    make_model,
    our_logits,
    some_tokens,
    their_logits,
)
from transformers import AutoModelForCausalLM

MODULES = ["model.embed_tokens", *(f"model.layers.{i}" for i in range(4)), "model.norm", "lm_head"]
SPLIT = ["--max-memory", "cpu:0=300000,cpu:1=250000", "--context", 16]


def test_a_plan_adds_up(llama):
    plan = run_json("plan", llama, *SPLIT, *FLOAT)
    assert (plan["format_version"], plan["fits"], plan["context"], plan["tensor_parallel"]) == (
        1,
        True,
        16,
        None,
    )
    assert list(plan["device_map"]) == [entry["module"] for entry in plan["placements"]] == MODULES
    devices = plan["devices"]
    for d in devices:
        assert (
            d["weights_bytes"] + d["kv_cache_bytes"] + d["scratch_bytes"]
            == d["total_bytes"]
            <= d["budget_bytes"]
        )
    assert sum(d["weights_bytes"] for d in devices) + plan["offloaded_bytes"] == 723_200
    assert sum(d["kv_cache_bytes"] for d in devices) == 16 * 1024
    assert plan["predicted_peak_rss_bytes"] == plan["host_overhead_bytes"] + sum(
        d["total_bytes"] for d in devices
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("flags", [SPLIT, ["--max-memory", "cpu=60000", "--context", 16]])
def test_an_exported_map_loads_in_transformers(tied, flags, tmp_path):
    folder = make_model(tmp_path / "model", tie_word_embeddings=tied)
    run("plan", folder, *flags, "--export-device-map", tmp_path / "map.json")
    device_map = json.loads((tmp_path / "map.json").read_text())
    assert set(device_map.values()) == {"cpu", "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        folder, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    tokens = some_tokens(9)
    ours = our_logits(folder, tokens, tmp_path, *FLOAT, "--device-map", tmp_path / "map.json")
    assert largest_error(ours, their_logits(model, tokens)) < 1e-3


def test_a_map_made_by_accelerate_is_followed(llama, tmp_path):
    from accelerate import infer_auto_device_map

    theirs = infer_auto_device_map(
        load(llama), max_memory={"cpu": 400_000}, no_split_module_classes=["LlamaDecoderLayer"]
    )
    (tmp_path / "map.json").write_text(json.dumps(theirs))
    done = run("plan", llama, "--device-map", tmp_path / "map.json", "--json")
    assert done.stderr == ""
    assert json.loads(done.stdout)["device_map"] == {module: theirs[module] for module in MODULES}


def test_gpus_that_are_not_here_can_be_planned_but_not_run(llama, tmp_path):
    flags = ["--max-memory", "0=400000,3=400000", "--context", 16]
    run("plan", llama, *flags, "--export-device-map", tmp_path / "map.json")
    assert set(json.loads((tmp_path / "map.json").read_text()).values()) == {0, 3}
    assert (
        "cuda:0"
        in run("bench", llama, "--prompt-tokens", 4, "--new-tokens", 4, *flags, status=2).stderr
    )


def test_every_suggestion_fits(llama):
    ask = [
        "plan",
        llama,
        "--max-memory",
        "cpu=1020KB",
        "--no-offload",
        "--context",
        256,
        "--batch",
        2,
        "--kv-tokens",
        2 * 256,
        *FLOAT,
    ]
    plan = run_json(*ask, status=3)
    assert not plan["fits"] and plan["shortfall_bytes"] > 0
    offered = [suggestion["flags"][0] for suggestion in plan["suggestions"]]
    assert (
        " ".join(offered)
        == "--context --batch --kv-tokens --kv-cache --offload --quantize --max-memory"
    )
    for suggestion in plan["suggestions"]:
        assert run_json(*ask, *suggestion["flags"])["fits"]
    run(*ask, "--context", int(plan["suggestions"][0]["flags"][1]) + 1, status=3)
    assert "--context" in run(*ask, status=3).stderr


def test_a_saved_plan_runs_only_as_it_is_and_only_on_its_model(llama, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(run("plan", llama, *SPLIT, *FLOAT, "--json").stdout)
    assert run("plan", llama, "--plan", path, "--json").stdout == path.read_text()
    tokens = some_tokens(16)
    assert (
        largest_error(
            our_logits(llama, tokens, tmp_path, "--plan", path), their_logits(load(llama), tokens)
        )
        < 1e-3
    )

    assert "--context" in run("plan", llama, "--plan", path, "--context", 8, status=2).stderr
    other = make_model(tmp_path / "other", "mistral")
    assert "another model" in run("plan", other, "--plan", path, status=2).stderr
    edit_json(path, format_version=2)
    assert "format_version" in run("plan", llama, "--plan", path, status=2).stderr


def test_a_saved_plan_that_does_not_fit_suggests_no_flags(llama, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(run("plan", llama, "--max-memory", "cpu=100", "--json", status=3).stdout)
    assert run_json("plan", llama, "--plan", path, status=3)["suggestions"] == []


@pytest.mark.parametrize("is_full", [False, True])
def test_a_plan_of_format_1_opens(is_full, own_llama, tmp_path):
    llama = own_llama
    # The plan knows its model by the config, which transformers spells anew in each release.
    (llama / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE}))
    path = shutil.copy(ROOT / "tests/python/plans/format-1.json", tmp_path / "plan.json")
    if is_full:
        devices = json.loads(path.read_text())["devices"]
        edit_json(path, devices=[{**d, "budget_bytes": d["total_bytes"]} for d in devices])
    tokens = some_tokens(16)
    ours = our_logits(llama, tokens, tmp_path, "--plan", path)
    assert largest_error(ours, their_logits(load(llama), tokens)) < 1e-3


@pytest.mark.parametrize("mirror", [False, True])
def test_a_hub_model_is_planned_from_headers_and_run_from_its_indexed_shards(mirror, tmp_path):
    folder = make_model(tmp_path / "model", vocab_size=20_000, shard_size="3MB")
    (folder / "consolidated.safetensors").write_bytes(b"stray")
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}])
    ask = ["--input", rows, "--max-new-tokens", 4]
    with MockHub(mirror=mirror) as hub:
        commit = hub.add("org/tiny", folder)
        env = hub.env(tmp_path / "cache")
        plan = run_json("plan", "org/tiny", env=env)
        assert plan["commit"] == commit
        assert plan["fingerprint"] == run_json("plan", folder)["fingerprint"]
        run("generate", "org/tiny", *ask, "--max-memory", "cpu=1000", env=env, status=3)
        assert hub.bytes_sent() < 1_000_000

        path = run_json("download", "org/tiny", env=env)["path"]
        assert "consolidated.safetensors" not in {request.file for request in hub.requests}
    assert torch.equal(load(path).lm_head.weight, load(folder).lm_head.weight)
    (row,) = run_rows("generate", "org/tiny", *ask, env={**env, "HF_HUB_OFFLINE": 1})
    assert row == {**run_rows("generate", folder, *ask)[0], "commit": commit}


def test_a_head_that_differs_where_no_sample_falls_is_found_on_download(own_llama, tmp_path):
    def nearly_tie(tensors):
        tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"])[50] += 1

    edit_weights(own_llama, nearly_tie)
    expected = their_logits(load(own_llama), [1, 2, 3])
    edit_json(own_llama / "config.json", tie_word_embeddings=True)
    with MockHub() as hub:
        hub.add("org/tiny", own_llama)
        ours = our_logits("org/tiny", [1, 2, 3], tmp_path, *FLOAT, env=hub.env(tmp_path / "cache"))
    assert largest_error(ours, expected) < 1e-3


@pytest.mark.parametrize("verb", [["download"], ["generate", "--prompt", "Hi"]])
def test_an_unsupported_family_is_refused_before_any_weights(verb, own_llama, tmp_path):
    edit_json(own_llama / "config.json", model_type="mamba")
    with MockHub() as hub:
        hub.add("org/tiny", own_llama)
        done = run(verb[0], "org/tiny", *verb[1:], env=hub.env(tmp_path / "cache"), status=2)
        assert "'mamba', which is not a supported family" in done.stderr
        assert hub.downloaded() == {"config.json"}


def test_a_run_that_does_not_fit_suggests_flags_too(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    ask = ["generate", llama, "--input", rows, "--max-memory", "cpu=800KB", "--no-offload"]
    suggestions = run_json(*ask, status=3)["suggestions"]
    assert len(suggestions) >= 3
    for suggestion in suggestions:
        assert run_rows(*ask, *suggestion["flags"])[0]["token_ids"]
