"""Reading headers and ranges from a loopback hub."""

import json
import random
import threading

import program
import pytest
from hollow import LLAMA_70B, write_hollow
from hub_site import CONFIG, FILES, REPO, WEIGHTS, either_server, fetch
from mock_hub import Reply, error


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
