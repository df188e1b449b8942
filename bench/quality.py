"""What quantization costs each engine: its bits per weight, and its KL divergence."""

import gc
import json
import tempfile
from pathlib import Path

from gptq import divergence, in_floats, windows
from harness import SHARDFIT, output_of
from llama_cpp import ON_CPU

WINDOWS, WINDOW_TOKENS = 4, 512


def bits_per_weight(original: Path, weight_bytes: int) -> float:
    """The original has 16 bits per weight."""
    return 16 * weight_bytes / planned_bytes(original)


def planned_bytes(folder: Path, *flags: str) -> int:
    plan = json.loads(output_of(SHARDFIT, "plan", folder, *ON_CPU, *flags, "--json"))
    return sum(device["weights_bytes"] for device in plan["devices"])


def evaluated(original: Path, model: Path, text: Path, *flags: str) -> float:
    """Returns the KL divergence of a model that shardfit runs."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows:
        for ids in windows(original, text, WINDOWS, WINDOW_TOKENS):
            print(json.dumps({"input_ids": ids}), file=rows, flush=True)
        inputs = ["--baseline", original, "--dataset", rows.name, "--max-seq-length", WINDOW_TOKENS]
        result = json.loads(output_of(SHARDFIT, "eval", model, *inputs, *ON_CPU, *flags, "--json"))
    return float(result["kl_divergence"])


def of_gguf(original: Path, gguf: Path, text: Path) -> float:
    """transformers dequantizes the file, so this leaves out the error of quantized activations."""
    import torch
    from transformers import AutoModelForCausalLM

    gc.collect()  # The models of an earlier call would not fit beside these.
    model = AutoModelForCausalLM.from_pretrained(
        gguf.parent, gguf_file=gguf.name, dtype=torch.float32
    )
    samples = windows(original, text, WINDOWS, WINDOW_TOKENS)
    return divergence(in_floats(original), model.eval(), samples)
