"""Jobs whose results must not change by accident, on models that no library's version changes.

After a change that is meant to alter them, `python tests/python/pinned.py` writes pinned.json anew.
"""

import hashlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from program import run, run_json, run_rows, write_rows
from safetensors.numpy import save_file

EXPECTED = Path(__file__).with_suffix(".json")
HIDDEN, FFN, VOCABULARY, LAYERS, EXPERTS = 32, 64, 48, 3, 4
TRAINING = ("--steps", 6, "--batch", 2, "--learning-rate", 1e-3, "--activations", "float")


def write_model(folder, family="llama"):
    """Python promises that `random.random` never changes."""
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN))
    shapes["model.norm"] = (HIDDEN,)
    mlp = {"gate_proj": (FFN, HIDDEN), "up_proj": (FFN, HIDDEN), "down_proj": (HIDDEN, FFN)}
    block = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    block |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,))
    if family == "llama":
        block |= {f"mlp.{name}": shape for name, shape in mlp.items()}
    else:
        block["block_sparse_moe.gate"] = (EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            names = (f"block_sparse_moe.experts.{expert}.w{index}" for index in (1, 3, 2))
            block |= dict(zip(names, mlp.values(), strict=True))
    for layer in range(LAYERS):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    draw, tensors = random.Random(1).random, {}
    for name, shape in shapes.items():
        values = np.reshape([draw() - 0.5 for _ in range(np.prod(shape))], shape)
        tensors[name + ".weight"] = (values + (len(shape) == 1)).astype(np.float16)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": family,
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "dtype": "float16",
    }
    if family != "llama":
        config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_data(path):
    draw = random.Random(2).random
    rows = [[int(draw() * VOCABULARY) for _ in range(12 + row)] for row in range(8)]
    return write_rows(path, [{"input_ids": ids} for ids in rows])


def plan(model, data, *flags):
    """Without the memory of the program itself, which follows its code."""
    fields = run_json("plan", model, "--threads", 2, *flags)
    fields["predicted_tokens_per_second"] = round(fields["predicted_tokens_per_second"])
    skipped = {"model", "predicted_peak_rss_bytes", "host_overhead_bytes"}
    return {key: value for key, value in fields.items() if key not in skipped}


def hashes(model, data, *flags):
    output = data.with_name("out")
    run("compress", model, "--output", output, "--overwrite", *flags)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in output.iterdir()}


def calibration(model, data, *flags):
    """The bytes depend on the CPU's order of additions, so this gives each module's error."""
    ask = ("--output", data.with_name("out"), "--overwrite", "--dataset", data, "--no-shuffle")
    modules = run_json("compress", model, *ask, *flags)["modules"]
    return {module["name"]: round(module["error"], 4) for module in modules}


def losses(model, data, *flags):
    ask = ("--dataset", data, "--output", data.with_name("trained"), "--overwrite", *TRAINING)
    return [round(step["loss"], 5) for step in run_rows("finetune", model, *ask, *flags)]


TWO = "--context 64 --max-memory cpu:0=1MiB,cpu:1=1MiB"
JOBS = {
    plan: [
        "llama --context 64 --max-memory cpu=1MiB",
        "llama --context 64 --max-memory cpu=60KiB",
        f"llama {TWO} --device-map balanced --batch 4 --kv-cache 8",
        f"llama {TWO} --tp 2",
        f"llama {TWO} --pp 2 --quantize W4A16",
        "llama --for finetune --max-seq-length 32 --max-memory cpu=8MiB --recompute",
        "mixtral --context 64 --max-memory cpu=120KiB",
        "mixtral --context 64 --max-memory 0=1GiB,cpu=1GiB",
    ],
    hashes: [
        *(f"llama --scheme {name}" for name in ("W4A16", "W4A16_ASYM", "W3A16", "W8A8")),
        *(f"llama --scheme {name}" for name in ("FP8_DYNAMIC", "MXFP4A16", "NVFP4A16")),
        "llama --format fp8 --max-shard-size 20KB",
        "mixtral --scheme W4A16 --quantize-head W4A16",
    ],
    calibration: ["llama --scheme W4A16", "llama --sparsity 2:4 --prune-method wanda"],
    losses: ["llama", "llama --full", "llama --quantize W4A16", "mixtral --lora-rank 2"],
}


def result_of(job, line, scratch):
    family, *flags = line.split()
    return job(write_model(scratch / "model", family), write_data(scratch / "rows.jsonl"), *flags)


if __name__ == "__main__":
    lines = []
    for job, cases in JOBS.items():
        for line in cases:
            with tempfile.TemporaryDirectory() as scratch:
                result = json.dumps(result_of(job, line, Path(scratch)), sort_keys=True)
            lines.append(f'"{job.__name__} {line}": {result}')
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
