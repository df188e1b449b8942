"""A tensor that a family does not use, or a setting that it cannot follow, is refused by name."""

import shutil

import pytest
import torch
from families import make_family, make_wrapped
from program import run
from tiny import edit_json, edit_weights

EXPERTS = "model.layers.1.mlp.experts."


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def copy(name, scratch):
        if not (root / name).exists():
            if name == "llava":
                make_wrapped(root / name, name, "llama")
            else:
                make_family(root / name, name.split("-")[0], fused=name.endswith("-fused"))
        return shutil.copytree(root / name, scratch / name)

    return copy


def refusal(folder, *flags):
    ask = ("logits", folder, "--tokens", "1,2", "--output", folder / "logits")
    return run(*ask, *flags, status=2).stderr


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3_moe", "model.layers.1.mlp.shared_expert.up_proj.weight"),
        ("qwen3_moe", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("qwen3_moe", EXPERTS + "8.up_proj.weight"),
        ("qwen3_moe", EXPERTS + "2.up_proj.bias"),
        ("qwen3_moe-fused", EXPERTS + "0.up_proj.weight"),
        ("qwen3_moe-fused", EXPERTS + "down_proj_bias"),
        ("qwen3_moe-fused", EXPERTS + "novices"),
        ("mixtral", "model.layers.1.block_sparse_moe.gate.bias"),
        ("gpt_oss", "model.layers.1.self_attn.q_norm.weight"),
        ("gemma2", "model.layers.1.self_attn.q_norm.weight"),
        ("gemma3_text", "model.layers.1.self_attn.sinks"),
        ("phi3", "model.layers.1.self_attn.qkv_proj.bias"),
        ("phi3", "model.layers.1.self_attn.q_proj.weight"),
        ("gpt2", "transformer.h.1.crossattention.c_attn.weight"),
        ("gpt2", "lm_head.bias"),
        ("gpt_neox", "lm_head.weight"),
        ("llava", "language_model.model.layers.1.cross_attn.q_proj.weight"),
        ("llava", "audio_tower.weight"),
        ("qwen3_5_text", "model.layers.1.linear_attn.conv1d.bias"),
        ("gemma4_text", "model.layers.1.self_attn.v_norm.weight"),
        ("deepseek_v3", "model.layers.5.input_layernorm.weight"),
    ],
)
def test_an_unused_tensor_is_named(name, tensor, copy_of, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_weights(folder, lambda tensors: tensors.update({tensor: torch.ones(4)}))
    assert f"'{tensor}' has no place" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("qwen3_moe", EXPERTS + "7.down_proj.weight", None, "lacks the tensor"),
        ("qwen3_moe", EXPERTS + "7.down_proj.weight", torch.t, "has the shape [32, 64]"),
        ("qwen3_moe", EXPERTS + "7.down_proj.weight", torch.Tensor.half, "must be alike"),
        ("qwen3_moe-fused", EXPERTS + "down_proj", None, "lacks the tensor"),
        ("qwen3_moe-fused", EXPERTS + "down_proj", lambda t: t.mT, "calls for [8, 64, 32]"),
        ("qwen3_moe-fused", EXPERTS + "gate_up_proj", lambda t: t[:7], "calls for [8, 64, 64]"),
        ("qwen3_moe-fused", EXPERTS + "gate_up_proj", torch.Tensor.char, "is I8"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.0.w3.weight", None, "lacks"),
        ("gpt_oss", EXPERTS + "gate_up_proj", lambda t: t.mT, "calls for [6, 64, 128]"),
        ("gpt_oss", EXPERTS + "gate_up_proj", torch.Tensor.char, "'mxfp4'"),
        ("gpt_oss", EXPERTS + "down_proj_bias", None, "lacks the tensor"),
        ("gpt_oss", "model.layers.1.self_attn.sinks", lambda t: t[:2], "calls for [4]"),
        ("phi3", "model.layers.1.self_attn.qkv_proj.weight", torch.t, "calls for [128, 64]"),
        ("gpt2", "transformer.h.1.attn.c_attn.weight", torch.t, "calls for [64, 192]"),
        ("gpt2", "transformer.wpe.weight", lambda t: t[:100], "calls for [512, 64]"),
        ("qwen3_next", "model.layers.1.linear_attn.conv1d.weight", torch.squeeze, "[160, 1, 4]"),
        ("gemma4_text", "model.layers.1.layer_scalar", None, "lacks the tensor"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias", None, "lacks"),
        ("llava", "language_model.model.norm.weight", None, "lacks the tensor"),
    ],
)
def test_a_wrong_tensor_is_named(name, tensor, change, message, copy_of, tmp_path):
    def edit(tensors):
        old = tensors.pop(tensor)
        if change:
            tensors[tensor] = change(old).contiguous()

    folder = copy_of(name, tmp_path)
    edit_weights(folder, edit)
    found = refusal(folder)
    assert f"'{tensor}'" in found and message in found


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_moe", "hidden_act", "gelu_new"),
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("qwen3_moe", "num_experts_per_tok", 0),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("qwen3_moe", "mlp_only_layers", "all"),
        ("qwen3_moe", "per_layer_config", {"1": {"num_experts_per_tok": 1}}),
        ("mixtral", "hidden_act", "relu"),
        ("mixtral", "num_experts", 3),
        ("mixtral", "num_local_experts", 0),
        ("mixtral", "layer_types", ["sliding_attention"] * 4),
        ("mixtral", "is_causal", False),
        ("gpt_oss", "swiglu_limit", -1),
        ("gpt_oss", "swiglu_limit", float("nan")),
        ("gpt_oss", "num_local_experts", 0),
        ("gpt_oss", "layer_types", ["chunked_attention"] * 4),
        ("gpt_oss", "partial_rotary_factor", 0.5),
        ("gemma2", "hidden_activation", "gelu"),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "attn_logit_softcapping", 0),
        ("gemma2", "query_pre_attn_scalar", 0),
        ("gemma2", "rope_parameters", {"full_attention": {"rope_theta": 5}}),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "sliding_window", None),
        ("gemma3_text", "rope_parameters", {"rope_theta": 5}),
        ("gemma3_text", "rope_parameters", {"full_attention": {"rope_type": "spiral"}}),
        ("gemma3_text", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("phi3", "hidden_act", "relu2"),
        ("phi3", "rope_parameters", {"partial_rotary_factor": 0.2}),
        ("gpt2", "activation_function", "gelu"),
        ("gpt2", "activation_function", "silu"),
        ("gpt2", "n_head", 6),
        ("gpt2", "n_head", 64),
        ("gpt2", "add_cross_attention", True),
        ("gpt_neox", "hidden_act", "relu"),
        ("gpt_neox", "head_dim", 32),
        ("gpt_neox", "num_attention_heads", 6),
        ("gpt_neox", "rope_parameters", {"partial_rotary_factor": 0.2}),
        ("qwen3_5_text", "hidden_act", "gelu_new"),
        ("qwen3_5_text", "layer_types", ["sliding_attention"] * 4),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("qwen3_5_text", "linear_key_head_dim", 257),
        ("qwen3_5_text", "linear_conv_kernel_dim", 1),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4_text", "per_layer_config", {"1": {"head_dim": 32}}),
        ("gemma4_text", "per_layer_config", {"5": {}}),
        ("gemma4_text", "rope_parameters", {"rope_theta": 5}),
        ("gemma4_text", "vocab_size_per_layer_input", 255),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("deepseek_v3", "kv_lora_rank", 514),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("llava", "text_config", None),
        ("llava", "text_config", {"model_type": "cohere2"}),
        ("llava", "text_config", {"hidden_act": "relu"}),
        ("llava", "text_config", {"logits_scaling": 4.0}),
        ("llava", "text_config", {"model_type": "mistral", "layer_types": ["full_attention"] * 32}),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_followed_is_named(name, key, value, copy_of, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", **{key: value})
    assert f"config.json: '{key}" in refusal(folder)


@pytest.mark.parametrize("wrapper", ["paligemma", "mllama", "qwen2_vl"])
def test_a_wrapper_that_treats_text_otherwise_is_refused(wrapper, copy_of, tmp_path):
    folder = copy_of("llava", tmp_path)
    edit_json(folder / "config.json", model_type=wrapper)
    assert f"'{wrapper}', which is not a supported family" in refusal(folder)


def test_gpt2_has_no_positions_past_its_position_embedding(copy_of, tmp_path):
    assert "512" in refusal(copy_of("gpt2", tmp_path), "--context", 513)


@pytest.mark.parametrize("tensor", ["model.layers.1.mlp.gate.weight", EXPERTS + "gate_up_proj"])
def test_a_nan_in_a_router_or_an_expert_is_named(tensor, copy_of, tmp_path):
    folder = copy_of("qwen3_moe-fused", tmp_path)
    edit_weights(folder, lambda tensors: tensors[tensor][..., -1, -1].fill_(torch.nan))
    ask = ("logits", folder, "--tokens", "1,2", "--output", tmp_path / "logits")
    assert f"'{tensor}'" in run(*ask, status=4).stderr
