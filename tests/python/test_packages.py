"""Each package installs outside the checkout, and its examples run."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from launchers import mpirun
from program import BIN, ROOT, SMOLLM2, run

QUESTION = "What is the capital of France?"


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def answer(smollm2):
    text = run("generate", smollm2, "--prompt", QUESTION, "--max-new-tokens", 32).stdout
    assert "Paris" in text
    return text


def test_the_wheel_needs_only_numpy_and_the_c_library(wheel_venv, answer, tmp_path):
    python, examples = wheel_venv / "bin/python", ROOT / "examples"
    bare = {"cwd": tmp_path, "env": {**os.environ, "PATH": ""}}
    assert output_of(python, examples / "generate.py", SMOLLM2, QUESTION, **bare) == answer
    assert "MiB, with a KL" in output_of(python, examples / "quantize.py", SMOLLM2, "small", **bare)
    ask = ("generate", SMOLLM2, "--prompt", QUESTION, "--max-new-tokens", 32)
    assert output_of(wheel_venv / "bin/shardfit", *ask, **bare) == answer

    (site,) = wheel_venv.glob("lib/*/site-packages")
    assert {info.name.split("-")[0] for info in site.glob("*.dist-info")} == {"numpy", "shardfit"}
    package = site / "shardfit"
    binaries = [package / "shardfit", package / "lib/libopenblas.so.0", *package.glob("_core*.so")]
    needed = re.findall(r"(\S+)\.so\S* => (\S+)", output_of("ldd", *binaries))
    outside = {name for name, path in needed if not path.startswith(str(site))}
    assert outside <= {"libc", "libm", "libresolv", "libgcc_s", "libstdc++", "libz"}


def test_the_wheels_types_check_a_program(wheel_venv, tmp_path):
    program = tmp_path / "program.py"
    program.write_text("import shardfit\nshardfit.load('m', context='long').generate('Hi').txt\n")
    mypy = [sys.executable, "-m", "mypy", "--python-executable", wheel_venv / "bin/python", program]
    found = subprocess.run(mypy, capture_output=True, text=True, cwd=tmp_path).stdout
    assert re.findall(r"\[([a-z-]+)\]$", found, re.MULTILINE) == ["attr-defined", "arg-type"], found


def test_pip_installs_from_git(answer, tmp_path):
    # The working tree, since a clone would lack what is not committed.
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns("build", ".git", ".*_cache"))
    for step in ["init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"]:
        output_of("git", *step.split(), cwd=source)
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    cached = {"CXX": "c++", "SKBUILD_BUILD_DIR": "build", "CMAKE_ARGS": "-DSHARDFIT_WERROR=ON"}
    pip = [sys.executable, "-m", "pip", "--python", python]
    output_of(*pip, "install", f"git+{source.as_uri()}", env=os.environ | cached)
    shutil.rmtree(source)
    assert (
        output_of(python, ROOT / "examples/generate.py", SMOLLM2, QUESTION, cwd=tmp_path) == answer
    )


def test_cmake_finds_the_installed_library(answer, llama, tmp_path):
    output_of("cmake", "--install", BIN.parent, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    examples, build = shutil.copytree(ROOT / "examples", tmp_path / "examples"), tmp_path / "build"
    output_of("cmake", "-G", "Ninja", "-S", examples, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    assert output_of(build / "example_generate", SMOLLM2, QUESTION) == answer
    for binary in (prefix / "bin/shardfit", *prefix.glob("lib*/libshardfit.so")):
        assert str(ROOT) not in output_of("patchelf", "--print-rpath", binary)
    assert "rank" in output_of(*mpirun(2), prefix / "bin/shardfit", "plan", llama, "--tp", 2)
