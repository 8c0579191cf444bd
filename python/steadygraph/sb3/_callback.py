"""Publishes a model's weights during `learn`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self

from stable_baselines3.common.callbacks import BaseCallback

import steadygraph as sg
from steadygraph import _exit, _native
from steadygraph.sb3._predictor import state_dict


class PublishCallback(BaseCallback):
    """Publishes `state_dict(model)` when `learn` starts, between rollouts, and when it ends.

    A version's step is the model's `num_timesteps`, and each `learn` is a new generation.

    Args:
        location: The folder or `s3://` prefix that workers follow.
        every: The fewest timesteps between two versions, the last aside.
        keep: How many checkpoints stay in `location`.
        finish: Whether to tell followers that no more will come, once the callback is closed or
            the process exits cleanly. The end of one `learn` does not, as another may follow.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        every: int = 1000,
        keep: int = 3,
        finish: bool = True,
    ) -> None:
        super().__init__()
        if every < 1 or keep < 1:
            raise sg.ArgumentError(f"`every` and `keep` must be at least 1, not {every} and {keep}")
        text = os.fspath(location)
        # `s3:/bucket` stays as it is, to be refused.
        self._location = text if ":/" in text else str(Path(text).absolute())
        self._every = every
        self._keep = keep
        self._finish = finish
        self._publisher: sg.Publisher | None = None
        self._published = 0
        self._mark_finished: Callable[[], None] | None = None

    def close(self) -> None:
        """Frees the location, and tells followers that no more will come if `learn` has ended."""
        self._release()
        if mark_finished := self._mark_finished:
            self._mark_finished = None
            mark_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self._forget_end()
        self.close()

    def _release(self) -> None:
        if self._publisher is not None:
            self._publisher.close()
            self._publisher = None

    def _forget_end(self) -> None:
        self._mark_finished = None
        _exit.cancel(self._location)

    def _on_training_start(self) -> None:
        self._release()
        self._forget_end()
        self._publisher = sg.Publisher(self._location, keep=self._keep)
        self._publish()

    # An update ends just before a rollout starts, and no hook lies closer to it.
    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self._published + self._every:
            self._publish()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        assert self._publisher is not None
        if self.model.num_timesteps > self._published:
            self._publish()
        if self._finish:
            run = self._location, self._publisher.generation
            self._mark_finished = functools.partial(_native.finish_closed, *run)
            _exit.finish_at_clean_exit(*run)
        self._release()

    def _publish(self) -> None:
        assert self._publisher is not None
        self._published = self.model.num_timesteps
        self._publisher.publish(state_dict(self.model), step=self._published)
