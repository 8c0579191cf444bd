"""Stand-ins for the weights, whose values say which element they are."""

from collections.abc import Iterator

import numpy as np

from steadygraph._arrays import is_float
from steadygraph._errors import ExportError
from steadygraph._exporter.comparison import Array
from steadygraph._exporter.foreign.trees import Arrays

MAX_ELEMENTS = 1 << 29
"""There are only so many floats from `LARGE` up."""
LARGE, SMALL = np.float32(2.0**20), np.float32(2.0**-20)
MANTISSA_BITS = 23
SCRAMBLER = 0x9E3779B1
"""Multiplying by an odd number loses nothing, and keeps neighbouring elements' values apart."""


class Probes:
    """Numbers the elements of all float weights in a row, and gives each a value of its own."""

    def __init__(self, weights: Arrays) -> None:
        self._weights = weights
        floats = {key: value for key, value in weights.items() if is_float(value.dtype.name)}
        self.all_keys, self.keys = list(weights), list(floats)
        self.starts = np.cumsum([0, *(value.size for value in floats.values())])
        self.count = int(self.starts[-1])
        if self.count > MAX_ELEMENTS:
            raise ExportError(
                f"the weights have {self.count:,} elements, and the limit is {MAX_ELEMENTS:,}"
            )
        self._modulus = 1 << max(MANTISSA_BITS, (self.count - 1).bit_length())

    def numbered(self) -> Array:
        """The row of values that `positions` reads."""
        codes = np.arange(self.count, dtype=np.uint32) * np.uint32(SCRAMBLER) % self._modulus
        return (codes + LARGE.view(np.uint32)).view(np.float32)

    def positions(self, constant: Array) -> Array:
        """For each element of a constant, its place in the row, or -1 if it is no probe."""
        codes = constant.astype(np.float32).ravel().view(np.uint32) - LARGE.view(np.uint32)
        places = codes * np.uint32(pow(SCRAMBLER, -1, self._modulus)) % self._modulus
        is_probe = (codes < self._modulus) & (places < self.count)
        return np.where(is_probe, places.astype(np.int64), -1)

    def other_rows(self) -> Iterator[Array]:
        """Values that expose arithmetic which leaves large, positive ones as they are.

        An exporter may have folded `abs(w)`, `clip(w, -5, None)` or `w + 1e-5` into a constant.
        """
        random = np.random.default_rng(0)
        for scale in (-LARGE, SMALL):
            yield scale * (1 + random.random(self.count, np.float32))

    def weights(self, row: Array, *, other_integers: bool) -> Arrays:
        """Cuts a row into weights. Integers cannot be numbered, so they can only be changed."""
        parts = dict(zip(self.keys, np.split(row, self.starts[1:]), strict=False))

        def probe(key: str, value: Array) -> Array:
            if key in parts:
                return parts[key].reshape(value.shape).copy()
            return np.asarray(value ^ np.ones_like(value)) if other_integers else value

        return {key: probe(key, value) for key, value in self._weights.items()}

    def owners(self, positions: Array) -> list[int]:
        """The indices in `keys` of the weights that have elements at these positions."""
        owners = np.searchsorted(self.starts, positions[positions >= 0], side="right") - 1
        return np.flatnonzero(np.bincount(owners)).tolist()
