"""Decode of SmolLM2-135M in 128 MiB, against accelerate's disk offload. The page cache is warm."""

import json
import sys
import tempfile
import time
from pathlib import Path

from harness import SHARDFIT, Figures, interleave, make_parser, output_of, smollm2

BUDGET = "128MiB"
NEW_TOKENS = 64


def decode_with_accelerate(folder: str, threads: int) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as offload:
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map="auto", max_memory={"cpu": BUDGET}, offload_folder=offload
        )
        start = torch.tensor([[1]])
        model.generate(start, max_new_tokens=4, do_sample=False)
        began = time.perf_counter()
        model.generate(start, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
        return NEW_TOKENS / (time.perf_counter() - began)


def measured(*command: object) -> Figures:
    with tempfile.NamedTemporaryFile() as peak:
        result = json.loads(output_of("/usr/bin/time", "-f", "%M", "-o", peak.name, *command))
        peak_mib = int(Path(peak.name).read_text()) / 1024
    return {"decode": result["decode_tokens_per_second"], "peak MiB": peak_mib}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peer", help="run only accelerate, on this folder")
    arguments = parser.parse_args()
    if arguments.peer:
        rate = decode_with_accelerate(arguments.peer, arguments.threads)
        print(json.dumps({"decode_tokens_per_second": rate}))
        return

    folder, threads = smollm2(), ["--threads", arguments.threads]
    sizes = ["--prompt-tokens", 0, "--new-tokens", NEW_TOKENS, "--repetitions", 1]
    ours = [SHARDFIT, "bench", folder, "--max-memory", f"cpu={BUDGET}", *sizes, *threads, "--json"]
    rivals = {
        "shardfit": lambda: measured(*ours),
        "accelerate": lambda: measured(sys.executable, __file__, "--peer", folder, *threads),
    }
    found, peer = interleave(rivals, arguments.rounds).values()
    print(f"decode in {BUDGET}: {found['decode'] / peer['decode']:.1f}x")


if __name__ == "__main__":
    main()
