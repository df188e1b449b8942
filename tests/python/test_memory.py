"""Peak resident memory against the plan's prediction."""

import json
import math
import re
import shutil
import subprocess

import pytest
import torch
from launchers import mpirun
from program import SMOLLM2, command, run, run_json, write_rows
from tiny import load, make_model, some_tokens

MIB = 1 << 20


def peak_of(*args):
    """Peak resident bytes, and the output. A child of Python would inherit Python's own peak."""
    done = subprocess.run(
        ["/usr/bin/time", "-f", "%M", *command(*args)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return int(done.stderr.splitlines()[-1]) * 1024, done.stdout


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--max-memory", "cpu:0=64MiB,cpu:1=64MiB"],
        ["--max-memory", "cpu=48MiB", "--kv-cache", 8, "--threads", 6],
        [
            "--devices",
            "cpu:0,cpu:1",
            "--device-map",
            "balanced",
            "--activations",
            "float",
            "--batch",
            2,
        ],
        ["--tp", 3],
        ["--tp", 2, "--pp", 2, "--max-memory", "cpu=160MiB"],
    ],
    ids=[
        "one device",
        "two and disk",
        "mostly disk",
        "two with a batch",
        "ranks",
        "ranks and disk",
    ],
)
def test_a_full_context_comes_within_a_tenth_of_the_prediction(flags, smollm2, tmp_path):
    sequences = 2 if "--batch" in flags else 1
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"text": f"{i} " + "blue " * 590} for i in range(sequences)]
    )
    ask = [SMOLLM2, "--context", 600, "--input", rows, "--ignore-eos", "--temperature", 1, *flags]
    plan = run_json("plan", *ask)
    peak, _ = peak_of("generate", *ask)
    assert 0.9 * plan["predicted_peak_rss_bytes"] <= peak <= plan["predicted_peak_rss_bytes"]
    assert plan["host_overhead_bytes"] < 64 * MIB


def test_each_process_of_a_job_stays_within_the_prediction(smollm2, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "blue " * 590}])
    ask = [smollm2, "--context", 600, "--input", rows, "--ignore-eos", "--tp", 3]
    predicted = run_json("plan", *ask, launcher=mpirun(3))["predicted_peak_rss_bytes"]
    timed = [*mpirun(3), "/usr/bin/time", "-f", "peak %M"]
    peaks = re.findall(r"peak (\d+)", run("generate", *ask, launcher=timed).stderr)
    assert 0.9 * predicted <= max(map(int, peaks)) * 1024 <= predicted


def test_a_context_that_is_not_used_costs_nothing(smollm2):
    ask = ["generate", smollm2, "--prompt", "Hi", "--max-new-tokens", 2, "--context"]
    assert peak_of(*ask, 8192)[0] < peak_of(*ask, 64)[0] + 4 * MIB


def test_tiny_budgets_stay_within_the_prediction(llama, smollm2, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    for model, budget in ((llama, "100KB"), (smollm2, "1MiB")):
        ask = [model, "--input", rows, "--max-new-tokens", 2, "--max-memory", f"cpu={budget}"]
        assert peak_of("generate", *ask)[0] <= run_json("plan", *ask)["predicted_peak_rss_bytes"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory, smollm2):
    folder = make_model(
        tmp_path_factory.mktemp("wide"),
        hidden_size=16,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_hidden_layers=1,
        vocab_size=151_936,
        max_position_embeddings=16_384,
    )
    shutil.copy(smollm2 / "tokenizer.json", folder)
    return folder


def test_eval_of_a_long_window_with_a_large_vocabulary_fits_in_256_mib(wide, tmp_path):
    tokens = some_tokens(16_384, vocabulary=151_936)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": tokens}])
    peak, output = peak_of(
        "eval",
        wide,
        "--dataset",
        rows,
        "--max-seq-length",
        16_384,
        "--max-memory",
        "cpu=256MiB",
        "--json",
    )
    assert peak < 256 * MIB

    model, ids = load(wide), torch.tensor(tokens)
    with torch.no_grad():
        hidden = model.model(ids[None]).last_hidden_state[0, :-1]
        parts = zip(hidden.split(16), ids[1:].split(16), strict=True)
        loss = sum(
            torch.nn.functional.cross_entropy(model.lm_head(h), t, reduction="sum").item()
            for h, t in parts
        )
    assert json.loads(output)["perplexity"] == pytest.approx(math.exp(loss / 16_383), rel=1e-4)


def test_eval_reads_only_the_start_of_a_huge_text(wide, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"Sentence {i} goes on. " for i in range(100_000)))
    ask = [
        "eval",
        wide,
        "--dataset",
        path,
        "--max-samples",
        4,
        "--max-seq-length",
        128,
        "--max-memory",
        "cpu=256MiB",
    ]
    _, expected = peak_of(*ask)
    with open(path, "r+b") as text:
        text.truncate(2 << 30)
    peak, output = peak_of(*ask)
    assert output == expected
    assert peak < 256 * MIB


def test_many_long_rows_stay_within_the_prediction(smollm2, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "understanding " * 200}] * 5000)
    ask = [smollm2, "--input", rows, "--max-new-tokens", 0, "--max-memory", "cpu=8MiB"]
    assert peak_of("generate", *ask)[0] <= run_json("plan", *ask)["predicted_peak_rss_bytes"]


def test_a_model_of_many_layers_stays_within_the_prediction(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}])
    folder = make_model(tmp_path / "model", num_hidden_layers=200)
    ask = [folder, "--context", 64, "--input", rows, "--max-new-tokens", 2]
    assert peak_of("generate", *ask)[0] <= run_json("plan", *ask)["predicted_peak_rss_bytes"]
