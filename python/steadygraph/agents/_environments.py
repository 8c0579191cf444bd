"""Making an agent's environments, in this process or in worker processes."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
import gymnasium as gym

from steadygraph import _native
from steadygraph._errors import ArgumentError, summary
from steadygraph.agents._spaces import Spaces

Env: TypeAlias = gym.Env[Any, Any]
EnvSource: TypeAlias = str | Callable[[], Env] | Env

log = logging.getLogger("steadygraph")

MOST_EVALUATION_ENVS = 16
# An Atari episode may last 27,000 steps.
MOST_EVALUATION_STEPS = 30_000
FACTORY_FILE = ".factory"
FAILURE_FILE = ".failure"
# A worker finds modules where this process does, and never runs the user's main program.
WORKER_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from steadygraph.agents._worker import main; main(sys.argv[1], int(sys.argv[2]))"
)


def make_envs(factory: Callable[[], object], count: int, spaces: Spaces | None) -> list[Env]:
    """Makes environments that all have these spaces. After a failure none is left open."""
    envs: list[Env] = []
    with contextlib.ExitStack() as on_failure:
        for _ in range(count):
            env = factory()
            if not isinstance(env, gym.Env):
                raise ArgumentError(
                    f"the factory gave a {type(env).__name__}, and must give one gymnasium.Env; "
                    "for several, pass `n_envs`"
                )
            if any(env.unwrapped is other.unwrapped for other in envs):
                raise ArgumentError("the factory must make a new environment in each call")
            on_failure.callback(env.close)
            own = Spaces.of(env)
            if own != (spaces or own):
                raise ArgumentError("the factory's environments differ in their spaces")
            envs.append(env)
        on_failure.pop_all()
    return envs


def close_all(envs: list[Env]) -> None:
    while envs:
        envs.pop().close()


def remove_in(process: int, folder: Path) -> None:
    if process == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


class StepLimit(gym.Wrapper[Any, Any, Any, Any]):
    """Ends an evaluation's episode, since a greedy policy may go in a circle for ever."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._steps, self.has_cut = 0, False

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps == MOST_EVALUATION_STEPS and not (terminated or truncated):
            truncated = self.has_cut = True
        if terminated or truncated:
            self._steps = 0
        return observation, reward, terminated, truncated, info


class Environments:
    """They start with the first `learn`, and go on from one to the next."""

    def __init__(self, source: EnvSource, count: int, workers: int, patience: float) -> None:
        self.count, self._workers, self._patience = count, workers, patience
        self._given = source if isinstance(source, gym.Env) else None
        if self._given is not None and (count > 1 or workers):
            raise ArgumentError(
                "with `n_envs` or `workers`, pass an id or a function that makes an environment"
            )
        if count % max(workers, 1):
            raise ArgumentError(f"`workers`, {workers}, must divide `n_envs`, {count}")
        self._factory = factory_of(source)
        try:
            self._envs = make_envs(self._factory, 1, None)
        except (gym.error.UnregisteredEnv, ModuleNotFoundError) as cause:
            if not isinstance(source, str):
                raise
            raise ArgumentError(f"Gymnasium has no `{source}`: {cause}") from None
        first = self._envs[0]
        self.spaces, self.spec = Spaces.of(first), first.spec
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self._is_running = False
        self._folder: Path | None = None
        if workers:
            close_all(self._envs)
            if isinstance(source, str) and self.spec is not None:
                # The id may have been registered in this process alone.
                self._factory = factory_of(self.spec)
            self._pickled = pickled((self._factory, self.spaces))

    def start(self, agent: _native.Agent, seed: int) -> None:
        if self._is_running:
            return
        if self._workers:
            self._folder = Path(tempfile.mkdtemp(prefix="steadygraph-workers-"))
            self._remove_folder = weakref.finalize(self, remove_in, os.getpid(), self._folder)
            (self._folder / FACTORY_FILE).write_bytes(self._pickled)
            arguments = ["-c", WORKER_PROGRAM, str(self._folder), str(self._workers), *sys.path]
            command, counts = (sys.executable, arguments), (self._workers, self.count)
            agent.use_workers(command, self._folder, counts, seed, self._patience)
        else:
            self._envs += self.make(self.count - len(self._envs))
            agent.use_envs(self._envs, self.spaces, seed)
        self._is_running = True

    def make(self, count: int) -> list[Env]:
        """New environments, or else the one that the agent was given."""
        if self._given is not None:
            return [self._given][:count]
        envs = make_envs(self._factory, count, self.spaces)
        if any(env.unwrapped is own.unwrapped for env in envs for own in self._envs):
            raise ArgumentError("the factory must make a new environment in each call")
        return envs

    def play(
        self, agent: _native.Agent, episodes: int, epsilon: float | None, seeds: Iterator[int]
    ) -> list[float]:
        """The returns of so many episodes, in environments that take no part in training."""
        if self._given is not None:
            self.stop(agent)
        envs = self.make(min(episodes, self.count, MOST_EVALUATION_ENVS))
        has_limit = self.spec is not None and self.spec.max_episode_steps is not None
        limited = [] if has_limit else [StepLimit(env) for env in envs]
        returns: list[float] = []
        try:
            while (left := episodes - len(returns)) > 0:
                returns += agent.play(
                    [*(limited or envs)][:left], self.spaces, epsilon, next(seeds)
                )
        finally:
            self._close(envs)
        if any(env.has_cut for env in limited):
            log.warning(
                "an evaluation's episode was ended after %d steps; for another limit, register the "
                "environment with `max_episode_steps`",
                MOST_EVALUATION_STEPS,
            )
        return returns

    def failure(self) -> BaseException | None:
        """The exception that an environment has raised in a worker, if it can be rebuilt here."""
        if self._folder is not None:
            with contextlib.suppress(Exception):
                return pickle.loads((self._folder / FAILURE_FILE).read_bytes())
        return None

    def stop(self, agent: _native.Agent) -> None:
        if self._folder is not None:
            # This tells the workers that they end on purpose.
            (self._folder / FACTORY_FILE).unlink(missing_ok=True)
        agent.release()
        self._is_running = False
        if self._folder is not None:
            self._remove_folder()
            self._folder = None
        self._close(self._envs)

    def _close(self, envs: list[Env]) -> None:
        # An environment that was given is its owner's to close.
        if self._given is None:
            close_all(envs)


def factory_of(source: object) -> Callable[[], object]:
    if isinstance(source, str | gym.envs.registration.EnvSpec):
        # The collector checks each step itself.
        return functools.partial(gym.make, source, disable_env_checker=True)
    if isinstance(source, gym.Env):
        return lambda: source
    if not callable(source):
        raise ArgumentError(
            f"`env` is a {type(source).__name__}; pass a Gymnasium id, or a function that makes "
            "one environment, and their number as `n_envs`"
        )
    return source


def pickled(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as cause:
        message = f"`workers` needs a factory that can be pickled: {summary(cause)}"
        raise ArgumentError(message) from cause
