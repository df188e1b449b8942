"""peft's adapters in the commands that run a model, and `merge`."""

import json

import pytest
import torch
from calibration import calibrate
from families import make_family, make_wrapped, placements
from launchers import mpirun
from program import SHIM, run, run_json, run_rows, write_rows
from quantized import SMALL, by_llm_compressor, upstream
from safetensors.torch import load_file, save_file
from tiny import (
    FLOAT,
    edit_json,
    largest_error,
    load,
    make_model,
    our_logits,
    some_tokens,
    their_greedy,
    their_logits,
)
from training import TOLERANCE, random_adapter, with_adapter

TOKENS = some_tokens(40)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "gpt_neox", "mixtral"])
def test_an_adapter_gives_pefts_logits_everywhere_and_merged(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    adapter = random_adapter(folder, tmp_path / "adapter")
    expected = their_logits(with_adapter(load(folder), adapter), TOKENS)
    ask = (folder, TOKENS, tmp_path, *FLOAT, "--adapter", adapter, "--prefill", 33)
    everywhere = placements(folder) | {"ranks": ["--tp", 3], "stages": ["--tp", 2, "--pp", 2]}
    everywhere["detected"] = ["--tp", 2, "--tp-plan", "detect"]
    for name, flags in everywhere.items():
        assert largest_error(our_logits(*ask, *flags), expected) < TOLERANCE, name
    assert largest_error(our_logits(*ask, "--devices", 0, env=SHIM), expected) < TOLERANCE
    assert largest_error(our_logits(*ask, "--tp", 2, launcher=mpirun(2)), expected) < TOLERANCE
    run("merge", folder, "--adapter", adapter, "--output", tmp_path / "merged")
    assert largest_error(their_logits(load(tmp_path / "merged"), TOKENS), expected) < TOLERANCE


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "lora_dropout": 0.1},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"^model.layers.1.*q_proj": 30}},
        {"target_modules": r".*\.[12]\..*(q|up)_proj"},
        {"layers_to_transform": [0, 3], "exclude_modules": ["o_proj"]},
        {"target_modules": "all-linear"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_pefts_options(config, llama, tmp_path):
    adapter = random_adapter(llama, tmp_path / "adapter", **config)
    weights = adapter / "adapter_model.safetensors"
    save_file({name: each.bfloat16() for name, each in load_file(weights).items()}, weights)
    expected = their_logits(with_adapter(load(llama), adapter), TOKENS)
    ours = our_logits(llama, TOKENS, tmp_path, *FLOAT, "--adapter", adapter)
    assert largest_error(ours, expected) < TOLERANCE


def test_a_saved_plan_and_a_recovery_keep_the_adapter_and_a_baseline_has_none(llama, tmp_path):
    adapter = random_adapter(llama, tmp_path / "adapter")
    expected = their_greedy(with_adapter(load(llama), adapter), TOKENS, 8)
    flags = ("--adapter", adapter, *FLOAT, "--devices", "cpu:0,cpu:1", "--device-map", "balanced")
    (tmp_path / "plan.json").write_text(run("plan", llama, *flags, "--json").stdout)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": TOKENS}])
    ask = (
        "generate",
        llama,
        "--input",
        rows,
        "--max-new-tokens",
        8,
        "--plan",
        tmp_path / "plan.json",
    )
    [row] = run_rows(*ask, env={"SHARDFIT_FAULT": "kind=lost,device=cpu:1,after_tokens=3"})
    assert row["token_ids"] == expected and row["recoveries"]
    assert run_json("verify", llama, *flags)["ok"]
    compared = run_json("eval", llama, "--dataset", rows, "--baseline", llama, "--adapter", adapter)
    assert compared["kl_divergence"] > 0.01


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "'bias'"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"a_later_option": 3}, "a_later_option"),
        ({"r": 5}, "lora_A"),
        ({"target_modules": ["q_proj"]}, "k_proj"),
        ({"target_modules": "("}, "target_modules"),
    ],
)
def test_an_option_that_is_not_supported_is_refused_by_name(config, named, llama, tmp_path):
    adapter = random_adapter(llama, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **config)
    assert named in run("plan", llama, "--adapter", adapter, status=2).stderr


@pytest.mark.parametrize(
    "shape", [{"num_hidden_layers": 2}, {"num_hidden_layers": 5}, {"intermediate_size": 96}]
)
def test_an_adapter_for_another_model_is_refused(shape, llama, tmp_path):
    adapter = random_adapter(make_model(tmp_path / "other", **shape), tmp_path / "adapter")
    for ask in (["plan"], ["merge", "--output", tmp_path / "out"]):
        error = run(*ask, llama, "--adapter", adapter, status=2).stderr
        assert "another model" in error and "model.layers." in error
    assert not (tmp_path / "out").exists()


def test_weights_for_a_tower_are_passed_over_with_a_warning(tmp_path):
    folder = make_wrapped(tmp_path / "model", "llava", "llama")
    adapter = random_adapter(folder, tmp_path / "adapter")
    done = run("merge", folder, "--adapter", adapter, "--output", tmp_path / "merged")
    assert done.stderr.count("vision_tower") == 1
    expected = their_logits(with_adapter(load(folder), adapter), TOKENS)
    assert largest_error(their_logits(load(tmp_path / "merged"), TOKENS), expected) < TOLERANCE


def test_a_damaged_adapter_is_refused(llama, tmp_path):
    adapter = random_adapter(llama, tmp_path / "adapter")
    weights = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, weights)
    ask = ("merge", llama, "--adapter", adapter, "--output", tmp_path / "out")
    assert "lora_A" in run(*ask, status=2).stderr
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "adapter_model.safetensors" in run(*ask, status=2).stderr
    weights.unlink()
    assert "has no adapter_model.safetensors" in run(*ask, status=2).stderr


def test_merging_expands_a_quantized_model_unless_asked_to_quantize_again(tmp_path):
    base = make_model(tmp_path / "base", **SMALL)
    folder = by_llm_compressor(base, tmp_path / "model", scheme="W4A16", targets="Linear")
    adapter, dense = random_adapter(base, tmp_path / "adapter"), load(base)
    dense.load_state_dict(upstream(folder).state_dict(), strict=False)
    expected = with_adapter(dense, adapter).merge_and_unload()
    run("merge", folder, "--adapter", adapter, "--output", tmp_path / "merged")
    for name, found in load_file(tmp_path / "merged/model.safetensors").items():
        assert found.dtype == (torch.bfloat16 if "_proj" in name else torch.float32)
        torch.testing.assert_close(
            found.float(), expected.get_parameter(name), rtol=2**-8, atol=1e-6
        )

    run("merge", folder, "--adapter", adapter, "--output", tmp_path / "small", "--scheme", "W8A16")
    assert "quantization_config" in json.loads((tmp_path / "small/config.json").read_text())
    found, right = (their_logits(each, TOKENS) for each in (upstream(tmp_path / "small"), expected))
    assert (found - right).norm() < 0.05 * right.norm()
    assert not list((tmp_path / "small").glob(".*"))


@pytest.mark.parametrize("more", [[], ["--scheme", "W4A16", "--group-size", 32]])
def test_merging_into_a_pruned_model_needs_leave_to_fill_its_zeros(more, llama, tmp_path):
    calibrate(llama, tmp_path / "pruned", "--sparsity", "0.5", *more)
    adapter = random_adapter(llama, tmp_path / "adapter")
    ask = ("merge", tmp_path / "pruned", "--adapter", adapter, "--output", tmp_path / "out")
    assert "--fill-zeros" in run(*ask, status=2).stderr
    assert not (tmp_path / "out").exists()
    run(*ask, "--fill-zeros")
    assert run_json("inspect", tmp_path / "out")["zero_parameters"] == 0
