"""Decides where each of a model's inputs comes from."""

import numpy as np

import steadygraph as sg
from steadygraph._errors import quoted
from steadygraph.rollout._arrays import WHOLE, Array, Parts
from steadygraph.rollout._episodes import Episodes

STARTS = "episode_starts"


class Feed:
    def __init__(self, model: sg.Model, episodes: Episodes) -> None:
        self._episodes = episodes
        self._inputs = {each.name: (each.dtype, len(each.shape)) for each in model.inputs}
        self._observed: dict[str, str] = {}
        for index, name in enumerate(self._inputs):
            # The exporter puts the argument's name before a tuple's positions.
            keys = (name, name.partition(".")[2] or name, WHOLE if index == 0 else name)
            if found := [key for key in keys if key in episodes.observations]:
                self._observed[name] = found[0]
        self.from_info = [n for n in self._inputs if n not in self._observed and n != STARTS]
        if missing := [name for name in self.from_info if name not in episodes.info]:
            raise sg.ArgumentError(
                f"nothing feeds {quoted(missing)}: the observation's parts are "
                f"{quoted(filter(None, episodes.observations))} and `info` has "
                f"{quoted(episodes.info)}. Name recurrent inputs in `state=` when loading"
            )

    def inputs(self) -> Parts:
        episodes = self._episodes
        given = {name: episodes.observations[key] for name, key in self._observed.items()}
        for name in self.from_info:
            if name not in episodes.info or not np.all(episodes.info.get(f"_{name}", True)):
                raise ValueError(f"the model takes `{name}`, so every step's `info` must have it")
            given[name] = np.asarray(episodes.info[name])
        if STARTS in self._inputs:
            given[STARTS] = episodes.starts
        return {name: fitted(array, *self._inputs[name]) for name, array in given.items()}


def fitted(array: Array, dtype: np.dtype[np.generic], rank: int) -> Array:
    """Spaces use types that models lack, and give a `Discrete` no axis of its own."""
    if array.ndim == 1 and rank == 2:
        array = array[:, None]
    if array.dtype.kind in "biu" and dtype.kind in "bf":
        return array.astype(dtype, copy=False)
    return array
