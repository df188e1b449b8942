"""The program's exit statuses as exceptions."""

import json
from typing import Any

from shardfit._errors import CheckError, DoesNotFitError, Error, FaultError, InputError, IoError
from shardfit._plan import Plan


def error_of(status: int, message: str, result: Any) -> Error:
    """`result` is what `--json` prints with that status."""
    if status == 3:
        misfit = DoesNotFitError(message)
        misfit.plan = Plan(json.dumps(result))
        return misfit
    if status == 4 and result and result.get("faults"):
        faulty = FaultError(message)
        faulty.faults = result["faults"]
        return faulty
    return {2: InputError, 4: CheckError}.get(status, IoError)(message)
