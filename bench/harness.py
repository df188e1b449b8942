"""What the benchmarks share: the program, the models and interleaved timing."""

import argparse
import os
import statistics
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARDFIT = Path(os.environ.get("SHARDFIT_PROGRAM", ROOT / "build/bin/shardfit"))
WORK = ROOT / "build/bench"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, float]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def output_of(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def smollm2() -> Path:
    return Path(output_of(SHARDFIT, "download", SMOLLM2).strip())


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
