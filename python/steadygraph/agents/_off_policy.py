"""The agents that learn from a replay buffer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from steadygraph import _native
from steadygraph._errors import ArgumentError
from steadygraph._rules import Location
from steadygraph.agents._agent import Agent, Options
from steadygraph.agents._environments import EnvSource
from steadygraph.agents._networks import graph_of
from steadygraph.agents._settings import (
    LARGEST_FLOAT,
    Schedule,
    count,
    env_count,
    norm_limit,
    number,
    suffix_number,
)
from steadygraph.rollout._arrays import Array

Frequency = int | tuple[int, str]


class OffPolicyAgent(Agent):
    _LOG_INTERVAL = 4

    def __init__(
        self,
        env: EnvSource,
        n_envs: int,
        seed: int | None,
        dir: Location | None,
        options: Options,
        *,
        own: Mapping[str, Any],
        learning_rate: Schedule,
        buffer_size: int,
        learning_starts: int,
        batch_size: int,
        tau: float,
        gamma: float,
        train_freq: Frequency,
        gradient_steps: int,
    ) -> None:
        if isinstance(train_freq, tuple | list) and list(train_freq[1:]) != ["step"]:
            raise ArgumentError(f"`train_freq={train_freq!r}` is not supported; count it in steps")
        steps = count(
            "train_freq", train_freq[0] if isinstance(train_freq, tuple | list) else train_freq
        )
        n_envs = env_count(n_envs)
        self._learning_starts = count("learning_starts", learning_starts, 0)
        settings = {
            **own,
            "buffer_size": count("buffer_size", buffer_size),
            "warmup": self._learning_starts + 1,
            "batch_size": count("batch_size", batch_size),
            "tau": number("tau", tau, 0, 1),
            "gamma": number("gamma", gamma, 0, 1),
            "gradient_steps": count(
                "gradient_steps", steps * n_envs if gradient_steps == -1 else gradient_steps
            ),
        }
        schedules = {"learning_rate": learning_rate}
        super().__init__(
            env, n_envs, seed, dir, options, settings=settings, steps=steps, schedules=schedules
        )

    @property
    def buffered_transitions(self) -> int:
        """The number of transitions in the replay buffer."""
        return self._inner.reserve(0)

    def _log_count(self) -> int:
        return self._episode_count


class SAC(OffPolicyAgent):
    """Soft actor-critic, for `Box` actions with finite bounds.

    `Agent` has its methods and its other settings. A `network` of your own is a pair. The actor
    gives the mean and the log of the standard deviation, before the `tanh`. The critic takes the
    observation and then the action, scaled to -1 to 1, and gives a value for each Q-network.

    Args:
        learning_rate: Adam's. It may be a schedule, as `PPO` describes.
        buffer_size: The most transitions in the replay buffer. `learn` takes the memory for those
            that it will add.
        learning_starts: The timesteps of uniformly random actions before the training starts.
        batch_size: The size of a minibatch.
        tau: The fraction of the way that the target critic moves.
        gamma: The discount factor.
        train_freq: The steps of each environment in a round.
        gradient_steps: The steps of training in a round. With -1, one for each timestep.
        ent_coef: The weight of the entropy. With "auto" it is learned, and "auto_0.1" starts it at
            0.1 and not at 1.
        target_update_interval: The gradient steps between two moves of the target critic.
        target_entropy: What a learned weight aims at. "auto" is minus the length of an action.
    """

    _ALGORITHM = "SAC"
    _CRITIC_KEY = "qf"
    _POLICY_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "activation_fn": "relu",
        "net_arch": [256, 256],
        "n_critics": 2,
    }

    def __init__(
        self,
        env: EnvSource,
        n_envs: int = 1,
        seed: int | None = None,
        dir: Location | None = None,
        *,
        learning_rate: Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: Frequency = 1,
        gradient_steps: int = 1,
        ent_coef: float | str = "auto",
        target_update_interval: int = 1,
        target_entropy: float | str = "auto",
        **options: Unpack[Options],
    ) -> None:
        is_learned = isinstance(ent_coef, str)
        if isinstance(ent_coef, str):
            ent_coef = 1.0 if ent_coef == "auto" else suffix_number("ent_coef", ent_coef, "auto_")
        own = {
            "ent_coef": number("ent_coef", ent_coef, 1e-30 if is_learned else 0),
            "learns_ent_coef": is_learned,
            "target_update_interval": count("target_update_interval", target_update_interval),
            "target_entropy": None
            if target_entropy == "auto"
            else number("target_entropy", target_entropy, -LARGEST_FLOAT),
        }
        super().__init__(
            env,
            n_envs,
            seed,
            dir,
            options,
            own=own,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
        )

    def _check_action_space(self) -> None:
        action = self._envs.spaces.action
        # Some environments write the largest float for no bound.
        widths = [high - low for low, high in zip(action.low, action.high, strict=True)]
        if action.kind != "floats" or not all(width < LARGEST_FLOAT for width in widths):
            raise ArgumentError(
                f"the action space is {self.action_space}, and SAC needs a Box with finite bounds; "
                "PPO can learn it"
            )

    def _networks(self, given: object) -> list[_native.Graph]:
        if given is None:
            return []
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise ArgumentError("SAC's `network` is a pair: the actor and the critic")
        return [graph_of(given[0], self._envs.spaces.action), graph_of(given[1], None)]


class DQN(OffPolicyAgent):
    """Deep Q-learning, for `Discrete` actions.

    `Agent` has its methods and its other settings. A `network` of your own gives a value for each
    action.

    Args:
        learning_rate: Adam's. It may be a schedule, as `PPO` describes.
        buffer_size: The most transitions in the replay buffer. `learn` takes the memory for those
            that it will add.
        learning_starts: The timesteps of uniformly random actions before the training starts.
        batch_size: The size of a minibatch.
        tau: The fraction of the way that the target network moves.
        gamma: The discount factor.
        train_freq: The steps of each environment in a round.
        gradient_steps: The steps of training in a round. With -1, one for each timestep.
        target_update_interval: The timesteps between two moves of the target network.
        exploration_fraction: The share of `learn` over which the exploration rate falls.
        exploration_initial_eps: The probability of a random action at first.
        exploration_final_eps: The same at the end.
        max_grad_norm: The norm to which the gradients are clipped.

    Attributes:
        exploration_rate: The present probability of a random action.
    """

    _ALGORITHM = "DQN"
    _POLICY_DEFAULTS: ClassVar[Mapping[str, Any]] = {"activation_fn": "relu"}

    def __init__(
        self,
        env: EnvSource,
        n_envs: int = 1,
        seed: int | None = None,
        dir: Location | None = None,
        *,
        learning_rate: Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: Frequency = 4,
        gradient_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        **options: Unpack[Options],
    ) -> None:
        self._exploring_share = number("exploration_fraction", exploration_fraction)
        self._first_rate = number("exploration_initial_eps", exploration_initial_eps, 0, 1)
        self._last_rate = number("exploration_final_eps", exploration_final_eps, 0, 1)
        self.exploration_rate = self._last_rate
        own = {
            "target_update_interval": count("target_update_interval", target_update_interval),
            "max_grad_norm": None if max_grad_norm == math.inf else norm_limit(max_grad_norm),
        }
        super().__init__(
            env,
            n_envs,
            seed,
            dir,
            options,
            own=own,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
        )

    def export(self, path: Location, deterministic: bool = True) -> None:
        """Writes the greedy policy as an ONNX file that maps observations to `actions`."""
        if not deterministic:
            raise ArgumentError("DQN's file is always greedy; to explore, give a worker `act=`")
        super().export(path)

    def _check_action_space(self) -> None:
        if self._envs.spaces.action.kind != "discrete":
            raise ArgumentError(
                f"the action space is {self.action_space}, and DQN needs a Discrete one; "
                "PPO can learn it"
            )

    def _explore(self, remaining: float) -> None:
        share = (
            (1 - remaining) / self._exploring_share if 1 - remaining < self._exploring_share else 1
        )
        self.exploration_rate = self._first_rate + share * (self._last_rate - self._first_rate)
        self._measured["rollout/exploration_rate"] = self.exploration_rate
        is_warm = self.num_timesteps >= self._learning_starts
        self._inner.set("exploration_rate", self.exploration_rate if is_warm else 1.0)

    def _exploration_epsilon(self) -> float:
        return self.exploration_rate

    def _choose(self, arrays: list[Array], deterministic: bool) -> Array:
        actions = super()._choose(arrays, True)
        if not deterministic:
            explores = self._random.random(len(actions)) < self.exploration_rate
            actions[explores] = self._random.integers(
                self._envs.spaces.action.sizes[0], size=explores.sum()
            )
        return actions
