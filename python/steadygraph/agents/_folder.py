"""When an agent saves to its folder."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from steadygraph import _exit, _native
from steadygraph._errors import ArgumentError
from steadygraph._rules import Location

LEAST_SECONDS_BETWEEN_SAVES = 1.0
# Saves are spaced so that they take at most this share of the time.
SHARE_OF_TIME = 0.02


class Folder:
    def __init__(self, agent: _native.Agent, path: Location) -> None:
        if "://" in str(path):
            raise ArgumentError(f"`dir` must be a local folder, and not {path}")
        self.path = Path(path).absolute()
        self._agent = agent
        self._generation: int | None = None
        self._next_save = 0.0

    def contains(self, path: Location) -> bool:
        return Path(path).resolve().is_relative_to(self.path.resolve())

    @contextlib.contextmanager
    def locked(self, timesteps: Callable[[], int]) -> Iterator[None]:
        """Keeps other runs out, and saves at the end, whether the work returns or raises."""
        _exit.cancel(str(self.path))
        self._generation = None
        generation = self._agent.lock_folder()
        try:
            yield
        except BaseException as cause:
            try:
                self.save(timesteps())
            except Exception as failure:
                cause.add_note(f"Saving failed too: {failure}")
            raise
        else:
            self.save(timesteps())
            self._generation = generation
            _exit.finish_at_clean_exit(str(self.path), generation)
        finally:
            self._agent.unlock_folder()

    def save(self, timesteps: int) -> None:
        started = time.monotonic()
        self._agent.save_to_folder(timesteps)
        pause = (time.monotonic() - started) / SHARE_OF_TIME
        self._next_save = started + max(LEAST_SECONDS_BETWEEN_SAVES, pause)

    def save_if_due(self, timesteps: int, now: float) -> None:
        if now >= self._next_save:
            self.save(timesteps)

    def close(self, has_finished: bool) -> None:
        """Tells the followers that no more will come, unless the last `learn` failed."""
        generation, self._generation = self._generation, None
        if generation is not None:
            _exit.cancel(str(self.path))
            if has_finished:
                _native.finish_closed(self.path, generation)
