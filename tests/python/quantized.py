"""Quantized checkpoints: by upstream's writers, or packed here where those cannot be installed."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from tiny import edit_json, edit_weights, load, some_tokens, their_logits
from torch.utils.data import DataLoader
from transformers.integrations.finegrained_fp8 import Fp8Quantize

SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TOKENS = some_tokens(40)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def calibrated(base, dtype=torch.float32, **settings):
    model = load(base).to(dtype)
    rows = [{"input_ids": torch.tensor(some_tokens(32, seed))} for seed in (1, 2)]
    oneshot(
        model=model,
        recipe=QuantizationModifier(**{"ignore": ["lm_head"], **settings}),
        dataset=DataLoader(rows),
        processor=object(),
        pipeline="basic",
    )
    return model


def by_llm_compressor(base, folder, **settings):
    calibrated(base, **settings).save_pretrained(folder, save_compressed=True)
    return folder


def group_of(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def upstream(folder, rounded=False):
    """As transformers loads it, with plain weights again."""
    model = load(folder)
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = rounded
    # The FP4 formats expand to bf16, whatever the model's type.
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()
    return model


def upstream_logits(folder, rounded=False):
    return their_logits(upstream(folder, rounded), TOKENS)


def rewrite(base, folder, encode, config, matching=r".*(_proj|\.w\d)\.weight"):
    """`encode` turns a weight into tensors by suffix, and what they stand for. This returns a
    checkpoint of the first, and transformers' model of the second."""
    decoded = {}

    def change(tensors):
        for name in [name for name in tensors if re.fullmatch(matching, name)]:
            stored, values = encode(tensors.pop(name))
            decoded[name] = values.contiguous()
            module = name.removesuffix("weight")
            tensors.update({module + key: value.contiguous() for key, value in stored.items()})

    edit_weights(shutil.copytree(base, folder), change)
    edit_json(folder / "config.json", quantization_config=config)
    assert decoded
    twin = shutil.copytree(base, folder.with_name(folder.name + " decoded"))
    edit_weights(twin, lambda tensors: tensors.update(decoded))
    return folder, load(twin)


def fp8_blocks(block, scale_fmt="float"):
    """transformers' encoder, which takes only whole blocks."""
    config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    encoder = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def encode(weight):
        rows, columns = weight.shape
        height, width = block or weight.shape
        padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
        codes, scales = encoder.convert({"x.weight": padded}).values()
        spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
        stored = {
            "weight": codes[:rows, :columns],
            "weight_scale_inv": scales if block else scales.reshape(()),
        }
        return stored, (codes.float() * spread)[:rows, :columns]

    return encode


def pack(fields, bits, whole_fields=False):
    """Along the last axis, low bits first."""
    stream = (np.asarray(fields)[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)

    def padded(array, multiple):
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])

    if whole_fields:
        used = 32 // bits * bits
        stream = padded(stream, used).reshape(len(fields), -1, used)
    stream = padded(stream, 32).reshape(len(fields), -1).astype(np.uint8)
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view(np.int32).copy())


def integers(weight, bits, group, symmetric=False, shuffled=False):
    """Unsigned fields, zero points, scales, each column's group, and the weight that they make."""
    rows, columns = weight.shape
    groups = torch.arange(columns) // (columns if group == -1 else group)
    if shuffled:
        groups = groups[torch.randperm(columns)]
    shape, middle = (rows, int(groups.max()) + 1), 1 << bits - 1
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-1, 2, shape))
    scales = (weight.abs().max() / middle * torch.empty(shape).uniform_(0.5, 1)).half()
    spread = scales.float()[:, groups]
    fields = (weight / spread + zeros[:, groups]).round().clamp(0, 2 * middle - 1).long()
    return fields, zeros, scales, groups.int(), (fields - zeros[:, groups]) * spread


def gptq(bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    config = {**locals(), "quant_method": "gptq"}

    def encode(weight):
        fields, zeros, scales, groups, values = integers(weight, bits, group_size, sym, desc_act)
        stored = {
            "qweight": pack(fields, bits).T,
            "qzeros": pack(zeros.T - int(checkpoint_format == "gptq"), bits),
            "scales": scales.T,
            "g_idx": groups,
        }
        return stored, values

    return encode, config


def awq(group_size=32):
    def interleaved(fields):
        return pack(fields.reshape(len(fields), -1, 8)[..., AWQ_ORDER].flatten(1), 4)

    def encode(weight):
        fields, zeros, scales, _, values = integers(weight, 4, group_size)
        stored = {"qweight": interleaved(fields.T), "qzeros": interleaved(zeros.T)}
        return {**stored, "scales": scales.T}, values

    return encode, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}


def older_packed(bits, version, group=32, symmetric=False, actorder=None):
    """What earlier releases of compressed-tensors wrote, and today's refuses."""
    whole_fields = version < "0.18"

    def encode(weight):
        fields, zeros, scales, groups, values = integers(weight, bits, group, symmetric, actorder)
        stored = {
            "weight_packed": pack(fields, bits, whole_fields),
            "weight_scale": scales,
            "weight_shape": torch.tensor(weight.shape),
        }
        if not symmetric:
            stored["weight_zero_point"] = pack(zeros.T, bits, whole_fields).T
        if actorder:
            stored["weight_g_idx"] = groups
        return stored, values

    weights = {"num_bits": bits, "group_size": group, "symmetric": symmetric, "actorder": actorder}
    return encode, {
        "quant_method": "compressed-tensors",
        "version": version,
        "format": "pack-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group_of(weights)},
    }


def pack_gpt_oss(folder):
    """Gives it random MXFP4 experts, as it is shipped, and returns transformers' model of that."""

    def pack_experts(tensors):
        for name in [name for name in tensors if re.fullmatch(r".*experts\.\w+_proj", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[name + "_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)

    edit_weights(folder, pack_experts)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    model = load(folder)
    for parameter in model.parameters():  # The experts expand to bf16, which holds them exactly.
        parameter.data = parameter.data.float()
    return model
