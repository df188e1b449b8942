"""Runs `serve`, and talks to it."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile

from openai import OpenAI
from program import command
from prometheus_client.parser import text_string_to_metric_families

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


class Served:
    def __init__(self, process, log):
        self.process, self.log = process, log
        line = process.stdout.readline()
        assert line, self.stderr()
        self.plan = json.loads(line)
        self.url = self.plan["url"]
        self.address = ("127.0.0.1", int(self.url.rpartition(":")[2]))

    def stderr(self):
        return os.pread(self.log.fileno(), 1 << 20, 0).decode()

    def client(self, key="none"):
        return OpenAI(base_url=self.url + "/v1", api_key=key, max_retries=0)

    def send(self, path, body=None, headers=None):
        """A connection whose response has not been read."""
        connection = HTTPConnection(*self.address, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, status=200, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == status, text
        return json.loads(text) if "json" in response.headers["Content-Type"] else text

    def refusal(self, path, body, status=400):
        error = self.ask(path, body, status)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error["message"]

    def tokens(self, prompt, count, **more):
        body = {"prompt": prompt, "max_tokens": count, "return_token_ids": True, **more}
        return self.ask(COMPLETIONS, body)["choices"][0]["token_ids"]

    def connect(self):
        return socket.create_connection(self.address, timeout=120)

    def exchange(self, sent):
        """All that comes back for some bytes, until the server closes."""
        with self.connect() as raw:
            raw.sendall(sent)
            return raw.makefile("rb").read()

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics"))
        return sum(s.value for f in families for s in f.samples if s.name == f"shardfit_{name}")

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while (found := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} is {found}"
            time.sleep(0.01)

    def wait_for_message(self, text):
        deadline = time.monotonic() + 60
        while text not in self.stderr():
            assert time.monotonic() < deadline, self.stderr()
            time.sleep(0.01)

    def status_bytes(self, name):
        """A size that Linux gives for the process, such as VmRSS."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{name}:\s*(\d+) kB", status)[1]) << 10

    def ranks(self):
        """The process ids of the program, which are a launcher's children if there is one."""
        pid = self.process.pid
        return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())] or [pid]


@contextmanager
def serve(model, *flags, env=None, launcher=()):
    variables = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    words = [*launcher, *command("serve", model, "--port", 0, "--json", *flags)]
    with (
        TemporaryFile() as log,
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, env=variables) as process,
    ):
        try:
            yield Served(process, log)
        finally:
            process.send_signal(signal.SIGTERM)
