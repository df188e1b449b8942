"""One-shot compression within a budget, on several ranks, after a kill, and from a recipe."""

import json
import shutil
import signal
import subprocess
import time

import pytest
import torch
from calibration import SAMPLES, calibrate, dataset, divergence, files_of, refusal
from families import make_family, size_of
from launchers import UNSHARE, mpirun
from program import SHIM, command, run, run_json
from safetensors.torch import load_file
from test_memory import peak_of
from tiny import FLOAT, edit_weights, make_model

W4 = ("--scheme", "W4A16", "--group-size", 32)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """52 MB, and a second or two to compress."""
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 32}
    return make_model(tmp_path_factory.mktemp("deep"), dtype=torch.bfloat16, **shape)


def test_a_model_of_four_times_the_budget_gives_the_same_bytes_within_it(deep, tmp_path):
    budget = size_of(deep) // 4
    job = (deep, *W4, "--dataset", dataset(tmp_path, SAMPLES * 4), "--num-calibration-samples", 52)
    plans = []
    for name, flags in (("free", ("--threads", 1)), ("tight", ("--max-memory", f"cpu={budget}"))):
        plans.append(run_json("plan", *job, *flags, "--for", "compress"))
        peak, _ = peak_of("compress", *job, *flags, "--output", tmp_path / name)
        assert 0.9 <= peak / plans[-1]["predicted_peak_rss_bytes"] <= 1
    assert plans[0]["offloaded_bytes"] == 0 < plans[1]["offloaded_bytes"]
    assert plans[1]["devices"][0]["total_bytes"] <= budget
    assert files_of(tmp_path / "free") == files_of(tmp_path / "tight")

    small = ("compress", *job, "--output", tmp_path / "least", "--max-memory", "cpu=1MiB")
    [suggestion] = run_json(*small, status=3)["suggestions"]
    run(*small, *suggestion["flags"])


@pytest.mark.parametrize(
    ("family", "hidden", "ffn", "flags"),
    [
        ("llama", 768, 2048, W4),
        ("llama", 768, 2048, ("--sparsity", "2:4")),
        ("llama", 768, 2048, ("--sparsity", "2:4", "--prune-method", "wanda")),
        ("mixtral", 512, 1024, W4),
    ],
    ids=["GPTQ", "SparseGPT", "Wanda", "MoE"],
)
def test_peak_memory_comes_within_a_tenth_of_the_prediction(family, hidden, ffn, flags, tmp_path):
    shape = {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": 1}
    job = (make_family(tmp_path / "model", family, **shape), *flags, "--dataset", dataset(tmp_path))
    predicted = run_json("plan", *job, "--for", "compress")["predicted_peak_rss_bytes"]
    assert 0.9 <= peak_of("compress", *job, "--output", tmp_path / "out")[0] / predicted <= 1


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_every_placement_gives_the_same_bytes(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    calibrate(folder, tmp_path / "resident", *W4)
    job = ("plan", folder, "--for", "compress", *W4, "--dataset", dataset(tmp_path))
    least = run_json(*job, "--max-memory", "cpu=1KiB", status=3)["devices"][0]["total_bytes"]
    resident = run_json(*job)["devices"][0]["total_bytes"]
    for name, flags in {
        "two devices": ("--devices", "cpu:0,cpu:1", "--device-map", "balanced"),
        "tight": ("--max-memory", f"cpu={(least + 3 * resident) // 4}"),
    }.items():
        calibrate(folder, tmp_path / name, *W4, *flags)
        assert files_of(tmp_path / name) == files_of(tmp_path / "resident"), name


def test_a_device_map_spreads_calibration_over_gpus(llama, tmp_path):
    flags = (*W4, "--devices", "0,1", "--device-map", "balanced")
    job = ("plan", llama, "--for", "compress", "--dataset", dataset(tmp_path), *flags)
    names = [device["name"] for device in run_json(*job, env=SHIM)["devices"]]
    assert names == ["cuda:0", "cuda:1", "cpu"]
    calibrate(llama, tmp_path / "gpus", *flags, *FLOAT, env=SHIM)
    calibrate(llama, tmp_path / "cpu", *W4)
    assert divergence(llama, tmp_path / "gpus") == pytest.approx(
        divergence(llama, tmp_path / "cpu"), rel=0.1
    )


def test_only_the_flags_for_ranks_have_no_effect(llama, tmp_path):
    job = ("compress", llama, *W4, "--dataset", dataset(tmp_path), "--overwrite", "--json")
    job += ("--output", tmp_path / "out")
    done = run(*job, "--context", 20, "--batch", 2, "--kv-cache", 8, *FLOAT)
    assert "no effect" not in done.stderr
    report = json.loads(done.stdout)
    assert report["calibration_tokens"] == 20 * report["calibration_samples"]
    assert "--tp has no effect" in run(*job, "--tp", 2).stderr


def test_plan_keeps_the_flags_of_each_command_apart(llama):
    assert "--for compress" in run("plan", llama, *W4, status=2).stderr
    assert (
        "--for generate"
        in run("plan", llama, "--for", "compress", "--prompt", "a", status=2).stderr
    )
    assert "Peak host memory" in run("plan", llama, "--for", "compress", *W4).stdout


@pytest.mark.parametrize(("family", "count"), [("llama", 7), ("llama", 1), ("mixtral", 7)])
def test_ranks_give_the_same_quality_and_the_same_bytes_again(family, count, tmp_path):
    folder, flags = (
        make_family(tmp_path / "model", family),
        ("--scheme", "W8A16", "--sparsity", 0.25),
    )
    errors = []
    for name, ranks in (("one", 1), ("two", 2), ("three", 3), ("again", 3)):
        report = calibrate(
            folder, tmp_path / name, *flags, samples=SAMPLES[:count], launcher=mpirun(ranks)
        )
        errors.append([module["error"] for module in report["modules"]])
    assert files_of(tmp_path / "three") == files_of(tmp_path / "again")
    # The first layers have the same inputs, so these show the Hessians alone.
    first = [
        index for index, module in enumerate(report["modules"]) if ".0.self_attn" in module["name"]
    ]
    for found in errors[1:]:
        assert [found[i] for i in first] == pytest.approx([errors[0][i] for i in first], rel=0.01)
    assert divergence(folder, tmp_path / "two") == pytest.approx(
        divergence(folder, tmp_path / "one"), rel=0.1
    )


def test_ranks_share_generated_text_and_fit(llama, tmp_path):
    sizes = ("--num-calibration-samples", 5, "--max-seq-length", 32, "--fit", 250_000)
    run("compress", llama, "--output", tmp_path / "out", *sizes, launcher=mpirun(2))
    assert size_of(tmp_path / "out") <= 250_000


def interrupted(line, scratch, sent):
    """Returns the state that it has saved."""
    state = scratch / ".out.shardfit-partial/.workshop/state.json"
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not state.exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(sent)
    assert not (scratch / "out").exists()
    return state


@pytest.mark.parametrize(
    ("ranks", "sent"), [(1, signal.SIGKILL), (1, signal.SIGTERM), (2, signal.SIGTERM)]
)
def test_a_killed_run_resumes_to_the_same_bytes(ranks, sent, deep, tmp_path):
    launcher = mpirun(ranks) if ranks > 1 else ()
    job = ("compress", deep, *W4, "--dataset", dataset(tmp_path), "--threads", 1)
    whole = run_json(*job, "--output", tmp_path / "whole", launcher=launcher)
    job += ("--output", tmp_path / "out")
    interrupted([*launcher, *command(*job)], tmp_path, sent)
    done = run(*job, "--resume", "--json", launcher=launcher)
    assert "resuming after" in done.stderr
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
    assert json.loads(done.stdout)["modules"] == whole["modules"]


def test_saved_state_is_kept_from_a_run_that_does_not_match_it(deep, tmp_path):
    data = ("--dataset", dataset(tmp_path))
    state = interrupted(
        command("compress", deep, *W4, *data, "--output", tmp_path / "out"),
        tmp_path,
        signal.SIGKILL,
    )
    saved = state.read_bytes()
    assert "--resume to go on" in refusal(deep, tmp_path / "out", *W4, *data)
    assert "--resume to go on" in refusal(deep, tmp_path / "out", *W4)
    assert "another scheme" in refusal(
        deep, tmp_path / "out", "--scheme", "W8A16", *data, "--resume"
    )
    dataset(tmp_path, [[9, *SAMPLES[0][1:]], *SAMPLES[1:]])
    assert "other calibration samples" in refusal(deep, tmp_path / "out", *W4, *data, "--resume")
    assert state.read_bytes() == saved
    dataset(tmp_path)
    (tmp_path / "out").mkdir()
    (state.parents[1] / "model.safetensors").write_bytes(b"")
    assert "damaged" in refusal(deep, tmp_path / "out", *W4, *data, "--resume")
    run("compress", deep, *W4, "--output", tmp_path / "out", "--overwrite")


def test_a_run_resumes_where_the_model_generates_other_text(deep, tmp_path):
    flags = (*W4, "--method", "gptq", "--num-calibration-samples", 2, "--max-seq-length", 16)
    job = ("compress", deep, *flags, "--output", tmp_path / "out")
    state = interrupted(command(*job), tmp_path, signal.SIGKILL)
    saved = json.loads(state.read_text())
    saved["identity"]["calibration_samples"] = "the digest of another CPU's text"
    state.write_text(json.dumps(saved))
    said = refusal(deep, tmp_path / "out", *flags, "--seed", 1, "--resume")
    assert "was saved by a run with" in said
    assert "generated other calibration text" in run(*job, "--resume").stderr


def test_too_little_disk_is_reported_first(llama, tmp_path):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no namespaces")
    (tmp_path / "small").mkdir()
    mounted = [
        *UNSHARE,
        "sh",
        "-c",
        'mount -t tmpfs -o size=200k none "$0" && exec "$@"',
        tmp_path / "small",
    ]
    said = refusal(
        llama,
        tmp_path / "small/out",
        *W4,
        "--dataset",
        dataset(tmp_path),
        status=1,
        launcher=mounted,
    )
    assert "of disk space" in said


RECIPE = """
first_stage:
  run_type: oneshot
  pruning_modifiers:
    SparseGPTModifier:
      sparsity: 0.5
      mask_structure: 2:4
      sequential_update: True
      targets: ['re:model.layers.\\d+$']
  quant_modifiers:
    GPTQModifier:
      ignore: [lm_head, "model.layers.0.WRAPmlp.down_proj",]
      config_groups:
        narrow:
          targets: [Linear]
          weights: {num_bits: 4, type: int, strategy: group, group_size: 32}
        wide:
          targets: ["re:.*WRAPself_attn"]
          weights: {num_bits: 8, strategy: channel}
          input_activations: {num_bits: 8, strategy: tensor, dynamic: false}
"""
WRAP = "_fsdp_wrapped_module."


def test_a_recipe_gives_the_same_files_however_it_and_the_model_were_saved(llama, tmp_path):
    clean = RECIPE.replace("WRAP", "")
    (tmp_path / "clean.yaml").write_text(clean)
    report = calibrate(
        llama, tmp_path / "clean", "--recipe", tmp_path / "clean.yaml", launcher=mpirun(2)
    )
    encodings = {
        module["name"].removeprefix("model.layers."): module["encoding"]
        for module in report["modules"]
    }
    assert [
        encodings[name] for name in ("0.mlp.down_proj", "1.mlp.down_proj", "1.self_attn.o_proj")
    ] == ["f32", "int4_g32", "int8_channel"]
    assert divergence(llama, tmp_path / "clean", rounded=True) < 2

    def wrap(tensors):
        for name in list(tensors):
            tensors[WRAP + name.replace(".mlp", "." + WRAP + "mlp")] = tensors.pop(name)

    wrapped = shutil.copytree(llama, tmp_path / "wrapped")
    edit_weights(wrapped, wrap)
    (tmp_path / "fsdp.yaml").write_text(RECIPE.replace("WRAP", WRAP))
    (tmp_path / "windows.yaml").write_text(clean, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "card.md").write_text(f"---{clean}---\n# A recipe\n\n*It prunes: [")
    for index, recipe in enumerate(("fsdp.yaml", "windows.yaml", "card.md", "clean/recipe.yaml")):
        calibrate(
            wrapped, tmp_path / f"out{index}", "--recipe", tmp_path / recipe, launcher=mpirun(2)
        )
        assert files_of(tmp_path / f"out{index}") == files_of(tmp_path / "clean"), recipe


@pytest.mark.parametrize(
    ("fields", "narrow"),
    [
        ("scheme: {W4A16: ['re:.*down_proj'], W8A16: ['re:.*proj']}", {"down_proj"}),
        ("scheme: W4A16, targets: ['re:(?!.*_attn)(?!.*gate)model.*']", {"up_proj", "down_proj"}),
        ("scheme: W4A16, ignore: [LlamaAttention, lm_head, 're:.*(up|gate)_proj']", {"down_proj"}),
    ],
)
def test_targets_match_as_in_compressed_tensors(fields, narrow, llama, tmp_path):
    recipe = f"a_stage: {{a_modifiers: {{QuantizationModifier: {{{fields}}}}}}}"
    (tmp_path / "r.yaml").write_text(recipe)
    report = run_json(
        "compress", llama, "--output", tmp_path / "out", "--recipe", tmp_path / "r.yaml"
    )
    found = [each["name"] for each in report["modules"] if each["encoding"].startswith("int4")]
    assert {name.split(".")[-1] for name in found} == narrow


def test_class_names_match_the_modules_of_gpt_neox(tmp_path):
    fields = "scheme: W4A16, targets: [GPTNeoXLayer], ignore: [GPTNeoXAttention]"
    recipe = tmp_path / "r.yaml"
    recipe.write_text(f"a_stage: {{a_modifiers: {{QuantizationModifier: {{{fields}}}}}}}")
    folder = make_family(tmp_path / "model", "gpt_neox", hidden_size=128, intermediate_size=256)
    report = run_json("compress", folder, "--output", tmp_path / "out", "--recipe", recipe)
    found = [each["name"] for each in report["modules"] if each["encoding"].startswith("int4")]
    assert {name.split(".")[-1] for name in found} == {"dense_h_to_4h", "dense_4h_to_h"}


def test_a_mapping_may_smooth_through_up_proj(llama, tmp_path):
    mapping = "mappings: [[['re:.*down_proj'], 're:.*up_proj']], ignore: [model.layers.0]"
    steps = f"SmoothQuantModifier: {{{mapping}}}, GPTQModifier: {{scheme: W8A8, ignore: lm_head}}"
    (tmp_path / "r.yaml").write_text(f"a_stage: {{a_modifiers: {{{steps}}}}}")
    calibrate(llama, tmp_path / "smooth", "--recipe", tmp_path / "r.yaml")
    calibrate(llama, tmp_path / "plain", "--scheme", "W8A8")
    saved = [load_file(tmp_path / name / "model.safetensors") for name in ("smooth", "plain")]
    names = [f"model.layers.{layer}.mlp.up_proj.weight_scale" for layer in (0, 1)]
    assert [torch.equal(saved[0][name], saved[1][name]) for name in names] == [True, False]
    assert divergence(llama, tmp_path / "smooth") < 1e-3


def test_the_recipes_that_llm_compressor_saves_are_read(llama, tmp_path):
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
    from llmcompressor.recipe import Recipe

    spared = {"targets": "Linear", "ignore": ["lm_head"]}
    weights = {"num_bits": 4, "group_size": 32, "observer": "imatrix_mse"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    for index, (modifiers, flags) in enumerate(
        [
            (
                [
                    SmoothQuantModifier(smoothing_strength=0.8),
                    GPTQModifier(scheme="W8A8", **spared),
                ],
                ("--scheme", "W8A8", "--smoothing", 0.8, "--dampening", 0.01),
            ),
            ([GPTQModifier(config_groups=groups, ignore=["lm_head"])], (*W4, "--dampening", 0.01)),
            (
                [QuantizationModifier(scheme="FP8_DYNAMIC", **spared)],
                ("--scheme", "FP8_DYNAMIC", "--method", "rtn"),
            ),
        ]
    ):
        (tmp_path / "r.yaml").write_text(Recipe.from_modifiers(modifiers).yaml())
        calibrate(llama, tmp_path / f"recipe{index}", "--recipe", tmp_path / "r.yaml")
        calibrate(llama, tmp_path / f"flags{index}", *flags)
        found = files_of(tmp_path / f"recipe{index}")
        Recipe.create_instance(found.pop("recipe.yaml").decode())
        assert found == files_of(tmp_path / f"flags{index}")


@pytest.mark.parametrize(
    ("modifiers", "said"),
    [
        ("AWQModifier: {}", "AWQModifier"),
        ("GPTQModifier: {scheme: W4A16, speed: 3}", "speed"),
        ("GPTQModifier: {scheme: W4A16, actorder: group}", "actorder"),
        ("GPTQModifier: {scheme: W4A16, kv_cache_scheme: {num_bits: 8}}", "kv_cache_scheme"),
        ("GPTQModifier: {scheme: W4A16, targets: ['re:.*nowhere']}", "'re:.*nowhere' matches no"),
        ("GPTQModifier: {}", "needs a scheme"),
        ("QuantizationModifier: {scheme: W4A16}, GPTQModifier: {actorder: group}", "actorder"),
        ("SparseGPTModifier: {sparsity: 0.5}, WandaPruningModifier: {sparsity: 0.2}", "keep one"),
        ("GPTQModifier: {config_groups: {a: {weights: {num_bits: 7, group_size: 32}}}}", "W7A16"),
        ("WandaPruningModifier: {sparsity: 0.5, sparsity_profile: owl}", "sparsity_profile"),
        ("WandaPruningModifier: {sparsity: 0.7, mask_structure: '2:4'}", "conflicts with"),
        ("WandaPruningModifier: {sparsity: [0.5, 0.5]}", "lists 2 blocks"),
        ("SmoothQuantModifier: {mappings: [[[LlamaMLP], nowhere]]}", "'nowhere'"),
        ("SmoothQuantModifier: {mappings: [[[nothing], 're:.*norm']]}", "'nothing'"),
        ("WandaPruningModifier: {sparsity: 0.5, targets: lm_head}", "of a block"),
        ("QuantizationModifier: {scheme: W4A16}, GPTQModifier: {targets: nothing}", "'nothing'"),
        ("GPTQModifier: {scheme: W4A16, block_size: many}", "block_size"),
        ("}}\n---\nb: {c: {", "2 YAML documents"),
        ("}}\n---\n, {c: {", "no value can start"),
        ("", "no modifier"),
        ("a: [", "line 1"),
        ("a: " + "[" * 200 + "]" * 200, "deeper than 128"),
        (
            "a0: &a0 [1, 1], "
            + ", ".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(30)),
            "1000000 nodes",
        ),
    ],
)
def test_a_bad_recipe_is_refused_by_name(modifiers, said, llama, tmp_path):
    (tmp_path / "r.yaml").write_text(f"a_stage: {{a_modifiers: {{{modifiers}}}}}")
    assert said in refusal(llama, tmp_path / "out", "--recipe", tmp_path / "r.yaml")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("form", ["My recipe\n{}", "My recipe\n---\n{}", "```yaml\n{}\n```"])
def test_a_title_above_a_recipe_is_named(form, llama, tmp_path):
    recipe = "a_stage:\n  a_modifiers:\n    QuantizationModifier: {scheme: W4A16}"
    (tmp_path / "r.yaml").write_text(form.format(recipe))
    assert "remove a title" in refusal(llama, tmp_path / "out", "--recipe", tmp_path / "r.yaml")


def test_a_recipes_ignore_that_matches_nothing_is_warned_of(llama, tmp_path):
    modifier = "QuantizationModifier: {scheme: W8A8, ignore: [lm_head, 're:.*up_proj', 'a; b']}"
    (tmp_path / "r.yaml").write_text(f"a_stage: {{a_modifiers: {{{modifier}}}}}")
    report = run_json(
        "compress", llama, "--output", tmp_path / "out", "--recipe", tmp_path / "r.yaml"
    )
    assert [line for line in report["warnings"] if "ignore" in line] == [
        "the recipe's ignore 'a; b' matches no module with a matrix"
    ]


@pytest.mark.parametrize("budget", [[], ["--max-memory", "cpu=64MiB"]])
def test_an_address_limit_without_room_for_blas_is_refused(budget, llama, tmp_path):
    ask = (*W4, "--dataset", dataset(tmp_path), "--threads", 2, *budget)
    limited = {"launcher": ["prlimit", f"--as={200 << 20}"], "status": 1}
    assert "RLIMIT_AS" in refusal(llama, tmp_path / "out", *ask, **limited)
