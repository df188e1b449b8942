"""eval and bench."""

import math

import pytest
import torch
from families import make_family
from program import run, run_json, write_rows
from tiny import load, make_model, mean_kl, some_tokens, their_logits
from tokenizers import Tokenizer


def perplexity(logits, samples):
    targets = torch.tensor([token for sample in samples for token in sample[1:]])
    return math.exp(torch.nn.functional.cross_entropy(logits, targets).item())


def scored_logits(folder, samples):
    model = load(folder)
    return torch.cat([their_logits(model, sample)[:-1] for sample in samples])


@pytest.mark.parametrize("flags", [[], ["--max-memory", "cpu=900000"]])
def test_eval_with_a_baseline_matches_transformers(flags, llama, tmp_path):
    other = make_model(tmp_path / "other", "qwen2", seed=1)
    samples = [some_tokens(count, seed=count) for count in (70, 1, 2, 33, 90, 9)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids} for ids in samples])
    found = run_json(
        "eval",
        llama,
        "--dataset",
        rows,
        "--baseline",
        other,
        "--max-seq-length",
        64,
        "--max-samples",
        5,
        *flags,
    )

    samples = [sample[:64] for sample in samples[:5]]
    model, baseline = scored_logits(llama, samples), scored_logits(other, samples)
    assert found["tokens"] == 63 + 1 + 32 + 63
    assert found["perplexity"] == pytest.approx(perplexity(model, samples), rel=1e-4)
    assert found["baseline_perplexity"] == pytest.approx(perplexity(baseline, samples), rel=1e-4)
    assert found["kl_divergence"] == pytest.approx(mean_kl(baseline, model), rel=1e-4)
    assert found["top1_agreement"] == (model.argmax(1) == baseline.argmax(1)).double().mean().item()


def test_eval_cuts_plain_text_into_windows(smollm2, tmp_path):
    text = " ".join(f"Line {i} tells of {i * i} sheep.\n" for i in range(14))
    (tmp_path / "text.txt").write_text(text)
    ids = Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    samples = [ids[start : start + 64] for start in range(0, len(ids) - 63, 64)]
    found = run_json("eval", smollm2, "--dataset", tmp_path / "text.txt", "--max-seq-length", 64)
    assert found["tokens"] == 63 * len(samples)
    assert found["perplexity"] == pytest.approx(
        perplexity(scored_logits(smollm2, samples), samples), rel=1e-4
    )


def test_eval_needs_something_to_score(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [4]}])
    assert "no sample of two tokens" in run("eval", llama, "--dataset", rows, status=2).stderr


def test_bench_reports_each_figure(llama):
    found = run_json(
        "bench", llama, "--prompt-tokens", 20, "--new-tokens", 4, "--repetitions", 2, "--batch", 3
    )
    for field in ("prefill_tokens_per_second", "decode_tokens_per_second", "bandwidth_share"):
        assert 0 < found[field] < math.inf


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_bench_can_decode_after_its_prompt(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    ask = (
        "bench",
        folder,
        "--prompt-tokens",
        20,
        "--new-tokens",
        4,
        "--batch",
        2,
        "--after-prompt",
    )
    assert 0 < run_json(*ask, "--context", 24)["decode_tokens_per_second"] < math.inf
    assert "a context of 24" in run(*ask, "--context", 23, status=2).stderr


def test_bandwidth_share_counts_the_disk(smollm2):
    ask = ["--prompt-tokens", 0, "--new-tokens", 2, "--repetitions", 1, "--max-memory", "cpu=1MiB"]
    found = run_json("bench", smollm2, *ask)
    decoded_bytes = found["decode_tokens_per_second"] * 269_030_016
    assert found["bandwidth_share"] == pytest.approx(decoded_bytes / found["read_bytes_per_second"])


def test_a_model_and_its_baseline_share_the_budget(llama, tmp_path):
    small = make_model(tmp_path / "small", dtype=torch.bfloat16)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": some_tokens(200)}])
    ask = ["eval", small, "--dataset", rows, "--no-offload"]
    alone = [
        run_json(*ask[:1], m, *ask[2:], "--max-memory", "cpu=0", status=3) for m in (small, llama)
    ]
    least = sum(plan["shortfall_bytes"] for plan in alone)

    ask += ["--baseline", llama]
    assert run_json(*ask, "--max-memory", f"cpu={least}")["tokens"] == 199
    refused = run_json(*ask, "--max-memory", f"cpu={least - 50_000}", status=3)
    assert refused["shortfall_bytes"] == 50_000
    run(*ask, *refused["suggestions"][0]["flags"])
    assert "--baseline" in run(*ask[:4], *ask[5:], "--plan", "plan.json", status=2).stderr
