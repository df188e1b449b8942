"""What `compress` writes loads in transformers with default arguments, or is refused."""

import json

import pytest
import torch
from families import GEMMA_EXPERTS, make_family, make_wrapped
from program import run, run_json
from quantized import SMALL, TOKENS
from tiny import auto_class, edit_json, edit_weights, make_model, their_logits
from transformers import AutoConfig
from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear
from transformers.utils.quantization_config import FineGrainedFP8Config

EXPERTS = {**SMALL, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


def mislabelled(folder):
    edit_json(make_model(folder, dtype=torch.bfloat16, **SMALL) / "config.json", dtype="float32")


MAKERS = {
    "moe": lambda folder: make_model(folder, "qwen3_moe", **EXPERTS),
    "moe of 48": lambda folder: make_model(
        folder, "qwen3_moe", **EXPERTS | {"moe_intermediate_size": 48}
    ),
    "stacked moe": lambda folder: make_wrapped(folder, "qwen3_5_moe", "qwen3_5_moe_text", True),
    "gemma4": lambda folder: make_family(folder, "gemma4_text", **GEMMA_EXPERTS),
    "llama4": lambda folder: make_model(
        folder, "llama4_text", num_local_experts=2, intermediate_size_mlp=64, head_dim=16
    ),
    "gpt2": lambda folder: make_family(folder, "gpt2"),
    "gpt_neox": lambda folder: make_family(folder, "gpt_neox"),
    "nanochat": lambda folder: make_model(folder, "nanochat", **SMALL),
    "renamed": lambda folder: make_model(folder, "exaone", **SMALL),
    "f16": lambda folder: make_model(folder, dtype=torch.float16, **SMALL),
    "bf16 labelled f32": mislabelled,
    "192 wide": lambda folder: make_model(folder, **SMALL | {"hidden_size": 192}),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def make(name):
        if not (root / name).exists():
            MAKERS[name](root / name)
        return root / name

    return make


def from_pretrained(folder):
    loader = auto_class(AutoConfig.from_pretrained(folder))
    model, problems = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def assert_loads(base, output, report):
    """It runs, and no weight is further from the original than the report says."""
    model = from_pretrained(output)
    assert their_logits(model, TOKENS).isfinite().all()
    found = dict(model.named_parameters())
    most = max(module["error"] for module in report["modules"]) + 2**-8  # For rounding to bf16.
    for name, weight in from_pretrained(base).named_parameters():
        assert (found[name].float() - weight.float()).norm() <= most * weight.float().norm(), name


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("moe", "--scheme MXFP4A16"),
        ("moe", "--scheme FP8_DYNAMIC --ignore layers.1"),
        ("moe", "--format fp8 --ignore layers.1"),
        ("moe of 48", "--scheme W4A16 --group-size 16"),
        ("stacked moe", "--scheme W4A16 --ignore layers.1"),
        ("gemma4", "--scheme W4A16 --ignore experts"),
        ("llama4", "--format fp8"),
        ("gpt_neox", "--scheme W4A16 --quantize-head W8A16"),
        ("nanochat", "--scheme W4A16"),
        ("renamed", "--scheme FP8_DYNAMIC --ignore q_proj"),
        ("f16", "--scheme NVFP4A16 --quantize-head W8A16"),
        ("bf16 labelled f32", "--scheme MXFP8A16"),
        ("192 wide", "--format fp8"),
    ],
)
def test_default_arguments_load_the_right_weights(made, tmp_path, model, flags):
    report = run_json("compress", made(model), "--output", tmp_path / "out", *flags.split())
    assert_loads(made(model), tmp_path / "out", report)


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        ("gemma4", "--scheme W4A16", "--ignore experts"),
        ("gemma4", "--format fp8", "--ignore experts"),
        ("gemma4", "--fit 1GB", "--ignore experts"),
        ("moe", "--scheme NVFP4A16", "misreads experts in NVFP4A16"),
        ("moe", "--scheme NVFP4A16 --method gptq", "misreads experts in NVFP4A16"),
        ("moe", "--scheme W4A16_ASYM", "misreads experts"),
        ("moe", "--scheme W8A8", "misreads experts"),
        ("moe", "--scheme MXFP8A16", "misreads experts"),
        ("moe", "--scheme FP8_BLOCK", "misreads experts"),
        ("moe", "--scheme W4A16 --ignore layers.1", "only beside FP8"),
        ("moe", "--scheme W4A16 --ignore experts", "only beside FP8"),
        ("moe", "--scheme FP8_DYNAMIC --ignore experts.2", "quantized, or none"),
        ("moe", "--format fp8 --ignore experts.2", "quantized, or none"),
        ("moe of 48", "--scheme MXFP4A16", "no multiple of 32"),
        ("moe of 48", "--scheme W4A16", "with the same settings"),
        ("llama4", "--scheme W4A16", "use --format fp8"),
        ("gpt2", "--scheme W4A16 --quantize-head W8A16", "all layers have one scheme"),
        ("renamed", "--scheme W4A16 --ignore q_proj --quantize-head W8A16", "have one scheme"),
        ("192 wide", "--format fp8 --group-size 128", "blocks of 128 do not divide"),
    ],
)
def test_what_would_not_load_is_refused_unless_forced(made, tmp_path, model, flags, said):
    ask = ["compress", made(model), "--output", tmp_path / "out", *flags.split()]
    error = run(*ask, status=2).stderr
    assert said in error and "--force" in error
    assert not list(tmp_path.iterdir())
    if "--fit" not in flags and "gptq" not in flags:
        assert said in "\n".join(run_json(*ask, "--force")["warnings"])


def write_recipe(path, schemes):
    groups = {scheme: [target] for target, scheme in schemes.items()}
    modifier = {"scheme": groups, "ignore": ["lm_head"]}
    path.write_text(json.dumps({"one_stage": {"q_modifiers": {"QuantizationModifier": modifier}}}))
    return path


def test_a_recipe_with_unlike_experts_is_refused(made, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.json", {"Linear": "W4A16", r"re:.*\.1\.mlp": "W8A16"})
    ask = ["compress", made("moe"), "--output", tmp_path / "out", "--recipe", recipe]
    assert "with the same settings" in run(*ask, status=2).stderr


def test_experts_do_not_get_the_scheme_of_shared_experts(tmp_path):
    # Outside `model.layers`, a quantized layer makes the config name modules by patterns.
    base = make_family(tmp_path / "base", "deepseek_v3", num_hidden_layers=2)
    edit_weights(base, without_prefix)
    recipe = write_recipe(tmp_path / "recipe.json", {"Linear": "W4A16", "re:.*shared": "W8A16"})
    report = run_json("compress", base, "--output", tmp_path / "out", "--recipe", recipe)
    assert_loads(base, tmp_path / "out", report)


def without_prefix(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


def test_a_gpu_would_keep_ignored_experts_plain(made, tmp_path):
    flags = ["--format", "fp8", "--ignore", "layers.1"]
    run("compress", made("moe"), "--output", tmp_path / "out", *flags)
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    config = FineGrainedFP8Config.from_dict(settings)
    model = replace_with_fp8_linear(
        from_pretrained(made("moe")), config.modules_to_not_convert, config, pre_quantized=True
    )
    assert [isinstance(each.mlp.experts, FP8Experts) for each in model.model.layers] == [
        True,
        False,
    ]


def test_blocks_that_vllm_refuses_are_warned_of(made, tmp_path):
    ask = ["compress", made("192 wide"), "--output", tmp_path / "out", "--scheme", "FP8_BLOCK"]
    assert "vLLM refuses" in "\n".join(run_json(*ask)["warnings"])
