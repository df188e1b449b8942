"""One GPU against transformers and accelerate, on random weights: logits, speed and memory."""

import json
import re
import statistics
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from harness import SHARDFIT, WORK, Figures, interleave, make_parser, output_of
from shapes import SHAPES, random_model

T = TypeVar("T")

MIB = 1 << 20
SCORED_TOKENS = list(range(3, 43))
SCORED_AT_ONCE = 32  # The rest go through the cache.


def apart(work: Callable[..., T], *arguments: object) -> T:
    """In a process of its own, which leaves nothing on the GPU."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def load_peer(folder: Path, device: str, dtype: str, gpu_bytes: int | None = None) -> Any:
    from transformers import AutoModelForCausalLM

    placement: dict[str, Any] = {"device_map": device}
    if gpu_bytes is not None and device != "cpu":
        placement = {"device_map": "auto", "max_memory": {0: gpu_bytes, "cpu": 1 << 40}}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **placement)


def peer_speed(folder: Path, given: Namespace, new_tokens: int, gpu_bytes: int | None) -> Figures:
    import torch

    torch.set_num_threads(given.threads)
    model = load_peer(folder, given.peer_device, "bfloat16", gpu_bytes)

    def seconds(prompt: int, answer: int) -> float:
        ids = torch.randint(3, model.config.vocab_size, (1, prompt), device=given.peer_device)
        began = time.perf_counter()
        model.generate(ids, min_new_tokens=answer, max_new_tokens=answer, do_sample=False).cpu()
        return time.perf_counter() - began

    seconds(given.prompt_tokens, 2)
    prefill = statistics.median(seconds(given.prompt_tokens, 1) for _ in range(3))
    return {"prefill": given.prompt_tokens / prefill, "decode": new_tokens / seconds(1, new_tokens)}


def our_bench(folder: Path, given: Namespace, new_tokens: int, *flags: object) -> list[str]:
    sizes = ["--prompt-tokens", given.prompt_tokens, "--new-tokens", new_tokens, "--repetitions", 3]
    command = [SHARDFIT, "bench", folder, *sizes, "--threads", given.threads, *flags, "--json"]
    return [str(part) for part in command]


def our_speed(command: list[str]) -> Figures:
    result = json.loads(output_of(*command))
    return {
        "prefill": result["prefill_tokens_per_second"],
        "decode": result["decode_tokens_per_second"],
        "read GB/s": result["read_bytes_per_second"] / 1e9,
        "bandwidth share": result["bandwidth_share"],
    }


def compare_speed(folder: Path, given: Namespace, new_tokens: int, gpu_bytes: int | None) -> None:
    budgets = ["--max-memory", f"0={gpu_bytes}"] if gpu_bytes else []
    command = our_bench(folder, given, new_tokens, "--devices", "cuda:0,cpu", *budgets)
    rivals: dict[str, Callable[[], Figures]] = {
        "shardfit": partial(our_speed, command),
        "transformers": partial(apart, peer_speed, folder, given, new_tokens, gpu_bytes),
    }
    ours, theirs = interleave(rivals, given.rounds).values()
    print(*(f"{key} {ours[key] / theirs[key]:.2f}x" for key in theirs), sep=", ")


def resident(folder: Path, given: Namespace) -> None:
    """All on the GPU. Wanted: prefill 1x, decode 3x, and a bandwidth share of 0.8."""
    compare_speed(folder, given, given.new_tokens, None)


def long_prompt(folder: Path, given: Namespace) -> None:
    """The same with a prompt eight times as long."""
    longer = Namespace(**{**vars(given), "prompt_tokens": 8 * given.prompt_tokens, "rounds": 1})
    compare_speed(folder, longer, 2, None)


def offloaded(folder: Path, given: Namespace) -> None:
    """Half of the weights' size on the GPU, against accelerate's offload. Wanted: decode 2x."""
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    compare_speed(folder, given, max(given.new_tokens // 16, 2), weights // 2)


def quantized(folder: Path, given: Namespace) -> None:
    """Our own speed in each encoding. Wanted: floats decode at 80% of integers of their width."""
    rivals: dict[str, Callable[[], Figures]] = {}
    for scheme in ("W8A16", "FP8_BLOCK", "W4A16", "MXFP4A16"):
        flags = ["--devices", "cuda:0", "--quantize", scheme, "--quantize-head", "W8A16"]
        rivals[scheme] = partial(our_speed, our_bench(folder, given, given.new_tokens, *flags))
    interleave(rivals, 1)


def logit_errors(folder: Path, device: str, files: dict[str, Path]) -> Figures:
    import torch
    from safetensors.torch import load_file

    with torch.no_grad():
        ids = torch.tensor([SCORED_TOKENS], device=device)
        exact = load_peer(folder, device, "float32")(ids).logits[0].cpu()
        found = {"transformers in bf16": load_peer(folder, device, "bfloat16")(ids).logits[0].cpu()}
    found |= {name: load_file(path)["logits"] for name, path in files.items()}
    return {name: (logits - exact).abs().max().item() for name, logits in found.items()}


def logits(folder: Path, given: Namespace) -> None:
    """The largest error against transformers in float32. Wanted: 1e-3 with float activations."""
    tokens = ["--tokens", ",".join(map(str, SCORED_TOKENS)), "--prefill", SCORED_AT_ONCE]
    with tempfile.TemporaryDirectory() as scratch:
        files = {mode: Path(scratch) / mode for mode in ("float", "auto")}
        for mode, path in files.items():
            flags = ["--devices", "cuda:0", "--activations", mode, "--output", path]
            output_of(SHARDFIT, "logits", folder, *tokens, *flags)
        errors = apart(logit_errors, folder, given.peer_device, files)
    for name, error in errors.items():
        print(f"  {name:30} {error:.2e}")
    if not (errors["float"] < 1e-3 and errors["auto"] < 2 * errors["transformers in bf16"]):
        raise SystemExit("the logits are wrong")


def peaks(command: list[str]) -> tuple[int, int]:
    """The most that the command takes of the GPU and of the host. It must run `apart`."""
    import torch

    free_before = least_free = torch.cuda.mem_get_info(0)[0]
    host_kib = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least_free = min(least_free, torch.cuda.mem_get_info(0)[0])
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+)", status):
                host_kib = int(found[1])
            time.sleep(0.002)
    if process.returncode != 0:
        raise SystemExit(f"{command[0]} failed")
    return free_before - least_free, host_kib * 1024


def memory(folder: Path, given: Namespace) -> None:
    """GPU memory, less what a run of a tiny model takes. Wanted: within 3% of the plan."""
    if given.peer_device == "cpu":
        print("  not measured: it is PyTorch that watches the GPU")
        return
    flags = ["--devices", "cuda:0", "--context", max(given.prompt_tokens, given.new_tokens)]
    plan = json.loads(output_of(SHARDFIT, "plan", folder, *flags, "--json"))
    planned = plan["devices"][0]["total_bytes"]
    tiny = apart(random_model, "tiny", given.work)
    context, host = apart(peaks, our_bench(tiny, given, given.new_tokens, *flags))
    used, _ = apart(peaks, our_bench(folder, given, given.new_tokens, *flags))
    print(
        f"  context and libraries: {context // MIB} MiB of the GPU, {host // MIB} MiB of the host"
    )
    print(f"  planned {planned // MIB} MiB, measured {(used - context) // MIB} MiB")
    print(f"measured / planned {(used - context) / planned:.3f}")


def main() -> None:
    parts = {
        part.__name__: part
        for part in (logits, resident, long_prompt, offloaded, memory, quantized)
    }
    parser = make_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--parts", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--work", type=Path, default=WORK, help="where the models are kept")
    parser.add_argument("--peer-device", default="cuda:0", help="cpu only rehearses this script")
    parser.set_defaults(rounds=2)
    given = parser.parse_args()

    folder = apart(random_model, given.shape, given.work, given.peer_device)
    failed = []
    for name in given.parts:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        try:
            parts[name](folder, given)
        except (SystemExit, RuntimeError) as error:
            print(error, flush=True)
            failed.append(name)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
