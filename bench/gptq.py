"""One-shot compression to 4 bits against llm-compressor's GPTQ with the imatrix_mse observer,
with 32 samples on two ranks against plain rounding, or with --fit against uniform bits.

Both get the same token ids. transformers measures the KL divergence of each saved checkpoint.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import SHARDFIT, SMOLLM2, Figures, interleave, make_parser, output_of, usage_of

GROUP = 64
MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", "2"]


def windows(model: Path, text: Path, count: int, length: int) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False)["input_ids"]
    return [ids[index * length : (index + 1) * length] for index in range(count)]


def in_floats(folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def run_peer(model: Path, rows: Path, output: Path, threads: int) -> None:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    torch.set_num_threads(threads)
    samples = [json.loads(line) for line in rows.read_text().splitlines()]
    masked = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in samples]
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "observer": "imatrix_mse"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=in_floats(model),
        dataset=Dataset.from_list(masked),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(samples),
        shuffle_calibration_samples=False,
        output_dir=str(output),
    )


def divergence(original: Any, model: Any, samples: list[list[int]]) -> float:
    import torch

    total = 0.0
    with torch.no_grad():
        for ids in torch.tensor(samples).split(1):
            right, found = (each(ids).logits[0].log_softmax(-1) for each in (original, model))
            total += float((right.exp() * (right - found)).sum(-1).mean())
    return total / len(samples)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("calibration", type=Path, help="plain text")
    parser.add_argument("evaluation", type=Path, help="other plain text")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--against", choices=["peer", "rounding", "uniform"], default="peer")
    parser.add_argument("--peer", action="store_true", help="run only llm-compressor, from rows")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    model = Path(output_of(SHARDFIT, "download", arguments.model).strip())
    if arguments.peer:
        run_peer(model, arguments.calibration, arguments.output, arguments.threads)
        return

    original, held_out = in_floats(model), windows(model, arguments.evaluation, 16, 512)
    with tempfile.TemporaryDirectory() as work:
        rows = Path(work) / "rows.jsonl"
        samples = windows(model, arguments.calibration, 64, 256)
        rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in samples))

        sizes = []

        def measure(*command: object, threads: int = arguments.threads) -> Figures:
            with tempfile.TemporaryDirectory(dir=work) as folder:
                output = Path(folder) / "out"
                _, usage = usage_of(*command, "--threads", threads, "--output", output)
                sizes.append(sum(file.stat().st_size for file in output.glob("*.safetensors")))
                error = divergence(original, in_floats(output), held_out)
            return usage | {"KL": error}

        ours = [SHARDFIT, "compress", model, "--scheme", "W4A16", "--group-size", GROUP]
        theirs = [sys.executable, __file__, rows, rows, "--model", model, "--peer"]
        data = ["--dataset", rows, "--no-shuffle"]
        few = [*MPIRUN, *ours, *data, "--num-calibration-samples", 32]
        rivals: dict[str, dict[str, Callable[[], Figures]]] = {
            "peer": {
                "llm-compressor": lambda: measure(*theirs),
                "shardfit": lambda: measure(*ours, *data),
            },
            "rounding": {
                "rounding": lambda: measure(*ours),
                "32 samples on two ranks": lambda: measure(*few, threads=1),
            },
            "uniform": {
                "uniform": lambda: measure(*ours, *data),
                "--fit": lambda: measure(SHARDFIT, "compress", model, "--fit", sizes[0], *data),
            },
        }
        peer, found = interleave(rivals[arguments.against], arguments.rounds).values()
    print(", ".join(f"{key} {found[key] / peer[key]:.2f}x" for key in found))


if __name__ == "__main__":
    main()
