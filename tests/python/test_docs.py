"""The manual's commands run as typed, its links lead somewhere, and its flags are the program's.

docs/architecture.md, under "Tests", has the comments that change how a block runs.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import pytest
from program import BIN, ROOT, run

README = ROOT / "README.md"
CLI = ROOT / "docs/reference/cli.md"
BENCHMARKS = ROOT / "docs/benchmarks.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]

BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMENT = re.compile(r"not run: .+|status: \d|in the background")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
RUN = {"sh", "console", "python"}
SHOWN = {"cmake", "cpp", "json", "text", "yaml"}
# Of mpirun and bench/gpu.py.
OTHER_FLAGS = {"--allow-run-as-root", "--bind-to", "--map-by", "--oversubscribe", "--shape"}
# What a bare `mpirun` needs as root, on few cores and without a network.
MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


class Block(NamedTuple):
    comment: str
    language: str
    code: str


def name_of(page):
    return str(page.relative_to(ROOT))


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return BLOCK.sub("", text_of(page))


def blocks_of(page):
    return [Block(*found) for found in BLOCK.findall(text_of(page))]


def blocks_to_run(page):
    blocks = [] if page == BENCHMARKS else blocks_of(page)
    return [b for b in blocks if b.language in RUN and not b.comment.startswith("not run")]


def shape_of(output):
    """Its lines, without what depends on the machine or on the model's revision."""
    output = re.sub(r" at [0-9a-f]{7}:", " at COMMIT:", output)
    output = re.sub(r"\d+(?:[.-]\d+)?(?: [KMG]iB)?", "N", output)
    output = re.sub(r"[█▓▒░·]{2,}", "BAR", output)
    return [line.split() for line in output.strip().splitlines()]


class Reader:
    """Follows one page, in a folder that looks like a checkout after its build."""

    def __init__(self, folder, request):
        self.folder, self.request = folder, request
        shutil.copy(ROOT / "LICENSE", folder)
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / "scripts").mkdir()
        # The real scripts would build the program, and run these tests again.
        for script, body in [("run", 'exec shardfit "$@"'), ("test", "")]:
            (folder / "scripts" / script).write_text(f"#!/bin/sh\n{body}\n")
            (folder / "scripts" / script).chmod(0o755)
        path = f"{BIN}:{os.environ['PATH']}"
        self.variables = os.environ | MPI | {"PATH": path, "no_proxy": "127.0.0.1"}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    @contextmanager
    def start(self, block):
        code = re.sub(r"(--port |127\.0\.0\.1:)8000\b", rf"\g<1>{self.port}", block.code)
        if block.language == "python":
            if "import shardfit" in code:
                (site,) = self.request.getfixturevalue("wheel_venv").glob("lib/*/site-packages")
                code = f"import sys; sys.path.append({str(site)!r})\n{code}"
            words = [sys.executable, "-c", code]
        else:
            # As in one terminal, a variable lasts until the page ends.
            self.variables |= dict(re.findall(r"^(\w+)=(\S+)$", code, re.MULTILINE))
            words = ["bash", "-euxo", "pipefail", "-c", code]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        with subprocess.Popen(
            ["taskset", "--cpu-list", cores, *words],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            process_group=0,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)

    def wait_for_port(self, server):
        deadline = time.monotonic() + 60
        while True:
            with suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self.port)).close()
            assert server.poll() is None and time.monotonic() < deadline, "no server came up"
            time.sleep(0.05)

    def finish(self, block):
        shown = None
        if block.language == "console":
            command, shown = re.fullmatch(r"\$ (.*?[^\\])\n(.*)", block.code, re.DOTALL).groups()
            block = block._replace(code=command)
        with self.start(block) as process:
            output = process.communicate(timeout=600)[0]
        assert process.returncode == int(block.comment.removeprefix("status: ") or 0), block.code
        assert shown is None or shape_of(output) == shape_of(shown), output


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_to_run(page)], ids=name_of)
def test_the_commands_run(page, smollm2, tmp_path, request):
    reader = Reader(tmp_path, request)
    with ExitStack() as servers:
        for block in blocks_to_run(page):
            if block.comment == "in the background":
                reader.wait_for_port(servers.enter_context(reader.start(block)))
            else:
                reader.finish(block)
    shutil.rmtree(tmp_path)  # A page leaves up to a gigabyte of models.


def test_the_readme_shows_a_plan():
    (shown,) = [block.code for block in blocks_to_run(README) if block.language == "console"]
    assert shown.startswith("$ scripts/run plan ")


@pytest.mark.parametrize("page", [page for page in PAGES if page != BENCHMARKS], ids=name_of)
def test_no_command_is_passed_over_by_accident(page):
    for block in blocks_of(page):
        assert block.language in RUN | SHOWN, block.code
        assert not block.comment or COMMENT.fullmatch(block.comment)
    assert not re.findall(r"\n\n {4}\S.*|.*```.*", prose_of(page)), "use a fenced block"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {path for path, _ in links_of(README)} == {README}


@pytest.fixture(scope="module")
def offered():
    """Each command's flags, by its `--help`."""
    commands = re.findall(r"^  (\w+) ", run("--help").stdout, re.MULTILINE)
    names = re.compile(r"^  (-\S+)", re.MULTILINE)
    return {
        command: set(FLAG.findall(" ".join(names.findall(run(command, "--help").stdout))))
        for command in commands
    }


def rows_under(anchor):
    """The cells of the table under one heading of the command line's page."""
    section = re.search(rf"^#+ {anchor}\n(.*?)^#", text_of(CLI), re.I | re.M | re.S)[1]
    return [re.split(r"(?<!\\)\|", row)[1:-1] for row in re.findall(r"^\| `.*", section, re.M)]


def test_the_reference_gives_each_command_its_flags(offered):
    listed = {}
    for usage, _, own in rows_under("commands"):
        groups = ["common", *re.findall(r"\]\(#([a-z]+)\)", own)]
        cells = [row[0] for group in groups for row in rows_under(group)]
        flags = {"--help", *FLAG.findall(" ".join([own, *cells]))}
        listed[re.search(r"\w+", usage)[0]] = flags if "MODEL" in usage else flags - {"--revision"}
    assert listed == offered


@pytest.mark.parametrize("page", [page for page in PAGES if page != BENCHMARKS], ids=name_of)
def test_the_prose_names_only_flags_that_exist(page, offered):
    spans = re.findall(r"`([^`]+)`", prose_of(page))
    ours = [span for span in spans if span.startswith("--") or span.split()[0] in offered]
    known = set().union(*offered.values(), OTHER_FLAGS)
    assert not set(FLAG.findall(" ".join(ours))) - known
