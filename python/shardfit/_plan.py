"""A plan, as `shardfit plan --json` prints it."""

import json
from collections.abc import Callable
from typing import Any

from shardfit import _core
from shardfit._errors import InputError


class Plan:
    """Where everything goes and what it takes. Each field of the JSON is an attribute."""

    fits: bool
    context: int
    batch: int
    kv_tokens: int
    speculation: dict[str, Any] | None
    devices: list[dict[str, Any]]
    placements: list[dict[str, str]]
    offloaded_bytes: int
    predicted_peak_rss_bytes: int
    predicted_tokens_per_second: float
    tensor_parallel: dict[str, Any] | None
    shortfall_bytes: int
    suggestions: list[dict[str, Any]]
    notes: list[str]

    def __init__(self, text: str) -> None:
        self._text = text
        vars(self).update(json.loads(text))

    @property
    def device_map(self) -> dict[str, int | str]:
        """For transformers' `from_pretrained`."""
        return dict(json.loads(self._as(_core.exported_device_map)))

    def to_json(self) -> str:
        return self._text

    def to_html(self) -> str:
        return self._as(_core.plan_page)

    def __repr__(self) -> str:
        return self._as(_core.plan_text)

    def _as(self, render: Callable[[str], str]) -> str:
        try:
            return render(self._text)
        except _core.Failure as failure:
            raise InputError(failure.args[1].decode()) from None
