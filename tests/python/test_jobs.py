"""Under a launcher, whatever goes wrong ends every process, with a message that names the rank."""

import json
import os
import re
import shlex
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from launchers import LOCAL, mpirun, two_hosts
from program import command, run, run_json, write_rows
from tiny import edit_json, edit_weights, make_model

PROMISED_SECONDS = 30
IMPATIENT = {"SHARDFIT_RANK_TIMEOUT": "2"}


def run_apart(*commands, status):
    """One process for each list of arguments."""
    line = [word for each in commands for word in (":", "-n", "1", *command(*each))][1:]
    done = subprocess.run(
        [*LOCAL, *line], capture_output=True, encoding="utf-8", timeout=PROMISED_SECONDS
    )
    assert done.returncode == status, done.stderr
    assert done.stderr.count("error:") == (status != 0), done.stderr
    return done


def logits(folder, scratch, *flags):
    return ("logits", folder, "--tokens", "1,2", "--output", scratch / "out", "--tp", 3, *flags)


def test_a_rank_with_another_model_is_named(llama, tmp_path):
    others = {
        "its config or its tensors differ": make_model(tmp_path / "wider", intermediate_size=96),
        "its weights differ": make_model(tmp_path / "retrained", seed=1),
    }
    same = logits(llama, tmp_path)
    for cause, other in others.items():
        said = run_apart(same, same, logits(other, tmp_path), status=2).stderr
        assert f"rank 2 disagrees with rank 0, as it has another model: {cause}" in said
    assert not (tmp_path / "out").exists()


def test_one_changed_tensor_is_another_model(llama, own_llama, tmp_path):
    same = logits(llama, tmp_path)
    run_apart(same, logits(own_llama, tmp_path), same, status=0)
    edit_weights(own_llama, lambda tensors: tensors["lm_head.weight"][-2:].mul_(1.01))
    again = [logits(folder, tmp_path, "--overwrite") for folder in (llama, own_llama, llama)]
    assert "rank 1 disagrees" in run_apart(*again, status=2).stderr


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (("--quantize", "W8A16"), "rank 1 disagrees with rank 0, as it has another --quantize"),
        (("--no-such-flag",), "rank 1: "),
        (("--devices", "cuda:0"), "rank 1: there is no GPU"),
    ],
)
def test_a_rank_with_other_flags_is_named(odd, cause, llama, tmp_path):
    same = logits(llama, tmp_path)
    assert cause in run_apart(same, logits(llama, tmp_path, *odd), same, status=2).stderr


def test_a_rank_with_another_plan_is_named(llama, tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    ask = ("logits", llama, "--tokens", "1", "--output", tmp_path / "out", "--overwrite")
    small = ("--tp", 2, "--quantize", "W8A16")
    plain = ("--plan", saved("plain", run("plan", llama, "--tp", 2, "--json").stdout))
    for odd, cause in (
        (("--plan", saved("small", run("plan", llama, *small, "--json").stdout)), "its --plan"),
        (("--plan", tmp_path / "absent"), "cannot"),
        (small, "its --quantize"),
    ):
        assert f"rank 1: {cause}" in run_apart((*ask, *plain), (*ask, *odd), status=2).stderr

    def cut(name, style):
        rules = saved(name, json.dumps({"layers.*.mlp.up_proj": style}))
        return (*ask, "--tp", 2, "--tp-plan", rules)

    run_apart(cut("a", "colwise"), cut("b", "colwise"), status=0)
    assert "--tp-plan" in run_apart(cut("a", "colwise"), cut("b", "rowwise"), status=2).stderr


def test_a_rank_that_never_joins_ends_the_job(llama):
    line = [*LOCAL, "-n", "1", *command("plan", llama, "--tp", 2), ":", "-n", "1", "sleep", "100"]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", timeout=PROMISED_SECONDS)
    assert done.returncode == 1 and "has not joined the job" in done.stderr


def test_a_family_that_cannot_run_gets_no_ranks(own_llama):
    edit_json(own_llama / "config.json", model_type="olmo", architectures=["OlmoForCausalLM"])
    said = run_apart(*[("plan", own_llama, "--tp", "auto")] * 2, status=2).stderr
    assert "cannot run this family" in said


def test_a_rank_with_another_command_is_named(llama, tmp_path):
    same = logits(llama, tmp_path)
    for other in (("inspect", llama), ("--version",)):
        assert "rank 1: " in run_apart(same, other, same, status=2).stderr


def test_a_rank_without_the_model_is_named(llama, tmp_path):
    same = logits(llama, tmp_path)
    said = run_apart(same, logits(tmp_path / "absent", tmp_path), same, status=2).stderr
    assert re.search("rank 1: .*absent", said)


def test_each_process_may_have_a_budget_of_its_own(llama):
    plans = [("plan", llama, "--tp", 2, "--json", "--max-memory", f"cpu={n}MiB") for n in (30, 10)]
    ranks = json.loads(run_apart(*plans, status=0).stdout)["tensor_parallel"]["ranks"]
    assert ranks[0]["weights_bytes"] > 2 * ranks[1]["weights_bytes"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("plan",), 2, "started 2 processes, but --tp and --pp make 1 rank"),
        (("plan", "--tp", 4), 2, "their product must be 2"),
        (("plan", "--tp", 2, "--wrong"), 2, "--wrong"),
        (("inspect",), 2, "for one process"),
        (("plan", "--tp", 2, "--max-memory", "cpu=1000"), 3, "does not fit"),
    ],
)
def test_an_error_of_all_ranks_is_printed_once(arguments, status, cause, llama):
    name, *flags = arguments
    assert cause in run_apart(*[(name, llama, *flags)] * 2, status=status).stderr


def test_a_plan_for_processes_needs_as_many(llama, tmp_path):
    file = tmp_path / "plan.json"
    file.write_text(run("plan", llama, "--tp", 2, "--json", launcher=mpirun(2)).stdout)
    ask = ("logits", llama, "--tokens", "1", "--output", tmp_path / "out", "--plan", file)
    assert "mpirun -n 2" in run(*ask, status=2).stderr
    assert "the plan has 2 ranks" in run(*ask, status=2, launcher=mpirun(3)).stderr
    run(*ask, launcher=mpirun(2))


def test_the_other_commands_work_in_a_job(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(3, 90))}])
    ask, job = ("eval", llama, "--dataset", rows), {"launcher": mpirun(2)}
    alone = run_json(*ask)["perplexity"]
    assert run_json(*ask, "--tp", 2, **job)["perplexity"] == pytest.approx(alone, 1e-5)
    assert run_json(*ask, "--tp", 2, "--baseline", llama)["kl_divergence"] < 1e-9
    assert "one model" in run(*ask, "--tp", 2, "--baseline", llama, status=2, **job).stderr
    assert run_json("bench", llama, "--pp", 2, "--prompt-tokens", 8, **job)["bandwidth_share"] > 0
    assert run("--version", **job).stdout == run("--version").stdout
    run("compress", llama, "--scheme", "W8A16", "--output", tmp_path / "small", **job)


def test_a_launcher_that_mpi_does_not_know_is_an_error(llama):
    said = run("plan", llama, "--tp", 2, env={"SLURM_STEP_NUM_TASKS": 2}, status=1).stderr
    assert "started 2 processes, but MPI sees 1" in said


def endless(llama, scratch, ranks):
    rows = write_rows(scratch / "rows.jsonl", [{"input_ids": [5]}] * 100_000)
    return command("generate", llama, "--input", rows, "--json", "--batch", 1, "--tp", ranks)


def processes_of(job):
    """By rank."""
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    variables = {int(pid): Path(f"/proc/{pid}/environ").read_text() for pid in children}
    return {int(re.search(r"COMM_WORLD_RANK=(\d+)", v)[1]): pid for pid, v in variables.items()}


@contextmanager
def started(line, env=None, stdin=""):
    """A job that has given its first line of output."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        line, encoding="utf-8", env={**os.environ, **(env or {})}, **pipes
    ) as job:
        try:
            job.stdin.write(stdin)
            job.stdin.flush()
            assert job.stdout.readline()
            yield job
        finally:
            job.terminate()  # mpirun then ends its ranks, but unshare takes no notice.
            with suppress(subprocess.TimeoutExpired):
                job.wait(5)
            job.kill()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_dies_ends_the_job(rank, llama, tmp_path):
    with started([*mpirun(3), *endless(llama, tmp_path, 3)]) as job:
        processes = processes_of(job)
        os.kill(processes[rank], signal.SIGKILL)
        assert f"rank {rank}" in job.communicate(timeout=PROMISED_SECONDS)[1]
    assert job.returncode != 0


@pytest.mark.parametrize(("rank", "env"), [(0, IMPATIENT), (2, {})])
def test_a_rank_that_freezes_ends_the_job(rank, env, llama, tmp_path):
    with started([*mpirun(3), *endless(llama, tmp_path, 3)], env) as job:
        os.kill(processes_of(job)[rank], signal.SIGSTOP)
        assert f"rank {rank} has not answered" in job.communicate(timeout=PROMISED_SECONDS)[1]
    assert job.returncode == 1


def test_a_cut_cable_ends_the_ranks_on_both_sides(llama, tmp_path):
    """mpirun itself waits for its helper on the far side, until the cable is mended."""
    cut = f"""
        cd {shlex.quote(str(tmp_path))}
        until [ -e cut ]; do sleep 0.05; done; ip link set cable down
        until [ -e near ] && [ -e far ]; do sleep 0.05; done; ip link set cable up
    """
    noting_the_end = ["sh", "-c", '"$@"; echo $? > "$0/$(hostname)"', tmp_path]
    line = [*two_hosts(tmp_path, 1, cut), *noting_the_end, *endless(llama, tmp_path, 2)]
    with started(line, IMPATIENT) as job:
        (tmp_path / "cut").touch()
        assert "rank 1 has not answered" in job.communicate(timeout=PROMISED_SECONDS)[1]
    assert [(tmp_path / host).read_text() for host in ("near", "far")] == ["1\n"] * 2


def test_a_chat_may_idle_but_ends_when_a_rank_freezes(smollm2):
    chat = command("chat", smollm2, "--tp", 2, "--json", "--max-new-tokens", 2)
    with started([*mpirun(2), *chat], IMPATIENT, "Hello\n") as job:
        time.sleep(3)
        job.stdin.write("Still there?\n")
        job.stdin.flush()
        assert job.stdout.readline()
        os.kill(processes_of(job)[1], signal.SIGSTOP)
        assert job.wait(timeout=PROMISED_SECONDS) == 1
        assert "rank 1 has not answered" in job.stderr.read()
