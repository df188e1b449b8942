"""GPTQ, pruning, smoothing and --fit, judged by what transformers makes of the saved files."""

import json

import pytest
import torch
from calibration import HELD_OUT, SAMPLES, calibrate, divergence, files_of, refusal
from families import SETTINGS, make_family, size_of
from program import SHIM, run, run_json
from quantized import upstream
from safetensors.torch import load_file
from tiny import (
    FLOAT,
    edit_weights,
    largest_error,
    load,
    make_model,
    mean_kl,
    our_logits,
    their_logits,
)

W4 = ("--scheme", "W4A16", "--group-size", 32)


def matrices(model):
    return {name: p for name, p in model.named_parameters() if "layers" in name and p.dim() == 2}


@pytest.mark.parametrize(
    "flags",
    [
        *(
            ("--scheme", name)
            for name in ("W2A16", "W3A16", "W4A16", "W4A16_ASYM", "W5A16", "W8A16", "W8A8")
        ),
        *(("--scheme", name) for name in ("FP8_DYNAMIC", "MXFP8A16", "MXFP4A16", "NVFP4A16")),
        ("--scheme", "FP8_BLOCK", "--group-size", 32),
        ("--format", "fp8", "--group-size", 32),
    ],
)
def test_gptq_beats_rounding_in_every_scheme(flags, llama, tmp_path):
    report = calibrate(llama, tmp_path / "gptq", *flags)
    run("compress", llama, "--output", tmp_path / "rtn", *flags)
    assert divergence(llama, tmp_path / "gptq") < 0.7 * divergence(llama, tmp_path / "rtn")
    assert len(report["modules"]) == 28 and report["fallbacks"] == []
    assert all(0 < module["error"] < 1 for module in report["modules"])


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, torch.float32) for family in ("qwen2", "qwen3", "mistral", *SETTINGS)),
        *((family, torch.bfloat16) for family in ("gemma2", "gpt2", "phi3")),
        ("llama", torch.float16),
    ],
)
def test_gptq_beats_rounding_in_every_family(family, dtype, tmp_path):
    folder = make_family(tmp_path / "model", family, dtype=dtype)
    flags = ("--format", "mxfp4") if family == "gpt_oss" else W4
    calibrate(folder, tmp_path / "gptq", *flags)
    run("compress", folder, "--output", tmp_path / "rtn", *flags)
    right = their_logits(load(folder), HELD_OUT)
    found = {
        name: our_logits(tmp_path / name, HELD_OUT, tmp_path, *FLOAT) for name in ("gptq", "rtn")
    }
    assert mean_kl(right, found["gptq"]) < 0.8 * mean_kl(right, found["rtn"])
    theirs = their_logits(upstream(tmp_path / "gptq"), HELD_OUT)
    assert mean_kl(theirs, found["gptq"]) < 0.05 * mean_kl(right, found["gptq"])


def test_the_reported_divergence_is_that_of_the_held_out_samples(llama, tmp_path):
    samples = [*SAMPLES, HELD_OUT]
    report = calibrate(
        llama, tmp_path / "out", *W4, "--num-calibration-samples", 14, samples=samples
    )
    assert (report["calibration_samples"], report["held_out_tokens"]) == (14, len(HELD_OUT))
    assert report["kl_divergence"] == pytest.approx(divergence(llama, tmp_path / "out"), rel=0.1)


def test_without_a_data_set_the_model_writes_one(llama, tmp_path):
    flags = (*W4, "--method", "gptq", "--num-calibration-samples", 9, "--max-seq-length", 64)
    for name in ("a", "b"):
        report = run_json("compress", llama, "--output", tmp_path / name, *flags)
    assert report["calibration_tokens"] == 9 * 64 and report["held_out_tokens"] > 0
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")


def inputs_of(model, module):
    seen = []
    hook = model.get_submodule(module).register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    for ids in SAMPLES:
        their_logits(model, ids)
    hook.remove()
    return torch.cat(seen)


@pytest.mark.parametrize("sparsity", ["0.5", "2:4"])
def test_wanda_keeps_the_largest_products_and_sparsegpt_does_better(sparsity, llama, tmp_path):
    for method in ("wanda", "sparsegpt"):
        flags = ("--sparsity", sparsity, "--prune-method", method, *FLOAT)
        calibrate(llama, tmp_path / method, *flags)
        assert "quantization_config" not in (tmp_path / method / "config.json").read_text()
        for weight in matrices(load(tmp_path / method)).values():
            runs = weight.view(-1, 4) if sparsity == "2:4" else weight
            assert ((runs == 0).sum(1) == runs.shape[1] // 2).all()
    assert divergence(llama, tmp_path / "sparsegpt") < 0.7 * divergence(llama, tmp_path / "wanda")

    # Its inputs are those of the pruned layers before it.
    module, pruned = "model.layers.2.mlp.down_proj", load(tmp_path / "wanda")
    weight = load(llama).get_submodule(module).weight
    scores = (weight.abs() * inputs_of(pruned, module).norm(dim=0)).view(
        -1, 4 if sparsity == "2:4" else 128
    )
    kept = scores > scores.median(dim=1, keepdim=True).values
    assert torch.equal(pruned.get_submodule(module).weight, weight * kept.view_as(weight))


@pytest.mark.parametrize("family", ["gpt2", "phi3", "gpt_oss", "mixtral"])
def test_pruning_follows_the_inputs_of_any_layout(family, tmp_path):
    folder = make_family(tmp_path / "model", family, fused=True)
    report = calibrate(folder, tmp_path / "out", "--sparsity", "2:4")
    tensors = load_file(tmp_path / "out/model.safetensors")
    for name in (module["name"] for module in report["modules"]):
        weight = tensors.get(name, tensors.get(name + ".weight"))
        if family == "gpt2" or (family == "gpt_oss" and weight.dim() == 3):
            weight = weight.transpose(-1, -2)
        assert ((weight.reshape(-1, 4) == 0).sum(1) == 2).all(), name
    assert any("mlp" in module["name"] for module in report["modules"])


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "FP8_DYNAMIC"])
def test_gptq_keeps_a_mask_of_the_same_run_or_of_an_earlier_one(scheme, llama, tmp_path):
    calibrate(llama, tmp_path / "pruned", "--sparsity", "2:4")
    calibrate(tmp_path / "pruned", tmp_path / "after", "--scheme", scheme)
    calibrate(llama, tmp_path / "both", "--sparsity", "2:4", "--scheme", scheme)
    after, both = (dict(upstream(tmp_path / name).named_parameters()) for name in ("after", "both"))
    for name, weight in matrices(load(tmp_path / "pruned")).items():
        assert (after[name][weight == 0] == 0).all()
        assert ((both[name].view(-1, 4) == 0).sum(1) >= 2).all()


def test_gptq_keeps_a_thin_mask_of_the_same_run(llama, tmp_path):
    calibrate(llama, tmp_path / "out", "--sparsity", 0.04, "--scheme", "FP8_DYNAMIC")
    found = dict(upstream(tmp_path / "out").named_parameters())
    for name in matrices(load(llama)):
        assert (found[name] == 0).float().mean() > 0.03


def test_the_last_layer_errs_where_the_head_does_not_look(tmp_path):
    def narrow_the_head(tensors):
        head = tensors["lm_head.weight"]
        basis = torch.linalg.svd(head, full_matrices=False).Vh[:4]
        tensors["lm_head.weight"] = head @ basis.T @ basis

    wide = make_model(tmp_path / "wide", hidden_size=192)
    edit_weights(wide, narrow_the_head)
    calibrate(wide, tmp_path / "out", *W4)
    original, found = load(wide), upstream(tmp_path / "out")
    seen = original.lm_head.weight * original.model.norm.weight

    def share_seen(layer):
        # Stretching scales the columns, so they are scaled back.
        before, after = (
            each.model.layers[layer].mlp.down_proj.weight for each in (original, found)
        )
        error = after * (before.square().sum(0) / (after * before).sum(0)) - before
        return (seen @ error).square().sum() / error.square().sum()

    assert share_seen(-1) < 0.7 * share_seen(-2)


def with_outliers(tensors):
    """The same function, with one input of each layer 60 times the others."""
    for name, tensor in tensors.items():
        if "layernorm" in name:
            tensor[5] *= 60
        if name.endswith(
            (
                "q_proj.weight",
                "k_proj.weight",
                "v_proj.weight",
                "gate_proj.weight",
                "up_proj.weight",
            )
        ):
            tensor[:, 5] /= 60


def test_smoothing_helps_rounded_activations(own_llama, tmp_path):
    edit_weights(own_llama, with_outliers)
    calibrate(own_llama, tmp_path / "plain", "--scheme", "W8A8")
    calibrate(own_llama, tmp_path / "smooth", "--scheme", "W8A8", "--smoothing", 0.5)
    errors = [divergence(own_llama, tmp_path / name, rounded=True) for name in ("smooth", "plain")]
    assert errors[0] < errors[1] / 4


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "phi3", "mixtral"])
def test_smoothing_alone_changes_weights_and_not_the_function(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    (tmp_path / "r.yaml").write_text("a_stage: {a_modifiers: {SmoothQuantModifier: {}}}")
    calibrate(folder, tmp_path / "out", "--recipe", tmp_path / "r.yaml")
    assert files_of(folder)["model.safetensors"] != files_of(tmp_path / "out")["model.safetensors"]
    logits = [their_logits(load(each), HELD_OUT) for each in (folder, tmp_path / "out")]
    assert largest_error(*logits) < 1e-3


def test_static_scales_span_the_calibration_inputs(llama, tmp_path):
    calibrate(llama, tmp_path / "out", "--scheme", "FP8", "--method", "rtn")
    tensors, model = load_file(tmp_path / "out/model.safetensors"), upstream(tmp_path / "out")
    for module in ("model.layers.0.self_attn.q_proj", "model.layers.3.mlp.down_proj"):
        largest = inputs_of(model, module).abs().max().item()
        assert tensors[module + ".input_scale"].item() == pytest.approx(largest / 448, rel=1e-3)
        weight = load(llama).get_submodule(module).weight
        assert tensors[module + ".weight_scale"].item() == pytest.approx(
            weight.abs().max().item() / 448
        )
    theirs = their_logits(upstream(tmp_path / "out", rounded=True), HELD_OUT)
    ours = our_logits(tmp_path / "out", HELD_OUT, tmp_path, "--activations", "checkpoint")
    assert mean_kl(theirs, ours) < divergence(llama, tmp_path / "out", rounded=True) / 2 < 0.1


def test_an_all_zero_first_row_does_not_set_the_tensors_scale(tmp_path):
    """In bf16, the zero row's placeholder scale is larger than the scales of the other rows."""
    folder = make_model(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=1)
    name = "model.layers.0.self_attn.o_proj.weight"
    edit_weights(folder, lambda tensors: tensors[name][0].zero_())
    calibrate(folder, tmp_path / "out", "--scheme", "FP8", "--method", "rtn", samples=SAMPLES[:2])
    largest = load_file(folder / "model.safetensors")[name].abs().max().item()
    scale = load_file(tmp_path / "out/model.safetensors")[name + "_scale"].item()
    assert scale == pytest.approx(largest / 448, rel=0.01)


def test_a_gpu_gives_the_quality_of_the_cpu(tmp_path):
    folder = make_model(
        tmp_path / "model", hidden_size=32, intermediate_size=32, num_hidden_layers=1
    )
    samples = SAMPLES[:3]
    calibrate(folder, tmp_path / "cpu", *W4, "--num-calibration-samples", 2, samples=samples)
    flags = (*W4, "--devices", "0", "--num-calibration-samples", 2)
    calibrate(folder, tmp_path / "gpu", *flags, samples=samples, env=SHIM)
    assert divergence(folder, tmp_path / "gpu") == pytest.approx(
        divergence(folder, tmp_path / "cpu"), rel=0.3
    )


def test_fit_spends_the_bits_of_layers_that_matter_little(own_llama, tmp_path):
    def silence(tensors):
        for layer in (1, 2):
            tensors[f"model.layers.{layer}.mlp.down_proj.weight"].mul_(0.02)

    edit_weights(own_llama, silence)
    calibrate(own_llama, tmp_path / "uniform", *W4)
    size = size_of(tmp_path / "uniform")
    report = calibrate(own_llama, tmp_path / "fit", "--fit", size, "--group-size", 32)
    assert 0.97 * size < size_of(tmp_path / "fit") <= size
    assert divergence(own_llama, tmp_path / "fit") < 0.9 * divergence(
        own_llama, tmp_path / "uniform"
    )
    encodings = {module["name"]: module["encoding"] for module in report["modules"]}
    assert encodings["model.layers.1.mlp.down_proj"] in ("int2_g32", "int3_g32")
    for name, encoding in encodings.items():
        fused = (
            name.replace("k_proj", "q_proj")
            .replace("v_proj", "q_proj")
            .replace("up_proj", "gate_proj")
        )
        assert encodings[fused] == encoding


def test_fit_keeps_uniform_bits_where_nothing_can_be_gained(llama, tmp_path):
    calibrate(llama, tmp_path / "uniform", *W4)
    size = size_of(tmp_path / "uniform")
    calibrate(llama, tmp_path / "fit", "--fit", size, "--group-size", 32)
    assert divergence(llama, tmp_path / "fit") <= divergence(llama, tmp_path / "uniform")


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "phi3"])
def test_fit_keeps_to_its_size_in_other_families(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    size = size_of(folder) // 3
    calibrate(folder, tmp_path / "out", "--fit", size)
    ours = our_logits(tmp_path / "out", HELD_OUT, tmp_path, *FLOAT)
    assert largest_error(ours, their_logits(upstream(tmp_path / "out"), HELD_OUT)) < 1e-3
    assert size_of(tmp_path / "out") <= size


def test_a_size_past_all_needs_gives_8_bits(llama, tmp_path):
    report = calibrate(llama, tmp_path / "out", "--fit", "1000TB")
    assert all(module["encoding"].startswith("int8") for module in report["modules"])


def test_experts_that_would_differ_are_refused_first(tmp_path):
    folder = make_family(tmp_path / "model", "mixtral")
    flags = (*W4, "--method", "gptq", "--ignore", "experts.1")
    assert "must be alike" in refusal(folder, tmp_path / "out", *flags, "--force")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_one_repeated_token_without_damping_raises_it(llama, tmp_path):
    report = calibrate(llama, tmp_path / "out", *W4, "--dampening", 0, samples=[[7] * 8])
    assert any("dampening was raised" in warning for warning in report["warnings"])
    assert their_logits(upstream(tmp_path / "out"), HELD_OUT).isfinite().all()


def test_an_infinite_activation_stops_the_run_and_names_the_layer(own_llama, tmp_path):
    def enlarge(tensors):
        for name in ("gate", "up"):
            tensors[f"model.layers.2.mlp.{name}_proj.weight"].mul_(1e25)

    edit_weights(own_llama, enlarge)
    assert "model.layers.2.mlp" in calibrate(own_llama, tmp_path / "out", *W4, status=4)["error"]
    assert not (tmp_path / "out").exists()


def test_an_expert_that_no_token_chooses_is_rounded_and_named(tmp_path):
    folder = make_family(tmp_path / "model", "qwen3_moe")
    report = calibrate(folder, tmp_path / "out", *W4, samples=[[5, 5]])
    unused = [
        each["name"] for each in report["fallbacks"] if "no calibration token" in each["reason"]
    ]
    assert len(unused) == 4 * 5 * 3 and all(".experts." in name for name in unused)
    errors = {module["name"]: module["error"] for module in report["modules"]}
    assert all(errors[name] < 0.15 for name in unused)
    assert their_logits(upstream(tmp_path / "out"), HELD_OUT).isfinite().all()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "data.jsonl"),
        ('{"input_ids": []}\n', "no sample"),
        ('{"input_ids": [1]}\n' * 300 + "{oops\n", "line 301"),
        ('{"input_ids": [1]}\n{"input_ids": [256]}\n', "line 2"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(text, said, llama, tmp_path):
    (tmp_path / "data.jsonl").write_text(text)
    assert said in refusal(llama, tmp_path / "out", *W4, "--dataset", tmp_path / "data.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


def test_a_family_that_cannot_run_cannot_be_calibrated(own_llama, tmp_path):
    config = json.loads((own_llama / "config.json").read_text())
    (own_llama / "config.json").write_text(json.dumps({**config, "model_type": "olmo"}))
    assert "--method rtn" in refusal(own_llama, tmp_path / "out", *W4, "--method", "gptq")
