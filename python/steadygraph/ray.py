"""Runs rollout workers as Ray actors."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import ray
from gymnasium.vector import VectorEnv

import steadygraph as sg
from steadygraph._rules import Location, Rules, listed
from steadygraph.rollout import Batch, Worker
from steadygraph.rollout._worker import check_arguments

__all__ = ["Workers"]

# Retries are bounded so that an environment that always crashes ends in an error.
_OPTIONS = {"num_cpus": 1, "max_restarts": -1, "max_task_retries": 5}


class Workers:
    """Actors that each run a `rollout.Worker`, on the weights that `model` has in this process.

    Restore `model` or let it follow a location, and the next `collect` passes the version on.
    Use it from one thread, after `ray.init`.

    Args:
        model: Each actor gets a copy with the same options, so load it with `threads=1`.
        make_envs: Called in each actor, and again after a restart.
        steps: The steps of each environment in a batch.
        count: The number of actors.
        act: As for `rollout.Worker`.
        seed: From which each actor's own is derived. By default a random one.
        options: Ray's actor options, over one CPU, unlimited restarts and five retries of a batch.
        follow: A location that every node can reach. The actors then follow it themselves, and on
            Linux those of one node share one copy of the weights. `model`'s own are not passed on.
            Compare the batches' versions by their `step`.
        wait: With `follow`, the seconds that an actor waits for its first checkpoint.
        rules: With `follow`, those of `Model.follow`.
    """

    def __init__(
        self,
        model: sg.Model,
        make_envs: Callable[[], VectorEnv[Any, Any, Any]],
        steps: int,
        *,
        count: int,
        act: Callable[[sg.Outputs], object] | None = None,
        seed: int | None = None,
        options: Mapping[str, Any] | None = None,
        follow: Location | None = None,
        wait: float = 60,
        **rules: Unpack[Rules],
    ) -> None:
        check_arguments(model, steps, act)
        if listed(rules) and follow is None:
            raise sg.ArgumentError("rules are for `follow`; pass a location too")
        if not callable(make_envs):
            raise TypeError(f"`make_envs` must be a function, not a {type(make_envs).__name__}")
        if count < 1:
            raise sg.ArgumentError(f"`count` must be at least 1, not {count}")
        # Ray would start a cluster on this machine unasked.
        if not ray.is_initialized():
            raise RuntimeError("call `ray.init` before making workers")
        following = None if follow is None else _Following(_absolute(follow), wait, rules)
        self._model = None if following else model
        self._seeds = np.random.default_rng(seed)
        self._version = model.version
        self._setup: Any = ray.put(_Setup(model, make_envs, steps, act, following))
        self._weights: Any = None
        self._pending: dict[Any, int] = {}
        remote = ray.remote(_Actor).options(**{**_OPTIONS, **(options or {})})
        self.actors: tuple[Any, ...] = tuple(remote.remote() for _ in range(count))
        """Ray's handles."""

    def collect(self, count: int | None = None, *, timeout: float | None = None) -> list[Batch]:
        """Starts a batch on every idle actor, and waits for `count` batches, by default for all.

        The other actors work on. A later call returns their batches, with the version that they
        began under. An error in an actor is raised here, and the other batches are kept.

        Raises:
            TimeoutError: If fewer are ready after `timeout` seconds. None is lost.
        """
        if not self.actors:
            raise RuntimeError("the workers are closed")
        count = len(self.actors) if count is None else count
        if not 1 <= count <= len(self.actors):
            raise sg.ArgumentError(f"`count` must be from 1 to {len(self.actors)}, not {count}")
        self._pass_on_weights()
        self._start_idle()
        ready, _ = ray.wait(list(self._pending), num_returns=count, timeout=timeout)
        if len(ready) < count:
            raise TimeoutError(
                f"{len(ready)} of {count} batches were ready after {timeout} s; "
                "`ray status` shows whether actors are waiting for resources"
            )
        batches = [self._fetch(reference) for reference in ready]
        for reference in ready:
            del self._pending[reference]
        return batches

    def close(self) -> None:
        """Ends the actors, and releases what they were given."""
        busy = set(self._pending.values())
        # Idle ones may close their environments, which can own processes. The others cannot wait.
        idle = [actor for index, actor in enumerate(self.actors) if index not in busy]
        if idle:
            ray.wait([actor.close.remote() for actor in idle], num_returns=len(idle), timeout=10)
        for actor in self.actors:
            ray.kill(actor)
        self.actors, self._pending = (), {}
        self._setup = self._weights = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _pass_on_weights(self) -> None:
        """Puts a new version in the store. Ray frees the old one when its last batch is done."""
        while self._model is not None and (version := self._model.version) != self._version:
            weights = self._model.weights()
            # A follower may have swapped in between.
            if self._model.version == version:
                self._version, self._weights = version, ray.put(weights)
                return

    def _start_idle(self) -> None:
        busy = set(self._pending.values())
        for index, actor in enumerate(self.actors):
            if index not in busy:
                # A new seed each time, so that a restarted actor does not replay its episodes.
                seed = int(self._seeds.integers(2**31))
                order = _Order(self._setup, self._weights, self._version, seed)
                self._pending[actor.collect.remote(order)] = index

    def _fetch(self, reference: Any) -> Batch:  # noqa: ANN401
        try:
            return ray.get(reference)
        except ray.exceptions.RayError:
            del self._pending[reference]
            raise


def _absolute(location: Location) -> str:
    """An actor has another working directory."""
    text = os.fspath(location)
    return text if "://" in text else str(Path(text).absolute())


class _Following(NamedTuple):
    location: str
    wait: float
    rules: Rules


class _Setup(NamedTuple):
    model: sg.Model
    make_envs: Callable[[], VectorEnv[Any, Any, Any]]
    steps: int
    act: Callable[[sg.Outputs], object] | None
    following: _Following | None


class _Order(NamedTuple):
    """All that a blank actor needs, so a restart takes no protocol. It fetches what it lacks."""

    setup: Any
    weights: Any
    version: sg.Version
    seed: int


class _Actor:
    def __init__(self) -> None:
        self._envs: VectorEnv[Any, Any, Any] | None = None
        self._worker: Worker | None = None
        self._version: sg.Version | None = None
        self._follower: sg.Follower | None = None

    def collect(self, order: _Order) -> Batch:
        try:
            return self._collect(order)
        except Exception:
            # The environments may have stopped in mid-step. The next order makes new ones.
            self.close()
            raise

    def _collect(self, order: _Order) -> Batch:
        if self._worker is None:
            self._model, make_envs, steps, act, following = ray.get(order.setup)
            if following:
                location, wait, rules = following
                shared = sys.platform == "linux"
                self._follower = self._model.follow(location, wait=wait, shared=shared, **rules)
            self._envs, self._version = make_envs(), self._model.version
            self._worker = Worker(self._model, self._envs, steps, act=act, seed=order.seed)
        if self._follower:
            return self._worker.collect()
        if order.version != self._version:
            # The driver's model has judged them, by rules that are not known here.
            self._model.restore(ray.get(order.weights), allow_infinite="*")
            self._version = order.version
        # Sequence numbers are local, so only the driver's compare across actors.
        return dataclasses.replace(self._worker.collect(), version=order.version)

    def close(self) -> None:
        envs, self._envs, self._worker = self._envs, None, None
        if self._follower:
            self._follower.close()
        if envs is not None:
            envs.close()
