"""Under a launcher, a rank refuses options that differ from those that rank 0 plans with."""

import pytest
from launchers import mpirun
from program import run, run_json
from test_jobs import run_apart

SHARDED = ("--tp", 2, "--quantize", "W4A16")
GROUPED = (*SHARDED, "--group-size", 16)
DIFFERENCES = {
    "--activations": (*GROUPED, "--activations", "float"),
    "--group-size": (*SHARDED, "--group-size", 32),
    "--offload": (*GROUPED, "--no-offload"),
}


def logits(folder, scratch):
    return ("logits", folder, "--tokens", "1,2", "--output", scratch / "out")


def saved_plan(folder, scratch, *flags):
    (scratch / "plan.json").write_text(run("plan", folder, *flags, "--json").stdout)
    return ("--plan", scratch / "plan.json")


@pytest.mark.parametrize("flag", DIFFERENCES)
def test_a_follower_refuses_a_flag_that_differs_from_rank_0(flag, llama, tmp_path):
    ask = logits(llama, tmp_path)
    said = run_apart((*ask, *GROUPED), (*ask, *DIFFERENCES[flag]), status=2).stderr
    assert f"rank 1 disagrees with rank 0, as it has another {flag}" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", DIFFERENCES)
def test_a_follower_refuses_a_flag_that_differs_from_a_saved_plan(flag, llama, tmp_path):
    ask, plan = logits(llama, tmp_path), saved_plan(llama, tmp_path, *GROUPED)
    said = run_apart((*ask, *plan), (*ask, *DIFFERENCES[flag]), status=2).stderr
    assert f"rank 1: its {flag} conflicts with the plan of rank 0" in said
    assert not (tmp_path / "out").exists()


def test_a_follower_accepts_the_flags_of_a_saved_plan(llama, tmp_path):
    flags = (*GROUPED, "--activations", "float", "--no-offload")
    ask, plan = logits(llama, tmp_path), saved_plan(llama, tmp_path, *flags)
    run_apart((*ask, *plan), (*ask, *flags), status=0)


@pytest.mark.parametrize("is_saved", [False, True])
def test_verify_may_load_with_its_own_context_and_precision(is_saved, llama, tmp_path):
    flags = ("--tp", 2, "--context", 64, "--batch", 2, "--activations", "checkpoint")
    given = saved_plan(llama, tmp_path, *flags) if is_saved else flags
    assert run_json("verify", llama, *given, launcher=mpirun(2))["ok"]
