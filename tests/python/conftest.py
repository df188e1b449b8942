import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hub_site import Site
from huggingface_hub import hf_hub_download
from mock_hub import MockHub
from program import ROOT, SMOLLM2

# The tests mean the same on a machine with GPUs. Those that want some ask for the shim's.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A shell's background jobs ignore SIGINT, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# torch's idle threads would spin on the cores that another worker needs.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share its fixtures, so they go to one worker. So do all that use the wheel."""
    with_wheel = {"test_docs", "test_packages", "test_python"}
    for item in items:
        name = item.path.stem
        item.add_marker(pytest.mark.xdist_group("wheel" if name in with_wheel else name))


@pytest.fixture(scope="session")
def smollm2():
    """The real model's folder, as huggingface_hub caches it."""

    names = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for name in [*names, "special_tokens_map.json", "model.safetensors"]:
        hf_hub_download(SMOLLM2, name)
    return Path(hf_hub_download(SMOLLM2, "config.json")).parent


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with no tokenizer. Tests that change it take `own_llama`."""
    from tiny import make_model  # Importing torch takes seconds, which most text tests can spare.

    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def wheel_venv(tmp_path_factory):
    """A new environment with the wheel in it."""
    venv = tmp_path_factory.mktemp("venv")
    wheel = subprocess.check_output([ROOT / "scripts/wheel"], text=True).strip()
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.check_call([*pip, "install", "--quiet", "--only-binary", ":all:", wheel])
    return venv


@pytest.fixture
def own_llama(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "mödel folder")


@pytest.fixture
def mirror():
    """Whether `site` answers as a mirror does. `either_server` overrides it."""
    return False


@pytest.fixture
def site(mirror, tmp_path):
    with MockHub(mirror) as hub:
        yield Site(hub, tmp_path / "cache")


@pytest.fixture
def refusing_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
