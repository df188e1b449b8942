"""shardfit's speed with each quantization scheme, beside its bits per weight and KL divergence."""

from functools import partial
from pathlib import Path

import quality
from harness import Load, interleave, make_parser
from llama_cpp import MODELS, quantizing
from peers import ours

SCHEMES = ["W8A16", "FP8_BLOCK", "W6A16", "W5A16", "W4A16", "MXFP4A16", "NVFP4A16"]
SCHEMES += ["W3A16", "W2A16"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path, help="plain text on which to measure KL divergence")
    parser.add_argument("--model", choices=MODELS, default="1.7b")
    arguments = parser.parse_args()
    folder = MODELS[arguments.model]()

    rivals = {name: partial(ours, folder, arguments.threads, name, Load()) for name in SCHEMES}
    medians = interleave(rivals, arguments.rounds)
    for scheme, found in medians.items():
        flags = quantizing(scheme)
        bits = quality.bits_per_weight(folder, quality.planned_bytes(folder, *flags))
        kl = quality.evaluated(folder, folder, arguments.text, *flags, "--activations", "auto")
        ratio = found["decode"] / medians["W4A16"]["decode"]
        print(f"{scheme}: {bits:.1f} bits, KL {kl:.2g}, decode {ratio:.2f} of W4A16's")


if __name__ == "__main__":
    main()
