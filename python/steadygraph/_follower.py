"""Keeping a model on the newest checkpoint, and holding all followers at one step."""

import contextlib
import functools
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from steadygraph import _native
from steadygraph._errors import ArgumentError
from steadygraph._records import FollowStatus, RestoreReport, Version
from steadygraph._rules import Location, Rule, whole_number

# Python handles Ctrl-C only between calls of the extension.
LONGEST_WAIT = 0.05

OPEN: "weakref.WeakSet[Follower]" = weakref.WeakSet()

OnRestore = Callable[[RestoreReport], object]


class Follower:
    """Keeps a model on the newest good checkpoint of a location. `Model.follow` makes one.

    It goes on until it is closed or replaced, or until neither it nor its model is in use. Files
    that are half-written, late or refused do not end it: see `status`, and the logger
    `steadygraph`.
    """

    def __init__(
        self,
        core: _native.Core,
        location: Location,
        rules: list[Rule],
        on_restore: OnRestore | None,
        *,
        wait: float | None = None,
        shared: bool,
        is_new: bool,
    ) -> None:
        self._location, self._rules, self._on_restore = os.fspath(location), rules, on_restore
        self._shared = shared
        self._core: _native.Core | None = core
        self._last = FollowStatus(core.version())
        started = time.monotonic()
        thread = core.follow(
            self._location, (rules, shared), self._callback(), wait, (is_new, None)
        )
        self._thread: _native.Follower | None = thread
        self._process = os.getpid()
        if wait is not None:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(thread.close)
                left = wait - (time.monotonic() - started)
                if not any(thread.wait_for_first(seconds) for seconds in slices(left)):
                    thread.time_out(wait)
                on_failure.pop_all()
        # Absolute, since a child process starts again from it.
        if "://" not in self._location:
            self._location = str(Path(self._location).absolute())
        OPEN.add(self)

    @property
    def status(self) -> FollowStatus:
        """How it is doing now, or was when it was closed."""
        if thread := self._running():
            self._last = thread.status()
        return self._last

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or a later `follow` has replaced it."""
        return self._thread is None or self._thread.is_closed()

    def wait_newer(
        self, than: Version | None = None, timeout: float | None = None
    ) -> Version | None:
        """Waits until a version newer than `than` is being served, and gives it.

        By default that is newer than the model's at this call. It gives None if `timeout` seconds
        pass first, if the publisher has finished (see `status.finished`), or if it is closed.
        """
        if not isinstance(than, Version | None):
            raise TypeError(f"`than` must be a Version, not {than!r}; seconds go in `timeout=`")
        seen = (than or self.status.version).sequence
        if (thread := self._running()) is None:
            return self._last.version if self._last.version.sequence > seen else None
        return wait(functools.partial(thread.wait_newer, seen), timeout)

    def wait_for(self, step: int, timeout: float | None = None) -> Version | None:
        """Waits until this step or a higher one is being served, and gives that version.

        It gives None in the cases that `wait_newer` does.
        """
        step = whole_number("step", step)
        if (thread := self._running()) is None:
            last = self._last.version
            return last if last.step is not None and last.step >= step else None
        return wait(functools.partial(thread.wait_for, step), timeout)

    def close(self) -> None:
        """Stops following. The model keeps the weights that it has."""
        OPEN.discard(self)
        if (thread := self._thread) is not None and self._process == os.getpid():
            thread.close()
            self._last = thread.status()
        self._core = self._thread = None

    def _callback(self) -> Callable[[RestoreReport], None] | None:
        # The collector cannot see through the extension, so that must not hold the callback.
        return functools.partial(call_back, weakref.ref(self)) if self._on_restore else None

    def _running(self) -> _native.Follower | None:
        """Its thread, which a forked child has to start again."""
        if self._core is not None and self._process != os.getpid() and not self.closed:
            self._process, start, self._thread = os.getpid(), (False, self._thread), None
            self._thread = self._core.follow(
                self._location, (self._rules, self._shared), self._callback(), None, start
            )
        return self._thread if self._process == os.getpid() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Follower cannot be pickled; call `follow` in the other process")

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}steadygraph.Follower of {self._location!r}>"


def slices(timeout: float | None) -> Iterator[float]:
    """Cuts a wait into short ones. There is always at least one."""
    if timeout is not None and math.isnan(timeout):
        raise ArgumentError("`timeout` is not a number")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > LONGEST_WAIT:
        yield LONGEST_WAIT
    yield max(left, 0)


def wait(
    wait_once: Callable[[float], tuple[Version | None, bool]], timeout: float | None
) -> Version | None:
    for seconds in slices(timeout):
        version, may_come = wait_once(seconds)
        if not may_come:
            return version
    return None


def call_back(reference: "weakref.ref[Follower]", report: RestoreReport) -> None:
    if (follower := reference()) is not None and follower._on_restore is not None:
        try:
            follower._on_restore(report)
        except Exception:
            logging.getLogger("steadygraph").exception("`on_restore` has raised")


def restart_all() -> None:
    """The extension calls it when a forked child first uses a model."""
    for follower in list(OPEN):
        follower._running()


def hold(location: Location, step: int) -> str:
    """Makes all followers of a location serve one step until `release`, and gives its path.

    The trainer may go on: a `Publisher` does not remove that checkpoint.

    Raises:
        NotFoundError: The location has no checkpoint of this step.
    """
    return _native.hold(location, whole_number("step", step))


def release(location: Location) -> int | None:
    """Ends a `hold`, so that followers take the newest again. Gives the step that was held."""
    return _native.release(location)
