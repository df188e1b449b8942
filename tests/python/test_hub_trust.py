"""Names, redirects, proxies and certificates in the hub client, and who gets the token."""

import configparser
import ssl
import subprocess
from pathlib import Path

import pytest
from hub_site import CONFIG, FILES, REPO, TOKEN, WEIGHTS, Site, fetch
from mock_hub import MockHub, Reply, error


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


def test_a_profile_picks_its_token_and_no_other(site, tmp_path):
    stored = configparser.ConfigParser(interpolation=None)  # As huggingface_hub writes the file.
    stored["oauth-other"] = stored["a.b-ü"] = {"hf_token": "hf_OfSomeoneElse"}
    stored["oauth-a.b-ü"] = {"hf_token": TOKEN, "refresh_token": "x%=y", "expires_at": "4102444800"}
    with (tmp_path / "stored_tokens").open("w", encoding="utf-8") as file:
        stored.write(file)
    (tmp_path / "token").write_text("hf_OfTheFile")
    others = {"HF_TOKEN": "hf_OfTheVariable", "HF_TOKEN_PATH": tmp_path / "token"}

    def sent(**variables):
        report = site.run(*fetch(CONFIG), env=others | variables)
        return site.hub.requests[0].headers.get("authorization"), "".join(report.warnings)

    assert sent(HF_PROFILE="a.b-ü") == (f"Bearer {TOKEN}", "")
    assert sent(HF_PROFILE="") == ("Bearer hf_OfTheVariable", "")
    assert sent(HF_PROFILE="a.b-ü", HF_HUB_DISABLE_IMPLICIT_TOKEN="1") == (None, "")
    token, warning = sent(HF_PROFILE="nobody")
    assert token is None and "nobody" in warning
    (tmp_path / "stored_tokens").write_text(f"[oauth-other\n{TOKEN}")
    token, warning = sent(HF_PROFILE="other")
    assert token is None and "line 1" in warning
