"""The keywords of each function, and the flags that they stand for."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeAlias, TypedDict

from shardfit._errors import InputError
from shardfit._plan import Plan

Name: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str
SaveDtype: TypeAlias = Literal["auto", "float32", "bfloat16", "float16"]


class PlacementOptions(TypedDict, total=False):
    revision: str
    devices: Sequence[int | str]
    max_memory: Mapping[Any, Size] | str
    offload: bool
    device_map: Mapping[str, int | str] | Name
    hardware: Mapping[str, Any] | Name
    plan: Plan | Name
    context: int
    batch: int
    tp: int | Literal["auto"]
    tp_plan: Mapping[str, str] | Name
    pp: int
    quantize: str
    quantize_head: str
    group_size: int
    activations: Literal["auto", "float", "checkpoint"]
    kv_cache: Literal["f32", "16", "8", 16, 8]
    kv_tokens: int
    speculate: Literal["auto", "off", "ngram", "substitute", "mtp"]
    draft_model: Name
    draft_tokens: int
    adapter: Name
    threads: int
    strict: bool
    checks: bool


class GenerationOptions(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int
    stop: Sequence[str]
    ignore_eos: bool


class EvaluateOptions(PlacementOptions, total=False):
    max_seq_length: int
    max_samples: int
    baseline: Name


class OutputOptions(TypedDict, total=False):
    overwrite: bool
    resume: bool
    force: bool
    max_shard_size: Size


class FinetuneOptions(PlacementOptions, OutputOptions, total=False):
    max_seq_length: int
    shuffle: bool
    num_calibration_samples: int
    recipe: Name
    seed: int
    lora_rank: int
    lora_alpha: float
    lora_targets: Sequence[str]
    full: bool
    teacher: Name
    steps: int
    learning_rate: float
    lr_schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    grad_accum: int
    recompute: bool
    save_every: int
    save_dtype: SaveDtype


class CompressOptions(FinetuneOptions, total=False):
    """Those of training are for a recipe that trains."""

    scheme: str
    format: Literal["compressed-tensors", "fp8", "mxfp4"]
    ignore: Sequence[str]
    method: Literal["rtn", "gptq"]
    dampening: float
    smoothing: float
    sparsity: float | str
    prune_method: Literal["sparsegpt", "wanda"]
    fit: Size


class MergeOptions(OutputOptions, total=False):
    revision: str
    fill_zeros: bool
    save_dtype: SaveDtype
    scheme: str
    group_size: int
    threads: int


_KINDS = (
    CompressOptions.__annotations__
    | GenerationOptions.__annotations__
    | MergeOptions.__annotations__
)
_REPEATED = {"stop", "ignore"}
_ON_BY_DEFAULT = {"offload", "checks", "shuffle"}


def _size(size: object) -> object:
    return int(size) if isinstance(size, float) and isfinite(size) else size


def _flags(key: str, value: object, kind: object, scratch: "Scratch") -> list[str]:
    flag = key.replace("_", "-")
    if kind is bool and value in (True, False):
        return [f"--{flag}"] if value else [f"--no-{flag}"] * (key in _ON_BY_DEFAULT)
    if isinstance(value, Plan):
        value = scratch.write(key, value.to_json())
    elif isinstance(value, Mapping) and key == "max_memory":
        value = ",".join(f"{device}={_size(size)}" for device, size in value.items())
    elif isinstance(value, Mapping):
        value = scratch.write(key, json.dumps(dict(value), default=str))
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if key in _REPEATED and all(isinstance(item, str) for item in items):
        return [f"--{flag}={item}" for item in items]
    if key in _REPEATED or kind is bool or isinstance(value, bool):
        raise InputError(f"`{key}` cannot be {value!r}")
    return [f"--{flag}={','.join(str(_size(item) if kind == Size else item) for item in items)}"]


class Scratch(ExitStack):
    """A temporary folder that is made only if it is used."""

    @cached_property
    def folder(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(prefix="shardfit-")))

    def write(self, name: str, text: str) -> Path:
        path = self.folder / f"{name}.json"
        path.write_text(text, encoding="utf-8")
        return path


def check_keywords(options: Mapping[str, object], kind: type) -> None:
    for key in options:
        if key not in kind.__annotations__:
            known = ", ".join(kind.__annotations__)
            raise TypeError(f"unexpected keyword argument {key!r}; there are {known}")


def words_of(
    command: str, model: Name, options: Mapping[str, object], scratch: Scratch
) -> list[bytes]:
    """An option that is None is left out."""
    words = [command, "--json"]
    for key, value in options.items():
        words += [] if value is None else _flags(key, value, _KINDS.get(key), scratch)
    words += ["--", os.fspath(model)]
    try:
        return [os.fsencode(word) for word in words]
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!r} is not valid text") from None
