"""Decode against accelerate's disk offload, with a warm page cache: SmolLM2-135M in 128 MiB, or a
random qwen3_moe in a third of its size."""

import json
import sys
import tempfile
import time
from pathlib import Path

from harness import SHARDFIT, WORK, Figures, interleave, make_parser, output_of, smollm2
from shapes import random_model

NEW_TOKENS = 64


def decode_with_accelerate(folder: str, budget: int, threads: int) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as offload:
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map="auto", max_memory={"cpu": budget}, offload_folder=offload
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
    figures = {"decode": result["decode_tokens_per_second"], "peak MiB": peak_mib}
    if "disk_bytes_per_token" in result:
        figures["MB read a token"] = result["disk_bytes_per_token"] / 1e6
    return figures


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", choices=["smollm2", "experts"], default="smollm2")
    parser.add_argument("--peer", action="store_true", help="run only accelerate")
    arguments = parser.parse_args()
    if arguments.model == "smollm2":
        folder, budget = smollm2(), 128 << 20
    else:
        folder = random_model("experts", WORK)
        budget = sum(file.stat().st_size for file in folder.glob("*.safetensors")) // 3
    if arguments.peer:
        rate = decode_with_accelerate(str(folder), budget, arguments.threads)
        print(json.dumps({"decode_tokens_per_second": rate}))
        return

    sizes = ["--prompt-tokens", 0, "--new-tokens", NEW_TOKENS, "--repetitions", 1]
    limits = ["--max-memory", f"cpu={budget}", "--threads", arguments.threads]
    rivals = {
        "shardfit": lambda: measured(SHARDFIT, "bench", folder, *sizes, *limits, "--json"),
        "accelerate": lambda: measured(sys.executable, __file__, *sys.argv[1:], "--peer"),
    }
    found, peer = interleave(rivals, arguments.rounds).values()
    print(f"decode in {budget >> 20} MiB: {found['decode'] / peer['decode']:.1f}x")


if __name__ == "__main__":
    main()
