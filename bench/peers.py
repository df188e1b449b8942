"""shardfit beside llama.cpp, ik_llama.cpp, transformers with accelerate and llm-compressor, at
equal threads and matched bits. It prints ratios and our share of the hardware's ceilings, and draws
the README's chart."""

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import ceilings
import chart
import llama_cpp
import offload
from harness import SHARDFIT, WORK, Figures, Load, interleave, make_parser, output_of
from llama_cpp import MODELS, ON_CPU, WIDTHS, quantizing

import compress

LOADS = {
    "short": Load(),
    "long": Load(prompt_tokens=4096, after_prompt=True),
    "batch": Load(prompt_tokens=64, new_tokens=32, batch=8, after_prompt=True),
}
PARTS = [*LOADS, "transformers", "compress"]
# llm-compressor refuses groups of 128 in the 576 columns of SmolLM2.
COMPRESSED = "FP8_DYNAMIC"
PHASES = ("prefill", "decode")


def our_bytes(folder: Path, scheme: str | None) -> int:
    plan = json.loads(output_of(SHARDFIT, "plan", folder, *ON_CPU, *quantizing(scheme), "--json"))
    return sum(device["weights_bytes"] for device in plan["devices"])


def ours(folder: Path, load: Load, threads: int, scheme: str | None) -> Figures:
    flags = ["--prompt-tokens", load.prompt_tokens, "--new-tokens", load.new_tokens]
    flags += ["--batch", load.batch, "--repetitions", load.repetitions, "--threads", threads]
    flags += [*ON_CPU, *quantizing(scheme), *(["--after-prompt"] if load.after_prompt else [])]
    result = json.loads(output_of(SHARDFIT, "bench", folder, *flags, "--json"))
    figures = {phase: result[f"{phase}_tokens_per_second"] for phase in PHASES}
    return figures | {"bandwidth share": result["bandwidth_share"]}


def lead(medians: dict[str, Figures], peer: str) -> Figures:
    """Over the best of the peer's settings."""
    theirs = [figures for name, figures in medians.items() if name.split(",")[0] == peer]
    found = medians["shardfit"]
    return {
        key: found[key] / max(some.get(key, 0) for some in theirs) for key in PHASES if key in found
    }


def against_llama_cpp(arguments: Namespace, part: str, summary: list[str]) -> dict[str, Figures]:
    leads = {}
    peaks = ceilings.peaks(arguments.threads)
    print(
        "Peaks:",
        ", ".join(f"{rate / 1e9:.0f} GOP/s at {bits} bits" for bits, rate in peaks.items()),
    )
    for name, bits, folder, gguf in llama_cpp.cases(arguments):
        scheme, kind, floats = WIDTHS[bits]
        label = f"{name.upper()} {f'{scheme} / {kind.upper()}' if scheme else kind}"
        print(f"{label}, {part}: {our_bytes(folder, scheme):,} bytes / {gguf.stat().st_size:,}")
        load = replace(LOADS[part], repetitions=3 if (name, part) == ("135m", "short") else 1)
        us = partial(ours, folder, load, arguments.threads)
        rivals: dict[str, Callable[[], Figures]] = {"shardfit": partial(us, scheme)}
        theirs = partial(llama_cpp.measure, gguf=gguf, load=load, threads=arguments.threads)
        rivals["llama.cpp"] = partial(theirs, arguments.source, flash=False)
        rivals["llama.cpp, flash attention"] = partial(theirs, arguments.source, flash=True)
        if arguments.ik:
            rivals["ik_llama.cpp"] = partial(theirs, arguments.ik, flash=True)
        if floats and arguments.floats:
            rivals[floats] = partial(us, floats)
        medians = interleave(rivals, arguments.rounds)

        found = medians["shardfit"]
        for peer in (rival for rival in rivals if rival != "shardfit" and "," not in rival):
            ratios = ", ".join(f"{key} {value:.2f}x" for key, value in lead(medians, peer).items())
            summary.append(f"{label}, {part}, over {peer}: {ratios}")
        shares = [f"decode {found['bandwidth share']:.0%} of bandwidth"]
        if bits in peaks:
            rate = found["prefill"] * ceilings.operations_per_token(folder)
            shares.insert(0, f"prefill {rate / peaks[bits]:.0%} of arithmetic")
        summary.append(f"{label}, {part}, weights alone: {', '.join(shares)}")
        leads[label] = lead(medians, "llama.cpp")
    return leads


def against_transformers(arguments: Namespace, name: str, summary: list[str]) -> None:
    for setting, share in (("in memory", 1), ("half on disk", 0.5)):
        print(f"{name.upper()} bf16, {setting}")
        medians = offload.compare(MODELS[name](), share, arguments.threads, arguments.rounds)
        ratios = [f"{key} {value:.1f}x" for key, value in lead(medians, "transformers").items()]
        memory = medians["shardfit"]["peak MiB"] / medians["transformers"]["peak MiB"]
        ratios.append(f"memory {memory:.2f}")
        summary.append(f"{name.upper()} bf16, {setting}, over transformers: {', '.join(ratios)}")


def against_llm_compressor(arguments: Namespace, name: str, summary: list[str]) -> None:
    print(f"{name.upper()} to {COMPRESSED}")
    medians = compress.compare(MODELS[name](), COMPRESSED, arguments.threads, arguments.rounds)
    found = medians.pop("shardfit")
    seconds, memory = (
        min(some[key] for some in medians.values()) for key in ("seconds", "peak MiB")
    )
    summary.append(
        f"{name.upper()} to {COMPRESSED}, over llm-compressor: "
        f"{seconds / found['seconds']:.1f}x, memory {found['peak MiB'] / memory:.3f}"
    )


def run_part(arguments: Namespace, part: str, summary: list[str]) -> None:
    if part in LOADS:
        leads = against_llama_cpp(arguments, part, summary)
        if part == "short":
            title = f"Speed over llama.cpp's, on {arguments.threads} threads"
            chart.draw(leads, title, arguments.chart)
        return
    compare = against_llm_compressor if part == "compress" else against_transformers
    for name in arguments.models:
        compare(arguments, name, summary)


def main() -> None:
    parser = make_parser(__doc__)
    llama_cpp.add_arguments(parser, "llama-bench, llama-batched-bench and llama-quantize")
    parser.add_argument(
        "--ik", type=Path, help="ik_llama.cpp's source, with the same two benchmarks"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--floats", action="store_true", help="also our FP8 and MXFP4")
    parser.add_argument("--chart", type=Path, default=WORK / "speed.svg")
    arguments = parser.parse_args()

    summary: list[str] = []
    try:
        for part in arguments.parts:
            run_part(arguments, part, summary)
    finally:
        print("", *summary, sep="\n")


if __name__ == "__main__":
    main()
