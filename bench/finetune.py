"""LoRA training against transformers with peft in float32, or what a teacher recovers of a model
that was rounded to nearest at 4 bits.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gptq import divergence, in_floats, windows
from harness import SHARDFIT, Figures, interleave, make_parser, output_of, smollm2, usage_of

RANK, ROWS, LENGTH, STEPS = 16, 4, 256, 5
DISTILLING = ["--batch", 2, "--steps", 200, "--learning-rate", 1e-3, "--lr-schedule", "linear"]


def run_peer(model: Path, text: Path, threads: int) -> None:
    import torch
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(threads)
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = get_peft_model(in_floats(model), config).train()
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-4, weight_decay=0)
    for ids in torch.tensor(windows(model, text, STEPS * ROWS, LENGTH)).split(ROWS):
        started = time.perf_counter()
        adapted(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"tokens": ROWS * (LENGTH - 1), "seconds": time.perf_counter() - started}))


def compare_speed(model: Path, text: Path, threads: int, rounds: int) -> None:
    def measure(*command: object) -> Figures:
        with tempfile.TemporaryDirectory() as work:
            lines, usage = usage_of(*command, "--threads", threads, "--output", Path(work) / "out")
            steps = [json.loads(line) for line in lines.splitlines()[1:]]  # The first warms up.
            speed = statistics.median(step["tokens"] / step["seconds"] for step in steps)
            return {"tokens/s": speed, "peak MiB": usage["peak MiB"]}

    ours = [SHARDFIT, "finetune", model, "--dataset", text, "--no-shuffle", "--json"]
    ours += ["--lora-rank", RANK, "--batch", ROWS, "--max-seq-length", LENGTH, "--steps", STEPS]
    rivals = {
        "peft": lambda: measure(sys.executable, __file__, text, "--peer"),
        "shardfit": lambda: measure(*ours),
    }
    peer, found = interleave(rivals, rounds).values()
    print(", ".join(f"{key} {found[key] / peer[key]:.2f}x" for key in found))


def recover(model: Path, text: Path, held_out: Path, threads: int) -> None:
    from peft import PeftModel

    original, samples = in_floats(model), windows(model, held_out, 16, 512)
    with tempfile.TemporaryDirectory() as work:
        small, adapter = Path(work) / "small", Path(work) / "adapter"
        output_of(SHARDFIT, "compress", model, "--scheme", "W4A16", "--output", small)
        started = time.perf_counter()
        data = ["--dataset", text, "--max-seq-length", LENGTH, "--threads", threads]
        output_of(
            SHARDFIT, "finetune", small, "--teacher", model, *data, *DISTILLING, "--output", adapter
        )
        seconds = time.perf_counter() - started
        rounded = in_floats(small)
        before = divergence(original, rounded, samples)
        after = divergence(original, PeftModel.from_pretrained(rounded, adapter), samples)
    print(f"KL {before:.3f} to {after:.3f} in {seconds:.0f} s: {1 - after / before:.0%} is removed")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path, help="plain text to train on")
    parser.add_argument("--held-out", type=Path, help="other text: measure what a teacher recovers")
    parser.add_argument("--peer", action="store_true", help="run only peft")
    parser.add_argument("--output", type=Path, help="unused: peft saves nothing")
    arguments = parser.parse_args()
    model = smollm2()
    if arguments.peer:
        run_peer(model, arguments.text, arguments.threads)
    elif arguments.held_out:
        recover(model, arguments.text, arguments.held_out, arguments.threads)
    else:
        compare_speed(model, arguments.text, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
