"""Steps a vector environment, and hides which autoreset mode it has."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from steadygraph.rollout._arrays import Array, Parts, copied, split


class Ending(NamedTuple):
    observation: Parts
    total_reward: float


class Episodes:
    def __init__(self, envs: VectorEnv[Any, Any, Any], seed: int) -> None:
        self._envs = envs
        named = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        # The attribute comes first, since vector environments of one class may share the metadata.
        self._mode = AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", named))
        observations, self.info = envs.reset(seed=seed)
        self.observations = split(observations)
        self.starts = np.ones(envs.num_envs, np.bool_)
        self._valid = np.ones(envs.num_envs, np.bool_)
        self._returns = np.zeros(envs.num_envs)

    def step(self, actions: object, kept: Iterable[str]) -> tuple[Parts, list[Ending]]:
        """Gives the outcome and the episodes that ended. `kept` are the needed keys of `info`."""
        observations, rewards, terminated, truncated, self.info = self._envs.step(actions)
        self.observations = split(observations)
        outcome: Parts = {
            "rewards": np.array(rewards, np.float32),
            "terminated": np.array(terminated, np.bool_),
            "truncated": np.array(truncated, np.bool_),
            "valid": self._valid,
            "episode_starts": self.starts,
        }
        # A wrapper may turn the zero reward of a reset step into another.
        self._returns += np.where(self._valid, rewards, 0.0)
        ended = outcome["terminated"] | outcome["truncated"]
        which = ended.nonzero()[0].tolist()
        endings = [Ending(self._final(env), self._returns[env]) for env in which]
        self._returns[ended] = 0.0
        if self._mode is AutoresetMode.NEXT_STEP:
            self.starts, self._valid = ~self._valid, ~ended
        else:
            self.starts = ended
        if endings and self._mode is AutoresetMode.DISABLED:
            self._reset(ended, kept)
        return outcome, endings

    def _final(self, env: int) -> Parts:
        batched = self.observations
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in self.info:
                raise ValueError("an episode ended under same-step autoreset with no `final_obs`")
            final = self.info["final_obs"]
            # Gymnasium gives an object for each environment; others batch them as usual.
            if not isinstance(final, Mapping | tuple):
                return copied(split(final[env]))
            batched = split(final)
        return {key: np.array(array[env]) for key, array in batched.items()}

    def _reset(self, ended: Array, kept: Iterable[str]) -> None:
        # The reset's `info` says nothing of the environments that go on.
        merged = {key: np.array(self.info[key]) for key in kept if key in self.info}
        observations, info = self._envs.reset(options={"reset_mask": ended.copy()})
        self.observations = split(observations)
        for key in merged.keys() & info.keys():
            merged[key][ended] = info[key][ended]
        self.info = {key: array for key, array in merged.items() if key in info}
