"""The loop between a model and its environments."""

import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

import steadygraph as sg
from steadygraph._errors import quoted
from steadygraph.rollout._arrays import Tape, copied, joined, split
from steadygraph.rollout._batch import Batch
from steadygraph.rollout._episodes import Ending, Episodes
from steadygraph.rollout._feed import Feed

ACTIONS = "actions"


class Worker:
    """Acts in `envs` with whichever version of `model` is live when a batch begins.

    The model's first input gets the observation; those of a `Dict` or `Tuple` space go by name.
    An input called `episode_starts` gets those flags, and any other the entry of `info` with its
    name. An environment's part of the model's state is zeroed when its episode starts.

    Args:
        model: Restore it or let it follow a location, from any thread. A second restore
            within one batch waits for its end, for up to the model's `restore_timeout`.
        envs: In any autoreset mode. They are reset here, and are the caller's to close.
        steps: The steps of each environment in a batch.
        act: Makes the actions from the model's outputs. By default they are the output `actions`.
        seed: For the environments and the model's sampling. By default a random one, which a
            forked child draws anew, starting new episodes.
    """

    def __init__(
        self,
        model: sg.Model,
        envs: VectorEnv[Any, Any, Any],
        steps: int,
        *,
        act: Callable[[sg.Outputs], object] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"expected a Gymnasium vector environment, not a {type(envs).__name__}; "
                "make one with `gymnasium.make_vec`"
            )
        check_arguments(model, steps, act)
        self._model, self._envs = model, envs
        self._steps = steps
        self._act = act
        self._action_shape = envs.action_space.shape
        self._session = model.session()
        self._stateful = bool(model.state)
        self._start(seed)

    def _start(self, seed: int | None) -> None:
        self._drawn_in = os.getpid() if seed is None else None
        seed = secrets.randbits(31) if seed is None else seed
        self._episodes = Episodes(self._envs, seed)
        self._feed = Feed(self._model, self._episodes)
        self._session.reset_state()
        self._session.seed(seed)

    def __iter__(self) -> Iterator[Batch]:
        """Collects batches without end."""
        while True:
            yield self.collect()

    def collect(self) -> Batch:
        """Takes the next `steps` steps. Episodes go on from one batch to the next."""
        # Forked children would all play the episodes that the inherited environments have in store.
        if self._drawn_in not in (None, os.getpid()):
            self._start(None)
        version = self._session.pin()
        try:
            return self._collect(version)
        finally:
            self._session.unpin()

    def _collect(self, version: sg.Version) -> Batch:
        episodes, feed, session = self._episodes, self._feed, self._session
        observations, actions, outcomes, extras = (Tape(self._steps) for _ in range(4))
        state = session.state() if self._stateful else {}
        endings: list[Ending] = []
        for step in range(self._steps):
            inputs = feed.inputs()
            outputs = session.run(inputs)
            if state is None:
                # Only a run tells the state's sizes. It began as zeros.
                state = {name: np.zeros_like(a) for name, a in (session.state() or {}).items()}
            chosen = self._choose(outputs)
            observations.write(step, episodes.observations)
            actions.write(step, split(chosen))
            extras.write(step, {name: inputs[name] for name in feed.from_info})
            extras.write(step, {n: outputs[n] for n in outputs if self._act or n != ACTIONS})
            outcome, ended = episodes.step(chosen, feed.from_info)
            outcomes.write(step, outcome)
            endings += ended
            if self._stateful and episodes.starts.any():
                session.reset_state(episodes.starts)
        final = {
            key: np.array([e.observation[key] for e in endings], a.dtype).reshape(-1, *a.shape[2:])
            for key, a in observations.parts.items()
        }
        return Batch(
            version=version,
            observations=joined(observations.parts),
            actions=joined(actions.parts),
            **outcomes.parts,
            extras=extras.parts,
            state=state or {},
            last_observations=joined(copied(episodes.observations)),
            final_observations=joined(final),
            episode_returns=np.array([ending.total_reward for ending in endings]),
        )

    def _choose(self, outputs: sg.Outputs) -> object:
        chosen: Any = self._act(outputs) if self._act else outputs[ACTIONS]
        if self._action_shape is not None and np.shape(chosen) != self._action_shape:
            raise sg.ArgumentError(
                f"the actions have shape {np.shape(chosen)}, "
                f"but the environments take {self._action_shape}"
            )
        return chosen


def check_arguments(model: sg.Model, steps: int, act: object) -> None:
    if not isinstance(model, sg.Model):
        raise TypeError(f"expected a model from `steadygraph.load`, not a {type(model).__name__}")
    if steps < 1:
        raise sg.ArgumentError(f"`steps` must be at least 1, not {steps}")
    names = [output.name for output in model.outputs]
    if act is None and ACTIONS not in names:
        raise sg.ArgumentError(
            f"the model has no output `{ACTIONS}`, only {quoted(names)}; say how to choose, "
            f"as in `act=lambda outputs: outputs[{names[0]!r}].argmax(-1)`"
        )
