"""Quantized experts, fused projections and Conv1D layers give the logits of their weights."""

import copy
import itertools
import json
import re

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from families import SETTINGS, TOLERANCE, make_family, make_wrapped, size_of
from llmcompressor.modeling import repack_moe
from program import run, run_json
from quantized import (
    TOKENS,
    awq,
    by_llm_compressor,
    calibrated,
    fp8_blocks,
    gptq,
    group_of,
    older_packed,
    pack_gpt_oss,
    rewrite,
    upstream_logits,
)
from tiny import FLOAT, edit_weights, largest_error, load, our_logits, their_logits

CHECKPOINT = ("--activations", "checkpoint")
STREAMED = ("--max-memory", "cpu=150000")
FP8_BLOCKS = (fp8_blocks([64, 32]), {"quant_method": "fp8", "weight_block_size": [64, 32]})
PACKED = older_packed(4, "0.18.0", symmetric=True)
ENCODINGS = {
    "fp8 blocks": FP8_BLOCKS,
    "gptq in act order": gptq(desc_act=True),
    "awq": awq(),
    "packed": PACKED,
    "packed with zero points": older_packed(3, "0.18.0"),
}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def base(family, fused=False):
        folder = root / f"{family} {fused}"
        if not folder.exists():
            layers = SETTINGS.get(family, {}).get("num_hidden_layers", 2)
            # llm-compressor takes gpt_oss's limit to be 7, whatever the config says.
            make_family(folder, family, fused=fused, num_hidden_layers=layers, swiglu_limit=7.0)
        return folder

    return base


def typical_error(ours, theirs):
    """Rounding may tip a token to another expert, which changes its logits outright."""
    return (ours - theirs).abs().amax(-1).median().item()


def check(folder, expected, scratch, *flags):
    for placement in ((), STREAMED):
        ours = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", 30, *placement, *flags)
        assert largest_error(ours, expected) < TOLERANCE, placement
    ours = our_logits(folder, TOKENS, scratch, "--prefill", 30, *flags)
    assert typical_error(ours, expected) < 0.2


def check_rounding(folder, exact, rounded, scratch, *flags):
    for placement in ((), STREAMED):
        ours = our_logits(folder, TOKENS, scratch, *CHECKPOINT, *placement, *flags)
        assert typical_error(ours, rounded) < typical_error(exact, rounded) / 4


def weights_bytes(*args):
    return run_json("plan", *args)["devices"][0]["weights_bytes"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "phi3"])
def test_experts_one_by_one_and_fused_projections(family, encoding, base_of, tmp_path):
    folder, model = rewrite(base_of(family), tmp_path / "model", *ENCODINGS[encoding])
    check(folder, their_logits(model, TOKENS), tmp_path)
    assert weights_bytes(folder) < 1.1 * size_of(folder)


def stacked(encode):
    def encode_each(stack):
        stored, values = zip(*map(encode, stack), strict=True)
        stacks = {key: torch.stack([each[key] for each in stored]) for key in stored[0]}
        return {key.removeprefix("weight"): t for key, t in stacks.items()}, torch.stack(values)

    return encode_each


CONV1D = r".*\.c_\w+\.weight"
ONE_BY_ONE = r".*experts\.\d.*"
FUSED = r".*experts\.\w+_proj"


@pytest.mark.parametrize("block", [[64, 32], [32, 32], None], ids=str)
def test_fused_fp8_experts(block, base_of, tmp_path):
    """With blocks of 64 rows, the up projection starts inside one."""
    config = {"quant_method": "fp8", "weight_block_size": block}
    encode = stacked(fp8_blocks(block))
    folder, model = rewrite(base_of("mixtral", True), tmp_path / "model", encode, config, FUSED)
    check(folder, their_logits(model, TOKENS), tmp_path)


def test_fused_fp8_experts_round_by_their_own_scales(base_of, tmp_path):
    """transformers rounds only on a GPU, so they are held against the same experts one by one."""
    encode, config = fp8_blocks([32, 32]), {"weight_block_size": [32, 32]}
    config |= {"quant_method": "fp8", "activation_scheme": "static"}
    apart, _ = rewrite(base_of("qwen3_moe"), tmp_path / "apart", encode, config, ONE_BY_ONE)
    fused, _ = rewrite(
        base_of("qwen3_moe", True), tmp_path / "fused", stacked(encode), config, FUSED
    )
    each, stacks = {}, {}
    for layer, stack in itertools.product(range(2), ("gate_up_proj", "down_proj")):
        experts, scales = f"model.layers.{layer}.mlp.experts", torch.rand(8) / 100 + 0.002
        stacks[f"{experts}.{stack}_activation_scale"] = scales
        for part, i in itertools.product(stack.split("_")[:-1], range(8)):
            each[f"{experts}.{i}.{part}_proj.activation_scale"] = scales[i].clone()
    edit_weights(apart, lambda tensors: tensors.update(each))
    edit_weights(fused, lambda tensors: tensors.update(stacks))
    exact, rounded = (our_logits(apart, TOKENS, tmp_path, *how) for how in (FLOAT, CHECKPOINT))
    check_rounding(fused, exact, rounded, tmp_path)


def test_gpt_oss_as_it_is_shipped(tmp_path):
    folder = make_family(tmp_path / "model", "gpt_oss", num_hidden_layers=2, intermediate_size=96)
    model = pack_gpt_oss(folder)
    check(folder, their_logits(model, TOKENS), tmp_path)
    assert weights_bytes(folder) == pytest.approx(size_of(folder), 0.03)


def upstream_answers(model):
    """Of a calibrated model, with exact and with rounded activations. transformers cannot read most
    of the files that it is saved as."""
    model = copy.deepcopy(model)
    layers = [module for module in model.modules() if hasattr(module, "quantization_scheme")]
    for layer in layers:
        # compressed-tensors finds tokens only in three axes, and experts are given two.
        layer.forward = lambda x, f=layer.forward: f(x[None])[0] if x.dim() == 2 else f(x)
    rounded = their_logits(model, TOKENS)
    for layer in layers:
        layer.quantization_scheme.input_activations = None
    return their_logits(model, TOKENS), rounded


def save_fused(model, folder):
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    codes = getattr(model.model.layers[0].mlp.experts[0].up_proj, "weight", None)
    repack_moe(model).save_pretrained(folder, save_original_format=False)

    def narrow(tensors):
        for name in [name for name in tensors if re.fullmatch(FUSED, name)]:
            tensors[name] = tensors[name].to(codes.dtype)

    # Codes of a byte come out as floats, which nothing tells from weights that are not yet rounded.
    if codes is not None:
        assert "save the model compressed" in run("plan", folder, status=2).stderr
        edit_weights(folder, narrow)


def scheme_of(weights, inputs=None):
    return {"config_groups": {"group_0": group_of(weights, inputs)}}


STATIC_INT8 = {"strategy": "tensor", "symmetric": False}
BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]}
UNEVEN = {"num_bits": 4, "group_size": 16, "symmetric": False}
WEIGHT_ONLY = {
    "MXFP4A16": {"scheme": "MXFP4A16"},
    "NVFP4A16": {"scheme": "NVFP4A16"},
    "zero points": scheme_of(UNEVEN),
}
RECIPES = {
    **WEIGHT_ONLY,
    **{name: {"scheme": name} for name in ("FP8", "FP8_DYNAMIC", "W8A8")},
    "blocks": scheme_of(BLOCKS, {"type": "float", "group_size": 32, "dynamic": True}),
    "static int8": scheme_of(UNEVEN, STATIC_INT8),
}


@pytest.mark.parametrize(
    ("family", "recipe", "fused"),
    [
        *[("qwen3_moe", recipe, fused) for recipe in RECIPES for fused in (False, True)],
        *[(family, "FP8", False) for family in ("mixtral", "gpt_oss", "phi3")],
        ("gpt_oss", "zero points", False),
    ],
)
def test_what_llm_compressor_writes(family, recipe, fused, base_of, tmp_path):
    folder, model = tmp_path / "model", calibrated(base_of(family), **RECIPES[recipe])
    exact, rounded = upstream_answers(model)
    if fused:
        save_fused(model, folder)
    else:
        model.save_pretrained(folder, save_compressed=True)
    check(folder, exact, tmp_path)
    if recipe not in WEIGHT_ONLY:
        check_rounding(folder, exact, rounded, tmp_path)


def test_a_dynamic_scale_for_all_of_an_experts_tokens_is_refused(base_of, tmp_path):
    recipe = scheme_of({"num_bits": 8}, {"strategy": "tensor", "dynamic": True})
    folder = by_llm_compressor(base_of("qwen3_moe"), tmp_path / "model", **recipe)
    run("plan", folder, *FLOAT)
    assert "by 'tensor' for the experts" in run("plan", folder, *CHECKPOINT, status=2).stderr


def test_a_quantized_wrapper_leaves_its_towers_alone(tmp_path):
    base = make_wrapped(tmp_path / "base", "llava", "llama")
    ignore = ["re:.*lm_head", "re:.*vision_tower", "re:.*projector", "re:.*layers.1.mlp"]
    model = calibrated(base, scheme="FP8_DYNAMIC", ignore=ignore)
    exact, _ = upstream_answers(model)
    model.save_pretrained(tmp_path / "model", save_compressed=True)
    check(tmp_path / "model", exact, tmp_path)

    # The text model may have been quantized first, and then keeps its own config and names.
    path = tmp_path / "model/config.json"
    config = json.loads(path.read_text())
    inner = config.pop("quantization_config")
    inner["ignore"] = [name.removeprefix("language_model.") for name in inner["ignore"]]
    config["text_config"]["quantization_config"] = inner
    path.write_text(json.dumps(config))
    check(tmp_path / "model", exact, tmp_path)


def transposed(encode):
    def encode_turned(weight):
        stored, values = encode(weight.T)
        return stored, values.T

    return encode_turned


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_conv1d_layers(encoding, base_of, tmp_path):
    """GPTQ and AWQ make linear layers of them. The others quantize them as they are stored."""
    encode, config = copy.deepcopy(ENCODINGS[encoding])
    if config["quant_method"] in ("gptq", "awq"):
        encode = transposed(encode)
    for group in config.get("config_groups", {}).values():
        group["targets"] = ["Conv1D"]
    folder, model = rewrite(base_of("gpt2"), tmp_path / "model", encode, config, CONV1D)
    check(folder, their_logits(model, TOKENS), tmp_path)


@pytest.mark.parametrize(
    ("family", "fused"),
    [("qwen3_moe", False), ("mixtral", True), ("gpt_oss", False), ("phi3", False)],
)
def test_quantizing_on_load_gives_the_model_of_llm_compressor(family, fused, base_of, tmp_path):
    base = base_of(family, fused)
    exact, rounded = upstream_answers(calibrated(base, scheme="FP8_DYNAMIC"))
    check(base, exact, tmp_path, "--quantize", "FP8_DYNAMIC")
    check_rounding(base, exact, rounded, tmp_path, "--quantize", "FP8_DYNAMIC")


def test_quantizing_gpt2_on_load_spares_its_positions(base_of, tmp_path):
    def rounded(weight):
        return fp8_blocks([1, weight.shape[1]])(weight.contiguous())[1]

    model = load(base_of("gpt2"))
    model.lm_head.weight.data = rounded(model.lm_head.weight.data)
    for name, weight in model.named_parameters():
        if re.fullmatch(CONV1D, name):
            weight.data = rounded(weight.data.T).T
    flags = ("--quantize", "FP8_DYNAMIC", "--quantize-head", "FP8_DYNAMIC")
    check(base_of("gpt2"), their_logits(model, TOKENS), tmp_path, *flags)


def test_experts_that_are_quantized_unalike_are_refused(base_of, tmp_path):
    odd = "model.layers.1.mlp.experts.5.up_proj.weight"
    folder, _ = rewrite(base_of("qwen3_moe"), tmp_path / "model", *FP8_BLOCKS, re.escape(odd))
    message = run("plan", folder, status=2).stderr
    assert f"'{odd}'" in message and "must be alike" in message


@pytest.mark.parametrize("scheme", ["W8A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize("family", SETTINGS)
def test_what_compress_writes_runs(family, scheme, base_of, tmp_path):
    run("compress", base_of(family), "--scheme", scheme, "--output", tmp_path / "model")
    ours = our_logits(tmp_path / "model", TOKENS, tmp_path, *FLOAT)
    assert largest_error(ours, upstream_logits(tmp_path / "model")) < TOLERANCE
