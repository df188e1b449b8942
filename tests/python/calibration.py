"""What the tests of one-shot compression share."""

from program import run, run_json, write_rows
from quantized import upstream
from tiny import load, mean_kl, some_tokens, their_logits

# Few different tokens make inputs alike, as real text does.
SAMPLES = [some_tokens(48 + seed, seed, vocabulary=24) for seed in range(14)]
HELD_OUT = some_tokens(60, 99, vocabulary=24)


def dataset(scratch, samples=SAMPLES):
    return write_rows(scratch / "data.jsonl", [{"input_ids": ids} for ids in samples])


def calibrate(model, output, *flags, samples=SAMPLES, **options):
    data = ("--dataset", dataset(output.parent, samples), "--no-shuffle")
    return run_json("compress", model, "--output", output, *data, *flags, **options)


def refusal(model, output, *flags, status=2, **options):
    return run("compress", model, "--output", output, *flags, status=status, **options).stderr


def divergence(original, folder, rounded=False):
    return mean_kl(
        their_logits(load(original), HELD_OUT), their_logits(upstream(folder, rounded), HELD_OUT)
    )


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
