"""A tiny model of each family and wrapper, and the check that all of them must pass."""

from program import run_rows, write_rows
from tiny import (
    FLOAT,
    SHAPE,
    largest_error,
    load,
    make_model,
    our_logits,
    random_model,
    some_tokens,
    their_greedy,
    their_logits,
)
from transformers import AutoConfig

TOLERANCE = 1e-3
HYBRID = {
    "num_hidden_layers": 4,  # transformers needs one with attention.
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
# What each needs beside `SHAPE`. The caps and limits are low enough to bite.
SETTINGS = {
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 96},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,  # As in the real ones, no shape shows what is transposed.
        "head_dim": 16,
        "sliding_window": 8,
        "swiglu_limit": 2.0,
    },
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 8,
        "attn_logit_softcapping": 5.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 200,
        "sliding_window": 8,
        "sliding_window_pattern": 3,
    },
    "phi3": {"pad_token_id": None},
    "gpt2": {"tie_word_embeddings": True, "bos_token_id": None},
    "gpt_neox": {},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS,
    "qwen3_next": HYBRID | QWEN_EXPERTS,
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        "num_kv_shared_layers": 3,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 8,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 256,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
    },
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 4}
VISIONS = {
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "gemma4": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
}


def make_family(folder, family, **config):
    return make_model(folder, family, **{**SETTINGS.get(family, {}), **config})


def make_wrapped(folder, wrapper, family, fused=False, text=None, **config):
    text = {"model_type": family, **SHAPE, **SETTINGS.get(family, {}), **(text or {})}
    vision = VISIONS.get(wrapper, VISION)
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision), **config)
    random_model(config).save_pretrained(folder, save_original_format=not fused)
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def placements(folder):
    size = size_of(folder)
    return {
        "one device": [],
        "reference": ["--devices", "reference"],
        "one thread": ["--threads", 1],
        "three devices": ["--devices", "cpu:0,cpu:1,cpu:2", "--device-map", "balanced"],
        "two and disk": ["--max-memory", f"cpu:0={size // 3 + 50000},cpu:1={size // 4}"],
        "all on disk": ["--max-memory", "cpu=210000"],
    }


def check_everywhere(folder, scratch):
    """In prefill and through the cache, far enough for a window's ring of pages to wrap."""
    model, tokens = load(folder), some_tokens(90)
    expected = their_logits(model, tokens)
    greedy = their_greedy(model, tokens[:30], 15)
    rows = write_rows(scratch / "rows.jsonl", [{"input_ids": tokens[:30]}])
    for placement, flags in placements(folder).items():
        ours = our_logits(folder, tokens, scratch, *FLOAT, "--prefill", 71, *flags)
        assert largest_error(ours, expected) < TOLERANCE, placement
        ask = ("generate", folder, "--input", rows, "--max-new-tokens", 15, *FLOAT, *flags)
        assert [row["token_ids"] for row in run_rows(*ask)] == [greedy], placement
