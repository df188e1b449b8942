"""Downloads from a loopback hub that break, race or bring the wrong bytes."""

import fcntl
import hashlib
import os
import re
import resource
import shutil
import signal
import time

import huggingface_hub as upstream
import pytest
from hub_site import CONFIG, FILES, WEIGHTS, either_server, fetch
from mock_hub import error


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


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


def test_a_disk_that_fills_leaves_the_cache_valid(site):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    assert "cannot write" in site.run(*fetch(WEIGHTS), preexec_fn=fill, status=1).error
    site.assert_sound()
    site.assert_recovers()
    assert site.hub.bytes_sent() == 700_000


@pytest.mark.parametrize("widest", [2**40, 100_000])
def test_a_store_that_serves_only_bounded_ranges_delivers(site, widest):
    def refuse_the_rest(request, _):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        if request.at_store and not (asked and int(asked[2]) - int(asked[1]) < widest):
            return error(400)

    site.hub.tamper = refuse_the_rest
    site.run(*fetch(WEIGHTS))
    site.assert_sound(WEIGHTS)
    assert site.hub.bytes_sent(WEIGHTS) == len(FILES[WEIGHTS])

    site.blob.rename(site.partial)
    os.truncate(site.partial, 300_000)
    site.run(*fetch(WEIGHTS))
    site.assert_sound(WEIGHTS)
    assert site.hub.bytes_sent(WEIGHTS) == len(FILES[WEIGHTS]) - 300_000


def test_a_store_that_refuses_every_range_is_an_error(site):
    site.hub.tamper = lambda request, _: error(400) if request.at_store else None
    assert "HTTP status 400" in site.run(*fetch(WEIGHTS), status=1).error
