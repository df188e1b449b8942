"""Quantized checkpoints give upstream's logits, wherever their weights lie."""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
from program import run, run_json
from quantized import (
    SMALL,
    TOKENS,
    awq,
    by_llm_compressor,
    fp8_blocks,
    gptq,
    group_of,
    older_packed,
    pack,
    rewrite,
    upstream_logits,
)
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
from transformers import DynamicCache

CHECKPOINT = ("--activations", "checkpoint")
# So little that weights come from disk in runs of rows, which start inside blocks.
STREAMED = ("--max-memory", "cpu=100000")
FP8 = {"num_bits": 8, "type": "float"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), **SMALL)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """No width is a multiple of 128, or even of 32."""
    shape = {**SMALL, "hidden_size": 136, "intermediate_size": 200, "head_dim": 36}
    return make_model(tmp_path_factory.mktemp("ragged"), "qwen2", **shape)


def check(folder, expected, scratch):
    resident = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", 30)
    assert largest_error(resident, expected) < 1e-3
    assert largest_error(our_logits(folder, TOKENS, scratch, *FLOAT, *STREAMED), expected) < 1e-3
    assert mean_kl(expected, our_logits(folder, TOKENS, scratch, "--prefill", 30)) < 2e-3

    # The weights stay compressed. Only zero points and the gaps between planes may grow.
    stored = sum(t.nbytes for t in load_file(folder / "model.safetensors").values())
    assert run_json("plan", folder)["devices"][0]["weights_bytes"] == pytest.approx(stored, 0.03)


def groups(*entries):
    return {"config_groups": {f"group_{i}": entry for i, entry in enumerate(entries)}}


def integer(bits, group=32, **more):
    return {"num_bits": bits, "group_size": group, **more}


WEIGHT_ONLY = {
    **{name: {"scheme": name} for name in ("W4A16", "W8A16", "MXFP4A16", "MXFP8A16")},
    "bf16 scales": {"scheme": "W4A16", "dtype": torch.bfloat16},
    "2 bits": groups(group_of(integer(2))),
    "3 bits": groups(group_of(integer(3))),
    "one zero point": groups(group_of(integer(4, None, symmetric=False))),
    "naive fp8": groups(group_of({**FP8, "strategy": "block", "block_structure": [48, 64]})),
    "head too": {"scheme": "W4A16", "ignore": []},
    "mixed": {
        **groups(
            group_of(integer(4)),
            group_of({**FP8, "strategy": "channel"}, targets=["re:.*self_attn"]),
            group_of(integer(8, 64), targets=["model.layers.1.self_attn.o_proj"]),
        ),
        "ignore": ["lm_head", r"re:model\.layers\.0\.mlp\.(up|gate)", "model.layers.1.mlp.gate"],
    },
}


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_what_llm_compressor_writes_gives_its_logits(name, base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", **WEIGHT_ONLY[name])
    check(folder, upstream_logits(folder), tmp_path)


@pytest.mark.parametrize(("bits", "group"), [(2, 64), (3, 32), (4, 128), (8, -1)])
def test_packed_zero_points_mean_what_they_do_to_compressed_tensors(bits, group, base, tmp_path):
    """transformers expects them unpacked, and so refuses llm-compressor's own file."""
    scheme = group_of(integer(bits, group, symmetric=False))
    folder = by_llm_compressor(base, tmp_path / "model", **groups(scheme))
    stored, model = load_file(folder / "model.safetensors"), load(base)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            state = {k.removeprefix(name + "."): v for k, v in stored.items() if k.startswith(name)}
            expanded = PackedQuantizationCompressor.decompress(state, QuantizationScheme(**scheme))
            module.weight.data = expanded["weight"]
    check(folder, their_logits(model, TOKENS), tmp_path)


def test_nvfp4_is_decoded_exactly_where_upstream_rounds_to_bf16(base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", scheme="NVFP4A16")
    stored, model = load_file(folder / "model.safetensors"), load(base)
    for name, parameter in model.named_parameters():
        if name + "_packed" in stored:
            codes = unpack_fp4_from_uint8(stored[name + "_packed"], *parameter.shape)
            scales = stored[name + "_scale"].float() / stored[name + "_global_scale"]
            parameter.data = codes.float() * scales.repeat_interleave(16, 1)
    expected = their_logits(model, TOKENS)
    check(folder, expected, tmp_path)
    assert mean_kl(upstream_logits(folder), expected) < 1e-3


ROUNDED = {
    **{name: {"scheme": name} for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4AFP8")},
    "static int8 with zero points": groups(
        group_of(integer(8, -1, symmetric=False), {"strategy": "tensor", "symmetric": False})
    ),
    "dynamic int8 with zero points": groups(
        group_of(integer(4), {"strategy": "token", "dynamic": True, "symmetric": False})
    ),
    "head too": {"scheme": "FP8", "ignore": []},
}


def check_rounding(folder, exact, rounded, scratch):
    # A sum in another order tips a few roundings, so rounded logits cannot agree closely.
    for flags in ((), STREAMED):
        ours = our_logits(folder, TOKENS, scratch, *CHECKPOINT, *flags)
        assert mean_kl(rounded, ours) < mean_kl(rounded, exact) / 4


@pytest.mark.parametrize("name", ROUNDED)
def test_activations_are_rounded_as_the_config_says(name, base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", **ROUNDED[name])
    exact = upstream_logits(folder)
    check(folder, exact, tmp_path)
    check_rounding(folder, exact, upstream_logits(folder, rounded=True), tmp_path)


def test_a_quantized_cache_is_rounded_too(base, tmp_path):
    scheme = {**FP8, "strategy": "tensor"}
    scales = {
        f"model.layers.{layer}.self_attn.{which}_scale": torch.tensor([scale + layer / 100])
        for layer in range(2)
        for which, scale in (("k", 0.013), ("v", 0.007))
    }

    class RoundedCache(DynamicCache):
        """The hook of compressed-tensors no longer finds the cache of transformers."""

        def update(self, keys, values, layer, *more, **options):
            def rounded(states, which):
                scale = scales[f"model.layers.{layer}.self_attn.{which}_scale"]
                return fake_quantize(states, scale, None, QuantizationArgs(**scheme))

            return super().update(rounded(keys, "k"), rounded(values, "v"), layer, *more, **options)

    folder, model = shutil.copytree(base, tmp_path / "model"), load(base)
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": scheme}
    edit_json(folder / "config.json", quantization_config=config)
    edit_weights(folder, lambda tensors: tensors.update(scales))
    exact = their_logits(model, TOKENS)
    check(folder, exact, tmp_path)
    rounded = model(torch.tensor([TOKENS]), cache=RoundedCache()).logits[0]
    check_rounding(folder, exact, rounded, tmp_path)


def test_four_bit_activations_are_refused_only_when_asked_for(base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", scheme="NVFP4")
    assert mean_kl(upstream_logits(folder), our_logits(folder, TOKENS, tmp_path, *FLOAT)) < 1e-3
    message = run("plan", folder, *CHECKPOINT, status=2).stderr
    assert "4-bit float activations" in message and "--activations float" in message


@pytest.mark.parametrize(
    ("block", "scale_fmt"), [([64, 64], "float"), ([64, 32], "ue8m0"), (None, "float")]
)
def test_fine_grained_fp8_gives_the_logits_of_transformers(block, scale_fmt, base, tmp_path):
    config = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}
    folder, _ = rewrite(base, tmp_path / "model", fp8_blocks(block, scale_fmt), config)
    check(folder, their_logits(load(folder), TOKENS), tmp_path)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_fine_grained_fp8_with_ragged_blocks_and_a_skipped_layer(scheme, ragged, tmp_path):
    def encode(weight):
        if weight.shape == (136, 200):
            return {"weight": weight}, weight
        stored, values = fp8_blocks([128, 128])(weight)
        return stored | ({"activation_scale": scale.clone()} if scheme == "static" else {}), values

    def round_input(_, inputs):
        parts = []
        for part in inputs[0].split(128, -1):
            step = scale if scheme == "static" else part.abs().amax(-1, keepdim=True) / 448
            parts.append((part / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step)
        return torch.cat(parts, -1)

    scale = torch.tensor(0.011)
    config = {
        "quant_method": "fp8",
        "activation_scheme": scheme,
        "modules_to_not_convert": ["lm_head", "down_proj"],
    }
    folder, model = rewrite(ragged, tmp_path / "model", encode, config)
    exact = their_logits(model, TOKENS)
    check(folder, exact, tmp_path)
    for name, module in model.named_modules():  # transformers rounds only on a GPU.
        if name.endswith("_proj") and "down" not in name:
            module.register_forward_pre_hook(round_input)
    check_rounding(folder, exact, their_logits(model, TOKENS), tmp_path)


PACKED_HERE = {
    "gptq": gptq(),
    "gptq symmetric": gptq(sym=True, group_size=128),
    "gptq by row": gptq(bits=8, group_size=-1),
    "gptq 2 bits": gptq(bits=2),
    "gptq 3 bits in act order": gptq(bits=3, desc_act=True),
    "gptq v2 in act order": gptq(desc_act=True, checkpoint_format="gptq_v2"),
    "awq": awq(),
    "g_idx": older_packed(4, "0.18.0", symmetric=True, actorder="group"),
    "whole 3-bit fields": older_packed(3, "0.17.1", actorder="dynamic"),
    "whole 5-bit fields": older_packed(5, "0.17.1"),
    "6 bits with g_idx": older_packed(6, "0.17.1", actorder="group"),
}


@pytest.mark.parametrize("name", PACKED_HERE)
def test_legacy_layouts_give_the_logits_of_their_weights(name, ragged, tmp_path):
    folder, model = rewrite(ragged, tmp_path / "model", *PACKED_HERE[name])
    check(folder, their_logits(model, TOKENS), tmp_path)


@pytest.mark.parametrize("version", ["0.17.1", "0.18.0"])
def test_the_version_tells_3_bit_layouts_of_one_width_apart(version, tmp_path):
    base = make_model(tmp_path / "base", hidden_size=40, intermediate_size=40, head_dim=10)
    folder, model = rewrite(base, tmp_path / "model", *older_packed(3, version, group=20))
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT)
    assert largest_error(ours, their_logits(model, TOKENS)) < 1e-3


def test_an_old_gptq_checkpoint_has_a_side_file_and_biases(base, tmp_path):
    encode, config = gptq(sym=True)

    def with_bias(weight):
        stored, values = encode(weight)
        return {**stored, "bias": torch.zeros(len(weight)).half()}, values

    folder, model = rewrite(base, tmp_path / "model", with_bias, None)
    del config["quant_method"]
    (folder / "quantize_config.json").write_text("\ufeff" + json.dumps(config) + "\r\n")
    check(folder, their_logits(model, TOKENS), tmp_path)


def test_a_zero_point_of_zero_in_gptq_v1_borrows_and_warns(base, tmp_path):
    def encode(weight):
        rows = len(weight)
        fields, zeros = torch.randint(0, 4, weight.shape), torch.randint(0, 4, (rows, 1))
        words = (pack(zeros.T, 4).long() - 0x11111111).int()
        scales = torch.full((1, rows), 1 / 16).half()
        stored = {"qweight": pack(fields, 4).T, "qzeros": words, "scales": scales}
        return stored, (fields - zeros) / 16

    folder, model = rewrite(base, tmp_path / "model", encode, gptq(group_size=-1)[1])
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT)
    assert largest_error(ours, their_logits(model, TOKENS)) < 1e-3
    warnings = run("logits", folder, "--tokens", 1, "--output", tmp_path / "out").stderr
    assert "'model.layers.0.mlp.up_proj.qzeros' holds a 15" in warnings


def test_a_packed_embedding_serves_as_a_tied_head(tmp_path):
    base = make_model(tmp_path / "base", **SMALL, tie_word_embeddings=True)
    encode, config = older_packed(4, "0.18.0", actorder="group")
    config["config_groups"]["group_0"]["targets"].append("Embedding")
    folder, model = rewrite(base, tmp_path / "model", encode, config)

    def pack_table(tensors):
        stored, model.lm_head.weight.data = encode(tensors.pop("model.embed_tokens.weight"))
        tensors.update({f"model.embed_tokens.{k}": v.contiguous() for k, v in stored.items()})

    edit_weights(folder, pack_table)
    check(folder, their_logits(model, TOKENS), tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: "_fsdp_wrapped_module." + name,
        lambda name: "module._orig_mod." + name,
        lambda name: name.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"),
        lambda name: name.replace("_proj", "_proj._fsdp_wrapped_module"),
    ],
    ids=["first", "parallel and compiled", "repeated in the middle", "last"],
)
def test_wrapped_names_are_cleaned_in_tensors_targets_and_ignore_lists(wrap, base, tmp_path):
    def settings(rename):
        target = "re:" + rename("model.layers.1.mlp.up_proj").replace(".", r"\.") + "$"
        ignore = [rename("lm_head"), rename("model.layers.0.mlp.down_proj")]
        return [target], ignore

    targets, ignore = settings(str)
    mixed = groups(group_of(integer(4)), group_of(integer(8), targets=targets))
    clean = by_llm_compressor(base, tmp_path / "clean", **mixed, ignore=ignore)
    wrapped = shutil.copytree(clean, tmp_path / "wrapped")
    edit_weights(wrapped, lambda t: t.update({wrap(name): t.pop(name) for name in list(t)}))
    config = json.loads((wrapped / "config.json").read_text())["quantization_config"]
    (eight_bits,) = [g for g in config["config_groups"].values() if g["weights"]["num_bits"] == 8]
    eight_bits["targets"], config["ignore"] = settings(wrap)
    edit_json(wrapped / "config.json", quantization_config=config)
    assert torch.equal(our_logits(wrapped, TOKENS, tmp_path), our_logits(clean, TOKENS, tmp_path))
