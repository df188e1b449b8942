"""`inspect`, against torch's own counts."""

import json

import pytest
import torch
from families import make_wrapped
from program import run, run_json
from quantized import SMALL
from safetensors.torch import load_file
from test_compress import by_their_writer, expanded
from tiny import edit_json, edit_weights, load, make_model

COUNTS = ["parameters", "quantized_parameters", "zero_parameters", "bytes"]


def inspect(folder):
    found = run_json("inspect", folder)
    for count in COUNTS:
        assert found[count] == sum(module[count] for module in found["modules"])
    stored = load_file(folder / "model.safetensors")
    assert found["bytes"] == sum(tensor.nbytes for tensor in stored.values())
    return found, {module["name"]: module for module in found["modules"]}


def test_buffers_and_tied_copies_are_no_parameters(tmp_path):
    make_model(tmp_path, "gpt2", torch.bfloat16, tie_word_embeddings=True, num_hidden_layers=11)
    parameters = load(tmp_path).num_parameters()

    def change(tensors):
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
        tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
        tensors["transformer.h.0.attn.masked_bias"] = torch.tensor(-torch.inf)
        tensors["transformer.position_ids"] = torch.arange(8)
        tensors["transformer.empty"] = torch.ones(0, 3)
        tensors["transformer.scalar"] = torch.tensor(0.0)
        tensors["transformer.h.3.mlp.c_fc.weight"][:, ::2] *= 0  # Half of them negative zeros.

    edit_weights(tmp_path, change)
    found, modules = inspect(tmp_path)
    assert [found[count] for count in COUNTS[:3]] == [parameters + 1, 0, 64 * 128 + 1]
    layer = modules["transformer.h.3.mlp.c_fc"]
    assert (layer["encoding"], layer["parameters"]) == ("bf16", 65 * 256)
    norms = [name for name in modules if name.endswith("ln_1")]
    assert norms == [f"transformer.h.{number}.ln_1" for number in range(11)]
    assert "transformer.h.*.mlp.c_fc (11)" in run("inspect", tmp_path).stdout


@pytest.mark.parametrize(
    ("scheme", "encoding"),
    [
        ("W4A16_ASYM", "int4_asym_g128"),
        ("FP8", "fp8_tensor"),
        ("NVFP4A16", "nvfp4"),
        ("W3A16", "int3_g128"),
        ("W8A8", "int8_channel"),
    ],
)
def test_scales_are_no_parameters(tmp_path, scheme, encoding):
    base = make_model(tmp_path / "base", **SMALL)
    folder = by_their_writer(base, tmp_path / "model", scheme)
    found, modules = inspect(folder)
    model = expanded(folder)
    weights = {name: model.get_parameter(name) for name, _ in load(base).named_parameters()}
    assert found["parameters"] == sum(weight.numel() for weight in weights.values())
    assert found["quantized_parameters"] == sum(
        weight.numel() for name, weight in weights.items() if "_proj" in name
    )
    assert found["zero_parameters"] == sum((weight == 0).sum() for weight in weights.values())
    assert modules["model.layers.0.mlp.down_proj"]["encoding"] == encoding

    scale = "model.layers.1.mlp.up_proj.weight_scale"
    edit_weights(folder, lambda tensors: tensors.pop(scale))
    assert scale in run("inspect", folder, status=2).stderr


def test_a_quantization_config_in_text_config_counts(tmp_path):
    folder = make_wrapped(tmp_path / "model", "llava", "llama")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(
        folder / "config.json", text_config=text | {"quantization_config": {"quant_method": "fp8"}}
    )
    ask = ("compress", folder, "--scheme", "W8A16", "--output", tmp_path / "out")
    assert "compressed already" in run(*ask, status=2).stderr
    edit_weights(folder, lambda tensors: tensors.update({"stray.weight_scale": torch.ones(1)}))
    assert "belongs to no weight" in run("inspect", folder, status=2).stderr
