"""What the hardware allows: its peaks of arithmetic, and the arithmetic that a prompt needs."""

import json
import re
from pathlib import Path

from harness import SHARDFIT, WORK, output_of


def peaks(threads: int) -> dict[int, float]:
    """Operations a second, by the bits of the weights. Arm has only those of floats."""
    WORK.mkdir(parents=True, exist_ok=True)
    flags = ["-O2", "-march=native", "-std=c++20", "-ffp-contract=fast", "-pthread"]
    output_of("c++", *flags, Path(__file__).with_name("peaks.cpp"), "-o", WORK / "peaks")
    found = json.loads(output_of(WORK / "peaks", threads))
    return {int(bits): rate for bits, rate in found.items()}


def operations_per_token(folder: Path) -> int:
    """Counts only matmuls. After the last attention, only a prompt's last token is computed."""
    last = json.loads((folder / "config.json").read_text())["num_hidden_layers"] - 1
    modules = json.loads(output_of(SHARDFIT, "inspect", folder, "--json"))["modules"]
    return 2 * sum(
        int(module["parameters"])
        for module in modules
        if "_proj" in module["name"] and not re.search(rf"\.{last}\.(mlp|.*o_proj)", module["name"])
    )
