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


def _read_events(pipe: IO[bytes]) -> dict[str, list[str]]:
    """Logs progress as it comes, and returns the warnings and the error."""
    messages: dict[str, list[str]] = {"warning": [], "error": []}
    for line in pipe:
        if not line.endswith(b"\n"):  # The program was killed while it wrote this line.
            break
        event = json.loads(line)
        if event["kind"] == "log":
            _log.info("%s", event["message"].rstrip())
        else:
            messages[event["kind"]].append(event["message"])
    return messages


def _communicate(words: list[bytes], lines: Iterable[bytes], take: Callable[[Any], None]) -> Any:
    if any(b"\0" in word for word in words):
        raise InputError("an option holds a NUL character")
    reading, writing = os.pipe()
    env = {**os.environ, "SHARDFIT_END_WITH_PARENT": "1", "SHARDFIT_EVENT_FD": str(writing)}
    result = None
    with open(reading, "rb") as events, ThreadPoolExecutor(1) as reader:
        with open(writing, "wb"):
            command = [os.fsencode(PROGRAM), *words]
            process = Popen(command, stdin=PIPE, stdout=PIPE, env=env, pass_fds=[writing])
        assert process.stdin and process.stdout
        _inputs.add(process.stdin)
        messages = reader.submit(_read_events, events)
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
            process.stdout.close()
    for message in messages.result()["warning"]:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    if process.returncode < 0:
        raise IoError(f"the job was ended by {signal.Signals(-process.returncode).name}")
    if process.returncode > 0:
        [error, *_] = messages.result()["error"] or [f"the job's status is {process.returncode}"]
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
