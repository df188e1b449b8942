"""The exceptions, one for each exit status of the program."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardfit._plan import Plan


class Error(Exception):
    """The base of all that shardfit raises."""


class InputError(Error, ValueError):
    """A bad option, row or file."""


class IoError(Error, OSError):
    """The disk, the network or the system's memory has let us down."""


class DoesNotFitError(Error):
    plan: "Plan"
    """The placement that comes nearest, with `shortfall_bytes` and `suggestions`."""


class CheckError(Error):
    """A failed check, such as logits that are not finite."""


class FaultError(CheckError):
    """A device fault without a recovery."""

    faults: list[dict[str, str]]
