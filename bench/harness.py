"""What the benchmarks share: the program, the models and interleaved timing."""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARDFIT = Path(os.environ.get("SHARDFIT_PROGRAM", ROOT / "build/bin/shardfit"))
WORK = ROOT / "build/bench"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, float]


@dataclass(frozen=True)
class Load:
    """What a model is given to do. Prefill has logits for the last token only."""

    prompt_tokens: int = 512
    new_tokens: int = 64
    batch: int = 1
    after_prompt: bool = False  # Else decode starts from an empty context.
    repetitions: int = 1


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def output_of(*command: object, with_errors: bool = False) -> str:
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + (done.stderr if with_errors else "")


def usage_of(*command: object) -> tuple[str, Figures]:
    """Its output, and what the whole process took."""
    with tempfile.NamedTemporaryFile("r") as usage:
        output = output_of("/usr/bin/time", "-f", "%e %M", "-o", usage.name, *command)
        seconds, kibibytes = map(float, usage.read().split())
    return output, {"seconds": seconds, "peak MiB": kibibytes / 1024}


def smollm2(size: str = "135M") -> Path:
    return Path(output_of(SHARDFIT, "download", SMOLLM2.replace("135M", size)).strip())


def interleave(rivals: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """Runs the rivals in turn, so that noise falls on all alike, and gives each figure's median."""
    runs: dict[str, list[Figures]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, measure in rivals.items():
            runs[name].append(measure())
    medians: dict[str, Figures] = {name: {} for name in rivals}
    for name, results in runs.items():
        for key in results[0]:
            values = [result[key] for result in results]
            median = medians[name][key] = statistics.median(values)
            print(f"  {name:30} {key:16} {median:9.3f}  ({min(values):.3f} to {max(values):.3f})")
    return medians
