"""Publishes a model's weights during `learn`."""

import os

from stable_baselines3.common.callbacks import BaseCallback

import steadygraph as sg
from steadygraph.sb3._predictor import state_dict


class PublishCallback(BaseCallback):
    """Publishes `state_dict(model)` when `learn` starts, between rollouts, and when it ends.

    A version's step is the model's `num_timesteps`, and each `learn` is a new generation.

    Args:
        location: The folder or `s3://` prefix that workers follow.
        every: The fewest timesteps between two versions, the last aside.
        keep: How many checkpoints stay in `location`.
        finish: Whether the end of `learn` tells followers that no more will come.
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
        self._location = location
        self._every = every
        self._keep = keep
        self._finish = finish
        self._publisher: sg.Publisher | None = None
        self._published = 0

    def close(self) -> None:
        """Frees the location for another publisher. Needed only after `learn` has raised."""
        if self._publisher is not None:
            self._publisher.close()
            self._publisher = None

    def _on_training_start(self) -> None:
        self.close()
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
            self._publisher.finish()
        self.close()

    def _publish(self) -> None:
        assert self._publisher is not None
        self._published = self.model.num_timesteps
        self._publisher.publish(state_dict(self.model), step=self._published)
