"""Keeping a model on the newest checkpoint."""

import math
import os
import time
import weakref
from pathlib import Path
from typing import Self

from steadygraph import _native
from steadygraph._errors import ArgumentError
from steadygraph._records import FollowStatus, Version
from steadygraph._rules import Location, Rule

# Python handles Ctrl-C only between calls of the extension.
LONGEST_WAIT = 0.05

OPEN: "weakref.WeakSet[Follower]" = weakref.WeakSet()


class Follower:
    """Keeps a model on the newest good checkpoint of a location. `Model.follow` makes one.

    It goes on until it is closed, or until neither it nor its model is in use. Files that are
    half-written, late or refused do not end it: see `status`.
    """

    def __init__(self, core: _native.Core, location: Location, rules: list[Rule]) -> None:
        text = os.fspath(location)
        # Absolute, since a child process starts again from it.
        self._location = text if "://" in text else str(Path(text).absolute())
        self._rules = rules
        self._core: _native.Core | None = core
        self._process, self._thread = os.getpid(), core.follow(self._location, rules)
        self._last = FollowStatus(core.version())
        OPEN.add(self)

    @property
    def status(self) -> FollowStatus:
        """How it is doing now, or was when it was closed."""
        self._restart_if_forked()
        if self._core is not None:
            self._last = self._thread.status() or self._last
        return self._last

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._core is None

    def wait_newer(
        self, than: Version | None = None, timeout: float | None = None
    ) -> Version | None:
        """Waits until a version newer than `than` has been restored, and gives it.

        By default that is newer than the model's at this call. It gives None if `timeout` seconds
        pass first, if the publisher has finished (see `status.finished`), or if it is closed.
        """
        if not isinstance(than, Version | None):
            raise TypeError(f"`than` must be a Version, not {than!r}; seconds go in `timeout=`")
        if timeout is not None and math.isnan(timeout):
            raise ArgumentError("`timeout` is not a number")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        core = self._core
        seen = (than or (self._last.version if core is None else core.version())).sequence
        while (status := self.status).version.sequence <= seen:
            left = deadline - time.monotonic()
            if left <= 0 or status.finished or self.closed:
                return None
            self._thread.wait(seen, min(left, LONGEST_WAIT))
        return status.version

    def close(self) -> None:
        """Stops following. The model keeps the weights that it has."""
        OPEN.discard(self)
        self._core = None
        if self._process == os.getpid():
            self._last = self._thread.status() or self._last
            self._thread.close()

    def _restart_if_forked(self) -> None:
        if self._core is not None and self._process != os.getpid():
            self._thread, self._process = (
                self._core.follow(self._location, self._rules),
                os.getpid(),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Follower cannot be pickled; call `follow` in the other process")

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}steadygraph.Follower of {self._location!r}>"


def restart_all() -> None:
    """The extension calls it when a forked child first uses a model."""
    for follower in list(OPEN):
        follower._restart_if_forked()
