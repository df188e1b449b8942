"""Prefill and decode of bf16 weights, against a llama.cpp that was built for this CPU."""

import json
import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

from harness import SHARDFIT, WORK, Figures, interleave, make_parser, output_of, smollm2

PROMPT_TOKENS = 512
NEW_TOKENS = 64


def one_billion() -> Path:
    """Random weights in the shape of Llama-3.2-1B."""
    folder = WORK / "1b"
    if not (folder / "tokenizer_config.json").exists():
        import torch
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=128_256,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        # The converter wants a tokenizer, and pads any to the vocabulary.
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smollm2() / name, folder / name)
    return folder


def converted(source: Path, name: str, folder: Path) -> Path:
    gguf = WORK / f"{name}-bf16.gguf"
    if not gguf.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        unfinished = gguf.with_suffix(".part")
        converter = source / "convert_hf_to_gguf.py"
        output_of(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", unfinished)
        unfinished.rename(gguf)
    return gguf


def ours(folder: Path, threads: int, repetitions: int) -> Figures:
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS]
    flags = ["--threads", threads, "--repetitions", repetitions, "--json"]
    result = json.loads(output_of(SHARDFIT, "bench", folder, *sizes, *flags))
    return {
        "prefill": result["prefill_tokens_per_second"],
        "decode": result["decode_tokens_per_second"],
        "bandwidth share": result["bandwidth_share"],
    }


def theirs(source: Path, gguf: Path, threads: int, repetitions: int, flash: int) -> Figures:
    flags = ["-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-t", threads, "-r", repetitions, "-fa", flash]
    tests = json.loads(
        output_of(source / "build/bin/llama-bench", "-m", gguf, *flags, "-o", "json")
    )
    return {
        "prefill" if t["n_prompt"] else "decode": statistics.median(t["samples_ts"]) for t in tests
    }


def main() -> None:
    models = {"135m": (smollm2, 3), "1b": (one_billion, 1)}
    parser = make_parser(__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, with build/bin/llama-bench")
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    arguments = parser.parse_args()

    for name in arguments.models:
        make, repetitions = models[name]
        folder = make()
        gguf = converted(arguments.source, name, folder)
        our_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        print(f"{name}: {our_bytes:,} bytes here, {gguf.stat().st_size:,} as GGUF; tokens a second")
        peer = partial(theirs, arguments.source, gguf, arguments.threads, repetitions)
        rivals = {
            "shardfit": partial(ours, folder, arguments.threads, repetitions),
            "llama.cpp": partial(peer, 0),
            "llama.cpp, flash attention": partial(peer, 1),
        }
        found, *peers = interleave(rivals, arguments.rounds).values()
        for key in ("prefill", "decode"):
            print(f"{name} {key}: {found[key] / max(other[key] for other in peers):.2f}x")


if __name__ == "__main__":
    main()
