"""Tensor-parallel ranks of one thread each against one process with as many threads, on a
1B-class bf16 model."""

import json
from functools import partial

from harness import SHARDFIT, WORK, Figures, interleave, make_parser, output_of
from shapes import random_model


def measured(*command: object) -> Figures:
    result = json.loads(output_of(*command, "--json"))
    return {phase: result[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode")}


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    count = arguments.threads
    sizes = ["--prompt-tokens", 128, "--new-tokens", 32, "--repetitions", 1]
    bench = [SHARDFIT, "bench", random_model("1b", WORK), *sizes]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", count]
    rivals = {
        "one process": partial(measured, *bench, "--threads", count),
        "ranks as threads": partial(measured, *bench, "--tp", count, "--threads", count),
        "ranks under MPI": partial(measured, *mpirun, *bench, "--tp", count, "--threads", 1),
    }
    medians = interleave(rivals, arguments.rounds)
    alone = medians.pop("one process")
    for name, found in medians.items():
        ratios = ", ".join(f"{phase} {found[phase] / alone[phase]:.2f}x" for phase in alone)
        print(f"{name}: {ratios}")


if __name__ == "__main__":
    main()
