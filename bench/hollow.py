"""Checkpoints of real shapes that hold only headers. Their weights are holes in sparse files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Config = dict[str, Any]
WIDTHS = {"F8_E4M3": 1, "BF16": 2, "F32": 4}

LLAMA_70B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128_256,
    "tie_word_embeddings": False,
}
DEEPSEEK_V3: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163_840,
    "vocab_size": 129_280,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str = "BF16"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]


def weight(module: str, *shape: int) -> Tensor:
    return Tensor(f"{module}.weight", shape)


def linear(config: Config, module: str, rows: int, columns: int) -> Iterator[Tensor]:
    if "quantization_config" not in config:
        yield weight(module, rows, columns)
        return
    yield Tensor(f"{module}.weight", (rows, columns), "F8_E4M3")
    blocks = (math.ceil(rows / 128), math.ceil(columns / 128))
    yield Tensor(f"{module}.weight_scale_inv", blocks, "F32")


def mlp(config: Config, module: str, width: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield from linear(config, f"{module}.gate_proj", width, hidden)
    yield from linear(config, f"{module}.up_proj", width, hidden)
    yield from linear(config, f"{module}.down_proj", hidden, width)


def llama_block(config: Config, block: str) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    shared = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    for name, rows in {"q": hidden, "k": shared, "v": shared, "o": hidden}.items():
        yield from linear(config, f"{block}.self_attn.{name}_proj", rows, hidden)
    yield from mlp(config, f"{block}.mlp", config["intermediate_size"])


def latent_attention(config: Config, module: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotated, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    yield weight(f"{module}.q_a_layernorm", query_rank)
    yield weight(f"{module}.kv_a_layernorm", rank)
    yield from linear(config, f"{module}.q_a_proj", query_rank, hidden)
    yield from linear(config, f"{module}.q_b_proj", heads * (plain + rotated), query_rank)
    yield from linear(config, f"{module}.kv_a_proj_with_mqa", rank + rotated, hidden)
    yield from linear(config, f"{module}.kv_b_proj", heads * (plain + value), rank)
    yield from linear(config, f"{module}.o_proj", hidden, heads * value)


def deepseek_block(config: Config, block: str, layer: int) -> Iterator[Tensor]:
    hidden, experts = config["hidden_size"], config["n_routed_experts"]
    yield from latent_attention(config, f"{block}.self_attn")
    if layer < config["first_k_dense_replace"]:
        yield from mlp(config, f"{block}.mlp", config["intermediate_size"])
        return
    yield weight(f"{block}.mlp.gate", experts, hidden)
    yield Tensor(f"{block}.mlp.gate.e_score_correction_bias", (experts,), "F32")
    for expert in ["shared_experts", *(f"experts.{i}" for i in range(experts))]:
        yield from mlp(config, f"{block}.mlp.{expert}", config["moe_intermediate_size"])
    if layer >= config["num_hidden_layers"]:  # It drafts a second token.
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield weight(f"{block}.{norm}", hidden)
        for end in ("embed_tokens", "shared_head.head"):
            yield weight(f"{block}.{end}", config["vocab_size"], hidden)
        yield weight(f"{block}.eh_proj", hidden, 2 * hidden)


def tensors_of(config: Config) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield weight("model.embed_tokens", config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        block = f"model.layers.{layer}"
        yield weight(f"{block}.input_layernorm", hidden)
        yield weight(f"{block}.post_attention_layernorm", hidden)
        is_dense = config["model_type"] == "llama"
        yield from llama_block(config, block) if is_dense else deepseek_block(config, block, layer)
    yield weight("model.norm", hidden)
    yield weight("lm_head", config["vocab_size"], hidden)


def write_shard(path: Path, tensors: list[Tensor]) -> None:
    entries, end = {}, 0
    for tensor in tensors:
        offsets = [end, end := end + tensor.size]
        entries[tensor.name] = dict(dtype=tensor.dtype, shape=tensor.shape, data_offsets=offsets)
    header = json.dumps(entries, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def write_hollow(folder: Path, config: Config, shards: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = list(tensors_of(config))
    places: dict[str, str] = {}
    for i in range(shards):
        file = f"model-{i + 1:05}-of-{shards:05}.safetensors"
        part = tensors[i * len(tensors) // shards : (i + 1) * len(tensors) // shards]
        write_shard(folder / file, part)
        places.update((tensor.name, file) for tensor in part)
    index = json.dumps({"weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
