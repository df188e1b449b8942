"""A quantized checkpoint that is damaged or unsupported is refused, and the cause is named."""

import json
import math
import shutil

import pytest
import torch
from program import run
from quantized import SMALL, awq, fp8_blocks, gptq, group_of, older_packed, rewrite
from tiny import edit_json, edit_weights, make_model

UP = "model.layers.1.mlp.up_proj."
STREAMED = ("--max-memory", "cpu=100000")


def static_fp8(weight):
    stored, values = fp8_blocks([64, 64])(weight)
    return {**stored, "activation_scale": torch.tensor(0.01)}, values


FORMATS = {
    "fp8": (
        static_fp8,
        {"quant_method": "fp8", "weight_block_size": [64, 64], "activation_scheme": "static"},
    ),
    "packed": older_packed(4, "0.18.0", symmetric=True),
    "reordered": older_packed(4, "0.18.0", actorder="group"),
    "gptq": gptq(sym=True),
    "awq": awq(),
}


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    base = make_model(root / "plain", **SMALL)
    for name, (encode, config) in FORMATS.items():
        rewrite(base, root / name, encode, config)
    return lambda name, scratch: shutil.copytree(root / name, scratch / name)


def refusal(folder, *flags):
    output = folder / "logits"
    message = run("logits", folder, "--tokens", "1,2", "--output", output, *flags, status=2).stderr
    assert not output.exists()
    return message


def with_last(value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


def nan_code(tensor):
    return with_last(0xFF)(tensor.view(torch.uint8)).view(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("fp8", "weight", nan_code, "means NaN"),
        ("fp8", "weight", torch.Tensor.bfloat16, "is BF16, but the config calls for F8_E4M3"),
        ("fp8", "weight", lambda t: t.float().to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8", "weight_scale_inv", None, "lacks the tensor"),
        ("fp8", "weight_scale_inv", with_last(math.inf), "a scale of inf"),
        (
            "fp8",
            "weight_scale_inv",
            torch.t,
            "has the shape [2, 4], but the config calls for [4, 2]",
        ),
        ("fp8", "weight_scale_inv", torch.Tensor.int, "no type for scales"),
        ("fp8", "weight_scale_inv", lambda t: with_last(255)(t.byte()), "a scale of nan"),
        ("fp8", "activation_scale", None, "lacks the tensor"),
        ("fp8", "activation_scale", with_last(0), "is 0"),
        ("fp8", "activation_scale", lambda t: t.repeat(2), "a single float"),
        ("packed", "weight_scale", with_last(math.nan), "a scale of nan"),
        ("packed", "weight_packed", lambda t: t[:, :8], "calls for [256, 16]"),
        ("packed", "weight_shape", with_last(127), "holds [256, 127]"),
        ("reordered", "weight_zero_point", None, "lacks the tensor"),
        ("reordered", "weight_g_idx", None, "lacks the tensor"),
        ("reordered", "weight_g_idx", with_last(4), "32 columns in each of the groups from 0 to 3"),
        ("gptq", "qzeros", lambda t: t + 0x11111111, "sym or checkpoint_format"),
        ("gptq", "g_idx", lambda t: t.flip(0), "desc_act"),
        ("gptq", "scales", with_last(-math.inf), "a scale of -inf"),
        ("awq", "qzeros", lambda t: t[:2], "calls for [4, 32]"),
    ],
)
def test_a_bad_tensor_is_named_wherever_it_would_lie(
    name, tensor, change, message, copy_of, tmp_path
):
    def edit(tensors):
        old = tensors.pop(UP + tensor)
        if change:
            tensors[UP + tensor] = change(old).contiguous()

    folder = copy_of(name, tmp_path)
    edit_weights(folder, edit)
    for flags in ((), STREAMED):
        found = refusal(folder, *flags)
        assert f"'{UP}{tensor}'" in found and message in found


def weights(**changes):
    return {"config_groups": {"a": group_of({"num_bits": 4, "group_size": 32, **changes})}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("packed", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("packed", {"quant_method": None}, "quant_method"),
        ("packed", {"quant_method": "fp8"}, "q_proj.weight_packed'"),
        ("packed", {"format": "marlin-24"}, "'marlin-24'"),
        ("packed", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("packed", {"transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        ("packed", {"ignore": []}, "'lm_head.weight' is F32"),
        ("packed", {"ignore": ["lm_head", UP[:-1]]}, f"'{UP}weight_packed'"),
        ("packed", {"ignore": ["re:("]}, "no regular expression"),
        ("packed", {"ignore": ["re:(.*)*(.*)*[0-9]{9}"]}, "simplify it"),
        ("packed", weights(num_bits=7), "2 to 6 and of 8 bits"),
        ("packed", weights(num_bits=6, type="float"), "floats of 4 and 8 bits"),
        ("packed", weights(num_bits=8), "q_proj.weight_packed' has the shape"),
        ("packed", weights(group_size=64), "q_proj.weight_scale' has the shape"),
        ("packed", weights(symmetric=False), "q_proj.weight_zero_point'"),
        ("packed", weights(strategy="channel"), "contradicts the strategy"),
        ("packed", weights(rotate=True), "rotate' is not a known setting"),
        ("reordered", weights(actorder="group"), "weight_zero_point' has no place"),
        ("fp8", {"weight_block_size": [128, 128]}, "weight_scale_inv' has the shape"),
        ("fp8", {"weight_block_size": [64]}, "two positive sizes"),
        ("fp8", {"activation_scheme": "dynamic"}, "activation_scale' has no place"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 8}}}, "differ by module"),
        ("gptq", {"group_size": 0}, "must be positive"),
        ("awq", {"version": "gemv"}, "'gemv'"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(name, changes, message, copy_of, tmp_path):
    path = copy_of(name, tmp_path) / "config.json"
    edit_json(path, quantization_config={**FORMATS[name][1], **changes})
    assert message in run("plan", path.parent, status=2).stderr


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_tensors_need_a_config(name, copy_of, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", drop=["quantization_config"])
    assert "has no quantization_config" in refusal(folder)


def test_a_preset_may_stand_for_a_group(copy_of, tmp_path):
    base = copy_of("plain", tmp_path)
    encode, config = older_packed(4, "0.18.0", group=128, symmetric=True)
    folder, _ = rewrite(base, tmp_path / "model", encode, config)
    spelled_out = json.loads(run("plan", folder, "--json").stdout)["devices"][0]["weights_bytes"]
    edit_json(
        folder / "config.json",
        drop=["quantization_config"],
        compression_config={**config, "config_groups": {"w4a16": ["Linear"]}},
    )
    assert f'"weights_bytes": {spelled_out},' in run("plan", folder, "--json").stdout


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("scheme", ["W4A16", "FP8_BLOCK", "NVFP4A16"])
def test_a_weight_that_is_not_finite_cannot_be_quantized(scheme, value, copy_of, tmp_path):
    folder = copy_of("plain", tmp_path)
    edit_weights(folder, lambda tensors: with_last(value)(tensors[UP + "weight"]))
    assert f"'{UP}weight' holds a weight that is NaN" in refusal(folder, "--quantize", scheme)


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_BLOCK"])
@pytest.mark.parametrize("activations", ["auto", "checkpoint"])
def test_rounding_does_not_hide_a_nan(scheme, activations, copy_of, tmp_path):
    folder, norm = copy_of("plain", tmp_path), "model.layers.1.post_attention_layernorm.weight"
    edit_weights(folder, lambda tensors: with_last(math.nan)(tensors[norm]))
    ask = ("logits", folder, "--tokens", 1, "--output", tmp_path / "out", "--quantize", scheme)
    assert f"'{norm}'" in run(*ask, "--activations", activations, status=4).stderr


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("plain", ["--quantize", "W9"], "--quantize is 'W9', but must be one of"),
        ("plain", ["--quantize-head", "FP8"], "--quantize-head FP8 needs calibration"),
        ("plain", ["--quantize="], "--quantize is ''"),
        ("plain", ["--group-size", 32], "--group-size needs --quantize"),
        ("plain", ["--quantize", "W4A16", "--group-size", 0], "--group-size is 0"),
        ("plain", ["--quantize", "MXFP4A16", "--group-size", 64], "leave out --group-size"),
        ("gptq", ["--quantize", "W4A16"], "quantized already"),
    ],
)
def test_a_wrong_flag_is_named(name, flags, message, copy_of, tmp_path):
    assert message in refusal(copy_of(name, tmp_path), *flags)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("_orig_mod.lm_head.weight", "'_orig_mod.lm_head.weight' and 'lm_head.weight' collide"),
        ("x.my_module.weight", "'x.my_module.weight' has no place"),
        ("module.weight", "'module.weight' has no place"),
        ("_fsdp_wrapped_module._flat_param", "full state dict"),
    ],
)
def test_names_that_cleaning_cannot_mend(extra, message, copy_of, tmp_path):
    folder = copy_of("plain", tmp_path)
    edit_weights(folder, lambda tensors: tensors.update({extra: torch.ones(1)}))
    assert message in refusal(folder)
