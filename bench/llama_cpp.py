"""Prefill and decode at 16, 8 and 4 bits, against a llama.cpp that was built for this CPU."""

import json
import shutil
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

from harness import SHARDFIT, WORK, Figures, interleave, make_parser, output_of, smollm2
from shapes import random_model

PROMPT_TOKENS = 512
NEW_TOKENS = 64
ON_CPU = ["--devices", "cpu"]

# For each width: our scheme, llama.cpp's type, and our float format of the same width.
WIDTHS = {
    16: (None, "bf16", None),
    8: ("W8A16", "q8_0", "FP8_BLOCK"),
    4: ("W4A16", "q4_0", "MXFP4A16"),
}


def with_tokenizer(shape: str) -> Path:
    folder = random_model(shape, WORK)
    # The converter wants a tokenizer, and pads any to the vocabulary.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2() / name, folder / name)
    return folder


def converted(source: Path, name: str, folder: Path) -> Path:
    gguf = WORK / f"{name}-bf16.gguf"
    if not gguf.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        unfinished = gguf.with_suffix(".part")
        converter = source / "convert_hf_to_gguf.py"
        flags = ["--outtype", "bf16", *(["--no-mtp"] if name == "qwen3_5" else [])]
        output_of(sys.executable, converter, folder, *flags, "--outfile", unfinished)
        unfinished.rename(gguf)
    return gguf


def quantized(source: Path, dense: Path, kind: str) -> Path:
    """With the embedding, which is also the head, at 8 bits."""
    gguf = dense.with_name(dense.name.replace("bf16", kind))
    if not gguf.exists():
        unfinished = gguf.with_suffix(".part")
        flags = ["--token-embedding-type", "q8_0"]
        output_of(source / "build/bin/llama-quantize", *flags, dense, unfinished, kind)
        unfinished.rename(gguf)
    return gguf


def quantizing(scheme: str | None) -> list[str]:
    return ["--quantize", scheme, "--quantize-head", "W8A16"] if scheme else []


def our_bytes(folder: Path, scheme: str | None) -> int:
    plan = json.loads(output_of(SHARDFIT, "plan", folder, *ON_CPU, *quantizing(scheme), "--json"))
    return sum(device["weights_bytes"] for device in plan["devices"])


def ours(folder: Path, threads: int, repetitions: int, scheme: str | None) -> Figures:
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS]
    flags = [*ON_CPU, *quantizing(scheme), "--threads", threads, "--repetitions", repetitions]
    result = json.loads(output_of(SHARDFIT, "bench", folder, *sizes, *flags, "--json"))
    return {
        "prefill": result["prefill_tokens_per_second"],
        "decode": result["decode_tokens_per_second"],
        "bandwidth share": result["bandwidth_share"],
    }


def theirs(source: Path, gguf: Path, threads: int, repetitions: int, flash: int) -> Figures:
    flags = ["-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-t", threads, "-r", repetitions, "-fa", flash]
    tests = json.loads(
        output_of(source / "build/bin/llama-bench", "-m", gguf, *flags, "-o", "json")
    )
    return {
        "prefill" if t["n_prompt"] else "decode": statistics.median(t["samples_ts"]) for t in tests
    }


MODELS = {"135m": smollm2} | {name: partial(with_tokenizer, name) for name in ("1b", "qwen3_5")}


def cases(
    description: str | None, program: str
) -> Iterator[tuple[Namespace, str, int, Path, Path]]:
    """The arguments, with each model's name, bits, folder and GGUF file that they ask for."""
    parser = make_parser(description)
    parser.add_argument(
        "source", type=Path, help=f"llama.cpp's source, with {program} and llama-quantize built"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["135m", "1b"])
    parser.add_argument("--bits", nargs="+", type=int, choices=WIDTHS, default=list(WIDTHS))
    arguments = parser.parse_args()
    for name, bits in product(arguments.models, arguments.bits):
        folder = MODELS[name]()
        dense = converted(arguments.source, name, folder)
        yield arguments, name, bits, folder, quantized(arguments.source, dense, WIDTHS[bits][1])


def main() -> None:
    for arguments, name, bits, folder, gguf in cases(__doc__, "llama-bench"):
        repetitions = 3 if name == "135m" else 1
        scheme, kind, floats = WIDTHS[bits]
        label = f"{name} {scheme or kind}"
        print(
            f"{label}: {our_bytes(folder, scheme):,} bytes here, {gguf.stat().st_size:,} as {kind}"
            " GGUF; tokens a second"
        )
        us = partial(ours, folder, arguments.threads, repetitions)
        peer = partial(theirs, arguments.source, gguf, arguments.threads, repetitions)
        peers = {"llama.cpp": partial(peer, 0), "llama.cpp, flash attention": partial(peer, 1)}
        rivals = {"shardfit": partial(us, scheme), **peers}
        if floats:
            rivals[floats] = partial(us, floats)
        medians = interleave(rivals, arguments.rounds)
        found = medians["shardfit"]
        for key in ("prefill", "decode"):
            print(f"{label} {key}: {found[key] / max(medians[other][key] for other in peers):.2f}x")
        if floats:
            share = medians[floats]["decode"] / found["decode"]
            size = our_bytes(folder, floats)
            print(f"{name} {floats} decode: {share:.0%} of {scheme}, with {size:,} bytes")


if __name__ == "__main__":
    main()
