"""Values of any space as flat dicts of arrays, so that one code path serves them all."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Parts: TypeAlias = dict[str, Array]

WHOLE = ""
"""The key of a value that is neither a dict nor a tuple."""


def split(value: object, name: str = WHOLE) -> Parts:
    """Names the arrays in nested dicts and tuples by their paths, such as `arm.0`."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {name: np.asarray(value)}
    stem = f"{name}." if name else ""
    return {
        path: array
        for key, inner in value.items()
        for path, array in split(inner, f"{stem}{key}").items()
    }


def joined(parts: Parts) -> Array | Parts:
    return parts.get(WHOLE, parts)


def copied(parts: Parts) -> Parts:
    return {key: array.copy() for key, array in parts.items()}


class Tape:
    """Stacks a known number of steps. It copies, since environments reuse their arrays."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.parts: Parts = {}

    def write(self, step: int, parts: Mapping[str, Array]) -> None:
        for key, array in parts.items():
            if step == 0:
                self.parts[key] = np.empty((self.steps, *array.shape), array.dtype)
            self.parts[key][step] = array
