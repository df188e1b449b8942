"""What the program makes of its surroundings: Slurm's variables and limits on its memory."""

import os

import pytest
from program import run, run_json

MIB = 1 << 20
STEP = {"SLURM_STEP_NUM_TASKS": 4}
# The shell of `srun --pty`, on a cluster whose default is PMIx.
SHELL = {**STEP, "PMIX_RANK": 0, "SLURM_PTY_PORT": 1}


@pytest.mark.parametrize("variables", [STEP, SHELL])
def test_a_command_in_a_slurm_step_runs_alone(variables, llama):
    ask = ("generate", llama, "--input", "-", "--max-new-tokens", 4)
    row = '{"input_ids": [1, 5]}'
    assert run_json(*ask, stdin=row, env=variables) == run_json(*ask, stdin=row)
    assert run_json("inspect", llama, env=variables) == run_json("inspect", llama)


def test_ranks_are_threads_in_an_interactive_slurm_shell(llama):
    assert len(run_json("plan", llama, "--tp", 2, env=SHELL)["devices"]) == 2
    assert "srun --mpi=pmix" in run("plan", llama, "--pp", 2, env=STEP, status=1).stderr


@pytest.mark.parametrize(("limit", "name"), [("as", "RLIMIT_AS"), ("data", "RLIMIT_DATA")])
def test_a_limit_on_the_process_bounds_the_default_budget(limit, name, smollm2):
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))  # Each thread has a stack.
    limited = ["taskset", "-c", cpus, "prlimit", f"--{limit}={300 * MIB}"]
    plan = run_json("plan", smollm2, launcher=limited)
    assert name in plan["devices"][0]["budget_source"] and plan["offloaded_bytes"] > 0
    ask = ("generate", smollm2, "--prompt", "Hi", "--max-new-tokens", 2, "--activations", "float")
    assert run_json(*ask, launcher=limited)["token_ids"] == run_json(*ask)["token_ids"]
