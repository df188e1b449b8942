"""A job's output is one transaction: no kill, error or other run loses work or a user's file."""

import json
import os
import shutil
import signal
import stat
import subprocess
from itertools import count

import pytest
from launchers import mpirun
from program import BIN, command, run, run_json, write_rows
from test_compress_files import add_files, files_of
from tiny import edit_json, edit_weights, make_model, some_tokens
from training import random_adapter, rows_file

W4 = ("--scheme", "W4A16", "--group-size", 32)
PRELOAD = {"LD_PRELOAD": str(BIN / "libkill_points.so")}
QUANTIZE = (
    "a_stage: {a_modifiers: {GPTQModifier: {scheme: W8A16, targets: Linear, ignore: lm_head}}}\n"
)
TRAIN = "b_stage: {run_type: train}\n"
MINE = {"notes.txt": b"mine", "adapter/notes.txt": b"mine too", "README.md": b"my card"}


def result_in(folder):
    """What a loader sees."""
    skipped = (".", "checkpoint-")
    return {name: data for name, data in files_of(folder).items() if not name.startswith(skipped)}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def recipe(scratch, text):
    (scratch / "recipe.yaml").write_text(text)
    return ("--recipe", scratch / "recipe.yaml")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def jobs(small, tmp_path_factory):
    """Each kind of job, and flags that make it give another result."""
    scratch = tmp_path_factory.mktemp("jobs")
    data = ("--dataset", rows_file(scratch, [some_tokens(9, seed) for seed in range(4)]))
    adapter = ("--adapter", random_adapter(small, scratch / "adapter"))
    shards, rate = ("--max-shard-size", "100KB"), ("--learning-rate", 0.01)
    steps = ("--steps", 2, "--save-every", 1)
    return {
        "rounding": (("compress", small, *W4), shards),
        "gptq": (("compress", small, *W4, *data, *shards), ("--max-shard-size", "1GB")),
        "lora": (("finetune", small, *data, *steps), (*rate, "--steps", 3)),
        "full": (("finetune", small, *data, "--full", "--steps", 1), (*rate, *shards)),
        "merge": (("merge", small, *adapter, "--scheme", "W8A16"), shards),
        "recipe": (("finetune", small, *data, *recipe(scratch, QUANTIZE + TRAIN), *steps), shards),
    }


def was_killed(line, point, env=None):
    variables = {**os.environ, **PRELOAD, "KILL_POINT": str(point), **(env or {})}
    done = subprocess.run(command(*line), env=variables, capture_output=True, text=True)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


@pytest.mark.parametrize("replaces", [False, True], ids=["new", "overwrite"])
@pytest.mark.parametrize("kind", ["rounding", "gptq", "lora", "full", "merge", "recipe"])
def test_a_kill_before_any_rename_or_unlink_resumes_to_the_same_files(
    kind, replaces, jobs, tmp_path
):
    job, other = jobs[kind]
    scratch, before = tmp_path / "scratch", tmp_path / "before"
    output = scratch / "out"
    job = (*job, "--threads", 1, "--output", output)
    scratch.mkdir()
    if replaces:
        run(*job, *other)
        add_files(output, MINE)
    shutil.copytree(scratch, before)
    old = result_in(output)
    first = (*job, *["--overwrite"] * replaces)
    run(*first)
    new, whole = result_in(output), files_of(scratch)
    names = sorted(scratch.rglob("*"))
    assert new != old and (not replaces or MINE.items() <= new.items())
    for point in count(1):
        shutil.rmtree(scratch)
        shutil.copytree(before, scratch)
        if not was_killed(first, point):
            break
        seen = result_in(output)
        has_config = "config.json" in seen or "adapter_config.json" in seen
        assert seen in (old, new) or not (replaces or has_config), point
        run(*job, "--resume")
        assert files_of(scratch) == whole and sorted(scratch.rglob("*")) == names, point
        assert not any(path.is_symlink() for path in names), point
    assert point > 3


@pytest.mark.parametrize("more", [[], ["--save-every", 1]])
def test_an_adapter_that_is_trained_in_its_own_folder_survives_a_kill(more, small, tmp_path):
    before, output = random_adapter(small, tmp_path / "before"), tmp_path / "out"
    data = ("--dataset", rows_file(tmp_path, [[1, 2, 3]]), "--steps", 1, "--threads", 1)
    job = ("finetune", small, *data, *more, "--adapter", output, "--output", output, "--overwrite")
    shutil.copytree(before, output)
    run(*job)
    whole = files_of(output)
    for point in count(1):
        shutil.rmtree(output)
        shutil.copytree(before, output)
        if not was_killed(job, point):
            break
        run(*job, "--resume")
        assert files_of(output) == whole, point


def test_a_resumed_job_does_no_finished_work_again(jobs, tmp_path):
    job = (*jobs["gptq"][0], "--output", tmp_path / "out")
    report = run_json(*job)
    blocks = []
    for point in count(1):
        shutil.rmtree(tmp_path / "out")
        if not was_killed(job, point):
            break
        done = run(*job, "--resume", "--json")
        assert json.loads(done.stdout) == report
        said = done.stderr
        blocks.append(0 if "first block" in said else 1 if "after 1 of" in said else 2)
    assert blocks == sorted(blocks) and blocks.count(0) == 1


@pytest.mark.parametrize("env", [{}, {"NO_LINKS": "1"}], ids=["links", "no links"])
def test_a_retry_that_fails_leaves_a_whole_model(env, small, tmp_path):
    output, tokens = tmp_path / "out", ("--tokens", "1,2", "--output", tmp_path / "logits")
    broken = shutil.copytree(small, tmp_path / "broken")
    (broken / "vocab.txt").symlink_to("nowhere")
    job = ("compress", small, *W4, "--output", output, "--overwrite")
    run(*job, "--max-shard-size", "100KB")
    new = result_in(output)
    for point in count(1):
        run(*job)
        old = result_in(output)
        if not was_killed((*job, "--max-shard-size", "100KB"), point, env):
            break
        if (output / "config.json").exists() or not env:
            assert result_in(output) in (old, new), point
            run("logits", output, *tokens, "--overwrite")
        run("compress", broken, *job[2:], status=2, env=PRELOAD | env)
        assert result_in(output) in (old, new), point


def started(*line, **options):
    """A training run that has made its second update."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*options.pop("launcher", ()), *command(*line)], **pipes, **options)
    assert process.stdout.readline() and process.stdout.readline()
    return process


@pytest.fixture
def training(small, tmp_path):
    # Its lines fill the pipe, so it waits until the test reads them.
    data = ("--dataset", rows_file(tmp_path, [[1, 2, 3]]), "--steps", 1200, "--json")
    return ("finetune", small, *data, "--threads", 1, "--output", tmp_path / "out")


def test_a_note_that_appears_in_the_output_stays_and_other_runs_are_refused(training, tmp_path):
    output = tmp_path / "out"
    with started(*training) as first:
        assert "another run" in run(*training, "--save-every", 1, status=2).stderr
        add_files(output, {"notes.txt": b"mine"})
        for flag in ("--overwrite", "--resume"):
            assert "another run" in run(*training, flag, status=2).stderr
        assert not first.communicate()[1].startswith("error") and first.returncode == 0
    assert set(files_of(output)) == {
        "notes.txt",
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert {path.name for path in tmp_path.iterdir()} == {"out", "rows.jsonl"}


def test_a_result_that_appears_in_the_output_costs_neither(training, tmp_path):
    output, theirs = tmp_path / "out", {"adapter_config.json": b"theirs"}
    with started(*training) as first:
        add_files(output, theirs)
        said = first.communicate()[1]
    assert first.returncode == 2 and "in the way" in said and "--resume" in said
    assert "in the way" in run(*training, "--resume", status=2).stderr
    assert files_of(output) == theirs
    (output / "adapter_config.json").unlink()
    assert not run(*training, "--resume").stdout  # It makes no update again.
    assert set(files_of(output)) == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize(("sent", "flags"), [(signal.SIGINT, []), (signal.SIGTERM, ["--full"])])
def test_a_signal_saves_a_checkpoint_that_resumes(sent, flags, training, tmp_path):
    # Without shuffling, the first run reads only the start of this file.
    rows = [{"input_ids": [1, 2, 3 + index % 200]} for index in range(1300)]
    data = ("--dataset", write_rows(tmp_path / "long.jsonl", rows), "--no-shuffle")
    job, output = (*training, *flags, *data), tmp_path / "out"
    with started(*job) as process:
        process.send_signal(sent)
        if sent == signal.SIGINT:
            process.stdout.close()  # Ctrl-C ends a `tee` too.
        else:
            process.stdout.read()
        assert "--resume" in process.stderr.read()
    assert process.returncode == -sent
    [checkpoint] = output.iterdir()
    rest = run(*job, "--resume").stdout.splitlines()
    assert checkpoint.name == f"checkpoint-{1200 - len(rest)}"
    run(*job, "--output", tmp_path / "whole")
    assert files_of(output) == files_of(tmp_path / "whole")


def test_a_signal_to_one_rank_saves_a_checkpoint(training, tmp_path):
    with started(*training, "--full", launcher=mpirun(2)) as launcher:
        ranks = subprocess.check_output(["pgrep", "-P", str(launcher.pid)]).split()
        os.kill(int(ranks[-1]), signal.SIGTERM)
        assert "--resume" in launcher.communicate()[1]
    assert launcher.returncode != 0
    assert [path.name[:11] for path in (tmp_path / "out").iterdir()] == ["checkpoint-"]


def test_a_source_that_changes_during_training_costs_no_work(training, small, tmp_path):
    source = shutil.copytree(small, tmp_path / "source")
    job = ("finetune", source, *training[2:], "--full")
    with started(*job) as process:
        (source / "model.safetensors").touch()
        said = process.communicate()[1]
    assert process.returncode == 0, said
    run(*job, "--output", tmp_path / "whole")
    found, whole = (tmp_path / at / "model.safetensors" for at in ("out", "whole"))
    assert found.read_bytes() == whole.read_bytes()


def test_a_result_that_cannot_be_written_leaves_a_checkpoint(own_llama, tmp_path):
    edit_weights(own_llama, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(1e6))
    data = ("--dataset", rows_file(tmp_path), "--steps", 2, "--output", tmp_path / "out")
    job = ("finetune", own_llama, "--full", *data)
    assert "checkpoint-2" in run(*job, "--save-dtype", "float16", status=4).stderr
    assert not run(*job, "--resume").stdout  # It makes no update again.
    assert "model.safetensors" in files_of(tmp_path / "out")
    assert not list(tmp_path.glob("out/checkpoint-*"))


def test_the_teacher_is_never_overwritten(small, own_llama, tmp_path):
    before = files_of(own_llama)
    ask = (small, "--dataset", rows_file(tmp_path), "--teacher", own_llama, "--overwrite")
    for more in (["--full"], recipe(tmp_path, TRAIN)):
        assert "being read" in run("finetune", *ask, *more, "--output", own_llama, status=2).stderr
    run("plan", *ask, "--for", "finetune", "--html", own_llama / "config.json", status=2)
    assert files_of(own_llama) == before


def test_a_checkpoint_with_the_users_files_is_never_removed(small, tmp_path):
    output = tmp_path / "out"
    job = ("finetune", small, "--dataset", rows_file(tmp_path), "--output", output)
    run(*job, "--save-every", 1, "--steps", 1)
    add_files(output, {"checkpoint-1/scores.csv": b"mine"})
    kept = files_of(output / "checkpoint-1")
    run(*job, "--save-every", 1, "--steps", 3, "--resume")
    again = (*job, "--overwrite", "--steps", 2)
    assert "checkpoint-1" in run(*again, "--save-every", 1, status=2).stderr
    run(*again)
    assert files_of(output / "checkpoint-1") == kept and not (output / "checkpoint-3").exists()


def test_overwrite_removes_our_old_files_and_keeps_the_users(small, tmp_path):
    output = tmp_path / "out"
    data = ("--dataset", rows_file(tmp_path), "--steps", 1, "--output", output, "--overwrite")
    trained = ("finetune", small, *data, *recipe(tmp_path, QUANTIZE + TRAIN))
    run(*trained)
    add_files(output, MINE)
    first = files_of(output)
    run(*trained)
    assert files_of(output) == first

    add_files(output, {"quantize_config.json": b"{}"})
    rounded = ("compress", small, *W4, "--overwrite", "--output")
    run(*rounded, output)
    run(*rounded, tmp_path / "fresh")
    assert files_of(output) == files_of(tmp_path / "fresh") | MINE

    # An adapter that another command put there is no part of the model, nor is a recipe in use.
    run("finetune", small, *data, "--output", output / "adapter")
    adapter = files_of(output / "adapter")
    text = "# My comment.\n" + QUANTIZE
    run("compress", small, *data[:2], *data[4:], *recipe(output, text))
    assert files_of(output / "adapter") == adapter and (output / "recipe.yaml").read_text() == text


@pytest.mark.parametrize("kind", ["rounding", "gptq", "full", "merge", "recipe"])
def test_only_model_files_are_copied_and_no_mode_widens(kind, jobs, small, tmp_path):
    source, output = shutil.copytree(small, tmp_path / "source"), tmp_path / "out"
    code = {"net.py": b"from .parts import x\n", "parts.py": b"x = 1\n"}
    private = dict.fromkeys(["secrets.env", "train.jsonl", "train.py", "../key"], b"secret")
    add_files(source, {"LICENSE": b"terms", **code, **private})
    edit_json(source / "config.json", auto_map={"AutoModel": "net.Net"})
    for name in ("key", "README.md"):
        (source / name).symlink_to(tmp_path / "key")
    modes = {"LICENSE": 0o640, "model.safetensors": 0o600, "config.json": 0o644}
    modes["."] = 0o750
    for name, mode in modes.items():
        (source / name).chmod(mode)
    job = jobs[kind][0]
    job = (job[0], source, *job[2:], "--max-shard-size", "1GB", "--output", output)
    run(*job, umask=0o022)
    files = files_of(output)
    assert code.items() <= files.items() and b"secret" not in files.values()
    assert {name: mode_of(output / name) for name in modes} == modes

    (output / "config.json").chmod(0o600)
    run(*job, "--overwrite", umask=0o022)
    assert mode_of(output / "config.json") == 0o600
    (source / "vocab.txt").symlink_to(tmp_path / "key")
    assert "vocab.txt is a link" in run(*job, "--overwrite", status=2).stderr


def test_work_in_progress_is_private(training, tmp_path):
    with started(*training, umask=0o022) as process:
        links = [entry.path for entry in os.scandir(f"/proc/{process.pid}/fd")]
        spilled = [link for link in links if os.stat(link).st_nlink == 0]
        assert [stat.S_IMODE(os.stat(link).st_mode) for link in spilled] == [0o600]
        assert mode_of(tmp_path / ".out.shardfit-partial") == 0o700
        process.kill()


@pytest.mark.parametrize(
    "line",
    [("plan", "--export-device-map"), ("plan", "--html"), ("logits", "--tokens", 1, "--output")],
    ids=lambda line: line[-1],
)
def test_a_single_file_needs_overwrite_and_is_never_the_models(line, own_llama, tmp_path):
    adapter = random_adapter(own_llama, tmp_path / "adapter")
    (tmp_path / "alias").symlink_to(own_llama)
    (own_llama / "config.json").rename(tmp_path / "blob")
    (own_llama / "config.json").symlink_to(tmp_path / "blob")
    before = files_of(tmp_path)
    ask = (line[0], own_llama, "--adapter", adapter, *line[1:])
    names = ["alias/model.safetensors", "alias/config.json", "alias/tokenizer.json", "blob"]
    for name in [*names, "adapter/adapter_config.json"]:
        assert "model's own" in run(*ask, tmp_path / name, "--overwrite", status=2).stderr
    assert files_of(tmp_path) == before

    path = own_llama / "mine"
    run(*ask, path)
    path.write_text("mine")
    path.chmod(0o600)
    assert "--overwrite" in run(*ask, path, status=2).stderr and path.read_text() == "mine"
    run(*ask, path, "--overwrite")
    assert path.read_bytes() != b"mine" and mode_of(path) == 0o600


@pytest.mark.parametrize("flag", ["--quantize", "--quantize-head"])
def test_a_device_map_for_weights_that_transformers_would_not_quantize(flag, llama, tmp_path):
    ask = ("plan", llama, flag, "W4A16", "--export-device-map", tmp_path / "map.json")
    assert "--quantize" in run(*ask, status=2).stderr and not list(tmp_path.iterdir())
