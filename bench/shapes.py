"""Models of real shapes with random bf16 weights, written by transformers."""

import tempfile
from pathlib import Path

# Hidden, ffn, layers, heads, KV heads, vocabulary, and whether the head is tied.
SHAPES = {
    "8b": (4096, 14336, 32, 32, 8, 128_256, False),  # Llama-3-8B
    "1b": (2048, 8192, 16, 32, 8, 128_256, True),  # Llama-3.2-1B
    "tiny": (64, 128, 4, 4, 2, 256, False),
}
# 1.6 GB, of which 97% are experts.
EXPERTS = {
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "vocab_size": 4096,
}
# The width and depth of SmolLM2-135M, and so its traffic between devices, with few weights.
THIN = {
    "hidden_size": 576,
    "intermediate_size": 32,
    "num_hidden_layers": 30,
    "num_attention_heads": 2,
    "head_dim": 8,
    "vocab_size": 256,
    "tie_word_embeddings": True,
}
# Qwen3.5-0.8B's text model.
HYBRID = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def config_of(shape: str) -> object:
    from transformers import LlamaConfig, Qwen3_5TextConfig, Qwen3MoeConfig

    if shape == "experts":
        return Qwen3MoeConfig(**EXPERTS)
    if shape == "moe":  # llama.cpp's converter needs room for a real tokenizer.
        return Qwen3MoeConfig(**EXPERTS | {"vocab_size": 49_152, "tie_word_embeddings": True})
    if shape == "large_moe":  # 4.3 GB
        sizes = {"num_hidden_layers": 20, "vocab_size": 49_152}
        return Qwen3MoeConfig(**EXPERTS | sizes)
    if shape == "qwen3_5":
        return Qwen3_5TextConfig(**HYBRID)
    if shape == "thin":
        return LlamaConfig(**THIN)
    hidden, ffn, layers, heads, kv_heads, vocabulary, tied = SHAPES[shape]
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
    )


def random_model(shape: str, work: Path, device: str = "cpu") -> Path:
    """The model's folder under `work`. It is made once, on `device`."""
    folder = work / shape
    if folder.exists():
        return folder

    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16)
    if shape == "large_moe":
        # The token then outweighs what the layers add, so random tokens are routed evenly.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=8)
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as unfinished:
        model.save_pretrained(Path(unfinished) / shape, max_shard_size="5GB")
        (Path(unfinished) / shape).rename(folder)
    return folder
