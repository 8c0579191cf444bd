"""What the runtime tells. The extension fills these in by position."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import total_ordering
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from steadygraph._errors import Error


@total_ordering
@dataclass(frozen=True, slots=True)
class Version:
    """One set of a model's weights. Versions of one model order by when it took them."""

    sequence: int
    """0 for the file's own weights, and one more with each restore."""
    step: int | None = None
    """The training step, if it is known. It is what to compare across processes."""
    generation: int | None = None
    """That of the `Publisher` that wrote the weights, if one did."""

    def __lt__(self, other: Version) -> bool:
        if not isinstance(other, Version):
            return NotImplemented
        return self._rank() < other._rank()

    def _rank(self) -> list[int]:
        return [
            -1 if part is None else part for part in (self.sequence, self.generation, self.step)
        ]

    def __str__(self) -> str:
        return str(self.sequence) if self.step is None else f"{self.sequence} (step {self.step})"


@dataclass(frozen=True, slots=True)
class Completion:
    """What a language model wrote after a prompt."""

    text: str
    """Without special tokens and the stop that ended it. It is empty if there is no tokenizer."""
    prompt_ids: list[int]
    token_ids: list[int]
    """The generated tokens, with the one that ended it."""
    logprobs: list[float]
    """Each token's, after the temperature and before top-k and top-p."""
    versions: list[Version]
    """The version of the weights that chose each token."""
    finish_reason: str
    """It is "stop", or "length" if it reached `max_tokens`."""
    top_logprobs: list[list[tuple[int, float]]]
    """For each token, the likeliest ids there and their log-probabilities, if asked for."""


class Outputs(dict[str, "NDArray[Any]"]):
    """A run's outputs by name, in the model's order. No later run changes them."""

    __slots__ = ("_state_version", "version")

    version: Version
    """The one version of the weights that all of them came from."""

    @property
    def state_version(self) -> Version:
        """The oldest version that the session's state rests on. With no state, it is `version`."""
        return getattr(self, "_state_version", self.version)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """An input, output or variable."""

    name: str
    dtype: np.dtype[Any]
    """NumPy has no bfloat16, so that is shown, taken and given as float32."""
    shape: tuple[int | str, ...]
    """A size that varies is a name or an expression, such as "batch" or "past + seq"."""


def tensor_info(name: str, dtype: str, shape: tuple[int | str, ...]) -> TensorInfo:
    import numpy as np

    return TensorInfo(name, np.dtype("float32" if dtype == "bfloat16" else dtype), shape)


class Printed:
    """A record that prints as the runtime has worded it."""

    __slots__ = ()
    _text: str

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True, slots=True)
class RestoreReport(Printed):
    """What a restore did with each of a checkpoint's keys. It prints as a summary."""

    version: Version
    path: str | None
    """The file that was read, which for a folder is its newest."""
    branch: str | None
    """The branch that was taken, if the checkpoint is nested."""
    bound: dict[str, str]
    """Each key that was read, with the variable that it fed."""
    tied: dict[str, str]
    """Each further key for a weight that was read, with the variable that it stands for."""
    converted: dict[str, str]
    """Each key whose type was not its variable's, with that type, such as "bf16"."""
    transposed: tuple[str, ...]
    ignored: tuple[str, ...]
    kept: tuple[str, ...]
    """The variables that kept their values."""
    _text: str = field(repr=False)

    @property
    def step(self) -> int | None:
        """That of `version`."""
        return self.version.step


@dataclass(frozen=True, slots=True)
class FollowStatus:
    """How a `Follower` is doing."""

    version: Version
    """The one that is being served, whoever restored it."""
    restores: int = 0
    refused: int = 0
    """A half-written checkpoint counts only if it stays that way."""
    stale_seconds: float = 0.0
    """For how many seconds it has been unable to serve the newest checkpoint, or to look for it."""
    last_error: Error | None = None
    """Why it is stale, while it is."""
    finished: bool = False
    """The publisher has finished, and nothing is left to restore."""
    age_seconds: float | None = None
    """How long ago the served checkpoint was written. The file's own weights have no age."""
    restore_seconds: float | None = None
    """How long the last restore took."""
    held_step: int | None = None
    """The step at which `hold` keeps the location, if it does."""
    restorer: int | None = None
    """With `shared=True`, the id of the process that restores for all."""
    stragglers: tuple[int, ...] = ()
    """The ids of the processes that have kept a shared bank for over a second after it was
    replaced, because they are stopped or have a session pinned."""


@dataclass(frozen=True, slots=True)
class Block:
    """One line of a ledger."""

    purpose: str
    """Such as "weights", "staging", "arena" or "state"."""
    device: str
    committed_bytes: int
    owner: str
    """Such as "the session made at worker.py:12"."""
    pinned_by: tuple[str, ...]
    """The sessions that have pinned it, and so hold up the next restore into it."""


def calling_line() -> str:
    """The innermost line outside this package, under which the ledger enters an owner."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}".encode(errors="replace").decode()


@dataclass(frozen=True, slots=True)
class GpuUsage:
    """What all the models of this process hold on one GPU, beyond the driver's context."""

    live_bytes: int
    reserved_bytes: int
    peak_bytes: int
    limit_bytes: int


@dataclass(frozen=True, slots=True)
class Usage(Printed):
    """A model's ledger at one moment, its sessions included. It prints as a table."""

    committed_bytes: int
    peak_bytes: int
    growths: int
    """How often a block has grown. Warm runs and restores leave it unchanged."""
    blocks: tuple[Block, ...]
    gpu: GpuUsage | None
    shared_bytes: int
    """The shared banks that the model maps. They are blocks only in the restoring process."""
    _text: str = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Difference(Printed):
    """What was added between two snapshots. A negative number is what was given back."""

    committed_bytes: int
    heap_bytes: int | None
    rss_bytes: int | None
    blocks: tuple[tuple[Block, int], ...]
    """Each block whose size changed, with the bytes that it added."""
    _text: str = field(repr=False, compare=False)
