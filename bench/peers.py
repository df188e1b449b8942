"""shardfit beside llama.cpp, ik_llama.cpp, vLLM, transformers with accelerate and llm-compressor,
at equal threads. It prints ratios and our share of the hardware's ceilings, and draws the README's
chart."""

import json
import platform
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import ceilings
import chart
import llama_cpp
import offload
import quality
import vllm_cpu
from harness import SHARDFIT, WORK, Figures, Load, interleave, make_parser, output_of
from llama_cpp import MODELS, ON_CPU, TRAINED, WIDTHS, quantizing

import compress

LOADS = {
    "short": Load(),
    "long": Load(prompt_tokens=4096, after_prompt=True),
    "batch": Load(prompt_tokens=16, new_tokens=32, batch=32, after_prompt=True),
}
PARTS = [*LOADS, "transformers", "compress"]
# llm-compressor refuses groups of 128 in the 576 columns of SmolLM2.
COMPRESSED = "FP8_DYNAMIC"
PHASES = ("prefill", "decode")

Engine = Callable[[Load], Figures]


def ours(folder: Path, threads: int, scheme: str | None, load: Load) -> Figures:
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


def quantized_weights(
    arguments: Namespace, name: str, bits: int
) -> dict[str, tuple[float, Callable[[], float]]]:
    """Gives each engine's bits per weight, and the function that measures its KL divergence."""
    scheme, kind = WIDTHS[bits]
    folder, gguf = llama_cpp.files(arguments.source, name, bits)
    flags, text = quantizing(scheme), arguments.text
    in_bits = partial(quality.bits_per_weight, folder)
    weights: dict[str, tuple[float, Callable[[], float]]] = {
        f"shardfit {scheme}": (
            in_bits(quality.planned_bytes(folder, *flags)),
            partial(quality.evaluated, folder, folder, text, *flags, "--activations", "auto"),
        ),
        f"GGUF {kind.upper()}": (
            in_bits(gguf.stat().st_size),
            partial(quality.of_gguf, folder, gguf, text),
        ),
    }
    if arguments.vllm:
        saved = vllm_cpu.checkpoint(name, folder, bits)
        weights[f"vLLM {vllm_cpu.SCHEMES[bits]}"] = (
            in_bits(quality.planned_bytes(saved)),
            partial(quality.evaluated, folder, saved, text),
        )
    return weights


def qualities(arguments: Namespace, name: str, bits: int) -> list[str]:
    """Describes each engine's weights. Random weights have no useful KL, so SmolLM2's stands in."""
    if WIDTHS[bits][0] is None:
        return []
    weights = quantized_weights(arguments, name, bits)
    lines = {engine: f"{engine}: {size:.1f} bits" for engine, (size, _) in weights.items()}
    if arguments.text:
        trained = weights if name in TRAINED else quantized_weights(arguments, "1.7b", bits)
        for engine, (_, divergence) in trained.items():
            lines[engine] += f", KL {divergence():.2g}"
    return list(lines.values())


def engines(
    arguments: Namespace, stack: ExitStack, name: str, bits: int, folder: Path, gguf: Path
) -> dict[str, Engine]:
    threads = arguments.threads
    found: dict[str, Engine] = {"shardfit": partial(ours, folder, threads, WIDTHS[bits][0])}
    theirs = partial(llama_cpp.measure, arguments.source, gguf, threads=threads)
    found["llama.cpp"] = partial(theirs, flash=False)
    found["llama.cpp, flash attention"] = partial(theirs, flash=True)
    if arguments.ik:
        found["ik_llama.cpp"] = partial(
            llama_cpp.measure, arguments.ik, gguf, threads=threads, flash=True
        )
    if arguments.vllm:
        loads = [LOADS[part] for part in arguments.parts if part in LOADS]
        context = max(load.prompt_tokens + load.new_tokens + 1 for load in loads)
        saved = vllm_cpu.checkpoint(name, folder, bits)
        found["vLLM"] = stack.enter_context(
            vllm_cpu.loaded(arguments.vllm, saved, context, threads)
        )
    return found


def compare_engines(
    rivals: dict[str, Engine], load: Load, rounds: int
) -> tuple[Figures, chart.Leads, str]:
    """Returns our figures, our leads over the fastest peers, and a line that gives every ratio."""
    medians = interleave({name: partial(run, load) for name, run in rivals.items()}, rounds)
    leads = {peer: lead(medians, peer) for peer in list(rivals)[1:] if "," not in peer}
    ratios = (
        f"{found['prefill']:.2f}x and {found['decode']:.2f}x over {peer}"
        for peer, found in leads.items()
    )
    least = {phase: min((found[phase], peer) for peer, found in leads.items()) for phase in PHASES}
    return medians["shardfit"], least, ", ".join(ratios)


def against_engines(arguments: Namespace, summary: list[str]) -> None:
    peaks = ceilings.peaks(arguments.threads)
    summary += [f"Peak at {bits} bits: {rate / 1e9:.0f} GOP/s" for bits, rate in peaks.items()]
    charted = {}
    for name, bits, folder, gguf in llama_cpp.cases(arguments):
        label = f"{name.upper()}, {bits} bits"
        costs = qualities(arguments, name, bits)
        summary += [f"{label}: {cost}" for cost in costs]
        with ExitStack() as stack:
            rivals = engines(arguments, stack, name, bits, folder, gguf)
            for part in (part for part in arguments.parts if part in LOADS):
                print(f"{label}, {part}", flush=True)
                load = replace(LOADS[part], repetitions=3 if name == "135m" else 1)
                found, leads, ratios = compare_engines(rivals, load, arguments.rounds)
                summary.append(f"{label}, {part}, prefill and decode: {ratios}")
                shares = [f"decode {found['bandwidth share']:.0%} of bandwidth"]
                if bits in peaks and name != "moe":
                    rate = found["prefill"] * ceilings.operations_per_token(folder)
                    shares.insert(0, f"prefill {rate / peaks[bits]:.0%} of arithmetic")
                summary.append(f"{label}, {part}, weights alone: {', '.join(shares)}")
                if part == "short":
                    charted["\n".join([label, *costs])] = leads
    if charted:
        title = f"Speed over the fastest peer's, on {arguments.threads} cores of {arguments.cpu}"
        chart.draw(charted, title, arguments.chart)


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


def main() -> None:
    parser = make_parser(__doc__)
    llama_cpp.add_arguments(parser, "llama-bench, llama-batched-bench and llama-quantize")
    parser.add_argument(
        "--ik", type=Path, help="ik_llama.cpp's source, with the same two benchmarks"
    )
    parser.add_argument("--vllm", type=Path, help="the Python of an environment with vLLM for CPUs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--text", type=Path, help="plain text on which to measure KL divergence")
    parser.add_argument("--cpu", default=platform.machine(), help="the CPU's name in the chart")
    parser.add_argument("--chart", type=Path, default=WORK / "speed.svg")
    arguments = parser.parse_args()

    summary: list[str] = []
    try:
        if LOADS.keys() & arguments.parts:
            against_engines(arguments, summary)
        for name in arguments.models:
            if "transformers" in arguments.parts:
                against_transformers(arguments, name, summary)
            if "compress" in arguments.parts:
                against_llm_compressor(arguments, name, summary)
    finally:
        print("", *summary, sep="\n")


if __name__ == "__main__":
    main()
