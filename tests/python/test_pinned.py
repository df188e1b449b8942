"""Results stay as they are pinned, and what release 0.1.0 stored still opens.

That release wrote the folders in `stored`, from `pinned.write_model` and `pinned.write_data` and
with the flags below. They must never be written again.
"""

import json
import shutil
from pathlib import Path

import pinned
import pytest
from program import run, run_rows
from safetensors.torch import load_file
from tiny import FLOAT, largest_error, load, our_logits, their_logits
from training import TOLERANCE, with_adapter

STORED = Path(__file__).with_name("stored")
CASES = [(job, line) for job, lines in pinned.JOBS.items() for line in lines]
LORA = (*pinned.TRAINING, "--lora-rank", 2, "--lora-targets", "q_proj,down_proj")
GPTQ = ("--scheme", "W4A16", "--no-shuffle")
RECIPE = """
first_stage: {first_modifiers: {QuantizationModifier: {scheme: W8A8, ignore: lm_head}}}
second_stage: {run_type: train}
"""


@pytest.mark.parametrize(("job", "line"), CASES, ids=lambda it: getattr(it, "__name__", it))
def test_a_pinned_result(job, line, tmp_path):
    expected = json.loads(pinned.EXPECTED.read_text())[f"{job.__name__} {line}"]
    tolerance = {pinned.losses: {"abs": TOLERANCE}, pinned.calibration: {"rel": 0.1}}.get(job)
    found = pinned.result_of(job, line, tmp_path)
    assert found == (pytest.approx(expected, **tolerance) if tolerance else expected)


@pytest.fixture
def model(tmp_path):
    return pinned.write_model(tmp_path / "model")


@pytest.fixture
def data(tmp_path):
    return ("--dataset", pinned.write_data(tmp_path / "rows.jsonl"))


def restore_stage(name, scratch):
    """Git keeps these folders without the dots of their real names."""
    stage = shutil.copytree(STORED / name, scratch / ".out.shardfit-partial")
    (stage / "workshop").rename(stage / ".workshop")
    return stage


def test_a_stored_adapter_runs_and_merges(model, tmp_path):
    adapter, tokens = STORED / "training/checkpoint-2", list(range(20))
    expected = their_logits(with_adapter(load(model), adapter), tokens)
    ours = our_logits(model, tokens, tmp_path, *FLOAT, "--adapter", adapter)
    assert largest_error(ours, expected) < TOLERANCE
    run("merge", model, "--adapter", adapter, "--output", tmp_path / "out")
    assert largest_error(their_logits(load(tmp_path / "out"), tokens), expected) < TOLERANCE


def losses_of(*line):
    return [step["loss"] for step in run_rows(*line)]


def test_a_stored_training_state_resumes(model, data, tmp_path):
    job = ("finetune", model, *data, *LORA, "--output")
    whole = losses_of(*job, tmp_path / "whole")
    output = shutil.copytree(STORED / "training", tmp_path / "out")
    assert losses_of(*job, output, "--resume") == pytest.approx(whole[2:], abs=TOLERANCE)


@pytest.mark.parametrize("flags", [(), FLOAT], ids=["auto", "float"])
def test_a_stored_calibration_state_resumes(flags, model, data, tmp_path):
    restore_stage("calibration", tmp_path)
    job = ("compress", model, *data, *GPTQ, *flags, "--output")
    assert "resuming after 1 of 3 blocks" in run(*job, tmp_path / "out", "--resume").stderr
    run(*job, tmp_path / "whole")
    tokens = list(range(20))
    exact, whole, resumed = (
        our_logits(folder, tokens, tmp_path, *FLOAT)
        for folder in (model, tmp_path / "whole", tmp_path / "out")
    )
    assert (resumed - exact).norm() < 1.5 * (whole - exact).norm()


def test_a_stored_recipe_state_keeps_its_finished_stage(model, data, tmp_path):
    stage = restore_stage("recipe", tmp_path)
    finished = load_file(stage / ".workshop/stage-1/model.safetensors")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    job = ("finetune", model, *data, *LORA, "--recipe", tmp_path / "recipe.yaml")
    assert len(losses_of(*job, "--output", tmp_path / "out", "--resume")) == 6
    found = load_file(tmp_path / "out/model.safetensors")
    assert found.keys() == finished.keys() and all(found[key].equal(finished[key]) for key in found)
