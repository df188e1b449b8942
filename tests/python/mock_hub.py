"""A hub on the loopback interface, which logs what it serves and misbehaves on request.

with MockHub() as hub:
    hub.add("org/model", folder)
    run("download", "org/model", env=hub.env(tmp_path / "cache"))
    assert hub.downloaded() == {"config.json", "model.safetensors"}
"""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

UNSET = [
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    *("HF_PROFILE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HUGGINGFACE_HUB_CACHE"),
    *("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
]


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # By lower-case name.
    at_store: bool  # Sent to the second server, which holds the large files.
    connection: int
    file: str = ""
    bytes_sent: int = 0


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    stop_after: int | None = None  # Drops the connection after this much of the body...
    stall: bool = False  # ...or first waits there for `MockHub.release`, and then goes on.
    silent: bool = False  # Sends not even a status line until then.
    sized: bool = True  # Sends Content-Length.


def is_large(file):
    return file.endswith(".safetensors")


def git_sha1(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag_of(file, data):
    return hashlib.sha256(data).hexdigest() if is_large(file) else git_sha1(data)


def error(status, code=None, message=None):
    headers = {"X-Error-Code": code, "X-Error-Message": message}
    return Reply(status, {k: v for k, v in headers.items() if v}, b"an error page")


class MockHub:
    """Answers as the hub does, or with `mirror` as a bare mirror. `tls` is a server SSLContext."""

    def __init__(self, mirror=False, tls=None):
        self.mirror = mirror
        self.ignores_range = False
        self.token = None  # The only valid one.
        self.gated = set()  # Repositories that need it.
        self.tamper = None  # tamper(request, reply) changes the reply, or returns another.
        self.requests = []
        self.stalled = threading.Event()
        self.release = threading.Event()
        self._commits = {}
        self._refs = {}
        self._servers = [_Server(self, at_store, tls) for at_store in (False, True)]
        self.url, self.store_url = (server.url for server in self._servers)

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def add(self, repo, files, revision="main"):
        """Commits a folder, or a dict of bytes by name, and returns the commit."""
        if not isinstance(files, dict):
            paths = [path for path in Path(files).rglob("*") if path.is_file()]
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        entries = {file: (data, etag_of(file, data)) for file, data in files.items()}
        commit = git_sha1(repr(sorted((f, etag) for f, (_, etag) in entries.items())).encode())
        self._commits[commit] = entries
        self._refs.setdefault(repo, {}).update({revision: commit, commit: commit})
        return commit

    def env(self, cache, **more):
        """Variables for `program.run` that lead here, and away from the user's own settings."""
        ours = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": cache, "HF_HOME": f"{cache}-home"}
        return {**dict.fromkeys(UNSET), **ours, **more}

    def bytes_sent(self, file=None):
        return sum(r.bytes_sent for r in self.requests if file in (None, r.file))

    def downloaded(self):
        """The files of which any part was sent."""
        return {r.file for r in self.requests if r.bytes_sent}

    def answer(self, request):
        self.requests.append(request)
        reply = self._route(request)
        return (self.tamper and self.tamper(request, reply)) or reply

    def _route(self, request):
        path = urlsplit(request.path).path
        if match := re.fullmatch(r"/stored/(\w+)/(.+)", path):
            request.file = unquote(match[2])
            return self._contents(request, self._commits[match[1]][request.file][0])
        if match := re.fullmatch(r"/api/models/(.+?)(?:/(revision|tree)/([^/]+))?", path):
            repo, revision = match[1], unquote(match[3] or "main")
            return self._refusal(request, repo, revision) or self._api(repo, revision, match[2])
        if match := re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path):
            repo, revision, request.file = map(unquote, match.groups())
            refusal = self._refusal(request, repo, revision)
            return refusal or self._resolve(request, self._refs[repo][revision])
        return error(404)

    def _refusal(self, request, repo, revision):
        if self.mirror:
            return None if revision in self._refs.get(repo, {}) else error(404)
        given = request.headers.get("authorization")
        if given and self.token and given != f"Bearer {self.token}":
            return error(401, message="Invalid credentials in Authorization header")
        if repo not in self._refs:
            return error(404, "RepoNotFound") if given else error(401)
        if repo in self.gated and not given:
            return error(401, "GatedRepo")
        return None if revision in self._refs[repo] else error(404, "RevisionNotFound")

    def _api(self, repo, revision, kind):
        commit = self._refs[repo][revision]
        tree = [
            {"type": "file", "path": file, "size": len(data), "oid": git_sha1(data)}
            for file, (data, _) in self._commits[commit].items()
        ]
        answer = tree if kind == "tree" else {"id": repo, "sha": commit}
        return Reply(200, body=json.dumps(answer).encode())

    def _resolve(self, request, commit):
        named = {"X-Repo-Commit": commit}
        if request.file not in self._commits[commit]:
            return Reply(404, {} if self.mirror else {**named, "X-Error-Code": "EntryNotFound"})
        data, etag = self._commits[commit][request.file]
        if self.mirror:
            reply = self._contents(request, data)
            reply.headers.update(named, ETag=f'"{etag}"')
            return reply
        location = f"/stored/{commit}/{quote(request.file)}"
        headers = {**named, "X-Linked-Etag": f'"{etag}"', "Location": location}
        if not is_large(request.file):
            return Reply(307, headers, b"a redirect")
        headers.update({"X-Linked-Size": len(data), "Location": self.store_url + location})
        return Reply(302, headers, b"a redirect")

    def _contents(self, request, data):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
        if not asked or self.ignores_range:
            return Reply(200, body=data)
        begin, end = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if begin >= len(data):
            return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
        headers = {"Content-Range": f"bytes {begin}-{end - 1}/{len(data)}"}
        return Reply(206, headers, data[begin:end])


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # Headers are asked for on many connections at once.

    def __init__(self, hub, at_store, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.at_store = hub, at_store
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):  # Clients hang up on purpose.
            super().handle()

    def wait(self):
        self.server.hub.stalled.set()
        self.server.hub.release.wait()

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        port = self.client_address[1]
        request = Request(self.command, self.path, headers, self.server.at_store, port)
        reply = self.server.hub.answer(request)
        if reply.silent:
            self.wait()
        self.send_response(reply.status)
        length = {"Content-Length": len(reply.body)} if reply.sized else {"Connection": "close"}
        for name, value in {**length, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.send_body(request, reply, reply.body[: reply.stop_after])
        if reply.stall:
            self.wait()
            self.send_body(request, reply, reply.body[reply.stop_after :])
        elif reply.stop_after is not None:
            self.close_connection = True

    do_HEAD = do_GET

    def send_body(self, request, reply, body):
        for begin in range(0, len(body), 1 << 16):
            piece = body[begin : begin + (1 << 16)]
            if reply.status < 300 and request.file:
                request.bytes_sent += len(piece)
            self.wfile.write(piece)
