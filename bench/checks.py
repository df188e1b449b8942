"""What the checks of devices and links cost SmolLM2-135M on two devices, against --no-checks.

A token's guard takes less than the noise in its time. So it is also timed on a model of the same
width and depth that has almost no weights.
"""

import json
import time
from functools import partial
from pathlib import Path

from harness import SHARDFIT, WORK, Figures, interleave, make_parser, output_of, smollm2
from shapes import random_model

PLACEMENTS = {
    "layer split": ["--devices", "cpu:0,cpu:1", "--device-map", "balanced"],
    "two ranks": ["--tp", "2"],
}


def token_ms(model: Path, repetitions: int, *flags: object) -> float:
    sizes = ["--prompt-tokens", 0, "--new-tokens", 8, "--repetitions", repetitions]
    result = json.loads(output_of(SHARDFIT, "bench", model, *sizes, *flags, "--json"))
    return 1e3 / float(result["decode_tokens_per_second"])


def measured(model: Path, thin: Path, *flags: object) -> Figures:
    began = time.perf_counter()
    output_of(SHARDFIT, "generate", model, "--raw", "--prompt", "A", "--max-new-tokens", 1, *flags)
    return {
        "start-up": 1e3 * (time.perf_counter() - began),
        "token": token_ms(model, 3, *flags),
        "thin token": token_ms(thin, 50, *flags),
    }


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    models = smollm2(), random_model("thin", WORK)
    for name, flags in PLACEMENTS.items():
        run = partial(measured, *models, *flags, "--threads", arguments.threads)
        rivals = {switch: partial(run, switch) for switch in ("--checks", "--no-checks")}
        checked, plain = interleave(rivals, arguments.rounds).values()
        added = {key: checked[key] - plain[key] for key in plain}
        print(
            f"{name}: start-up {added['start-up']:+.0f} ms, "
            f"decode {added['token'] / plain['token']:+.1%}, "
            f"the guard alone {1e3 * added['thin token']:+.0f} µs "
            f"or {added['thin token'] / plain['token']:+.2%}"
        )


if __name__ == "__main__":
    main()
