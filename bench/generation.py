"""Times `shardfit generate` on prompts of prose, code and arithmetic."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from harness import SHARDFIT, Figures

VARIED = [
    "Explain why the seasons differ between the two hemispheres.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 84 km in 35 minutes. How far does it go in 2 hours? Work step by step.",
]
EDITING = [
    '''Rename the variable `total` to `amount` in this code. Answer with the whole code.

def invoice_total(items, tax_rate, discount=0):
    """Returns the price of all items, after the discount and with tax."""
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"{item.name} has no quantity")
        total += item.unit_price * item.quantity
    total -= min(discount, total)
    return round(total * (1 + tax_rate), 2)
''',
    """Correct the spelling in this text, and change nothing else.

The harbour office opens at seven, when the first boats come back from the outer banks. Each \
skipper reports the wieght of the catch, and the clerk writes it in a ledger that has been kept \
since the office was built. On stormy days nobody comes, and the clerk mends nets for her brother \
or reads the old entries, which tell of fish that no one has seen for fourty years.
""",
]
QUESTIONS = [
    *VARIED,
    "Describe how a lock on a canal works.",
    "Write a shell command that counts the lines of all C files in a folder, and explain it.",
    "What should I pack for three days of hiking in autumn?",
    "Tell a short story about a baker who loses her keys.",
    "Compare renting and buying a flat.",
]
WARM_UP = "Answer with one word: is ice cold?"


def rate(
    folder: Path, prompts: list[str], new_tokens: int, *flags: object, batch: int = 1
) -> Figures:
    """The clock starts when the short first answers end. So it counts prefill, but not loading."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows:
        for prompt in [WARM_UP] * batch + prompts:
            message = {"role": "user", "content": prompt}
            print(json.dumps({"messages": [message]}), file=rows, flush=True)
        ask = ["--input", rows.name, "--max-new-tokens", new_tokens, "--batch", batch, "--json"]
        words = [str(word) for word in (SHARDFIT, "generate", folder, *ask, *flags)]
        began = time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            answers = [(time.perf_counter(), json.loads(line)) for line in process.stdout]
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed")
    loaded, timed = answers[batch - 1][0], answers[batch:]
    tokens = sum(len(answer["token_ids"]) for _, answer in timed)
    figures = {"tokens/s": tokens / (timed[-1][0] - loaded), "first answer, s": loaded - began}
    if counts := [answer["speculation"] for _, answer in timed if answer["speculation"]]:
        figures["tokens a pass"] = tokens / (tokens - sum(some["accepted"] for some in counts))
        figures["drafts a token"] = sum(some["drafted"] for some in counts) / tokens
    return figures
