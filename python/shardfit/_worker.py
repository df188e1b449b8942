"""Calls into the extension, on a thread of their own. The caller's stays free for Ctrl-C, and keeps
its CPU affinity and CUDA context.
"""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakSet

from shardfit import _core
from shardfit._errors import InputError
from shardfit._status import error_of

Result = TypeVar("Result")


_workers: "WeakSet[Worker]" = WeakSet()


def _cancel_at_exit() -> None:
    for worker in list(_workers):
        worker.cancel_all()


# Python waits for the workers before it runs what `atexit` has.
threading._register_atexit(_cancel_at_exit)  # type: ignore[attr-defined]


class Worker(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, "shardfit")
        self._calls: set[_core.Call] = set()
        self._process = os.getpid()
        _workers.add(self)

    def is_here(self) -> bool:
        """Threads do not outlast a fork."""
        return self._process == os.getpid()

    @contextmanager
    def running(self, work: Callable[[_core.Call], Result]) -> Iterator[Future[Result]]:
        """Leaving the block cancels the work, and waits for it to end."""
        if not self.is_here():
            raise InputError("the model is of the process that forked this one; load it again here")
        call = _core.Call()
        self._calls.add(call)
        future = self.submit(work, call)
        try:
            yield future
        except _core.Failure as failure:
            status, message, result = failure.args
            raise error_of(status, message.decode(errors="replace"), json.loads(result)) from None
        finally:
            call.cancel()
            if self.is_here() and not future.cancel():
                wait([future])
            self._calls.discard(call)
            for text in call.warnings:
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def run(self, work: Callable[[_core.Call], Result]) -> Result:
        with self.running(work) as future:
            return future.result()

    def cancel_all(self) -> None:
        for call in list(self._calls):
            call.cancel()
