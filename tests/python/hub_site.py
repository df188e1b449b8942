"""A loopback hub with one model and a cache."""

import json
import os
import random
import subprocess
from types import SimpleNamespace

import huggingface_hub as upstream
import program
import pytest
from mock_hub import etag_of

REPO = "org/model"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
NESTED = "templates/tool use#1.jinja"
FILES = {
    CONFIG: b'{"model_type": "llama"}',
    WEIGHTS: random.Random(0).randbytes(1_000_000),
    NESTED: b"{{ messages }}",
    "empty.txt": b"",
}
TOKEN = "hf_SecretOfTheTests"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
either_server = pytest.mark.parametrize("mirror", [False, True], ids=["hub", "mirror"])


def fetch(*files, limit=2**64 - 1):
    return [word for file in files for word in ("fetch", file, limit)]


class Site:
    """A hub with one model, and a cache."""

    def __init__(self, hub, cache):
        self.hub, self.cache = hub, cache
        self.commit = hub.add(REPO, FILES)
        self.folder = cache / "models--org--model"
        self.snapshot = self.folder / "snapshots" / self.commit
        self.blob = self.folder / "blobs" / etag_of(WEIGHTS, FILES[WEIGHTS])
        self.partial = self.blob.with_suffix(".incomplete")

    def run(self, *steps, model=REPO, revision="", env=None, **options):
        """The driver's report. The hub's log then holds this run only."""
        self.hub.requests.clear()
        env = self.hub.env(self.cache, **(env or {}))
        done = program.run(model, revision, *steps, program="hub_driver", env=env, **options)
        assert TOKEN.lower() not in (done.stdout + done.stderr).lower()
        return SimpleNamespace(**json.loads(done.stdout))

    def start(self, *steps):
        env = {k: str(v) for k, v in {**os.environ, **self.hub.env(self.cache)}.items() if v}
        command = program.command(REPO, "", *steps, program="hub_driver")
        return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)

    def upstream(self, function, *args, **options):
        return function(
            REPO, *args, cache_dir=self.cache, endpoint=self.hub.url, token=False, **options
        )

    def on_weights(self, times=None, **changes):
        """Changes the replies that carry the weights: all of them, or the first `times`."""
        changed = []

        def tamper(request, reply):
            carries = request.method == "GET" and request.file == WEIGHTS and reply.status < 300
            if carries and len(changed) != times:
                changed.append(request)
                vars(reply).update(changes)

        self.hub.tamper = tamper

    def set_headers(self, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self.hub.tamper = lambda _, reply: reply.headers.update(named)

    def assert_sound(self, *files):
        """Exactly `files` are cached, whole, and huggingface_hub finds nothing wrong."""
        found = [path for path in self.snapshot.rglob("*") if not path.is_dir()]
        contents = {str(path.relative_to(self.snapshot)): path.read_bytes() for path in found}
        assert contents == {file: FILES[file] for file in files}
        assert not upstream.scan_cache_dir(self.cache).warnings

    def assert_recovers(self):
        self.hub.tamper = None
        self.run(*fetch(WEIGHTS))
        self.assert_sound(WEIGHTS)
        assert list(self.blob.parent.iterdir()) == [self.blob]
