"""Writing the checkpoints that workers follow."""

import os
import weakref
from collections.abc import Mapping
from typing import Any, Self

from steadygraph import _exit, _native
from steadygraph._errors import Error
from steadygraph._rules import Location, Names, names, whole_number


class Publisher:
    """Writes checkpoints to a folder or under an `s3://` prefix: atomically, with checksums.

    A location has one publisher at a time. Each takes a higher generation, so a trainer that
    resumes from an earlier step strands no worker. Leaving a `with` block closes it, and only
    `finish` tells the followers that no more will come.

    Args:
        location: It is made if need be.
        keep: How many of the newest checkpoints to keep. A step that is held stays too, and so does
            a finished run, unless this publisher's first step continues it.
        in_background: `publish` returns once it has checked and copied the tensors. A step whose
            writing has not begun when the next one comes is skipped.
        deltas: A step is written as the elements that have changed since the last full checkpoint,
            whenever that pays, as it does for a fine-tuned model in bfloat16. Whatever restores
            checkpoints reads them. The publisher then holds one copy of the tensors.
        allow_infinite: Tensors that may hold infinities, as masks do. NaN is always refused.
    """

    def __init__(
        self,
        location: Location,
        keep: int = 3,
        *,
        in_background: bool = False,
        deltas: bool = False,
        allow_infinite: Names = None,
    ) -> None:
        keep = whole_number("keep", keep, 1)
        _native.prepare_for_forks()
        self._inner = _native.Publisher(
            location, keep, in_background, deltas, names(allow_infinite)
        )
        if in_background:
            weakref.finalize(self, close_in, os.getpid(), self._inner).atexit = False
            # The interpreter need not free its objects as it ends, and the last step would be lost.
            _exit.at_exit(id(self._inner), self._inner.flush_at_exit)

    @property
    def generation(self) -> int:
        """That of this publisher's checkpoints."""
        return self._inner.generation

    @property
    def retention_error(self) -> Error | None:
        """Why old checkpoints could not be removed after the last write, if they could not."""
        return self._inner.retention_error()

    def publish(self, state_dict: Mapping[str, Any], step: int) -> str:
        """Publishes arrays or tensors as `step`, which must rise, and gives the file's path.

        In the background it is that of a full checkpoint. If the step becomes a delta, its file has
        the extension `.delta` instead.

        Raises:
            NonFiniteError: A weight is not finite. It pushes out no healthy checkpoint.
            Error: The first step has other names or shapes than the location's checkpoints.
        """
        from steadygraph._arrays import flatten

        if not isinstance(state_dict, Mapping):
            kind = type(state_dict).__name__
            raise TypeError(f"expected a mapping such as a `state_dict()`, and not {kind}")
        return self._inner.publish(list(flatten(state_dict)), whole_number("step", step))

    def flush(self) -> None:
        """Waits until the last step that was given to `publish` is in the store."""
        self._inner.flush()

    def finish(self) -> None:
        """Tells the followers that no further checkpoint will come, and closes."""
        self._inner.close(True)

    def close(self) -> None:
        """Flushes, and leaves the location to another publisher. Followers keep waiting."""
        self._inner.close(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def close_in(process: int, publisher: _native.Publisher) -> None:
    _exit.cancel(id(publisher))
    if process == os.getpid():
        publisher.close(False)
