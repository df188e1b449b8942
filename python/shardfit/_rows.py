"""Python's values as the program's rows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from shardfit._errors import InputError

Row: TypeAlias = str | Mapping[str, Any] | Sequence[int] | Sequence[Mapping[str, Any]]

_CONTENT_KEYS = (
    "text",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "tools",
    "chat_template_kwargs",
    "input_ids",
    "attention_mask",
    "labels",
)


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def _dumps(value: object) -> str:
    return json.dumps(value, default=_plain, allow_nan=False)


def _column(key: str, value: Any) -> str:
    """Other columns may hold anything, such as dates or images. The program judges them by name."""
    try:
        return _dumps(value)
    except (TypeError, ValueError):
        if key.lower() in _CONTENT_KEYS:
            raise
        # pandas has NaN for an empty cell.
        return _dumps(None if isinstance(value, float) else f"<{type(value).__name__}>")


def row_json(row: Row, string_key: str, where: str = "the input") -> str:
    """A string goes under `string_key`, and a list holds messages or token ids."""
    try:
        if isinstance(row, str):
            row = {string_key: row}
        elif not isinstance(row, Mapping):
            items = _plain(row)
            is_chat = isinstance(items, list) and items and isinstance(items[0], Mapping)
            row = {"messages" if is_chat else "input_ids": items}
        members = (f"{_dumps(str(key))}: {_column(str(key), row[key])}" for key in row)
        return "{" + ", ".join(members) + "}"
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} is not a row: {error}") from None


def check_rows(rows: object) -> None:
    """These can be iterated too, but give letters or the names of their columns."""
    if isinstance(rows, str | Mapping) or hasattr(rows, "columns"):
        raise InputError(
            f"a {type(rows).__name__} is no sequence of rows; pass a list with an item for each"
        )


def row_lines(rows: Iterable[Row]) -> Iterable[bytes]:
    for number, row in enumerate(rows, 1):
        yield row_json(row, "text", f"row {number}").encode() + b"\n"
