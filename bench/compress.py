"""Seconds and peak resident memory to quantize a model without data, against llm-compressor.

`oneshot` loads the model and saves it again; `model_free_ptq` goes from file to file. Both times
include starting Python, as ours includes starting the program.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import SHARDFIT, Figures, interleave, make_parser, usage_of

PEERS = ["oneshot", "model_free_ptq"]


def run_peer(peer: str, model: str, scheme: str, output: str, threads: int) -> None:
    import torch
    from llmcompressor import model_free_ptq, oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    torch.set_num_threads(threads)
    if peer == "oneshot":
        recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
        oneshot(model=model, recipe=recipe, output_dir=output)
    else:
        ignore = ["lm_head", "re:.*embed_tokens"]
        model_free_ptq(model, output, scheme=scheme, ignore=ignore, device="cpu")


def measure(*command: object) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return usage_of(*command, "--output", Path(folder) / "out")[1]


def compare(model: object, scheme: str, threads: int, rounds: int) -> dict[str, Figures]:
    job = [model, "--scheme", scheme, "--threads", threads]
    rivals = {"shardfit": partial(measure, SHARDFIT, "compress", *job)}
    for peer in PEERS:
        rivals[peer] = partial(measure, sys.executable, __file__, *job, "--peer", peer)
    return interleave(rivals, rounds)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--scheme", default="W4A16")
    parser.add_argument("--peer", choices=PEERS, help="run only this, into --output")
    parser.add_argument("--output")
    arguments = parser.parse_args()
    model, scheme, threads = arguments.model, arguments.scheme, arguments.threads
    if arguments.peer:
        run_peer(arguments.peer, model, scheme, arguments.output, threads)
    else:
        compare(model, scheme, threads, arguments.rounds)


if __name__ == "__main__":
    main()
