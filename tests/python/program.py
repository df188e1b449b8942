"""Runs the programs under test."""

import json
import os
import subprocess
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHARDFIT_TEST_BIN", ROOT / "build/bin"))
SHIM = {
    "SHARDFIT_CUDA_PLUGIN": BIN.parent / "shim/libcuda_shim.so",
    "SHARDFIT_NCCL_PLUGIN": BIN.parent / "shim/libcuda_shim.so",
    "CUDA_VISIBLE_DEVICES": None,
}


def command(*args, program="shardfit"):
    return [str(BIN / program), *map(str, args)]


def run(*args, status=0, env=None, stdin="", program="shardfit", launcher=(), **options):
    """Runs to the end and checks the exit status. A None in `env` unsets that variable."""
    variables = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    done = subprocess.run(
        [*launcher, *command(*args, program=program)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=variables,
        timeout=600,
        **options,
    )
    assert done.returncode == status, done.stderr
    return done


def run_json(*args, **options):
    return json.loads(run(*args, "--json", **options).stdout)


def run_rows(*args, **options):
    return [json.loads(line) for line in run(*args, "--json", **options).stdout.split("\n") if line]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
