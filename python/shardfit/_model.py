"""Planning, and a model in this process."""

import json
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal, Self, Unpack

from shardfit import _core
from shardfit._errors import InputError
from shardfit._options import (
    GenerationOptions,
    Name,
    PlacementOptions,
    Scratch,
    check_keywords,
    words_of,
)
from shardfit._plan import Plan
from shardfit._rows import Row, check_rows, row_json
from shardfit._worker import Worker

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    recoveries: list[dict[str, str]]
    speculation: dict[str, str | int] | None = None


def plan(model: Name, **options: Unpack[PlacementOptions]) -> Plan:
    """Says where a model would go, from its headers alone."""
    check_keywords(options, PlacementOptions)
    with Scratch() as scratch, Worker() as worker:
        command = _core.Command(words_of("plan", model, options, scratch))
        return Plan(worker.run(lambda call: _core.plan(call, command)))


def load(model: Name, **options: Unpack[PlacementOptions]) -> "Model":
    """Plans and loads a folder or a hub id."""
    return Model(model, **options)


def _prompt_json(prompt: Row, raw: bool, system: str | None) -> str:
    if (raw or system is not None) and not isinstance(prompt, str):
        raise InputError("`raw` and `system` are for a prompt that is a string")
    if system is not None:
        if raw:
            raise InputError("`system` needs the chat template, so it cannot go with `raw`")
        turns = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        return row_json({"messages": turns}, "prompt")
    return row_json(prompt, "text" if raw else "prompt")


class Model:
    """A model in memory. Calls from several threads take turns.

    A prompt is a string, which goes through the chat template unless `raw` is set; a list of
    messages; a list of token ids; or a row.
    """

    def __init__(self, model: Name, **options: Unpack[PlacementOptions]) -> None:
        check_keywords(options, PlacementOptions)
        self._name = model
        self._worker = Worker()
        with Scratch() as scratch:
            command = _core.Command(words_of("generate", model, options, scratch))
            loaded = self._worker.run(lambda call: _core.Model(call, command))
        self._loaded: _core.Model | None = loaded
        self.plan = Plan(loaded.plan())

    def generate(
        self,
        prompt: Row,
        *,
        raw: bool = False,
        system: str | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        return self.generate_batch([prompt], raw=raw, system=system, **options)[0]

    def generate_batch(
        self,
        prompts: Iterable[Row],
        *,
        raw: bool = False,
        system: str | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Generation]:
        """Runs up to `plan.batch` at once. The results are in the order of the prompts."""
        check_rows(prompts)
        rows = [_prompt_json(prompt, raw, system) for prompt in prompts]
        results = self._worker.run(self._generating(rows, options, None))
        return [Generation(**fields) for fields in json.loads(results)]

    def stream(
        self,
        prompt: Row,
        *,
        raw: bool = False,
        system: str | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generator[str, None, None]:
        """The answer's text as it comes. Closing or dropping the iterator ends the work."""
        pieces: SimpleQueue[str | None] = SimpleQueue()
        work = self._generating([_prompt_json(prompt, raw, system)], options, pieces.put)

        def draw() -> Generator[str, None, None]:
            self._open()
            with self._worker.running(work) as future:
                future.add_done_callback(lambda _: pieces.put(None))
                yield from filter(None, iter(pieces.get, None))
                future.result()

        return draw()

    def logits(self, tokens: Row) -> "NDArray[np.float32]":
        """[tokens, vocabulary], for token ids or a row. A string gets no chat template."""
        loaded, row = self._open(), row_json(tokens, "text")
        return self._worker.run(lambda call: loaded.logits(call, row))

    def encode(self, prompt: Row, *, raw: bool = False) -> list[int]:
        """The ids that `generate` would feed."""
        loaded, row = self._open(), _prompt_json(prompt, raw, None)
        return self._worker.run(lambda call: loaded.encode(call, row))

    def decode(self, token_ids: Iterable[int]) -> str:
        """With special tokens."""
        loaded, row = self._open(), row_json({"input_ids": list(token_ids)}, "text")
        return self._worker.run(lambda call: loaded.decode(call, row))

    def close(self) -> None:
        """Ends all calls, and frees the memory."""
        loaded, self._loaded = self._loaded, None
        if loaded is not None and self._worker.is_here():
            self._worker.cancel_all()
            self._worker.submit(loaded.unload)
            self._worker.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> _core.Model:
        if self._loaded is None:
            raise InputError("the model is closed")
        return self._loaded

    def _generating(
        self, rows: list[str], options: GenerationOptions, on_text: Callable[[str], None] | None
    ) -> Callable[[_core.Call], str]:
        check_keywords(options, GenerationOptions)
        loaded = self._open()
        with Scratch() as scratch:
            command = _core.Command(words_of("generate", self._name, options, scratch))
        return lambda call: loaded.generate(call, rows, command, on_text)
