"""The hub cache, against huggingface_hub."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import huggingface_hub as upstream
import pytest
from hub_site import (
    CONFIG,
    FILES,
    OFFLINE,
    REPO,
    WEIGHTS,
    Site,
    either_server,
    fetch,
)


def obey_file_modes():
    """Lets root, too, meet a read-only folder, by dropping CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0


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
