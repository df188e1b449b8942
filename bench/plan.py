"""The time of a whole `shardfit plan` process, from the headers of Llama-3-70B's shape (723
tensors) and of DeepSeek-V3's (91,991), with a warm page cache."""

import functools
import tempfile
import time
from pathlib import Path

from harness import SHARDFIT, Figures, interleave, make_parser, output_of
from hollow import DEEPSEEK_V3, LLAMA_70B, write_hollow

MODELS = {"70B": (LLAMA_70B, 30), "671B": (DEEPSEEK_V3, 163)}
BUDGETS = {
    "8 GPUs": ",".join(f"{gpu}=140GiB" for gpu in range(8)),
    "2 GPUs and host": "0=24GiB,1=24GiB,cpu=768GiB",
    "2 GPUs, host and disk": "0=24GiB,1=24GiB,cpu=64GiB",
    "host and disk": "cpu=32GiB",
}


def timed(*flags: object) -> Figures:
    began = time.perf_counter()
    output_of(SHARDFIT, "plan", *flags, "--json")
    return {"ms": 1000 * (time.perf_counter() - began)}


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as work:
        cases = {}
        for name, (config, shards) in MODELS.items():
            folder = write_hollow(Path(work) / name, config, shards)
            for devices, budgets in BUDGETS.items():
                flags = ["--max-memory", budgets, "--threads", arguments.threads]
                cases[f"{name} on {devices}"] = functools.partial(timed, folder, *flags)
        interleave(cases, arguments.rounds)


if __name__ == "__main__":
    main()
