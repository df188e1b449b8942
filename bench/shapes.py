"""Models of real shapes with random bf16 weights, written by transformers."""

import tempfile
from pathlib import Path

# Hidden, ffn, layers, heads, KV heads, vocabulary, and whether the head is tied.
SHAPES = {
    "8b": (4096, 14336, 32, 32, 8, 128_256, False),  # Llama-3-8B
    "1b": (2048, 8192, 16, 32, 8, 128_256, True),  # Llama-3.2-1B
    "tiny": (64, 128, 4, 4, 2, 256, False),
}


def random_model(shape: str, work: Path, device: str = "cpu") -> Path:
    """The model's folder under `work`. It is made once, on `device`."""
    folder = work / shape
    if folder.exists():
        return folder

    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    hidden, ffn, layers, heads, kv_heads, vocabulary, tied = SHAPES[shape]
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as unfinished:
        model.save_pretrained(Path(unfinished) / shape, max_shard_size="5GB")
        (Path(unfinished) / shape).rename(folder)
    return folder
