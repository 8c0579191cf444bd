"""Work that has to be done before a process ends."""

import atexit
import functools
import os
import sys
from collections.abc import Callable

from steadygraph import _native

PENDING: dict[object, tuple[int, Callable[[], object]]] = {}
hooked_in: int | None = None


def at_exit(key: object, work: Callable[[], object]) -> None:
    """Does the work when this process ends, unless `cancel` or other work has come under `key`.

    A child of `multiprocessing` counts too, although it runs no `atexit` function.
    """
    global hooked_in
    PENDING[key] = os.getpid(), work
    if hooked_in != os.getpid():
        hooked_in = os.getpid()
        atexit.register(run_pending)
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, run_pending, exitpriority=0)


def cancel(key: object) -> None:
    PENDING.pop(key, None)


def finish_at_clean_exit(location: str, generation: int) -> None:
    """Marks a run as finished when the process ends, unless its location is cancelled first."""
    at_exit(location, functools.partial(finish_if_clean, location, generation))


def finish_if_clean(location: str, generation: int) -> None:
    """A trainer that has failed may be started again, so its workers should stay."""
    if not is_exit_clean():
        return
    # A child of `multiprocessing` may end without the C library's handlers.
    processes = sys.modules.get("multiprocessing.process")
    if processes is None or processes.parent_process() is None:
        _native.finish_on_success(location, generation)
    else:
        _native.finish_closed(location, generation)


def is_exit_clean() -> bool:
    """Whether the process is ending with no uncaught exception, as far as Python tells."""
    # A child of `multiprocessing` is still raising, and the main program has printed it.
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return error is None or (isinstance(error, SystemExit) and not error.code)


def run_pending() -> None:
    failures = []
    for key, (process, work) in list(PENDING.items()):
        if process == os.getpid() and key in PENDING:
            cancel(key)
            try:
                work()
            except Exception as failure:
                failures.append(failure)
    if failures:
        raise ExceptionGroup("steadygraph could not end its work", failures)
