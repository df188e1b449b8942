"""What `compress` writes, against transformers and compressed-tensors."""

import json
from types import SimpleNamespace

import pytest
import torch
from program import run_json
from quantized import SMALL, TOKENS, by_llm_compressor, upstream_logits
from safetensors.torch import load_file
from tiny import (
    FLOAT,
    edit_json,
    edit_weights,
    largest_error,
    load,
    make_model,
    mean_kl,
    our_logits,
    their_logits,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.finegrained_fp8 import Fp8Quantize

UP = "model.layers.1.mlp.up_proj"
EXPERTS = {**SMALL, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), attention_bias=True, **SMALL)


def compress(model, output, *flags):
    return run_json("compress", model, "--output", output, *flags)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def expanded(folder, loader=AutoModelForCausalLM):
    """As stock transformers loads it, with plain weights again."""
    model, problems = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values()), problems
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)
    return model


def by_their_writer(base, folder, scheme):
    by_llm_compressor(base, folder, scheme=scheme)
    if scheme.endswith("ASYM"):  # transformers has no other way to load zero points.
        settings = {**config_of(folder)["quantization_config"], "dequantize": True}
        edit_json(folder / "config.json", quantization_config=settings)
    return folder


def changes(original, model):
    """The relative change of each parameter that has one."""
    found = dict(model.named_parameters(remove_duplicate=False))
    return {
        name: ((found[name].float() - weight).norm() / weight.norm()).item()
        for name, weight in original.named_parameters(remove_duplicate=False)
        if not torch.equal(found[name].float(), weight)
    }


def assert_report_is_true(report, original, model):
    reported = {module["name"] + ".weight": module["error"] for module in report["modules"]}
    assert changes(original, model) == pytest.approx(reported, rel=1e-3)


def assert_loads_with_our_logits(base, scratch, *flags):
    report = compress(base, scratch / "out", *flags)
    assert_report_is_true(report, load(base), expanded(scratch / "out"))
    ours = our_logits(scratch / "out", TOKENS, scratch, *FLOAT)
    assert largest_error(ours, upstream_logits(scratch / "out")) < 1e-3
    return report


@pytest.mark.parametrize(
    ("flags", "encoding", "most_error"),
    [
        ("--scheme W2A16", "int2_g128", 0.4),
        ("--scheme W3A16", "int3_g128", 0.21),
        ("--scheme w4a16", "int4_g64", 0.11),
        ("--scheme W4A16_ASYM", "int4_asym_g64", 0.1),
        ("--scheme W5A16", "int5_g128", 0.055),
        ("--scheme W6A8", "int6_g128", 0.028),
        ("--scheme W8A16", "int8_g128", 0.007),
        ("--scheme W4A8", "int4_g128", 0.11),
        ("--scheme W4AFP8", "int4_g128", 0.11),
        ("--scheme W8A8", "int8_channel", 0.007),
        ("--scheme FP8_DYNAMIC", "fp8_channel", 0.03),
        ("--scheme FP8_BLOCK", "fp8_block128x128", 0.03),
        ("--scheme MXFP8A16", "mxfp8", 0.03),
        ("--scheme MXFP4A16", "mxfp4", 0.12),
        ("--scheme NVFP4A16", "nvfp4", 0.09),
        ("--format fp8", "fp8_block128x128", 0.03),
        ("--format fp8 --group-size 64", "fp8_block64x64", 0.03),
    ],
)
def test_transformers_gives_our_logits(base, tmp_path, flags, encoding, most_error):
    group = ["--group-size", 64] if encoding.endswith("g64") else []
    report = assert_loads_with_our_logits(base, tmp_path, *flags.split(), *group)
    assert len(report["modules"]) == 14 and report["warnings"] == []
    assert max(module["error"] for module in report["modules"]) < most_error
    assert {m["encoding"] for m in report["modules"] if "down" in m["name"]} == {encoding}
    assert report["bytes"] == sum(t.nbytes for t in weights_of(tmp_path / "out").values())


@pytest.mark.parametrize(
    ("scheme", "sizes", "said"),
    [
        ("W4A16", (192, 256), "128 does not divide 192 inputs; using group size 64"),
        ("W4A16", (128, 2100), "does not divide 2100 inputs; using one scale for each row"),
        ("W3A16", (144, 256), "using group size 16"),
        ("FP8_BLOCK", (192, 200), "activations are quantized in groups of 64"),
        ("MXFP4A16", (128, 200), "down_proj and 1 more: left as it is"),
    ],
)
def test_groups_that_do_not_divide(tmp_path, scheme, sizes, said):
    shape = {**SMALL, "hidden_size": sizes[0], "intermediate_size": sizes[1]}
    base = make_model(tmp_path / "base", **shape)
    report = assert_loads_with_our_logits(base, tmp_path, "--scheme", scheme)
    assert said in "\n".join(report["warnings"])
    if scheme == "FP8_BLOCK":
        assert their_logits(load(tmp_path / "out"), TOKENS).isfinite().all()
        ragged = compress(base, tmp_path / "fp8", "--format", "fp8", "--force")
        assert "transformers refuses or misreads" in ragged["warnings"][0]


@pytest.mark.parametrize(
    ("tied", "flags"),
    [
        (True, "--scheme W4A16 --quantize-head W8A16"),
        (False, "--scheme W4A16 --quantize-head W4A16"),
        (True, "--format fp8 --quantize-head FP8_BLOCK"),
    ],
)
def test_the_head_is_quantized_and_untied(tmp_path, tied, flags):
    base = make_model(tmp_path / "base", **SMALL, tie_word_embeddings=tied)
    report = assert_loads_with_our_logits(base, tmp_path, *flags.split())
    assert report["modules"][0]["name"] == "lm_head"
    assert ("untied" in "".join(report["warnings"])) == tied


def awkward_model(folder, dtype):
    def change(tensors):
        tensors[UP + ".weight"][:128] = 0
        tensors[UP + ".weight"][130] *= 1e-5
        tensors[UP + ".weight"][131, :64] *= 1e-5
        tensors[UP + ".weight"][132, 5] = -0.0

    edit_weights(make_model(folder, dtype=dtype, **SMALL), change)
    return folder


def assert_same_bits(ours, theirs):
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_equals_the_upstream_encoders(tmp_path, dtype):
    base = awkward_model(tmp_path / "base", dtype)
    # Upstream holds MX scales in the model's type, where f16 loses those of small weights.
    for scheme in ["FP8_DYNAMIC", "FP8_BLOCK", *["MXFP8A16"] * (dtype != torch.float16)]:
        compress(base, tmp_path / scheme, "--scheme", scheme)
        theirs = by_llm_compressor(base, tmp_path / f"their {scheme}", dtype=dtype, scheme=scheme)
        assert_same_bits(weights_of(tmp_path / scheme), weights_of(theirs))

    compress(base, tmp_path / "fp8", "--format", "fp8")
    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    encoder = Fp8Quantize(SimpleNamespace(quantization_config=config))
    layers = {name: weight for name, weight in weights_of(base).items() if ".mlp." in name}
    assert_same_bits(weights_of(tmp_path / "fp8"), encoder.convert(layers))


@pytest.mark.parametrize("scheme", ["W3A16", "W4A16", "W4A16_ASYM", "W8A8", "MXFP4A16", "NVFP4A16"])
def test_searched_scales_beat_llm_compressors(base, tmp_path, scheme):
    report = compress(base, tmp_path / "ours", "--scheme", scheme)
    theirs = by_their_writer(base, tmp_path / "theirs", scheme)
    their_errors = changes(load(base), expanded(theirs))
    for module in report["modules"]:
        assert module["error"] < their_errors[module["name"] + ".weight"]


@pytest.mark.parametrize(
    ("family", "dtype", "scheme"),
    [
        ("llama", torch.float16, "MXFP4A16"),
        ("llama", torch.float32, "MXFP8A16"),
        ("llama", torch.float16, "NVFP4A16"),
        ("llama", torch.bfloat16, "MXFP4A16"),
        ("falcon", torch.float32, "W8A16"),
        ("gpt_bigcode", torch.float32, "W4A16"),
    ],
)
def test_from_pretrained_alone_gives_a_model_that_runs(tmp_path, family, dtype, scheme):
    base = make_model(tmp_path / "base", family, dtype, **SMALL)
    compress(base, tmp_path / "out", "--scheme", scheme)
    found = their_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), TOKENS)
    assert mean_kl(upstream_logits(tmp_path / "out"), found) < 0.01


def test_what_transformers_expands_is_not_rounded_to_16_bits(tmp_path):
    base = make_model(tmp_path / "base", dtype=torch.bfloat16, **SMALL)
    assert_loads_with_our_logits(base, tmp_path, "--scheme", "W4A16_ASYM")


def test_zero_points_of_several_pieces_and_a_ragged_word(tmp_path):
    base = make_model(tmp_path / "base", **{**SMALL, "intermediate_size": 2100})
    assert_loads_with_our_logits(base, tmp_path, "--scheme", "W4A16_ASYM", "--group-size", -1)
    mixed = compress(base, tmp_path / "mixed", "--scheme", "W4A16_ASYM", "--force")
    assert "only if all layers have one scheme" in "".join(mixed["warnings"])


def test_zero_points_that_are_all_zero_are_written(tmp_path):
    def change(tensors):
        tensors[UP + ".weight"][:] = torch.arange(128) % 16 - 8

    edit_weights(make_model(tmp_path / "base", **SMALL), change)
    compress(tmp_path / "base", tmp_path / "out", "--scheme", "W4A16_ASYM")
    words = weights_of(tmp_path / "out")[UP + ".weight_zero_point"]
    assert words.shape == (32, 1) and (words.view(torch.uint8) == 0x88).all()


def test_fused_layers_share_the_global_scale(tmp_path):
    base = make_model(tmp_path / "base", **SMALL)
    edit_weights(base, lambda tensors: tensors[UP + ".weight"].mul_(20))
    compress(base, tmp_path / "out", "--scheme", "NVFP4A16")
    stored = weights_of(tmp_path / "out")
    up, gate, down = (
        stored[f"model.layers.1.mlp.{name}_proj.weight_global_scale"]
        for name in ["up", "gate", "down"]
    )
    assert up == gate < down


def test_ignore_lists_what_each_pattern_matched(tmp_path):
    base = make_model(tmp_path / "base", "qwen3_moe", mlp_only_layers=[0], **EXPERTS)
    patterns = ["mlp.gate", r"re:.*\.0\._orig_mod\.self_attn\.[qo]_proj$", "nothing"]
    flags = [word for pattern in patterns for word in ("--ignore", pattern)]
    report = compress(base, tmp_path / "out", "--scheme", "W8A16", *flags)
    attention = [f"model.layers.0.self_attn.{name}_proj" for name in "oq"]
    matched = [["model.layers.1.mlp.gate"], attention, []]
    assert [entry["modules"] for entry in report["ignored"]] == matched
    assert "matches no module" in report["warnings"][0] and "vLLM fuses" in report["warnings"][1]
    changed = changes(load(base), expanded(tmp_path / "out"))
    assert "model.layers.0.mlp.gate_proj.weight" in changed
    assert not {name + ".weight" for names in matched for name in names} & set(changed)


@pytest.mark.parametrize(
    ("family", "flags", "settings"),
    [
        ("qwen2_moe", "--scheme W4A16", {**EXPERTS, "shared_expert_intermediate_size": 128}),
        ("qwen3_moe", "--format fp8 --group-size 64", EXPERTS),
        ("mixtral", "--scheme FP8_DYNAMIC", {"num_local_experts": 4}),
        ("phimoe", "--scheme MXFP4A16", {"num_local_experts": 4}),
        ("gpt2", "--scheme W8A16", {"tie_word_embeddings": True}),
        ("gpt2", "--format fp8", {"tie_word_embeddings": True}),
        ("gpt_neox", "--scheme W8A16", {}),
        ("opt", "--scheme W4A16", {"ffn_dim": 256, "word_embed_proj_dim": 64}),
        ("biogpt", "--scheme W8A8", {"tie_word_embeddings": True}),
    ],
)
def test_other_architectures(tmp_path, family, flags, settings):
    base = make_model(tmp_path / "base", family, **{**SMALL, **settings})
    report = compress(base, tmp_path / "out", *flags.split())
    original = load(base)
    changed = changes(original, expanded(tmp_path / "out"))
    layers = {
        name
        for name, weight in original.named_parameters()
        if weight.ndim > 1 and (".0." in name or ".1." in name)
        if not name.endswith(("gate.weight", "router.weight"))
    }
    assert set(changed) == layers
    assert max(changed.values()) < 1.001 * max(module["error"] for module in report["modules"])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", "--scheme W4A16"),
        ("qwen3_moe", "--format fp8 --group-size 64"),
        ("mixtral", "--scheme FP8_DYNAMIC"),
        ("mixtral", "--scheme MXFP4A16"),
        ("gpt_oss", "--format mxfp4"),
        ("gpt_oss", "--scheme W8A16"),
    ],
)
def test_transformers_gives_our_logits_for_experts(tmp_path, family, flags):
    settings = EXPERTS if family == "qwen3_moe" else {**SMALL, "num_local_experts": 4}
    base = make_model(tmp_path / "base", family, **{**settings, "num_experts_per_tok": 2})
    compress(base, tmp_path / "out", *flags.split())
    ours = our_logits(tmp_path / "out", TOKENS, tmp_path, *FLOAT)
    assert largest_error(ours, upstream_logits(tmp_path / "out")) < 1e-3


def test_a_vision_tower_is_copied(tmp_path):
    text = {**SMALL, "model_type": "llama", "num_attention_heads": 4, "vocab_size": 256}
    vision = {**SMALL, "model_type": "clip_vision_model", "num_attention_heads": 4}
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision)
    original = AutoModelForImageTextToText.from_config(config)
    original.save_pretrained(tmp_path / "base")
    compress(tmp_path / "base", tmp_path / "out", "--scheme", "W4A16", "--ignore", "layers.0")
    changed = changes(original, expanded(tmp_path / "out", AutoModelForImageTextToText))
    assert len(changed) == 7 and all("language_model.layers.1." in name for name in changed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gpt_oss_mxfp4(tmp_path, dtype):
    # Square matrices, whose shapes would hide a missing transposition.
    shape = {**SMALL, "hidden_size": 448, "intermediate_size": 448, "num_local_experts": 3}
    base = make_model(tmp_path / "base", "gpt_oss", dtype, num_experts_per_tok=2, **shape)
    flags = ["--format", "mxfp4", "--ignore", "model.layers.0.mlp.experts"]
    report = compress(base, tmp_path / "out", *flags)
    errors = {module["name"]: module["error"] for module in report["modules"]}
    assert len(errors) == 2 and max(errors.values()) < 0.12
    assert changes(load(base), expanded(tmp_path / "out")) == pytest.approx(errors, rel=1e-3)
    found = run_json("inspect", tmp_path / "out")
    assert found["parameters"] == load(base).num_parameters()
    assert found["quantized_parameters"] == 3 * 3 * 448 * 448

    plain = compress(base, tmp_path / "plain", "--scheme", "W8A16")
    assert "--format mxfp4 quantizes them" in "".join(plain["warnings"])


def test_shards_and_their_index(base, tmp_path):
    report = compress(base, tmp_path / "out", "--scheme", "W4A16", "--max-shard-size", "100KB")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    parameters = load(base).num_parameters()
    assert index["metadata"] == {"total_parameters": parameters, "total_size": report["bytes"]}
    assert_report_is_true(report, load(base), expanded(tmp_path / "out"))
    settings = config_of(tmp_path / "out")
    assert settings.pop("quantization_config")["ignore"] == ["lm_head"]
    assert settings == config_of(base)
