"""Refusals, retries and outages of a loopback hub."""

import time

import pytest
from hub_site import CONFIG, FILES, OFFLINE, TOKEN, WEIGHTS, fetch
from mock_hub import Reply, error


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
