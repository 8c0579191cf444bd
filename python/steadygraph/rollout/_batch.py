"""What a worker yields."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import steadygraph as sg
from steadygraph.rollout._arrays import Parts, joined, split


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive steps of all environments under one version. Arrays are [steps, envs, ...].

    Observations and actions are an array, or for a `Dict` or `Tuple` space a flat dict of arrays
    with keys such as `arm.0`. A worker never writes to a batch again.
    """

    version: sg.Version
    observations: Any
    actions: Any
    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    valid: NDArray[np.bool_]
    """False where a next-step autoreset ignored the action. Such a step is no transition."""
    episode_starts: NDArray[np.bool_]
    """True where the observation is an episode's first."""
    extras: Parts
    """The model's other inputs and outputs by name, such as masks and log-probabilities."""
    state: Parts
    """The session's state before the first step, if the model has any."""
    last_observations: Any
    """[envs, ...]: what the next batch starts with."""
    final_observations: Any
    """[episodes, ...]: the last of each episode that ended, by step and then by environment."""
    episode_returns: NDArray[np.float64]
    """[episodes]: their whole returns, with the rewards of earlier batches."""

    def next_observations(self) -> Any:  # noqa: ANN401
        """What each action led to, never the start of the next episode. Bootstrap from these.

        They are put together here because sending them would double a batch's size.
        """
        last, final = split(self.last_observations), split(self.final_observations)
        following = {}
        for key, array in split(self.observations).items():
            following[key] = np.concatenate([array[1:], last[key][None]])
            following[key][self.terminated | self.truncated] = final[key]
        return joined(following)
