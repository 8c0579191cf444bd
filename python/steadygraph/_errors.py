"""The package's exceptions, and the wording that their messages share."""

from collections.abc import Iterable

SHOWN = 6


class Error(Exception):
    """A refusal or failure. The message names what is at fault and, where there is one, the cure.

    Messages may change, and `kind` does not. It is one of `InvalidArgument`, `InvalidGraph`,
    `InvalidInput`, `Unsupported`, `Incomplete`, `Corrupt`, `Mismatch`, `NonFinite`,
    `NotRestorable`, `Busy`, `OutOfMemory`, `Device`, `NotFound` and `Io`.
    """

    kind: str = "Unsupported"


class ArgumentError(Error, ValueError):
    """An argument or option makes no sense."""

    kind = "InvalidArgument"


class InputError(Error, ValueError):
    """An array has the wrong name, type or shape, or holds an index that is out of range."""

    kind = "InvalidInput"


class ModelError(Error):
    """A model's file is malformed, or needs something that this release does not do."""


class RestoreError(Error):
    """A checkpoint was refused, for the reason in `kind`. The old weights serve on."""


class NonFiniteError(Error, FloatingPointError):
    """A training step or a publication would have spread a NaN or an infinity. Nothing changed."""


class OutOfMemoryError(Error, MemoryError):
    """The memory cannot be had. Nothing was taken, and the next call that fits works."""


class DeviceError(Error):
    """A GPU or its driver is missing, or has failed."""


class NotFoundError(Error, FileNotFoundError):
    """A file or folder does not exist."""


class ExportError(Error):
    """The module cannot be written as a file that restores correctly. Nothing was written."""


class CheckpointNotFoundError(RestoreError, NotFoundError):
    """There is no checkpoint to restore."""


class SystemFailureError(Error, OSError):
    """Any other failure of the operating system."""


CLASSES: dict[str, type[Error]] = {
    "InvalidArgument": ArgumentError,
    "InvalidInput": InputError,
    "InvalidGraph": ModelError,
    "Unsupported": ModelError,
    "NotRestorable": ModelError,
    "NonFinite": NonFiniteError,
    "OutOfMemory": OutOfMemoryError,
    "Device": DeviceError,
    "NotFound": NotFoundError,
    "Io": SystemFailureError,
}


def of_kind(kind: str, message: str) -> Error:
    """The exception for an error of the runtime."""
    error = CLASSES.get(kind, Error)(message)
    error.kind = kind
    return error


def of_restore(cause: Error) -> RestoreError:
    """One `except` must catch all that can go wrong with a checkpoint."""
    error = (CheckpointNotFoundError if cause.kind == "NotFound" else RestoreError)(str(cause))
    error.kind = cause.kind
    return error


def quoted(names: Iterable[str]) -> str:
    """Lists the first few names."""
    listed = [f"`{name}`" for name in names]
    more = f" and {len(listed) - SHOWN} more" if len(listed) > SHOWN else ""
    return (", ".join(listed[:SHOWN]) or "none") + more


def summary(error: BaseException) -> str:
    """The first lines of an error whose message may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:500]}"
