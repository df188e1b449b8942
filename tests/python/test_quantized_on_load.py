"""--quantize and --quantize-head."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from program import ROOT, run, run_json, run_rows, write_rows
from quantized import SMALL, TOKENS, by_llm_compressor, fp8_blocks, gptq, rewrite, upstream_logits
from test_memory import peak_of
from tiny import FLOAT, largest_error, load, make_model, mean_kl, our_logits, their_logits
from tokenizers import Tokenizer

STREAMED = ("--max-memory", "cpu=100000")
BOTH = ("--quantize", "W4A16", "--quantize-head", "W8A16")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), **SMALL)


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    """Its weights are loaded in several pieces."""
    shape = {**SMALL, "intermediate_size": 2304, "vocab_size": 5000, "tie_word_embeddings": True}
    return make_model(tmp_path_factory.mktemp("tall"), "qwen2", **shape)


def weights_bytes(*args):
    return sum(device["weights_bytes"] for device in run_json("plan", *args)["devices"])


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "fp8_block"])
def test_fp8_on_load_is_the_model_that_llm_compressor_writes(scheme, base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", scheme=scheme)
    exact, rounded = upstream_logits(folder), upstream_logits(folder, rounded=True)
    ask = (base, TOKENS, tmp_path, "--quantize", scheme, "--activations")
    assert largest_error(our_logits(*ask, "float"), exact) < 1e-3
    assert mean_kl(rounded, our_logits(*ask, "checkpoint")) < mean_kl(rounded, exact) / 4
    assert weights_bytes(base, "--quantize", scheme) == weights_bytes(folder)


@pytest.mark.parametrize(
    "scheme", ["W4A16_ASYM", "W3A16", "W6A16", "FP8_BLOCK", "MXFP4A16", "NVFP4A16"]
)
def test_on_load_is_the_model_that_compress_writes(scheme, tall, tmp_path):
    run("compress", tall, "--scheme", scheme, "--output", tmp_path / "model")
    written = our_logits(tmp_path / "model", TOKENS, tmp_path, *FLOAT)
    assert torch.equal(our_logits(tall, TOKENS, tmp_path, *FLOAT, "--quantize", scheme), written)


def test_a_tied_head_is_quantized_once_with_the_embedding(tall, tmp_path):
    model = load(tall)
    table = model.lm_head.weight
    table.data = fp8_blocks([128, 128])(table.data)[1]
    ours = our_logits(tall, TOKENS, tmp_path, *FLOAT, "--quantize-head", "FP8_BLOCK")
    assert largest_error(ours, their_logits(model, TOKENS)) < 1e-3
    saved = weights_bytes(tall) - weights_bytes(tall, "--quantize-head", "FP8_BLOCK")
    assert saved == 3 * table.numel() - 4 * 40


def test_the_head_of_a_quantized_checkpoint_can_follow(base, tmp_path):
    folder, model = rewrite(base, tmp_path / "model", *gptq())
    for table in (model.lm_head.weight, model.model.embed_tokens.weight):
        table.data = fp8_blocks([128, 128])(table.data)[1]
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT, "--quantize-head", "FP8_BLOCK")
    assert largest_error(ours, their_logits(model, TOKENS)) < 1e-3


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8_BLOCK", "NVFP4A16"])
def test_every_placement_gives_the_same_logits(scheme, tall, tmp_path):
    ask = (tall, [4999, 127, 128, *TOKENS], tmp_path, *FLOAT)
    ask += ("--quantize", scheme, "--quantize-head", scheme)
    expected = our_logits(*ask, "--threads", 1)
    for flags in (
        ("--threads", 3),
        ("--devices", "cpu:0,cpu:1", "--device-map", "balanced"),
        ("--max-memory", "cpu:0=700KB,cpu:1=700KB"),
        ("--max-memory", "cpu=200KB"),
    ):
        assert largest_error(our_logits(*ask, *flags), expected) < 1e-4


def test_the_spill_file_lies_on_a_disk_and_leaves_nothing(base, tmp_path):
    ask = ("logits", base, "--tokens", 1, "--output", tmp_path / "out", "--overwrite", *BOTH)
    folder = ROOT / "build" / "spill-test"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    done = run(*ask, *STREAMED, env={"SHARDFIT_SPILL_DIR": folder})
    assert "temporary file" in done.stderr
    folder.rmdir()  # It is empty.
    for wrong in (folder, Path("/dev/shm")):
        message = run(*ask, *STREAMED, env={"SHARDFIT_SPILL_DIR": wrong}, status=2).stderr
        assert "SHARDFIT_SPILL_DIR" in message
        run(*ask, env={"SHARDFIT_SPILL_DIR": wrong})


def test_a_saved_plan_quantizes_as_its_flags_did(base, tmp_path):
    flags = ("--quantize", "w4a16", "--quantize-head", "FP8_DYNAMIC", "--group-size", 32, *FLOAT)
    plan = run_json("plan", base, *flags)
    fields = [plan[key] for key in ("quantize", "quantize_head", "group_size")]
    assert fields == ["W4A16", "FP8_DYNAMIC", 32]
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(plan))
    ours = our_logits(base, TOKENS, tmp_path, "--plan", path)
    assert largest_error(ours, our_logits(base, TOKENS, tmp_path, *flags)) < 1e-4
    assert "blocks as W4A16" in run("plan", base, "--plan", path).stdout
    run("plan", base, "--plan", path, *BOTH, status=2)


def test_a_group_that_does_not_divide_is_replaced_and_announced(smollm2):
    assert "groups of 64 are used" in run("plan", smollm2, "--quantize", "W4A16").stderr


@pytest.mark.parametrize(
    ("budget", "flags"),
    [
        ("180MiB", ["--quantize", "W8A16"]),
        ("120MiB", ["--quantize", "W4A16"]),
        ("75MiB", ["--quantize", "W4A16", "--quantize-head", "W4A16"]),
    ],
)
def test_the_mildest_scheme_that_fits_is_suggested(budget, flags, smollm2):
    ask = ("plan", smollm2, "--max-memory", f"cpu={budget}", "--no-offload", "--context", 64)
    assert flags in [entry["flags"] for entry in run_json(*ask, status=3)["suggestions"]]
    run(*ask, *flags)


def test_a_baseline_is_not_quantized(base, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": TOKENS}])
    found = run_json("eval", base, "--dataset", rows, "--baseline", base, *BOTH)
    ours = our_logits(base, TOKENS, tmp_path, *FLOAT, *BOTH)
    expected = mean_kl(their_logits(load(base), TOKENS)[:-1], ours[:-1])
    assert found["kl_divergence"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("flags", [[], ["--max-memory", "cpu=32MiB", "--threads", 6]])
def test_peak_memory_is_that_of_the_quantized_model(flags, smollm2):
    ask = [smollm2, "--prompt", "Hi", "--max-new-tokens", 2, "--quantize", "FP8_BLOCK", *flags]
    plan = run_json("plan", *ask)
    assert plan["devices"][0]["weights_bytes"] + plan["offloaded_bytes"] < 165e6  # Of 269e6.
    assert plan["host_overhead_bytes"] < 64e6
    assert peak_of("generate", *ask)[0] <= plan["predicted_peak_rss_bytes"]


def test_a_tiny_budget_stays_within_the_prediction(base, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": TOKENS}])
    ask = [base, "--input", rows, "--max-new-tokens", 2, *BOTH, *STREAMED]
    assert peak_of("generate", *ask)[0] <= run_json("plan", *ask)["predicted_peak_rss_bytes"]


@pytest.mark.parametrize("scheme", [None, "W4A16", "W8A16", "MXFP4A16", "FP8_DYNAMIC"])
def test_default_activations_cost_under_half_a_percent_of_perplexity(scheme, smollm2, tmp_path):
    # KL is the expected rise of the loss. The rise on one text needs 10,000 tokens to settle.
    # The KL needs about 1,000, because a rare token is a thousand times as sensitive as the rest.
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    ask = (smollm2, tokenizer.encode((ROOT / "LICENSE").read_text()).ids[:1024], tmp_path)
    ask += ("--quantize", scheme, "--quantize-head", "W8A16") if scheme else ()
    assert math.exp(mean_kl(our_logits(*ask, *FLOAT), our_logits(*ask))) < 1.005


def test_a_row_does_not_depend_on_its_batch_the_budget_or_the_threads(smollm2, tmp_path):
    ids = (
        Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
        .encode((ROOT / "LICENSE").read_text())
        .ids
    )
    # The longest prompt spans several of attention's key ranges.
    prompts = [ids[start : start + count] for start, count in enumerate((1, 5, 9, 30, 70, 600), 40)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": prompt} for prompt in prompts])

    def answers(*flags):
        found = run_rows(
            "generate", smollm2, "--input", rows, "--max-new-tokens", 24, *BOTH, *flags
        )
        return [row["token_ids"] for row in found]

    alone = answers("--batch", 1)
    assert answers("--batch", 6) == alone
    assert answers("--batch", 3, "--threads", 1, "--max-memory", "cpu=90MiB") == alone


@pytest.mark.parametrize("flags", [("--threads", 1), ("--threads", 3), STREAMED])
def test_logits_are_equal_bit_for_bit_in_any_placement(flags, base, tmp_path):
    ask = (base, TOKENS, tmp_path, *BOTH)
    assert torch.equal(our_logits(*ask, *flags), our_logits(*ask))
