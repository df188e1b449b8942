"""Plans, checkpoints, recipes and bad input of `finetune`."""

import json
import signal
import subprocess

import pytest
import torch
from calibration import files_of
from launchers import mpirun
from program import command, run, run_json, run_rows
from quantized import upstream
from test_memory import peak_of
from tiny import edit_weights, load, make_model, some_tokens, their_logits
from training import (
    ROWS,
    TEN_STEPS,
    check_steps,
    finetune,
    random_adapter,
    refusal,
    rows_file,
    with_adapter,
)

PLAN = ("--for", "finetune")


def exactly(updates):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in updates]


def weights_of(folder):
    return next(folder.glob("*model.safetensors")).read_bytes()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("flags", "ranks"), [([], 1), (["--full"], 1), (["--full"], 2)], ids=["lora", "full", "sharded"]
)
def test_a_resumed_run_gives_the_same_bytes(flags, ranks, tmp_path):
    folder = make_model(tmp_path / "model", "phi3", torch.bfloat16, pad_token_id=None)
    ask = (*flags, "--learning-rate", 1e-3, "--batch", 2, "--warmup-steps", 6)
    options = {"launcher": mpirun(ranks) if ranks > 1 else ()}
    whole = finetune(folder, tmp_path / "whole", *ask, "--steps", 9, **options)
    more = (folder, tmp_path / "out", *ask, "--save-every", 2, "--resume")
    parts = finetune(*more, "--steps", 4, **options) + finetune(*more, "--steps", 9, **options)
    assert exactly(parts) == exactly(whole)
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "whole")
    assert [path.name for path in (tmp_path / "out").glob("*checkpoint*")] == ["checkpoint-9"]


def test_a_killed_run_goes_on_and_in_another_placement(llama, tmp_path):
    ask = ("--full", *TEN_STEPS, "--steps", 60, "--lr-schedule", "cosine", "--learning-rate", 1e-4)
    whole = finetune(llama, tmp_path / "whole", *ask, "--batch", 2)
    data = ("--dataset", rows_file(tmp_path), "--output", tmp_path / "out", "--batch", 2)
    line = command("finetune", llama, *data, *ask, "--save-every", 1)
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        for _ in range(3):
            process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert "--resume" in refusal(llama, tmp_path / "out", *ask, "--batch", 2)
    rest = finetune(llama, tmp_path / "out", *ask, "--resume", launcher=mpirun(2))
    assert 0 < len(rest) <= 57
    check_steps(rest, [{key: row[key] for key in ("step", "loss")} for row in whole[-len(rest) :]])


def test_another_run_or_a_damaged_state_is_not_resumed(llama, tmp_path):
    output = tmp_path / "out"
    finetune(llama, output, "--steps", 2, "--save-every", 2)
    saved, ask = files_of(output / "checkpoint-2"), ("--resume", "--steps", 4)
    for flags, named in [
        (["--learning-rate", 0.1], "optimizer"),
        (["--lora-rank", 2], "adapter's settings"),
        (["--batch", 2], "global batch size"),
        (["--seed", 1], "--seed"),
        (["--max-seq-length", 20], "other rows"),
        (["--quantize", "W8A16"], "--quantize"),
        (["--teacher", llama], "--teacher"),
        (["--steps", 1], "past"),
    ]:
        assert named in refusal(llama, output, *ask, *flags)
    assert "another model" in refusal(make_model(tmp_path / "other", seed=1), output, *ask)
    assert files_of(output / "checkpoint-2") == saved
    state = output / "checkpoint-2/training_state.safetensors"
    state.write_bytes(state.read_bytes()[:-1] + b"\x01")
    assert "damaged" in refusal(llama, output, *ask)
    finetune(llama, output, "--steps", 1, "--overwrite")
    assert names_in(output) == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(own_llama, tmp_path):
    spoilt = ROWS[3][5]
    assert all(spoilt not in row for row in ROWS[:3])
    edit_weights(own_llama, lambda all: all["model.embed_tokens.weight"][spoilt].fill_(torch.inf))
    output = tmp_path / "out"
    error = refusal(own_llama, output, *TEN_STEPS, "--save-every", 2, status=4)
    assert "step 4 is not finite" in error and "checkpoint-2 is kept" in error
    assert names_in(output) == ["checkpoint-2"]
    model = with_adapter(load(own_llama), output / "checkpoint-2")
    assert their_logits(model, ROWS[0]).isfinite().all()
    assert "Nothing was saved" in refusal(own_llama, tmp_path / "none", *TEN_STEPS, status=4)
    assert not list(tmp_path.glob("*none*"))


def test_the_checkpoint_before_a_divergence_outlives_the_one_that_caused_it(llama, tmp_path):
    output = tmp_path / "out"
    ask = (*TEN_STEPS, "--save-every", 1, "--warmup-steps", 1, "--learning-rate", 1e30)
    assert "checkpoint-1 gave a finite loss" in refusal(llama, output, *ask, status=4)
    assert (
        their_logits(with_adapter(load(llama), output / "checkpoint-1"), ROWS[0]).isfinite().all()
    )
    again = ("--adapter", output / "checkpoint-1", "--overwrite")
    assert "would remove" in refusal(llama, output, *again)


def test_a_file_that_cannot_be_copied_is_found_before_the_first_step(own_llama, tmp_path):
    (own_llama / "vocab.txt").symlink_to("nowhere")
    ask = ("--full", "--dataset", rows_file(tmp_path), "--output", tmp_path / "out")
    done = run("finetune", own_llama, *ask, status=2)
    assert "vocab.txt" in done.stderr and not done.stdout


def test_tied_weights_that_train_cannot_be_planned_apart(tmp_path):
    folder = make_model(tmp_path / "model", tie_word_embeddings=True)
    (tmp_path / "map.json").write_text(json.dumps({"": "cpu:0", "lm_head": "cpu:1"}))
    ask = ("plan", folder, *PLAN, "--full", "--device-map", tmp_path / "map.json")
    assert "one device" in run(*ask, status=2).stderr


@pytest.mark.parametrize("fault", ["zeros,from=cpu:1,to=cpu:0", "miscompute,device=cpu:1"])
def test_a_fault_stops_the_run_before_the_update(fault, llama, tmp_path):
    ask = (*TEN_STEPS, "--devices", "cpu:0,cpu:1", "--device-map", "balanced", "--save-every", 1)
    env = {"SHARDFIT_FAULT": f"kind={fault},after_tokens=20"}
    assert "cpu:1" in refusal(llama, tmp_path / "out", *ask, status=4, env=env)
    assert names_in(tmp_path / "out") == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--tp", 2], "--tp"),
        (["--pp", 2], "--pp"),
        (["--full", "--lora-rank", 4], "--full"),
        (["--full", "--quantize", "W4A16"], "--quantize"),
        (["--lora-rank", 0], "--lora-rank"),
        (["--lora-targets", "q_proj,lm_head"], "lm_head"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--weight-decay", -1], "--weight-decay"),
        (["--steps", 0], "--steps"),
        (["--batch", 0], "--batch"),
        (["--batch", 1000], "--grad-accum"),
        (["--activations", "checkpoint"], "--activations"),
        (["--teacher", ""], "--teacher"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, named, llama, tmp_path):
    assert named in refusal(llama, tmp_path / "out", *flags)
    assert names_in(tmp_path) == ["rows.jsonl"]


def test_outputs_that_exist_are_kept(own_llama, tmp_path):
    before = files_of(own_llama)
    assert "being read" in refusal(own_llama, own_llama, "--overwrite")
    other = make_model(tmp_path / "other", vocab_size=300)
    assert "holds a model" in refusal(own_llama, other, "--overwrite")
    assert "vocabulary" in refusal(own_llama, tmp_path / "out", "--teacher", other)
    adapter = random_adapter(own_llama, tmp_path / "adapter")
    first = weights_of(adapter)
    assert "--overwrite" in refusal(own_llama, adapter, "--adapter", adapter)
    assert "--lora-rank" in refusal(own_llama, adapter, "--adapter", adapter, "--lora-rank", 9)
    finetune(own_llama, adapter, "--adapter", adapter, "--overwrite")
    assert weights_of(adapter) != first and (adapter / "README.md").exists()
    assert files_of(own_llama) == before


def test_each_pass_takes_every_row_in_another_order(llama, tmp_path):
    tokens = [row["tokens"] for row in finetune(llama, tmp_path / "out", "--steps", 14)]
    assert sorted(tokens[:7]) == sorted(tokens[7:]) == sorted(len(row) - 1 for row in ROWS)
    assert tokens[:7] != tokens[7:]


def test_a_few_steps_in_order_read_only_the_start_of_an_endless_pipe(llama, tmp_path):
    endless = ["sh", "-c", 'yes \'{"input_ids": [1, 2, 3]}\' | "$@"', "sh"]
    ask = ("finetune", llama, "--dataset", "-", "--output", tmp_path / "out", *TEN_STEPS)
    assert len(run_rows(*ask, launcher=endless)) == 10


def test_a_smaller_budget_recomputes_then_streams_then_suggests(llama, tmp_path):
    ask = ("--dataset", rows_file(tmp_path), *TEN_STEPS, "--batch", 2, "--lora-rank", 2)
    expected = exactly(finetune(llama, tmp_path / "whole", *ask))
    seen, budget = [], 1 << 30
    while True:
        limit = ("--max-memory", f"cpu={budget}")
        done = subprocess.run(
            command("plan", llama, *PLAN, *ask, *limit, "--json"), capture_output=True
        )
        plan = json.loads(done.stdout)
        if not plan["fits"]:
            break
        seen.append((plan["recomputes"], plan["offloaded_bytes"] > 0))
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        budget = plan["devices"][0]["total_bytes"] - 1
    assert {(False, False), (True, False), (True, True)} <= set(seen)
    unplaced = [word for word in ask if word not in ("--activations", "float", "--batch")]
    unplaced.remove(2)
    leanest = finetune(llama, tmp_path / "lean", *unplaced, "--plan", tmp_path / "plan.json")
    check_steps(leanest, [{"loss": loss, "grad_norm": norm} for _, loss, norm in expected])
    assert {each["flags"][0] for each in plan["suggestions"]} >= {"--batch", "--max-seq-length"}
    for index, suggestion in enumerate(plan["suggestions"]):
        finetune(llama, tmp_path / str(index), *ask, *limit, *suggestion["flags"])
    assert "does not fit" in refusal(llama, tmp_path / "none", *ask, *limit, status=3)


def test_a_saved_plan_truncates_rows_at_its_context(llama, tmp_path):
    plan = run("plan", llama, *PLAN, "--max-seq-length", 8, "--batch", 7, "--json").stdout
    (tmp_path / "plan.json").write_text(plan)
    [step] = finetune(llama, tmp_path / "out", "--plan", tmp_path / "plan.json")
    assert step["tokens"] == sum(min(len(row), 8) - 1 for row in ROWS)


def test_full_training_is_divided_among_the_ranks(llama):
    ask = ("plan", llama, *PLAN, "--full", "--max-seq-length", 16)
    [alone], [shared] = (run_json(*ask, launcher=each)["devices"] for each in ((), mpirun(4)))
    assert alone["weights_bytes"] == 4 * run_json("inspect", llama)["parameters"]
    assert alone["optimizer_bytes"] == pytest.approx(3 * alone["weights_bytes"], 0.01)
    for part in ("weights_bytes", "optimizer_bytes"):
        assert shared[part] == pytest.approx(alone[part] / 4, 0.02)


def test_a_teacher_is_streamed_before_the_student_recomputes(smollm2):
    flags = ("--teacher", smollm2, "--max-seq-length", 256, "--max-memory", "cpu=700MiB")
    plan = run_json("plan", smollm2, "--for", "finetune", *flags)
    assert plan["offloaded_bytes"] > 0 and not plan["recomputes"]


@pytest.mark.parametrize("kind", ["lora", "streamed teacher", "full"])
def test_peak_memory_comes_within_a_tenth_of_the_prediction(kind, smollm2, tmp_path):
    small = ["--quantize", "W4A16", "--max-memory", "cpu=200MiB"]
    flags = {"lora": [], "streamed teacher": ["--teacher", smollm2, *small], "full": ["--full"]}[
        kind
    ]
    ask = (smollm2, "--dataset", rows_file(tmp_path, [some_tokens(96)]), "--steps", 2, *flags)
    plan = run_json("plan", *ask, *PLAN)
    peak, _ = peak_of("finetune", *ask, "--output", tmp_path / "out")
    assert 0.9 * plan["predicted_peak_rss_bytes"] <= peak <= plan["predicted_peak_rss_bytes"]
    assert all(each["total_bytes"] <= each["budget_bytes"] for each in plan["devices"])


PRUNE = """
prune_stage:
  run_type: oneshot
  pruning_modifiers:
    SparseGPTModifier: {sparsity: 0.5, mask_structure: "2:4", targets: Linear, ignore: lm_head}
"""
TRAIN = """
finetuning_stage:
  run_type: train
  finetuning_modifiers:
    ConstantPruningModifier: {targets: ['re:.*_proj.weight'], start: 0}
"""
QUANTIZE = """
quantization_stage:
  quantization_modifiers:
    GPTQModifier: {scheme: W8A16, targets: Linear, ignore: lm_head}
"""


def recipe_of(scratch, *stages, name="recipe.yaml"):
    (scratch / name).write_text("".join(stages))
    return scratch / name


@pytest.mark.parametrize(("name", "ranks"), [("finetune", 1), ("compress", 2)])
def test_a_recipe_prunes_trains_and_quantizes_as_three_commands_do(name, ranks, llama, tmp_path):
    data = ("--dataset", rows_file(tmp_path), "--no-shuffle")
    options = {"launcher": mpirun(ranks) if ranks > 1 else ()}
    recipe = recipe_of(tmp_path, PRUNE, TRAIN, QUANTIZE)
    ask = (name, llama, "--recipe", recipe, *data, *TEN_STEPS, "--output", tmp_path / "out")
    assert len(run_rows(*ask, **options)) == 10

    def one_shot(model, stage, output):
        part = recipe_of(tmp_path, stage, name="part.yaml")
        run("compress", model, "--recipe", part, *data, "--output", tmp_path / output, **options)

    one_shot(llama, PRUNE, "pruned")
    finetune(tmp_path / "pruned", tmp_path / "tuned", "--full", *TEN_STEPS, **options)
    one_shot(tmp_path / "tuned", QUANTIZE, "small")
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "small")
    assert names_in(tmp_path / "out") == names_in(tmp_path / "small")
    assert "finetuning_stage" in (tmp_path / "out/recipe.yaml").read_text()
    weight = upstream(tmp_path / "out").get_parameter("model.layers.2.mlp.up_proj.weight")
    assert ((weight == 0).view(-1, 4).sum(1) >= 2).all()


def test_a_recipe_that_ends_in_training_keeps_its_quantized_model_and_resumes(llama, tmp_path):
    output, recipe = tmp_path / "out", recipe_of(tmp_path, QUANTIZE, TRAIN)
    ask = ("--recipe", recipe, *TEN_STEPS, "--teacher", llama)
    short = ("--batch", 200, "--max-memory", "cpu=24MiB")
    assert "--resume" in refusal(llama, output, *ask, *short, status=3)
    assert "another --seed" in refusal(llama, output, *ask, "--resume", "--seed", 1)
    assert len(finetune(llama, output, *ask, "--resume")) == 10
    assert "quantization_config" in json.loads((output / "config.json").read_text())
    assert names_in(output / "adapter") == ["adapter_config.json", "adapter_model.safetensors"]
    assert run_json("verify", output, "--adapter", output / "adapter")["ok"]


def test_a_trained_stage_is_not_reused_with_other_flags(llama, tmp_path):
    recipe = recipe_of(tmp_path, TRAIN, QUANTIZE.replace("targets: Linear", "targets: nothing"))
    ask = (llama, tmp_path / "out", "--recipe", recipe, "--resume")
    assert "nothing" in refusal(*ask, "--steps", 1)
    assert "other flags" in refusal(*ask, "--steps", 2)


def test_a_recipe_may_come_through_a_pipe(llama, tmp_path):
    for name, text in [("compress", QUANTIZE), ("finetune", QUANTIZE + TRAIN)]:
        ask = ("--dataset", rows_file(tmp_path), "--output", tmp_path / name)
        run(name, llama, "--recipe", "/dev/stdin", *ask, stdin=text)
        assert "GPTQModifier" in (tmp_path / name / "recipe.yaml").read_text()


def test_a_bad_recipe_is_refused_before_its_first_stage(llama, tmp_path):
    distils = TRAIN.replace("ConstantPruning", "OutputDistillation")
    for stages, flags, named in [
        ([PRUNE, distils], [], "OutputDistillationModifier"),
        ([TRAIN, QUANTIZE.replace("GPTQ", "AWQ")], [], "AWQModifier"),
        ([TRAIN, QUANTIZE], ["--lora-rank", 4], "last stage"),
        ([PRUNE], [], "compress runs"),
        ([PRUNE, TRAIN], ["--lora-targets", "nothing"], "--lora-targets"),
        ([PRUNE, TRAIN], ["--teacher", tmp_path / "absent"], "absent"),
        ([PRUNE.replace("targets: Linear", "targets: nothing"), TRAIN], [], "nothing"),
    ]:
        recipe = recipe_of(tmp_path, *stages)
        assert named in refusal(llama, tmp_path / "out", "--recipe", recipe, *flags)
        assert names_in(tmp_path) == ["recipe.yaml", "rows.jsonl"]
