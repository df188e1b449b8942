"""Training against a plain PyTorch loop, and what it writes against transformers and peft."""

import json
import shutil

import pytest
import torch
from calibration import calibrate
from families import GEMMA_EXPERTS, make_family, make_wrapped
from launchers import mpirun
from program import SHIM, run, run_json, write_rows
from quantized import SMALL, by_llm_compressor, gptq, rewrite, upstream
from safetensors.torch import load_file
from tiny import FLOAT, edit_weights, largest_error, load, make_model, our_logits, their_logits
from training import (
    ROWS,
    TEN_STEPS,
    TOLERANCE,
    check_steps,
    finetune,
    random_adapter,
    rows_file,
    their_steps,
    with_adapter,
)

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": ROWS[1][2]},
    "mistral": {"sliding_window": 8},
    "mixtral": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {"norm_topk_prob": False, "fused": True},
    "gpt_oss": {"swiglu_limit": 4.0},  # A value on its edge would flip a gradient.
    "gemma2": {},
    "gemma3_text": {"sliding_window_pattern": 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {},
    "gpt_neox": {"pad_token_id": ROWS[1][2]},  # Its embedding trains this row too.
    "gemma4_text": {**GEMMA_EXPERTS, "num_hidden_layers": 5, "attention_k_eq_v": True},
    "deepseek_v3": {},
}
TOKENS = ROWS[1]
TWO = ("--devices", "cpu:0,cpu:1", "--device-map", "balanced")


def start(folder, scratch, full):
    """Our flags, and the same model in PyTorch."""
    if full:
        return ["--full"], load(folder)
    adapter = random_adapter(folder, scratch / "start")
    return ["--adapter", adapter], with_adapter(load(folder), adapter)


def loaded(folder, output, full):
    return load(output) if full else with_adapter(load(folder), output)


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_steps_of_each_family_match_pytorch(family, full, tmp_path):
    folder = make_family(tmp_path / "model", family, **{"num_hidden_layers": 2, **FAMILIES[family]})
    flags, model = start(folder, tmp_path, full)
    expected, output = their_steps(model), tmp_path / "out"
    ask = (folder, output, *flags, *TEN_STEPS, "--batch", 2, "--overwrite")
    check_steps(finetune(*ask, "--steps", 2, "--devices", 0, env=SHIM), expected[:2], "CUDA")
    check_steps(finetune(*ask, "--recompute", "--threads", 3), expected, "recomputed")
    check_steps(finetune(*ask), expected)

    theirs = their_logits(loaded(folder, output, full), TOKENS)
    assert largest_error(theirs, their_logits(model, TOKENS)) < 10 * TOLERANCE
    source, more = (output, []) if full else (folder, ["--adapter", output])
    assert largest_error(our_logits(source, TOKENS, tmp_path, *FLOAT, *more), theirs) < TOLERANCE


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gemma4_text"])
def test_every_placement_gives_the_same_steps(family, full, tmp_path):
    folder = make_family(tmp_path / "model", family, **FAMILIES[family])
    flags, model = start(folder, tmp_path, full)
    expected = their_steps(model, each=6)
    on_disk = tmp_path / "map.json"
    on_disk.write_text(json.dumps({"": "disk", "model.layers.1": "cpu:1"}))
    placements = {
        "one batch": (["--batch", 6], ()),
        "accumulated": (["--batch", 2, "--grad-accum", 3], ()),
        "reference": (["--batch", 6, "--devices", "reference"], ()),
        "layer split": (["--batch", 6, *TWO], ()),
        "two ranks": (["--batch", 3], mpirun(2)),
        "three ranks": (["--grad-accum", 2], mpirun(3)),
    }
    if not full:
        placements["disk"] = (["--batch", 6, *TWO, "--device-map", on_disk], ())
    for name, (more, launcher) in placements.items():
        output = tmp_path / name
        ours = finetune(folder, output, *flags, *TEN_STEPS, *more, launcher=launcher)
        check_steps(ours, expected, name)
        found = their_logits(loaded(folder, output, full), TOKENS)
        assert largest_error(found, their_logits(model, TOKENS)) < 10 * TOLERANCE, name


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_model_on_disk_gives_the_same_steps(family, tmp_path):
    """GPT-2 streams a position embedding, and Mixtral's experts go through the expert cache."""
    folder = make_family(tmp_path / "model", family, **FAMILIES[family])
    flags, model = start(folder, tmp_path, full=False)
    on_disk = tmp_path / "map.json"
    on_disk.write_text(json.dumps({"": "disk"}))
    ask = (*flags, *TEN_STEPS, "--steps", 3, "--batch", 2, "--device-map", on_disk)
    plan = run_json("plan", folder, "--for", "finetune", "--max-seq-length", 75, *ask)
    assert (plan["devices"][0].get("expert_cache_bytes", 0) > 0) == (family == "mixtral")
    check_steps(finetune(folder, tmp_path / "out", *ask), their_steps(model, steps=3))


def test_gpus_share_a_model_and_stream_weights(llama, tmp_path):
    flags, model = start(llama, tmp_path, full=False)
    expected = their_steps(model, each=1, steps=3)
    ask = (*flags, *TEN_STEPS, "--steps", 3, "--recompute")
    data = ("--for", "finetune", "--max-seq-length", 75)
    needed = run_json("plan", llama, *data, *ask, "--max-memory", "0=1GiB")["devices"][0]
    short = needed["total_bytes"] - 200_000
    for name, more in {
        "two GPUs": ["--devices", "0,1", "--device-map", "balanced"],
        "disk": ["--max-memory", f"0={short}"],
        "host": ["--max-memory", f"0={short},cpu=1GiB"],
    }.items():
        check_steps(finetune(llama, tmp_path / name, *ask, *more, env=SHIM), expected, name)


@pytest.mark.parametrize("schedule", ["constant_with_warmup", "linear", "cosine"])
def test_schedules_decay_and_clipping(schedule, llama, tmp_path):
    expected = their_steps(load(llama), each=1, decay=5, schedule=(schedule, 3), clip=4)
    flags = ("--lr-schedule", schedule.split("_")[0], "--warmup-steps", 3, "--weight-decay", 5)
    ours = finetune(llama, tmp_path / "out", "--full", *TEN_STEPS, *flags, "--max-grad-norm", 4)
    check_steps(ours, expected)


def test_a_new_adapter_starts_as_pefts_does(llama, tmp_path):
    shape = ("--lora-rank", 8, "--lora-targets", "q_proj,mlp.down_proj")
    finetune(llama, tmp_path / "start", *shape, "--steps", 1, "--learning-rate", 0)
    model = with_adapter(load(llama), tmp_path / "start")
    assert model.peft_config["default"].lora_alpha == 16
    weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert len(weights) == 4 * 2 * 2
    for name, weight in weights.items():
        bound = 0 if "lora_B" in name else weight.shape[1] ** -0.5
        assert 0.95 * bound <= weight.abs().max() <= bound
    ours = finetune(llama, tmp_path / "out", *shape, *TEN_STEPS, "--batch", 2)
    check_steps(ours, their_steps(model))


@pytest.mark.parametrize(
    "family", ["gpt2", "gpt_neox", "phi3", "qwen3_moe", "gemma4_text", "deepseek_v3", "wrapped"]
)
def test_peft_loads_a_new_adapter_whole(family, tmp_path):
    folder = tmp_path / "model"
    if family == "wrapped":
        make_wrapped(folder, "gemma3", "gemma3_text", mm_tokens_per_image=4)
    else:
        make_family(folder, family)
    finetune(folder, tmp_path / "out", *TEN_STEPS)
    model = with_adapter(load(folder), tmp_path / "out")
    names = {name.replace(".default", "") for name, _ in model.named_parameters() if "lora" in name}
    assert names == set(load_file(tmp_path / "out/adapter_model.safetensors"))
    ours = our_logits(folder, TOKENS, tmp_path, *FLOAT, "--adapter", tmp_path / "out")
    assert largest_error(ours, their_logits(model, TOKENS)) < TOLERANCE
    assert largest_error(ours, their_logits(load(folder), TOKENS)) > 0.1


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_BLOCK", "MXFP4A16"])
def test_quantized_weights_stay_frozen_or_are_expanded(scheme, tmp_path):
    base = make_model(tmp_path / "base", **SMALL)
    folder = by_llm_compressor(base, tmp_path / "model", scheme=scheme, targets="Linear")
    dense = load(base)
    dense.load_state_dict(upstream(folder).state_dict(), strict=False)
    dense.save_pretrained(tmp_path / "dense")
    for full in (False, True):
        flags, model = start(tmp_path / "dense", tmp_path, full)
        ask = (folder, tmp_path / f"out{full}", *flags, *TEN_STEPS, "--batch", 2)
        check_steps(finetune(*ask), their_steps(model))
    tensors = load_file(tmp_path / "outTrue/model.safetensors")
    assert set(tensors) == set(load_file(base / "model.safetensors"))
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
    assert "quantization_config" not in json.loads((tmp_path / "outTrue/config.json").read_text())


def test_a_quantized_embedding_on_disk_trains_as_it_does_in_memory(tmp_path):
    folder = make_model(tmp_path / "model", **SMALL, tie_word_embeddings=True)
    (tmp_path / "map.json").write_text(json.dumps({"": "disk"}))
    flags = [*start(folder, tmp_path, False)[0], *TEN_STEPS, "--batch", 2]
    flags += ["--quantize", "W8A16", "--quantize-head", "W4A16"]
    on_disk = finetune(folder, tmp_path / "a", *flags, "--device-map", tmp_path / "map.json")
    in_memory = finetune(folder, tmp_path / "b", *flags)
    assert [step["loss"] for step in on_disk] == [step["loss"] for step in in_memory]


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "phi3", "mixtral", "gptq", "wrapped"])
def test_every_layout_is_expanded_to_the_weights_that_it_stands_for(kind, tmp_path):
    base, folder = tmp_path / "base", tmp_path / "model"
    if kind == "wrapped":
        make_wrapped(base, "llava", "llama")
    else:
        make_family(base, "llama" if kind == "gptq" else kind, num_hidden_layers=2)
    if kind == "gptq":
        rewrite(base, folder, *gptq(desc_act=True))
    elif kind == "gpt_oss":
        run("compress", base, "--format", "mxfp4", "--output", folder)
    else:
        run("compress", base, "--scheme", "W4A16", "--group-size", 32, "--output", folder)
    first = finetune(folder, tmp_path / "out", "--full", *TEN_STEPS, "--learning-rate", 0)[0]
    theirs = their_logits(load(tmp_path / "out"), TOKENS)
    assert largest_error(our_logits(tmp_path / "out", TOKENS, tmp_path, *FLOAT), theirs) < TOLERANCE
    expected = our_logits(folder, TOKENS, tmp_path, *FLOAT)
    assert (theirs - expected).norm() < 0.05 * expected.norm()  # They are bf16 now.
    assert finetune(folder, tmp_path / "lora", *TEN_STEPS)[0]["loss"] == pytest.approx(
        first["loss"]
    )


def test_a_stored_copy_of_a_tied_lm_head_does_not_outlive_training(tmp_path):
    folder = make_family(tmp_path / "model", "gpt_neox", tie_word_embeddings=True)
    embedding = "gpt_neox.embed_in.weight"
    edit_weights(folder, lambda t: t.update({"embed_out.weight": t[embedding].clone()}))
    finetune(folder, tmp_path / "out", "--full", *TEN_STEPS, "--steps", 1)
    assert "embed_out.weight" not in load_file(tmp_path / "out/model.safetensors")


def test_a_teacher_gives_the_kl_divergence(llama, tmp_path):
    teacher = make_model(tmp_path / "teacher", "qwen2", seed=5, hidden_size=32)
    flags, model = start(llama, tmp_path, full=False)
    expected = their_steps(model, teacher=load(teacher))
    ask = (*flags, *TEN_STEPS, "--teacher", teacher)
    check_steps(finetune(llama, tmp_path / "out", *ask, "--batch", 2), expected)
    check_steps(finetune(llama, tmp_path / "ranks", *ask, launcher=mpirun(2)), expected)
    on_gpu = ("--batch", 2, "--steps", 2, "--devices", 0)
    check_steps(finetune(llama, tmp_path / "gpu", *ask, *on_gpu, env=SHIM), expected[:2])


def test_rounded_activations_learn_as_floats_do(llama, tmp_path):
    ask = ("--quantize", "W4A16", "--group-size", 32, "--batch", 7, *TEN_STEPS)
    exact = finetune(llama, tmp_path / "exact", *ask)
    rounded = finetune(llama, tmp_path / "rounded", *ask, "--activations", "auto")
    assert exact[-1]["loss"] < exact[0]["loss"] - 0.3
    assert [row["loss"] for row in rounded] == pytest.approx([row["loss"] for row in exact], 0.01)


def test_the_loss_is_a_mean_over_tokens_and_not_over_rows(llama, tmp_path):
    rows, model = [ROWS[2], ROWS[0]], load(llama)
    means = [model(ids, labels=ids).loss.item() for ids in map(torch.tensor, ([r] for r in rows))]
    updates = []
    for index, (flags, launcher) in enumerate(
        [
            (["--batch", 2], ()),
            (["--grad-accum", 2], ()),
            ([], mpirun(2)),
            (["--batch", 2, *TWO], ()),
        ]
    ):
        ask = (llama, tmp_path / str(index), "--full", *TEN_STEPS, "--steps", 2, *flags)
        updates.append(finetune(*ask, rows=rows, launcher=launcher))
        assert updates[-1][0]["tokens"] == 10
        assert updates[-1][0]["loss"] == pytest.approx(0.2 * means[0] + 0.8 * means[1], abs=1e-5)
        assert updates[-1][1]["loss"] == pytest.approx(updates[0][1]["loss"], abs=1e-4)


def test_an_end_token_that_is_also_the_padding_is_a_target(tmp_path):
    folder = make_model(tmp_path / "model", pad_token_id=2, eos_token_id=2)
    rows = [[1, 5, 2], [1, 5, 6, 7, 2]]
    ours = finetune(folder, tmp_path / "out", "--full", *TEN_STEPS, "--batch", 2, rows=rows)
    assert ours[0]["tokens"] == 6
    check_steps(ours, their_steps(load(folder), rows))


def zeros_of(model):
    return {name: each == 0 for name, each in model.named_parameters() if "_proj" in name}


def test_pruned_positions_stay_zero_through_training_and_gptq(llama, tmp_path):
    calibrate(llama, tmp_path / "pruned", "--sparsity", "2:4")
    model = load(tmp_path / "pruned")
    masks = zeros_of(model)
    for name, mask in masks.items():
        model.get_parameter(name).register_hook(lambda gradient, mask=mask: gradient * ~mask)
    ask = ("--full", *TEN_STEPS, "--weight-decay", 1)
    ours = finetune(tmp_path / "pruned", tmp_path / "tuned", *ask, launcher=mpirun(2))
    check_steps(ours, their_steps(model, decay=1))
    calibrate(tmp_path / "tuned", tmp_path / "small", "--scheme", "W4A16", "--group-size", 32)
    finetune(tmp_path / "small", tmp_path / "again", *ask)
    for each in (load(tmp_path / "tuned"), upstream(tmp_path / "small"), load(tmp_path / "again")):
        found = zeros_of(each)
        assert all(found[name][mask].all() and mask.sum() > 0 for name, mask in masks.items())


@pytest.mark.parametrize("scheme", ["W4A16", "W3A16", "MXFP4A16"])
def test_zeros_from_rounding_are_no_mask_even_once_they_are_expanded(scheme, tmp_path):
    base = make_model(tmp_path / "base", hidden_size=1024, num_hidden_layers=1, head_dim=16)
    run("compress", base, "--scheme", scheme, "--output", tmp_path / "small")
    for source, rate in [("small", 0), ("small0", 1e-3)]:
        ask = ("--dataset", rows_file(tmp_path), "--output", tmp_path / f"{source}0", "--full")
        done = run("finetune", tmp_path / source, *ask, "--steps", 1, "--learning-rate", rate)
        assert "pruned" not in done.stderr
    zeros = [
        run_json("inspect", tmp_path / name)["zero_parameters"] for name in ("small0", "small00")
    ]
    assert zeros[1] < zeros[0] / 100


@pytest.fixture(scope="module")
def talker(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    make_model(folder, vocab_size=49152, hidden_size=16, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, folder)
    return folder


def test_a_row_whose_answer_is_truncated_is_dropped(talker, tmp_path):
    long, short = ({"prompt": "why " * count, "completion": "So."} for count in (100, 1))
    ask = ("finetune", talker, "--max-seq-length", 64, "--dataset", tmp_path / "rows.jsonl")
    write_rows(tmp_path / "rows.jsonl", [short, long])
    done = run(*ask, "--output", tmp_path / "out", "--json")
    assert len(done.stdout.splitlines()) == 1
    assert "1 of 2 rows are dropped" in done.stderr and "line 2" in done.stderr
    write_rows(tmp_path / "rows.jsonl", [long, {"prompt": "No answer"}])
    assert "no row" in run(*ask, "--output", tmp_path / "none", status=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "rows.jsonl"]
