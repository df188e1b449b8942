"""The hub client against a loopback hub, and its cache against huggingface_hub."""

import ctypes
import fcntl
import hashlib
import json
import os
import random
import resource
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as upstream
import program
import pytest
from hollow import LLAMA_70B, write_hollow
from mock_hub import MockHub, Reply, error, etag_of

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


@pytest.fixture
def mirror():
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


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def obey_file_modes():
    """Lets root, too, meet a read-only folder, by dropping CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0


# The cache


@either_server
def test_our_cache_is_the_one_that_upstream_writes_and_reads(site, tmp_path):
    report = site.run(*fetch(*FILES))
    assert (report.commit, report.folder) == (site.commit, str(site.snapshot))
    site.assert_sound(*FILES)
    assert len({request.connection for request in site.hub.requests}) <= 2
    for file, path in zip(FILES, report.results, strict=True):
        assert site.upstream(upstream.hf_hub_download, file, local_files_only=True) == path

    def layout(cache):
        paths = (cache / site.folder.name).rglob("*")
        return {path.relative_to(cache): path.is_symlink() and path.readlink() for path in paths}

    theirs = Site(site.hub, tmp_path / "theirs")
    for file in FILES:
        theirs.upstream(upstream.hf_hub_download, file)
    assert layout(site.cache) == layout(theirs.cache)


def test_upstreams_snapshot_needs_no_download(site):
    site.upstream(upstream.snapshot_download)
    for env, requests in [(OFFLINE, 0), ({}, 1)]:
        report = site.run(*fetch(*FILES, "optional.json"), env=env)
        assert report.results == [*(str(site.snapshot / file) for file in FILES), None]
        assert len(site.hub.requests) == requests


def test_a_partial_snapshot_tells_uncached_from_absent_by_its_listing(site):
    site.upstream(upstream.snapshot_download, allow_patterns=["*.json"])
    report = site.run("size", WEIGHTS, *fetch("optional.json", WEIGHTS), env=OFFLINE, status=2)
    assert report.results == [len(FILES[WEIGHTS]), None]
    assert f"has '{WEIGHTS}', but it is not in the cache, and HF_HUB_OFFLINE" in report.error
    site.run(*fetch(WEIGHTS))
    site.upstream(upstream.snapshot_download, allow_patterns=[WEIGHTS], local_files_only=True)
    site.assert_sound(CONFIG, WEIGHTS)


def test_without_a_listing_an_uncached_file_is_absent_offline(site):
    site.upstream(upstream.hf_hub_download, CONFIG)
    report = site.run(*fetch(WEIGHTS), env={"TRANSFORMERS_OFFLINE": "Yes"})
    assert report.results == [None] and not site.hub.requests
    assert "not in the cache, and TRANSFORMERS_OFFLINE" in report.hint


@either_server
def test_a_cached_model_takes_one_request_and_a_cached_commit_none(site):
    steps = [*fetch(CONFIG, "a.json", WEIGHTS), "size", "b/c.json"]
    first = site.run(*steps)
    for revision, requests in [("", 1), (site.commit, 0)]:
        again = site.run(*steps, revision=revision)
        assert (again.results, again.progress) == (first.results, [])
        assert len(site.hub.requests) == requests


@either_server
def test_only_the_hubs_word_on_a_missing_file_is_shared(site, mirror):
    report = site.run(*fetch(CONFIG, "a.json"))
    known = upstream.try_to_load_from_cache(REPO, "a.json", cache_dir=site.cache)
    assert known is (None if mirror else upstream._CACHED_NO_EXIST)
    assert site.commit in report.hint and ("delete" in report.hint) == mirror


def test_upstreams_note_of_a_missing_file_saves_the_request(site):
    site.upstream(upstream.hf_hub_download, CONFIG)
    with pytest.raises(upstream.errors.EntryNotFoundError):
        site.upstream(upstream.hf_hub_download, "a.json")
    assert site.run(*fetch("a.json"), revision=site.commit).results == [None]
    assert not site.hub.requests


@either_server
def test_a_repository_may_hold_only_a_tokenizer(site):
    commit = site.hub.add("words", {"tokenizer.json": b"{}"})
    for _ in range(2):
        report = site.run(*fetch("tokenizer.json", CONFIG), model="words")
        assert report.commit == commit and report.results[1] is None
    assert len(site.hub.requests) == 1


def test_a_branch_that_moves_during_a_run_is_followed_in_the_next(site):
    newer = {**FILES, CONFIG: b"{}"}

    def move(*_):
        site.hub.add(REPO, newer, "refs/pr/1")

    site.hub.add(REPO, FILES, "refs/pr/1")
    site.hub.tamper = move
    for files in (FILES, newer):
        report = site.run(*fetch(WEIGHTS, CONFIG), revision="refs/pr/1")
        assert Path(report.results[1]).read_bytes() == files[CONFIG]
        assert (site.folder / "refs/refs/pr/1").read_text() == report.commit
    assert site.hub.downloaded() == {CONFIG}


def test_a_blob_may_be_a_link_into_the_shared_store(site):
    site.run(*fetch(WEIGHTS))
    shared = site.cache / "blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    site.blob.rename(shared)
    site.blob.symlink_to(os.path.relpath(shared, site.blob.parent))
    (site.snapshot / WEIGHTS).unlink()
    site.run(*fetch(WEIGHTS))
    assert not site.hub.downloaded() and (site.snapshot / WEIGHTS).resolve() == shared
    shutil.rmtree(site.cache / "blobs")
    site.assert_recovers()


def test_a_damaged_cache_is_mended(site):
    site.upstream(upstream.snapshot_download, allow_patterns=[WEIGHTS])
    (site.snapshot / WEIGHTS).unlink()
    site.blob.write_bytes(b"short")
    (site.folder / "refs/main").write_text("../..")
    (site.folder / "trees" / f"{site.commit}.json").write_text('{"format_version": 1, "fi')
    site.run(env=OFFLINE, status=2)
    site.assert_recovers()


def test_a_read_only_cache_serves_what_it_holds(site):
    site.run(*fetch(CONFIG))
    site.hub.add(REPO, FILES, "tag")
    subprocess.run(["chmod", "-R", "a-w", site.cache], check=True)
    steps = fetch(CONFIG, "a.json", WEIGHTS)
    report = site.run(*steps, revision="tag", preexec_fn=obey_file_modes, status=1)
    subprocess.run(["chmod", "-R", "u+w", site.cache], check=True)
    assert report.results == [str(site.snapshot / CONFIG), None]
    assert "Permission denied; set HF_HUB_CACHE" in report.error


# Ranged reads


@either_server
def test_headers_take_one_request_a_shard(site, mirror):
    shards = {f"{i}.safetensors": random.Random(i).randbytes(500_000) for i in range(5)}
    site.hub.add(REPO, {CONFIG: b"{}", **shards})
    steps = [w for f in shards for w in ("size", f, "read", f, 0, 8, "read", f, 8, 50_000)]
    assert site.run(*steps).results == [
        value
        for data in shards.values()
        for value in (len(data), data[:8].hex(), data[8:50_008].hex())
    ]
    gets = [r for r in site.hub.requests if r.method == "GET" and r.at_store != mirror]
    assert len(gets) == len(shards) + 1  # The first header shows how much to ask for.
    assert site.hub.bytes_sent() < 100_000 * len(shards)
    assert not site.blob.parent.exists()


@pytest.fixture
def sharded(site, tmp_path):
    """Plans a model of 33 shards on the hub, and compares it with its folder."""
    small = {"hidden_size": 128, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 8}
    folder = write_hollow(tmp_path / "model", {**LLAMA_70B, **small}, shards=33)
    site.hub.add(REPO, folder)

    def plan(**options):
        done = program.run("plan", REPO, "--json", env=site.hub.env(site.cache), **options)
        if done.returncode == 0:
            expected = program.run_json("plan", folder)["fingerprint"]
            assert json.loads(done.stdout)["fingerprint"] == expected
        return done

    return plan


@either_server
def test_headers_are_fetched_sixteen_at_a_time(site, sharded):
    together = threading.Barrier(16, timeout=30)
    carriers = []

    def wait_for_the_others(request, reply):
        if reply.status == 206 and request.file.endswith(".safetensors"):
            carriers.append(request)
            if len(carriers) > 1:
                together.wait()

    site.hub.tamper = wait_for_the_others
    sharded()
    assert not together.broken
    assert len(carriers) == len({request.file for request in carriers}) == 33
    assert len({request.connection for request in carriers[1:]}) == 16


@pytest.mark.parametrize("trouble", [error(429), error(503), Reply(206, stop_after=0, body=b"x")])
def test_a_header_that_fails_among_others_is_asked_for_again(site, sharded, trouble):
    left = [trouble]
    site.hub.tamper = lambda request, _: "00020-of" in request.file and left and left.pop()
    sharded()
    assert not left


def test_a_shard_that_is_missing_among_others_is_named(site, sharded):
    site.hub.tamper = lambda request, _: "00020-of" in request.file and error(404, "EntryNotFound")
    assert "'model-00020-of-00033.safetensors', which is missing" in sharded(status=2).stderr


@pytest.mark.parametrize("manner", ["exact", "ignores range", "breaks", "caps", "cached"])
def test_any_range_equals_the_slice(site, manner):
    def cap(_, reply):
        if reply.status == 206:
            reply.body = reply.body[:10_000]

    site.hub.ignores_range = manner == "ignores range"
    if manner == "breaks":
        site.on_weights(times=3, stop_after=5_000)
    if manner == "caps":
        site.hub.tamper = cap
    if manner == "cached":
        site.run(*fetch(*FILES))
    draw = random.Random(1).randrange
    ranges = [(WEIGHTS, draw(top), draw(40_000)) for top in [50_000, 1_000_000] * 5]
    ranges += [(WEIGHTS, 999_990, 2**64 - 1), (WEIGHTS, 2**64 - 1, 9), (WEIGHTS, 500_000, 0)]
    ranges += [(CONFIG, 2, 1000), ("empty.txt", 0, 8)]
    report = site.run(*(word for each in ranges for word in ("read", *each)))
    assert report.results == [FILES[file][at : at + n].hex() for file, at, n in ranges]


def test_a_mirror_that_ignores_range_is_cut_off(site):
    site.hub.add(REPO, {CONFIG: b"{}", WEIGHTS: bytes(64 << 20)})
    site.hub.ignores_range = True
    assert site.run("size", WEIGHTS, "read", WEIGHTS, 0, 2).results == [64 << 20, "0000"]
    assert site.hub.bytes_sent() < 16 << 20  # What the sockets' buffers take.


# Downloads


def test_progress_rises_to_the_size(site):
    size = len(FILES[WEIGHTS])
    tasks, done, totals = zip(*site.run(*fetch(WEIGHTS)).progress, strict=True)
    assert (set(tasks), set(totals)) == ({WEIGHTS}, {size})
    assert list(done) == sorted(done) and (done[0], done[-1], done.count(size)) == (0, size, 1)


def test_a_download_resumes_as_long_as_it_advances(site):
    site.on_weights(stop_after=130_000)
    site.run(*fetch(WEIGHTS))
    site.assert_sound(WEIGHTS)
    assert site.hub.bytes_sent() == len(FILES[WEIGHTS])


def test_a_download_resumes_where_range_is_ignored(site):
    site.hub.ignores_range = True
    site.on_weights(times=2, stop_after=300_000)
    site.run(*fetch(WEIGHTS))
    site.assert_sound(WEIGHTS)


def test_a_stall_times_out_and_resumes(site):
    site.on_weights(times=1, stop_after=300_000, stall=True)
    site.run(*fetch(WEIGHTS), env={"HF_HUB_DOWNLOAD_TIMEOUT": 1})
    site.assert_sound(WEIGHTS)
    assert site.hub.requests[-1].headers["range"] == "bytes=300000-"


@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_download_is_resumed_by_the_next_run(site, kill):
    site.on_weights(stop_after=200_000, stall=True)
    for size in (200_000, 400_000):
        with site.start(*fetch(WEIGHTS)) as process:
            wait_until(lambda n=size: site.partial.exists() and site.partial.stat().st_size == n)
            process.send_signal(kill)
        site.assert_sound()
        assert list(site.blob.parent.iterdir()) == [site.partial]
    site.assert_recovers()
    assert site.hub.bytes_sent() == 600_000


@pytest.mark.parametrize("left", [b"wrong", FILES[WEIGHTS], FILES[WEIGHTS] + b"!"], ids=len)
def test_what_an_earlier_run_left_is_not_trusted(site, left):
    site.partial.parent.mkdir(parents=True)
    site.partial.write_bytes(left)
    site.assert_recovers()
    assert bool(site.hub.downloaded()) == (left != FILES[WEIGHTS])


def test_throwing_from_progress_cancels(site):
    site.on_weights(stop_after=200_000)
    assert site.run("cancel", WEIGHTS, status=1).error == "cancelled"
    site.assert_sound()
    site.assert_recovers()


def test_two_downloads_at_once_send_the_file_once(site):
    site.on_weights(times=1, stop_after=200_000, stall=True)
    with site.start(*fetch(WEIGHTS)) as first:
        assert site.hub.stalled.wait(30)
        asked = len(site.hub.requests)
        with site.start(*fetch(WEIGHTS)) as second:
            wait_until(lambda: len(site.hub.requests) == asked + 2)
            time.sleep(0.2)
            site.hub.release.set()
    assert (first.returncode, second.returncode) == (0, 0)
    assert site.hub.bytes_sent() == len(FILES[WEIGHTS])
    site.assert_sound(WEIGHTS)


def test_we_hold_the_lock_that_upstream_takes(site):
    site.upstream(upstream.hf_hub_download, WEIGHTS)
    shutil.rmtree(site.folder)
    site.on_weights(stop_after=1, stall=True)
    path = site.cache / ".locks" / site.folder.name / f"{site.blob.name}.lock"
    assert path.parent.is_dir()
    with site.start(*fetch(WEIGHTS)):
        assert site.hub.stalled.wait(30)
        with path.open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        site.hub.release.set()


def test_downloads_need_no_lock(site):
    site.cache.mkdir()
    (site.cache / ".locks").touch()
    for process in [site.start(*fetch(WEIGHTS)) for _ in range(3)]:
        assert process.wait() == 0
    site.assert_recovers()


@either_server
@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
@pytest.mark.parametrize("damage", [lambda b: b"?" + b[1:], lambda b: b[:-1], lambda b: b + b"?"])
def test_damaged_contents_never_enter_the_cache(site, file, damage):
    def tamper(request, reply):
        if request.method == "GET" and reply.status == 200:
            reply.body = damage(reply.body)

    site.hub.tamper = tamper
    assert file in site.run(*fetch(file), status=1).error
    assert not list(site.blob.parent.iterdir())
    site.assert_recovers()


@pytest.mark.parametrize("mirror", [True])
@pytest.mark.parametrize("etag", [lambda _: 'W/"5f3a-1b"', lambda b: hashlib.sha1(b).hexdigest()])
def test_a_mirror_may_send_other_etags_and_no_sizes(site, etag):
    def tamper(request, reply):
        reply.headers["ETag"] = etag(FILES[request.file])
        reply.sized = False

    site.hub.tamper = tamper
    site.hub.ignores_range = True
    assert site.run("size", CONFIG, *fetch(*FILES)).results[0] == len(FILES[CONFIG])
    site.assert_sound(*FILES)


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_a_file_past_its_limit_is_not_downloaded(site, file):
    size = len(FILES[file])
    assert "larger than the limit" in site.run(*fetch(file, limit=size - 1), status=2).error
    assert WEIGHTS not in site.hub.downloaded()
    site.assert_sound()
    site.run(*fetch(file, limit=size))
    site.run(*fetch(file, limit=size - 1), status=2)


def test_a_file_that_the_disk_cannot_hold_is_not_started(site):
    site.set_headers(X_Linked_Size=2**62)
    assert "free some disk space" in site.run(*fetch(WEIGHTS), status=1).error
    assert not site.hub.downloaded()
    site.assert_recovers()


def test_a_disk_that_fills_leaves_the_cache_sound(site):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    assert "cannot write" in site.run(*fetch(WEIGHTS), preexec_fn=fill, status=1).error
    site.assert_sound()
    site.assert_recovers()
    assert site.hub.bytes_sent() == 700_000


# Errors and retries


@pytest.mark.parametrize(
    ("mirror", "options", "words"),
    [
        (False, {"model": "models/typo"}, "neither a folder here nor a model at http://127"),
        (False, {"model": "a/b", "env": {"HF_TOKEN": TOKEN}}, "the token in HF_TOKEN may read"),
        (True, {"model": "models/typo"}, "neither a folder here nor a model at http://127"),
        (False, {"revision": "v9"}, "has no revision 'v9'"),
        (True, {"revision": "0" * 40}, "no config.json or tokenizer.json at '000"),
        (False, {"model": "org/gated"}, "/org/gated, and set HF_TOKEN"),
        (False, {"env": {"HF_TOKEN": "stale"}}, "does not accept the token in HF_TOKEN"),
        (False, {"env": OFFLINE}, "HF_HUB_OFFLINE forbids downloads"),
        (False, {"env": {"HF_HUB_ETAG_TIMEOUT": "soon"}}, "a whole number of seconds"),
    ],
)
def test_a_refusal_names_its_cure_and_writes_nothing(site, options, words):
    site.hub.token = TOKEN
    site.hub.add("org/gated", FILES)
    site.hub.gated.add("org/gated")
    assert words in site.run(status=2, **options).error
    assert not site.cache.exists()


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_busy_server_is_retried_five_times(site, status):
    site.on_weights(times=6, status=status, headers={"Retry-After": 0})
    assert f"status {status}" in site.run(*fetch(WEIGHTS), status=1).error
    site.on_weights(times=5, status=status, headers={"Retry-After": 0})
    site.run(*fetch(WEIGHTS))
    site.assert_sound(WEIGHTS)


def test_a_rate_limit_is_waited_out_unless_it_is_long(site):
    replies = [Reply(429, {"RateLimit": f'"resolvers";r=0;t={t}'}) for t in (1, 9000)]
    site.hub.tamper = lambda *_: replies.pop(0)
    began = time.monotonic()
    report = site.run(status=1)
    assert time.monotonic() - began >= 1
    assert "trying again in 1 s" in report.warnings[0] and "in 9000 s" in report.error


@pytest.mark.parametrize("reply", [error(403), error(404), error(429, "EgressLimitReached")])
def test_a_failing_store_is_neither_retried_nor_taken_for_a_missing_file(site, reply):
    site.hub.tamper = lambda request, _: reply if request.at_store else None
    for steps in (["size", WEIGHTS], fetch(WEIGHTS)):
        assert str(reply.status) in site.run(*steps, status=1).error
        assert sum(request.at_store for request in site.hub.requests) == 1
    site.assert_recovers()


def test_a_file_that_the_hub_redirected_to_is_never_noted_as_missing(site):
    site.hub.tamper = lambda request, _: error(404) if "/stored/" in request.path else None
    assert "status 404" in site.run("size", CONFIG, status=1).error
    assert not (site.folder / ".no_exist").exists()


def test_without_a_network_only_cached_models_work(site, refusing_url):
    env = {"HF_ENDPOINT": refusing_url}
    assert "check the network" in site.run(env=env, status=1).error
    site.run(*fetch(CONFIG))
    report = site.run(*fetch(CONFIG, WEIGHTS), env=env)
    assert report.results == [str(site.snapshot / CONFIG), None]
    assert f"using the cached commit {site.commit}" in report.warnings[0]
    assert f"not in the cache, and the connection to {refusing_url} failed" in report.hint


@pytest.mark.parametrize("reply", [Reply(200, silent=True), error(503), error(401), Reply(200)])
def test_a_failing_hub_gets_one_brief_try_for_a_cached_model(site, reply):
    site.run(*fetch(CONFIG))
    site.hub.tamper = lambda *_: reply
    began = time.monotonic()
    report = site.run(*fetch(CONFIG), env={"HF_HUB_ETAG_TIMEOUT": 2_000_000_000})
    assert time.monotonic() - began < 8
    assert (report.commit, len(report.warnings), len(site.hub.requests)) == (site.commit, 1, 1)


def test_one_failure_does_not_stop_a_partial_snapshot_from_completing(site):
    site.run(*fetch(CONFIG))
    site.hub.tamper = lambda *_: error(503) if len(site.hub.requests) == 1 else None
    site.run(*fetch(WEIGHTS))
    site.assert_sound(CONFIG, WEIGHTS)


def test_a_deleted_branch_is_not_served_from_the_cache(site):
    site.run(*fetch(CONFIG))
    site.hub.tamper = lambda *_: error(404, "RevisionNotFound")
    assert "has no revision 'main'" in site.run(status=2).error


# Names, redirects and the token


@pytest.mark.parametrize("header", ["X_Linked_Etag", "X_Repo_Commit"])
@pytest.mark.parametrize("name", ["../../../outside", "..", "{root}/outside", "a\\b"])
def test_no_name_in_a_reply_leads_outside(site, tmp_path, header, name):
    site.set_headers(**{header: name.format(root=tmp_path)})
    assert "check HF_ENDPOINT" in site.run(*fetch("a.json", CONFIG), status=2).error
    assert not list(tmp_path.iterdir())


def test_files_of_another_commit_are_refused(site):
    site.run(*fetch(CONFIG))
    site.set_headers(X_Repo_Commit="1" * 40)
    for steps in (fetch(WEIGHTS), ["size", WEIGHTS], fetch("a.json")):
        assert "1" * 40 in site.run(*steps, revision=site.commit, status=2).error
    site.assert_sound(CONFIG)


def test_no_file_name_leads_outside(site):
    for steps in (fetch("../x"), ["size", "/x"], ["read", "a/../../x", 0, 1]):
        assert "outside the model's folder" in site.run(*steps, status=2).error
        assert len(site.hub.requests) == 1


def test_redirects_lead_only_to_http_and_come_to_an_end(site, tmp_path):
    (tmp_path / "local").write_bytes(FILES[CONFIG])
    for location in (f"file://{tmp_path}/local", site.hub.store_url.replace("http", "ftp")):
        site.set_headers(Location=location)
        assert "an http or https URL" in site.run(*fetch(CONFIG), status=2).error
    site.hub.tamper = lambda request, _: Reply(302, {"Location": request.path})
    assert "redirects more than 10 times" in site.run(status=1).error


def test_the_token_stays_with_the_endpoint(site):
    def detour(request, reply):
        if request.at_store:
            return Reply(302, {"Location": f"{site.hub.url}{request.path}?back"})

    site.hub.token = TOKEN
    site.hub.gated.add(REPO)
    site.hub.tamper = detour
    site.run("size", WEIGHTS, *fetch(CONFIG, WEIGHTS), env={"HF_TOKEN": TOKEN})
    assert sum(request.at_store for request in site.hub.requests) == 2
    for request in site.hub.requests:
        has_left = request.at_store or request.path.endswith("?back")
        assert request.headers.get("authorization") == (None if has_left else f"Bearer {TOKEN}")


def test_a_renamed_repository_is_followed_with_the_token(site):
    def rename(request, _):
        if request.path.startswith("/old/"):
            return Reply(307, {"Location": request.path.replace("/old/", f"/{REPO}/"), "ETag": "x"})

    site.hub.gated.add(REPO)
    site.hub.tamper = rename
    report = site.run(*fetch(WEIGHTS), model="old", env={"HF_TOKEN": TOKEN})
    assert Path(report.results[0]).read_bytes() == FILES[WEIGHTS]


def test_no_message_shows_the_token(site):
    for reply in (
        error(403, message=f"{TOKEN} is not enough"),
        Reply(200, {"X-Repo-Commit": TOKEN}),
        Reply(200, {"ETag": TOKEN}),
    ):
        site.hub.tamper = lambda *_, reply=reply: reply
        assert "holds the token" in site.run(env={"HF_TOKEN": TOKEN}, status=2).error
    endpoint = site.hub.url.replace("//", f"//user:{TOKEN}@")
    site.hub.tamper = None
    assert site.hub.url in site.run(model="a/b", env={"HF_ENDPOINT": endpoint}, status=2).error


def test_a_placeholder_token_hides_nothing(site):
    assert "status 404" in site.run(model="a/b", env={"HF_TOKEN": "1"}, status=2).error
    site.run(*fetch(WEIGHTS), env={"HF_TOKEN": "1"})


def test_a_token_cannot_add_a_header(site):
    report = site.run(env={"HF_TOKEN": f"{TOKEN}\r\nX-Added: 1"}, status=2)
    assert "the token in HF_TOKEN" in report.error and not site.hub.requests


# Proxies and certificates


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxy_variables(site, variable):
    env = {variable: site.hub.store_url}
    site.run(env=env)
    assert [(r.at_store, r.path.startswith(site.hub.url)) for r in site.hub.requests] == [
        (True, True)
    ]
    site.run(env={**env, "NO_PROXY": "127.0.0.1"})
    assert [request.at_store for request in site.hub.requests] == [False]


def test_certificate_variables(tmp_path):
    key, bundle = tmp_path / "key.pem", tmp_path / "bundle.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", bundle]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(bundle, key)
    variables = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
    unset = dict.fromkeys([*variables, "SSL_CERT_DIR"])
    with MockHub(tls=tls) as hub:
        site = Site(hub, tmp_path / "cache")
        assert "set SSL_CERT_FILE" in site.run(env=unset, status=1).error
        # The bundle's folder is tried first when it is also SSL_CERT_DIR.
        with_folder = {"SSL_CERT_FILE": bundle, "SSL_CERT_DIR": tmp_path}
        for env in [*({name: bundle} for name in variables), with_folder]:
            assert site.run("size", WEIGHTS, env={**unset, **env}).results == [len(FILES[WEIGHTS])]
