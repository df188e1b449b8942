"""Against llama.cpp on a model that really does not fit. The benchmark holds the rest of the
machine's memory, and drops the weights from the page cache before each run."""

import json
import mmap
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import llama_cpp
from generation import VARIED, rate
from harness import SHARDFIT, Figures, Load, interleave, make_parser, output_of

# Without speculation, every token reads the same bytes, so a few tokens are enough.
FEW_TOKENS = 6


def hold_all_but(free_bytes: int) -> list[mmap.mmap]:
    """Linux's estimate of free memory moves as the page cache shrinks, so this goes in steps."""
    held: list[mmap.mmap] = []
    while True:
        available = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        excess = (int(available[0]) << 10) - free_bytes
        if excess < 1 << 23:
            return held
        held.append(mmap.mmap(-1, excess // 2, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def from_disk(files: Iterable[Path], measure: Callable[[], Figures]) -> Figures:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return measure()


def theirs(source: Path, gguf: Path, threads: int, new_tokens: int) -> Figures:
    found = llama_cpp.measure(source, gguf, Load(0, new_tokens), threads, flash=True)
    return {"tokens/s": found["decode"]}


def on_random_tokens(folder: Path, new_tokens: int, *flags: object) -> Figures:
    sizes = ["--prompt-tokens", 0, "--new-tokens", new_tokens, "--repetitions", 1]
    result = json.loads(output_of(SHARDFIT, "bench", folder, *sizes, *flags, "--json"))
    return {
        "tokens/s": result["decode_tokens_per_second"],
        "MB read a token": result["disk_bytes_per_token"] / 1e6,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, with llama-bench built")
    parser.add_argument("--model", choices=["1.7b", "large_moe"], default="1.7b")
    parser.add_argument("--free", type=float, default=2, help="the GiB of memory to leave")
    parser.add_argument("--new-tokens", type=int, default=96)
    arguments = parser.parse_args()
    folder, gguf = llama_cpp.files(arguments.source, arguments.model, 16)
    common = ["--devices", "cpu", "--threads", arguments.threads]
    peer = partial(theirs, arguments.source, gguf, arguments.threads)
    if arguments.model == "large_moe":
        rivals = {
            "llama.cpp": partial(peer, arguments.new_tokens),
            "shardfit": partial(on_random_tokens, folder, arguments.new_tokens, *common),
        }
    else:
        off = ["--speculate", "off"]
        rivals = {
            "llama.cpp": partial(peer, FEW_TOKENS),
            "shardfit, off": partial(on_random_tokens, folder, FEW_TOKENS, *common, *off),
            "shardfit": partial(rate, folder, VARIED, arguments.new_tokens, *common),
        }
    files = [gguf, *folder.glob("*.safetensors")]
    os.sync()
    held = hold_all_but(int(arguments.free * 2**30))
    cold = {name: partial(from_disk, files, measure) for name, measure in rivals.items()}
    medians = interleave(cold, arguments.rounds)
    del held
    for name, found in medians.items():
        print(f"{name}: {found['tokens/s'] / medians['llama.cpp']['tokens/s']:.1f}x")
    disk = json.loads(output_of(SHARDFIT, "doctor", *common, "--json"))["disk"]
    print(f"The disk reads {disk['read_bytes_per_second'] / 1e9:.2f} GB/s.")


if __name__ == "__main__":
    main()
