"""Runs the program for the long jobs. In a process of its own, a job can be stopped at any moment,
leaves nothing half written, and gives all its memory back.
"""

import json
import logging
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, Any

from shardfit._errors import InputError, IoError
from shardfit._options import Name, Scratch, words_of
from shardfit._rows import Row, check_rows, row_lines
from shardfit._status import error_of

PROGRAM = Path(__file__).with_name("shardfit")
_log = logging.getLogger("shardfit")


_inputs: set[IO[bytes]] = set()


def _drop_inputs() -> None:
    """A forked worker of a data loader would keep the program waiting for more rows."""
    for pipe in _inputs:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), pipe.fileno())


os.register_at_fork(after_in_child=_drop_inputs)


def _close(pipe: IO[bytes]) -> None:
    _inputs.discard(pipe)
    with suppress(BrokenPipeError):
        pipe.close()


def _read_messages(pipe: IO[bytes]) -> tuple[list[str], str]:
    warned: list[str] = []
    error = ""
    for line in (raw.decode(errors="replace") for raw in pipe):
        if error or line.startswith("error: "):
            error += line
        elif line.startswith("warning: "):
            warned.append(line.removeprefix("warning: ").rstrip())
        else:
            _log.info("%s", line.rstrip())
    return warned, error.removeprefix("error: ").rstrip()


def _communicate(words: list[bytes], lines: Iterable[bytes], take: Callable[[Any], None]) -> Any:
    if any(b"\0" in word for word in words):
        raise InputError("an option holds a NUL character")
    env = {**os.environ, "SHARDFIT_END_WITH_PARENT": "1"}
    process = Popen([os.fsencode(PROGRAM), *words], stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env)
    assert process.stdin and process.stdout and process.stderr
    _inputs.add(process.stdin)
    result = None
    with ThreadPoolExecutor(1) as reader, process.stdout, process.stderr:
        messages = reader.submit(_read_messages, process.stderr)
        try:
            with suppress(BrokenPipeError):  # The program reads only as far as it needs.
                process.stdin.writelines(lines)
            _close(process.stdin)
            for line in process.stdout:
                result = json.loads(line)
                take(result)
            process.wait()
        finally:
            # Before its input is closed, or it would take the rows so far for all.
            process.terminate()
            process.wait()
            _close(process.stdin)
            warned, error = messages.result()
    for message in warned:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    if process.returncode < 0:
        raise IoError(f"the job was ended by {signal.Signals(-process.returncode).name}")
    if process.returncode > 0:
        raise error_of(
            process.returncode,
            re.sub(r"\S*/shardfit-\w+/rows.jsonl", "the data set", error),
            result,
        )
    return result


def run(
    command: str,
    model: Name,
    dataset: Name | Iterable[Row] | None,
    options: Mapping[str, object],
    take: Callable[[Any], None] = lambda result: None,
) -> Any:
    """`take` gets each object that `--json` prints. The last is returned."""
    with Scratch() as scratch:
        lines: Iterable[bytes] = []
        if dataset is not None and not isinstance(dataset, str | os.PathLike):
            check_rows(dataset)
            lines, dataset = row_lines(dataset), scratch.folder / "rows.jsonl"
            if options.get("recipe"):  # Each stage reads the rows again.
                with dataset.open("wb") as file:
                    file.writelines(lines)
            else:
                dataset.symlink_to("/dev/stdin")  # The name tells the format.
        words = words_of(command, model, {**options, "dataset": dataset}, scratch)
        return _communicate(words, lines, take)
