"""Peak memory stays within the plan for a model with tens of thousands of tensors."""

import re

import numpy as np
import pytest
from launchers import mpirun
from program import run, run_json, write_rows
from safetensors.numpy import load_file, save_file
from test_memory import peak_of
from tiny import edit_json, make_model, some_tokens

LAYERS, EXPERTS, WIDTH = 16, 384, 32
SHORT = ["--max-seq-length", 8]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer and one expert, repeated: transformers would take long to write so many."""
    shape = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_hidden_layers": 1}
    folder = make_model(tmp_path_factory.mktemp("model"), "qwen3_moe", num_experts=1, **shape)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("mlp.gate.weight"):
            tensor = np.random.default_rng(0).normal(size=(EXPERTS, WIDTH))
        for layer in range(LAYERS):
            in_layer = name.replace("layers.0.", f"layers.{layer}.")
            for expert in range(EXPERTS if ".experts." in name else 1):
                tensors[in_layer.replace("experts.0.", f"experts.{expert}.")] = tensor.astype("f2")
    save_file(tensors, folder / "model.safetensors")
    counts = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS}
    edit_json(folder / "config.json", drop=["num_local_experts", "layer_types"], **counts)
    return folder


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [{"input_ids": some_tokens(8)}] * 2)


def assert_within_plan(command, ask, *more):
    predicted = run_json("plan", *ask, "--for", command)["predicted_peak_rss_bytes"]
    assert peak_of(command, *ask, *more)[0] <= predicted


def test_rounding_and_running_the_result(model, rows, tmp_path):
    ask = [model, "--scheme", "W4A16"]
    assert_within_plan("compress", ask, "--output", tmp_path / "out", "--json")
    assert_within_plan("generate", [tmp_path / "out", "--input", rows, "--context", 16])


def test_gptq(model, rows, tmp_path):
    ask = [model, "--scheme", "W4A16", "--dataset", rows, *SHORT]
    assert_within_plan("compress", ask, "--output", tmp_path / "out", "--json")


@pytest.mark.parametrize("flags", [[], ["--full"]], ids=["lora", "full"])
def test_finetune(model, rows, tmp_path, flags):
    ask = [model, "--dataset", rows, *SHORT, "--steps", 1, *flags]
    assert_within_plan("finetune", ask, "--output", tmp_path / "out")


def test_each_process_of_a_pipeline(model, rows):
    ask = [model, "--input", rows, "--context", 16, "--pp", 4]
    predicted = run_json("plan", *ask, launcher=mpirun(4))["predicted_peak_rss_bytes"]
    timed = [*mpirun(4), "/usr/bin/time", "-f", "peak %M"]
    peaks = re.findall(r"peak (\d+)", run("generate", *ask, launcher=timed).stderr)
    assert max(map(int, peaks)) * 1024 <= predicted
