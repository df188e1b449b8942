"""Against transformers with accelerate, with a warm page cache: decode with half of a model on
disk, or two thirds of a random qwen3_moe; or with all in memory, prefill and decode."""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import SHARDFIT, WORK, Figures, Load, interleave, make_parser, smollm2, usage_of
from shapes import random_model


def run_peer(folder: Path, budget: int | None, dtype: str, load: Load, threads: int) -> Figures:
    import torch
    from transformers import AutoModelForCausalLM

    def rate(prompt_tokens: int, new_tokens: int) -> float:
        prompt = torch.randint(100, 200, (1, prompt_tokens))
        began = time.perf_counter()
        model.generate(
            prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False
        )
        return max(prompt_tokens, new_tokens) / (time.perf_counter() - began)

    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as offload:
        limits = {"max_memory": {"cpu": budget}, "offload_folder": offload} if budget else {}
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map="auto", dtype=dtype, **limits
        )
        rate(1, 4)
        return {
            "prefill_tokens_per_second": load.prompt_tokens and rate(load.prompt_tokens, 1),
            "decode_tokens_per_second": rate(1, load.new_tokens),
        }


def measured(*command: object) -> Figures:
    output, usage = usage_of(*command)
    result = json.loads(output)
    figures = {phase: result[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode")}
    figures["MB read a token"] = result.get("disk_bytes_per_token", 0) / 1e6
    return {
        key: value for key, value in (figures | {"peak MiB": usage["peak MiB"]}).items() if value
    }


def compare(folder: Path, share: float, threads: int, rounds: int) -> dict[str, Figures]:
    """With that share of the weights' size as the budget, or without one if it is 1."""
    budget = int(share * sum(file.stat().st_size for file in folder.glob("*.safetensors")))
    job: list[object] = ["--new-tokens", 32, "--threads", threads]
    prompt = ["--prompt-tokens", 512 if share == 1 else 0]
    ours = [SHARDFIT, "bench", folder, *job, *prompt, "--repetitions", 1, "--json"]
    theirs = [sys.executable, __file__, *job, "--peer", folder]
    if share < 1:
        ours += ["--max-memory", f"cpu={budget}"]
        theirs += ["--budget", budget]
    rivals = {"shardfit": ours, "transformers": [*theirs, *prompt]}
    # Without instructions for bf16, PyTorch's prefill is far faster in float32.
    if share == 1 and "bf16" not in Path("/proc/cpuinfo").read_text():
        rivals["transformers"] = theirs
        rivals["transformers, float32"] = [*theirs, *prompt, "--dtype", "float32"]
    return interleave({name: partial(measured, *words) for name, words in rivals.items()}, rounds)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", choices=["smollm2", "experts"], default="smollm2")
    peer = parser.add_argument_group("to run only transformers")
    peer.add_argument("--peer", type=Path, metavar="FOLDER")
    peer.add_argument("--dtype", default="auto")
    for flag in ("--budget", "--prompt-tokens", "--new-tokens"):
        peer.add_argument(flag, type=int, default=0)
    given = parser.parse_args()
    if given.peer:
        load = Load(given.prompt_tokens, given.new_tokens)
        print(json.dumps(run_peer(given.peer, given.budget, given.dtype, load, given.threads)))
        return
    folder, share = (
        (smollm2(), 1 / 2) if given.model == "smollm2" else (random_model("experts", WORK), 1 / 3)
    )
    found, theirs = compare(folder, share, given.threads, given.rounds).values()
    print(f"decode: {found['decode'] / theirs['decode']:.1f}x")


if __name__ == "__main__":
    main()
