"""Compressing, training, merging and measuring. A data set is a file, or any iterable of rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, Unpack

from shardfit._options import (
    CompressOptions,
    EvaluateOptions,
    FinetuneOptions,
    MergeOptions,
    Name,
    check_keywords,
)
from shardfit._program import run
from shardfit._rows import Row

Record = TypeVar("Record", "CompressReport", "TrainingStep", "Evaluation")


@dataclass(frozen=True)
class CompressReport:
    """A recipe that trains gives only the path."""

    path: Path
    bytes: int = 0
    source_bytes: int = 0
    modules: list[dict[str, Any]] = field(default_factory=list, repr=False)
    kept: list[dict[str, str]] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    kl_divergence: float | None = None
    """From the original, on held-out samples, if there was a data set."""


@dataclass(frozen=True)
class TrainingStep:
    step: int
    loss: float
    grad_norm: float
    tokens: int
    learning_rate: float
    seconds: float


@dataclass(frozen=True)
class FinetuneReport:
    path: Path
    steps: list[TrainingStep] = field(repr=False)


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    tokens: int
    samples: int
    recoveries: list[dict[str, str]]
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None


def _record(kind: type[Record], result: dict[str, Any]) -> Record:
    return kind(**{some.name: result[some.name] for some in fields(kind) if some.name in result})


def compress(
    model: Name,
    output: Name,
    dataset: Name | Iterable[Row] | None = None,
    **options: Unpack[CompressOptions],
) -> CompressReport:
    """Writes a quantized or pruned copy."""
    check_keywords(options, CompressOptions)
    result = run("compress", model, dataset, {**options, "output": output})
    return _record(CompressReport, {**(result or {}), "path": Path(output)})


def finetune(
    model: Name,
    dataset: Name | Iterable[Row],
    output: Name,
    *,
    on_step: Callable[[TrainingStep], None] = lambda step: None,
    **options: Unpack[FinetuneOptions],
) -> FinetuneReport:
    """Trains a LoRA adapter, or with `full` every weight. An error in `on_step` stops the run."""
    check_keywords(options, FinetuneOptions)
    steps = []

    def take(result: dict[str, Any]) -> None:
        if "step" in result:
            steps.append(_record(TrainingStep, result))
            on_step(steps[-1])

    run("finetune", model, dataset, {**options, "output": output}, take)
    return FinetuneReport(Path(output), steps)


def merge(model: Name, adapter: Name, output: Name, **options: Unpack[MergeOptions]) -> Path:
    """Writes a copy with an adapter added to its weights."""
    check_keywords(options, MergeOptions)
    run("merge", model, None, {**options, "adapter": adapter, "output": output})
    return Path(output)


def evaluate(
    model: Name, dataset: Name | Iterable[Row], **options: Unpack[EvaluateOptions]
) -> Evaluation:
    """Measures perplexity, and with a `baseline` the divergence from it."""
    check_keywords(options, EvaluateOptions)
    return _record(Evaluation, run("eval", model, dataset, options))
