"""What every kind of model does with its weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from steadygraph import _native
from steadygraph._errors import ArgumentError, Error, of_restore
from steadygraph._follower import Follower, OnRestore
from steadygraph._records import RestoreReport, Usage, Version
from steadygraph._rules import CheckpointFile, Location, Rule, Rules, listed, whole_number

if TYPE_CHECKING:
    from numpy.typing import NDArray

File = TypeVar("File", bound=CheckpointFile)


def restore_into(
    from_file: Callable[[File, list[Rule]], RestoreReport],
    from_memory: Callable[[list[tuple[str, Any]], list[Rule]], RestoreReport],
    checkpoint: File | Mapping[str, Any],
    rules: Rules,
) -> RestoreReport:
    """Restores by whichever of the two functions fits the checkpoint."""
    declared = listed(rules)
    if hasattr(checkpoint, "state_dict") and not isinstance(checkpoint, Mapping):
        kind = type(checkpoint).__name__
        raise TypeError(f"expected a path or a mapping, and got a {kind}; pass its `state_dict()`")
    try:
        if not isinstance(checkpoint, Mapping):
            return from_file(checkpoint, declared)
        from steadygraph._arrays import flatten

        return from_memory(list(flatten(checkpoint)), declared)
    except Error as cause:
        raise of_restore(cause) from cause.__cause__


class Restorable:
    """The methods that `Model` and `LanguageModel` share."""

    __slots__ = ()

    _core: _native.Core
    _followers: list[Follower]

    @property
    def version(self) -> Version:
        """The version that a run which starts now will use."""
        return self._core.version()

    @property
    def device(self) -> str:
        """Where the weights live and the graph runs."""
        return self._core.device()

    @property
    def precision(self) -> str:
        """That of its products, which is "f32" on a device that lacks the one asked for."""
        return self._core.precision()

    def restore(
        self,
        checkpoint: CheckpointFile | Mapping[str, Any],
        *,
        step: int | None = None,
        **rules: Unpack[Rules],
    ) -> RestoreReport:
        """Replaces the weights, as one new version. They are copied, and nothing is kept.

        Args:
            checkpoint: A file, a folder (its newest) or an `s3://` URL; a file's bytes; or a
                mapping of arrays or tensors, such as a `state_dict()`.
            step: The step of a mapping's version. A file tells its own.
            rules: Every variable must be fed and every key used, except as `select`, `rename`,
                `tie`, `only`, `ignore`, `keep`, `transpose` and `allow_infinite` declare.

        Raises:
            RestoreError: It was refused, and the old weights serve on.
        """
        if step is not None:
            step = whole_number("step", step)
            if not (isinstance(checkpoint, Mapping) or hasattr(checkpoint, "state_dict")):
                raise ArgumentError("`step` is for a mapping; a file tells its own")
        assign = functools.partial(self._core.assign, step=step)
        return restore_into(self._core.restore, assign, checkpoint, rules)

    def follow(
        self,
        location: Location,
        *,
        wait: float | None = None,
        on_restore: OnRestore | None = None,
        shared: bool = False,
        **rules: Unpack[Rules],
    ) -> Follower:
        """Restores the newest checkpoint of a location, and keeps doing so in the background.

        The model keeps the follower, so a bare call is enough. An earlier one that feeds any of
        the same variables is closed.

        Args:
            location: A folder, one file that is rewritten, or an `s3://` URL. It need not exist.
            wait: The seconds to wait for the first checkpoint, so that nothing runs on untrained
                weights. By default it does not wait.
            on_restore: Called with the `RestoreReport` of each restore, on the follower's thread.
                For a restore that this call makes itself, it is called before this returns.
            shared: Holds the weights once for all of this user's processes that follow the location
                so, with the same model and rules. One restores, and all switch. Any may be killed
                or stopped at any time. It needs Linux.
            rules: Those of `restore`.

        Raises:
            RestoreError: The checkpoint that is there has other names or shapes than the model, or
                none was restored within `wait`. All else shows in the follower's `status`.
        """
        if wait is not None and not wait >= 0:
            raise ArgumentError(f"`wait` must be a number of seconds, and not {wait}")
        if on_restore is not None and not callable(on_restore):
            raise TypeError(f"`on_restore` must be a function, not a {type(on_restore).__name__}")
        declared = listed(rules)
        try:
            follower = Follower(
                self._core,
                location,
                declared,
                on_restore,
                wait=wait,
                shared=bool(shared),
                is_new=True,
            )
        except Error as cause:
            raise of_restore(cause) from None
        return self._keep(follower)

    def _keep(self, follower: Follower) -> Follower:
        self._followers[:] = [*(other for other in self._followers if not other.closed), follower]
        return follower

    def weights(self) -> dict[str, NDArray[Any]]:
        """A copy of the live weights by name, all of one version. Floats are float32.

        That is so for any `dtype`, since NumPy has no bfloat16, and widening loses nothing.
        """
        return self._core.weights()[0]

    def memory(self) -> Usage:
        """Every block of memory that the model and its sessions hold."""
        return self._core.memory()
