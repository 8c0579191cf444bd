"""Where the memory is, and how much there may be.

A size is a number of bytes, or text as the command line takes it, such as "2g" or "512 MB".
"""

from __future__ import annotations

from dataclasses import dataclass, field

from steadygraph import _native
from steadygraph._devices import DeviceInfo
from steadygraph._records import Block, Difference, GpuUsage, Usage
from steadygraph._rules import whole_number

__all__ = [
    "Block",
    "Difference",
    "GpuUsage",
    "Snapshot",
    "Usage",
    "available",
    "set_limit",
]


def _bytes(size: int | str) -> int:
    return _native.parse_size(size) if isinstance(size, str) else whole_number("limit", size)


def set_limit(limit: int | str | None, device: str | DeviceInfo = "cpu") -> None:
    """Bounds the sum of this process's blocks on a device. None lifts the bound.

    Work that does not fit raises `OutOfMemoryError` before it takes anything. A GPU's limit cannot
    change while a model is on it.
    """
    _native.set_limit(str(device), None if limit is None else _bytes(limit))


def available() -> int:
    """How many more bytes blocks on the host could take now."""
    return _native.available()


class Snapshot:
    """The blocks of every model, session and trainer in the process. It prints by owner.

    Attributes:
        committed_bytes: The sum over all blocks, on whichever device.
        heap_bytes: What the runtime has on the heap. Python's objects and arrays are not counted.
        rss_bytes: The whole process's, if the system tells it.
    """

    def __init__(self) -> None:
        self._inner = _native.Snapshot()
        self.committed_bytes, self.heap_bytes, self.rss_bytes = self._inner.bytes()

    @property
    def blocks(self) -> tuple[Block, ...]:
        """Those that hold memory, model by model and oldest first."""
        return self._inner.blocks()

    def since(self, earlier: Snapshot) -> Difference:
        """What has changed since an earlier snapshot."""
        return self._inner.since(earlier._inner)

    def to_dot(self) -> str:
        """Who holds what, for Graphviz. Pins are red."""
        return self._inner.to_dot()

    def __str__(self) -> str:
        return str(self._inner)


@dataclass(frozen=True, slots=True)
class Estimate:
    """The ledger's peak by kind, from `steadygraph.estimate`. It prints as a table.

    The interpreter, the caller's arrays and a GPU's context come on top.
    """

    _inner: _native.Estimate = field(repr=False, compare=False)
    weights_bytes: int
    packed_bytes: int
    standby_bytes: int
    arena_bytes: int
    state_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    buffers_bytes: int
    total_bytes: int
    """The sum of those."""
    shareable_bytes: int
    """The part of the sum that processes which follow with `shared=True` take once between them."""
    resume_bytes: int
    """The peak while a trainer resumes. It is no part of the sum."""
    least_limit_bytes: int
    """The least limit on its device under which all of that fits."""

    @classmethod
    def _of(cls, inner: _native.Estimate) -> Estimate:
        return cls(inner, **inner.figures())

    def largest(self, size: str, limit: int | str) -> int | None:
        """The largest value of a named size, such as "batch", that fits, if any does."""
        return self._inner.largest(size, _bytes(limit))

    def __str__(self) -> str:
        return str(self._inner)
