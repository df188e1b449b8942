"""The models at 16, 8 and 4 bits, and their speed in a llama.cpp that was built for this CPU."""

import json
import shutil
import statistics
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

from harness import WORK, Figures, Load, output_of, smollm2
from shapes import random_model

ON_CPU = ["--devices", "cpu"]

# For each width: our scheme and llama.cpp's type.
WIDTHS = {16: (None, "bf16"), 8: ("W8A16", "q8_0"), 4: ("W4A16", "q4_0")}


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


TRAINED = {size.lower(): partial(smollm2, size) for size in ("135M", "1.7B")}
RANDOM = ("1b", "moe", "large_moe", "qwen3_5")
MODELS = TRAINED | {name: partial(with_tokenizer, name) for name in RANDOM}


def add_arguments(parser: ArgumentParser, programs: str) -> None:
    parser.add_argument("source", type=Path, help=f"llama.cpp's source, with {programs} built")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["135m", "1b"])
    parser.add_argument("--bits", nargs="+", type=int, choices=WIDTHS, default=list(WIDTHS))


def files(source: Path, name: str, bits: int) -> tuple[Path, Path]:
    """Returns a model's folder, and its GGUF file at that width."""
    folder = MODELS[name]()
    return folder, quantized(source, converted(source, name, folder), WIDTHS[bits][1])


def cases(arguments: Namespace) -> Iterator[tuple[str, int, Path, Path]]:
    """Each model's name, bits, folder and GGUF file that the arguments ask for."""
    for name, bits in product(arguments.models, arguments.bits):
        yield name, bits, *files(arguments.source, name, bits)


def from_empty(source: Path, gguf: Path, load: Load, threads: int, flash: bool) -> Figures:
    sizes = ["-p", load.prompt_tokens, "-n", load.new_tokens, "-r", load.repetitions]
    flags = [*sizes, "-t", threads, "-fa", int(flash), "-o", "json"]
    tests = json.loads(output_of(source / "build/bin/llama-bench", "-m", gguf, *flags))
    return {
        "prefill" if t["n_prompt"] else "decode": statistics.median(t["samples_ts"]) for t in tests
    }


def after_prompt(source: Path, gguf: Path, load: Load, threads: int, flash: bool) -> Figures:
    context = load.batch * (load.prompt_tokens + load.new_tokens) + 256
    sizes = ["-npp", load.prompt_tokens, "-ntg", load.new_tokens, "-npl", load.batch, "-c", context]
    flags = [*sizes, "-t", threads, "-tb", threads, "-fa", "on" if flash else "off"]
    program = source / "build/bin/llama-batched-bench"
    # ik_llama.cpp prints its table to standard error.
    text = output_of(program, "-m", gguf, *flags, with_errors=True)
    rows = [line.split("|") for line in text.splitlines() if line.count("|") == 11]
    last = {name.strip(): value for name, value in zip(rows[0], rows[-1], strict=True)}
    return {"prefill": float(last["S_PP t/s"]), "decode": float(last["S_TG t/s"])}


def measure(source: Path, gguf: Path, load: Load, threads: int, flash: bool) -> Figures:
    return (after_prompt if load.after_prompt else from_empty)(source, gguf, load, threads, flash)
