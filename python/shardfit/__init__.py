"""Makes a Hugging Face language model fit the devices at hand. Keywords are the program's flags."""

from importlib.metadata import version

from shardfit._errors import CheckError, DoesNotFitError, Error, FaultError, InputError, IoError
from shardfit._jobs import (
    CompressReport,
    Evaluation,
    FinetuneReport,
    TrainingStep,
    compress,
    evaluate,
    finetune,
    merge,
)
from shardfit._model import Generation, Model, load, plan
from shardfit._plan import Plan

__version__ = version("shardfit")
__all__ = [
    "CheckError",
    "CompressReport",
    "DoesNotFitError",
    "Error",
    "Evaluation",
    "FaultError",
    "FinetuneReport",
    "Generation",
    "InputError",
    "IoError",
    "Model",
    "Plan",
    "TrainingStep",
    "compress",
    "evaluate",
    "finetune",
    "load",
    "merge",
    "plan",
]
