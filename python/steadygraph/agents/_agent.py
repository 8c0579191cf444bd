"""What PPO, SAC and DQN share."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import os
import secrets
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from steadygraph import _native
from steadygraph._devices import devices
from steadygraph._errors import ArgumentError, Error
from steadygraph._model import Model, Settings, name_of
from steadygraph._restorable import restore_into
from steadygraph._rules import Location, Rules
from steadygraph.agents import _reporting, _sb3_archive, _settings
from steadygraph.agents._batches import fields_of
from steadygraph.agents._environments import Environments, EnvSource
from steadygraph.agents._folder import Folder
from steadygraph.agents._networks import graph_of
from steadygraph.agents._settings import count, number
from steadygraph.rollout import Batch

if TYPE_CHECKING:
    from steadygraph._model import Weights
    from steadygraph._records import RestoreReport
    from steadygraph.rollout._arrays import Array

log = logging.getLogger("steadygraph")

Callback = Callable[[Any], object]
POLICIES = (None, "MlpPolicy", "CnnPolicy", "MultiInputPolicy")
MOST_SECONDS_BETWEEN_LOGS = 10.0


class Options(TypedDict, total=False):
    """The settings that all agents take. `Agent` describes them."""

    policy: str | None
    policy_kwargs: Mapping[str, Any] | None
    network: Location | Model | Sequence[Location | Model] | None
    normalize: bool | Mapping[str, Any]
    workers: int
    patience: float
    device: object
    precision: object
    threads: int | None
    stats_window_size: int
    tensorboard_log: Location | None
    verbose: int


class Evaluation(NamedTuple):
    """The mean and the standard deviation of the episodes' returns."""

    mean: float
    std: float


class Agent:
    """What `PPO`, `SAC` and `DQN` share. An agent is for one thread at a time.

    It learns in rounds. Each collects steps in all environments, and then trains on them natively.

    Args:
        env: A Gymnasium id, or a function that makes one environment. With `n_envs=1` it may be an
            environment itself, which evaluation then uses too.
        n_envs: The number of environments that are stepped together.
        seed: Makes the training repeat. By default it is random.
        dir: A folder for checkpoints that workers can follow, `policy.onnx`, the replay buffer and
            the logs. If it has a checkpoint, the agent resumes from it.
        policy: "MlpPolicy" flattens images too. By default, those of at least 36 by 36 go through
            the Atari network. "CnnPolicy" insists on that, and "MultiInputPolicy" is the default.
        policy_kwargs: `net_arch`, `activation_fn` as a name or a class, `features_extractor_kwargs`
            for the Atari network's width; `ortho_init` and `log_std_init` for PPO; `n_critics`.
        network: Your own exported network, as a path or a model, in place of the default one.
        normalize: Whether to normalise observations and rewards as `VecNormalize` does, or a dict
            with its `norm_obs`, `norm_reward`, `clip_obs` and `clip_reward`.
        workers: The number of processes that step the environments. With 0, this one does.
        patience: The seconds that a worker may take for a round before it is replaced. The
            default is 300.
        device: Where it trains: "cpu", which is the default, "cuda", "cuda:N", or "auto".
        precision: As for `steadygraph.load`.
        threads: The most for a training step. The default is one per core.
        stats_window_size: The number of episodes whose mean return is logged. The default is 100.
        tensorboard_log: A folder under which TensorBoard's logs go, and not in `dir`.
        verbose: With 1, each log is also a line on standard output.

    Attributes:
        num_timesteps: The steps that the environments have taken, those before a resume included.
        observation_space: That of one environment.
        action_space: That of one environment.
    """

    _ALGORITHM: ClassVar[str]
    _POLICY_DEFAULTS: ClassVar[Mapping[str, Any]]
    _CRITIC_KEY: ClassVar[str] = ""

    def __init__(
        self,
        env: EnvSource,
        n_envs: int,
        seed: int | None,
        dir: Location | None,
        options: Options,
        *,
        settings: dict[str, Any],
        steps: int,
        schedules: Mapping[str, _settings.Schedule],
    ) -> None:
        """`settings` are the algorithm's own, and `steps` are each environment's in a round."""
        own = [name for name in inspect.signature(type(self)).parameters if name != "options"]
        _settings.refuse_unknown(options, [*own, *Options.__annotations__], self._ALGORITHM)
        self.n_envs, self.num_timesteps = n_envs, 0
        self._round_timesteps = steps * n_envs
        self._seed = secrets.randbits(62) if seed is None else count("seed", seed, 0)
        self._random = np.random.default_rng(self._seed)
        self._schedules = {name: _settings.schedule(name, it) for name, it in schedules.items()}
        self._scheduled: dict[str, float] = {}
        self._verbose = options.get("verbose", 0)
        self._tensorboard_log = options.get("tensorboard_log")
        self._events: _native.EventFile | None = None
        window = count("stats_window_size", options.get("stats_window_size", 100))
        self._episodes: deque[tuple[float, int]] = deque(maxlen=window)
        self._episode_count = 0
        self._measured: dict[str, float] = {}
        # Where this process's calls of `learn` have led. A resumed agent is ahead of that.
        self._planned_timesteps = 0
        self._is_learning = False

        settings = {**settings, **self._network_settings(options), "seed": self._seed}
        settings |= _settings.normalization(options.get("normalize", False))
        settings["transitions"] = self._round_timesteps
        runtime = self._runtime_settings(options).options()
        workers = count("workers", options.get("workers", 0), 0)
        patience = number("patience", options.get("patience", 300), 0.1)
        self._envs = Environments(env, n_envs, workers, patience)
        self.observation_space = self._envs.observation_space
        self.action_space = self._envs.action_space
        self._check_action_space()
        networks = self._networks(options.get("network"))
        self._inner = _native.Agent(self._ALGORITHM, self._envs.spaces, networks, settings, runtime)
        self._folder = None if dir is None else Folder(self._inner, dir)
        self._activation: str | None = None if networks else settings["activation_fn"]
        if self._folder is not None:
            self._resume(self._folder.path)

    def _network_settings(self, options: Options) -> dict[str, Any]:
        policy, given = options.get("policy"), _settings.typed(options.get("policy_kwargs"))
        if policy not in POLICIES:
            raise ArgumentError(
                f"`policy` {policy!r} is not one of {', '.join(map(str, POLICIES[1:]))}; for a "
                "network of your own, export it and pass `network`"
            )
        settings = _settings.architecture(given, self._POLICY_DEFAULTS, self._CRITIC_KEY)
        if options.get("network") is not None and (policy or set(given or ()) - {"log_std_init"}):
            raise ArgumentError("`network` replaces `policy` and `policy_kwargs`; leave those out")
        return {**settings, "policy": policy or ""}

    def _runtime_settings(self, options: Options) -> Settings:
        device = str(options.get("device", "cpu"))
        if device == "auto":
            device = devices()[:2][-1].device
        precision = name_of(options.get("precision", "f32"))
        return Settings(device, {}, {}, False, options.get("threads"), precision=precision)

    def _check_action_space(self) -> None:
        """Refuses a space that the algorithm cannot learn."""

    def _networks(self, given: object) -> list[_native.Graph]:
        return [] if given is None else [graph_of(given, self._envs.spaces.action)]

    def _resume(self, path: Path) -> None:
        identity = {"algorithm": self._ALGORITHM, "activation": self._activation or "your own"}
        if self._envs.spec is not None:
            identity["environment"] = self._envs.spec.id
        try:
            self.num_timesteps, notes = self._inner.open_folder(path, identity)
        except Error as cause:
            if "does not fit" in str(cause):
                hint = "`policy`, `policy_kwargs`, `normalize` and SAC's `ent_coef`"
                cause.add_note(f"To resume, give the {hint} that the agent was trained with.")
            raise
        if self.num_timesteps:
            log.info("resumed at timestep %d from %s", self.num_timesteps, path)
        for note in notes:
            log.warning("%s", note)

    def learn(
        self,
        total_timesteps: int,
        callback: Callback | Iterable[Callback] | None = None,
        log_interval: int | None = None,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool | None = None,
        *,
        eval_freq: int | None = None,
        n_eval_episodes: int = 10,
    ) -> Self:
        """Trains for so many timesteps, rounded up to whole rounds.

        The timesteps that an agent resumed with count towards them, so running a killed program
        again does just the rest of its work. With `dir`, it saves at the end and after Ctrl-C.

        Args:
            total_timesteps: Over all environments.
            callback: A function, or several, that is given the agent after each round. If it
                returns False, the training ends.
            log_interval: The rounds between two logs for PPO, by default 1, and the episodes for
                SAC and DQN, by default 4.
            tb_log_name: The run's name under `tensorboard_log`. The default is the algorithm's.
            reset_num_timesteps: Whether the schedules start again. If false, they span all the
                timesteps so far too, and a resumed agent takes `total_timesteps` more. Checkpoints
                are ordered by `num_timesteps`, so that never falls.
            progress_bar: By default there is one if standard error is a terminal.
            eval_freq: The timesteps between two greedy evaluations, which are logged.
            n_eval_episodes: The episodes of each evaluation.

        Raises:
            NonFiniteError: An environment gave a NaN or an infinity. No checkpoint has it.
        """
        callbacks = callbacks_of(callback)
        rounds = -(-count("total_timesteps", total_timesteps, 0) // self._round_timesteps)
        first = self._planned_timesteps if reset_num_timesteps else self.num_timesteps
        span = range(first if reset_num_timesteps else 0, first + rounds * self._round_timesteps)
        interval = None if log_interval is None else count("log_interval", log_interval)
        every = None if eval_freq is None else count("eval_freq", eval_freq)
        evaluation = every, count("n_eval_episodes", n_eval_episodes)
        if rounds and self.num_timesteps >= span.stop:
            log.warning("the resumed agent has %d timesteps; ask for more", self.num_timesteps)
        bar = None
        if sys.stderr is not None and (
            sys.stderr.isatty() if progress_bar is None else progress_bar
        ):
            bar = _reporting.ProgressBar(span.start, span.stop)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._learning(tb_log_name, span.stop - self.num_timesteps))
            if bar is not None:
                stack.callback(bar.end_line)
            try:
                self._take_rounds(span, callbacks, interval, evaluation, bar)
            finally:
                self._planned_timesteps = min(span.stop, self.num_timesteps)
        return self

    @contextlib.contextmanager
    def _learning(self, run_name: str | None, timesteps: int) -> Iterator[None]:
        """Holds the folder, and opens the logs."""
        if self._is_learning:
            raise ArgumentError("the agent is learning already, so a callback cannot make it learn")
        try:
            self._inner.reserve(max(timesteps, 0))
        except Error as cause:
            cause.args = (f"{cause}; lower `buffer_size`",)
            raise
        with contextlib.ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(self._folder.locked(lambda: self.num_timesteps))
                self._folder.save_if_due(self.num_timesteps, time.monotonic())
            if self._events is None and self._tensorboard_log is not None:
                folder = _reporting.new_run_folder(
                    self._tensorboard_log, run_name or self._ALGORITHM
                )
                self._events = _native.EventFile(folder, self.num_timesteps)
            elif self._events is None and self._folder is not None:
                self._events = _native.EventFile(self._folder.path, self.num_timesteps)
            self._is_learning = True
            stack.callback(setattr, self, "_is_learning", False)
            yield

    def _take_rounds(
        self,
        span: range,
        callbacks: Sequence[Callback],
        log_interval: int | None,
        evaluation: tuple[int | None, int],
        bar: _reporting.ProgressBar | None,
    ) -> None:
        started, first, (eval_freq, episodes) = time.monotonic(), self.num_timesteps, evaluation
        logged, logged_at, goes_on = self._log_count(), started, self.num_timesteps < span.stop
        while goes_on:
            self._explore(1 - (self.num_timesteps - span.start) / len(span))
            self._collect()
            self._train(None, max(0.0, 1 - (self.num_timesteps - span.start) / len(span)))
            now = time.monotonic()
            self._measured["time/fps"] = (self.num_timesteps - first) / (now - started)
            evaluates = (
                eval_freq is not None and self.num_timesteps % eval_freq < self._round_timesteps
            )
            if evaluates:
                self._measured[_reporting.EVALUATION] = self.evaluate(episodes).mean
            goes_on = self.num_timesteps < span.stop
            for callback in callbacks:
                # A comparison of NumPy's numbers gives its own False.
                answer = callback(self)
                goes_on &= answer is not False and answer is not np.False_
            is_due = self._log_count() >= logged + (log_interval or self._LOG_INTERVAL)
            is_late = log_interval is None and now > logged_at + MOST_SECONDS_BETWEEN_LOGS
            if is_due or is_late or evaluates or not goes_on:
                self._log(has_evaluated=evaluates, bar=bar)
                logged, logged_at = self._log_count(), now
            if bar is not None and (now >= bar.next_redraw or not goes_on):
                bar.draw(self.num_timesteps, self.metrics)
            if self._folder is not None:
                self._folder.save_if_due(self.num_timesteps, now)

    _LOG_INTERVAL: ClassVar[int] = 1

    def _log_count(self) -> int:
        """What `log_interval` counts."""
        return self.num_timesteps // self._round_timesteps

    def _explore(self, remaining: float) -> None:
        """Sets how the next round explores."""

    def _collect(self) -> None:
        try:
            self._envs.start(self._inner, (self._seed + self.num_timesteps * 0x9E3779B1) % 2**64)
            episodes, notes = self._inner.collect()
        except BaseException as cause:
            failure = self._envs.failure() if isinstance(cause, Error) else None
            # The environments may have stopped in mid-step, so the next round makes new ones.
            with contextlib.suppress(Exception):
                self._envs.stop(self._inner)
            if failure is not None:
                raise failure from None
            raise
        self.num_timesteps += self._round_timesteps
        self._add_episodes(episodes)
        for note in notes:
            log.warning("%s", note)

    def _add_episodes(self, episodes: Sequence[tuple[float, int]]) -> None:
        self._episodes.extend(episodes)
        self._episode_count += len(episodes)

    def _train(self, batches: list[dict[str, Any]] | None, remaining: float) -> None:
        for name, schedule in self._schedules.items():
            if (value := schedule(remaining)) != self._scheduled.get(name):
                self._inner.set(name, value)
                self._scheduled[name] = value
        self._inner.learn(batches)

    def _log(self, *, has_evaluated: bool, bar: _reporting.ProgressBar | None) -> None:
        metrics = self.metrics
        if self._verbose:
            if bar is not None:
                bar.end_line()
            print(_reporting.summary(self.num_timesteps, metrics), flush=True)
        new = [it for it in metrics.items() if has_evaluated or it[0] != _reporting.EVALUATION]
        if self._events is not None:
            self._events.add(self.num_timesteps, new)
        if self._folder is not None:
            self._inner.log_to_folder(self.num_timesteps, new)

    def update(self, batches: Iterable[Batch], progress_remaining: float = 1.0) -> Self:
        """Learns one round from batches that you have collected, as on a Ray cluster.

        Args:
            batches: From `steadygraph.rollout.Worker`s. For PPO they must have run the file of
                `export(path, deterministic=False)`, which gives the log-probabilities.
            progress_remaining: What the schedules are given, from 1 to 0.
        """
        batches = [batches] if isinstance(batches, Batch) else list(batches)
        remaining = number("progress_remaining", progress_remaining, 0, 1)
        needs_log_probs = self._ALGORITHM == "PPO"
        fields = [fields_of(batch, self._envs.spaces, needs_log_probs) for batch in batches]
        timesteps = sum(int(batch.valid.sum()) for batch in batches)
        with self._learning(None, timesteps):
            self._train(fields, remaining)
            self._planned_timesteps = self.num_timesteps = self.num_timesteps + timesteps
            self._add_episodes(
                [(total, 0) for it in batches for total in it.episode_returns.tolist()]
            )
            self._log(has_evaluated=False, bar=None)
        return self

    @property
    def metrics(self) -> dict[str, float]:
        """The latest figures under the names that they are logged by, such as `train/loss`."""
        metrics = {f"train/{name}": value for name, value in self._inner.metrics()}
        metrics |= {f"train/{name}": value for name, value in self._scheduled.items()}
        metrics["train/n_updates"] = self._inner.steps()
        if self._episodes:
            returns, lengths = zip(*self._episodes, strict=True)
            metrics[_reporting.RETURN] = sum(returns) / len(returns)
            # The batches of `update` do not tell the lengths.
            if all(lengths):
                metrics["rollout/ep_len_mean"] = sum(lengths) / len(lengths)
        return metrics | self._measured

    def predict(self, observations: object, deterministic: bool = True) -> Array:
        """Gives the actions for a batch of observations, or the action for a single one.

        The observations are as the environment gives them: the agent normalises them itself.
        """
        arrays, is_batch = self._envs.spaces.batched(observations)
        action = self._envs.spaces.action
        actions = self._choose(arrays, deterministic).reshape(len(arrays[0]), *action.shape)
        if action.cast_to is not None:
            actions = actions.astype(action.cast_to)
        return actions if is_batch else actions[0]

    def _choose(self, arrays: list[Array], deterministic: bool) -> Array:
        return self._inner.predict(arrays, not deterministic)

    def _exploration_epsilon(self) -> float | None:
        """The probability of a random action, or None for an agent that samples from its policy."""
        return None

    def evaluate(
        self, n_eval_episodes: int = 10, deterministic: bool = True, seed: int | None = None
    ) -> Evaluation:
        """Plays episodes in new environments. `seed` decides how they start."""
        episodes = count("n_eval_episodes", n_eval_episodes)
        random = self._random if seed is None else np.random.default_rng(count("seed", seed, 0))
        epsilon = 0.0 if deterministic else self._exploration_epsilon()
        seeds = (int(random.integers(2**62)) for _ in itertools.count())
        returns = self._envs.play(self._inner, episodes, epsilon, seeds)
        return Evaluation(float(np.mean(returns)), float(np.std(returns)))

    def weights(self) -> Weights:
        """A copy of the weights by name, with the statistics of `normalize`."""
        return self._inner.weights()

    def restore(
        self, checkpoint: Location | Mapping[str, Any], **rules: Unpack[Rules]
    ) -> RestoreReport:
        """Takes just the weights from any checkpoint or mapping, with the rules of `Model.restore`.

        The default networks have Stable-Baselines3's names, so its `.zip` files fit too.

        Raises:
            ArgumentError: The agent has resumed from `dir`, and has not yet caught up with it.
        """
        if self._planned_timesteps < self.num_timesteps:
            raise ArgumentError(
                f"the agent has resumed at timestep {self.num_timesteps}, and a restore would "
                "replace what it has learnt; restore only `if agent.num_timesteps == 0`, or give "
                "it a new `dir`"
            )
        if isinstance(checkpoint, str | os.PathLike) and (
            theirs := _sb3_archive.settings_of(checkpoint)
        ):
            own, usual = self.weights().keys(), self._POLICY_DEFAULTS["activation_fn"]
            _sb3_archive.check(theirs, self._activation, usual, own)
            rules = _sb3_archive.with_its_rules(rules, own)
        return restore_into(self._inner.restore, self._inner.assign, checkpoint, rules)

    def save(self, path: Location) -> None:
        """Writes a safetensors file for `restore` and exported models. To resume, use `dir`."""
        if self._folder is not None and self._folder.contains(path):
            raise ArgumentError(
                f"{path} is in the agent's `dir`, where followers and a resume would take it for "
                "the newest checkpoint; save it elsewhere"
            )
        self._inner.save(path)

    def export(self, path: Location, deterministic: bool = True) -> None:
        """Writes the policy as an ONNX file that maps a batch of observations to `actions`.

        Args:
            path: The file. It restores from this agent's checkpoints and `weights()`.
            deterministic: If false, the file samples, and PPO's also gives what `update` needs.
        """
        self._inner.export(path, not deterministic)

    @property
    def worker_ids(self) -> list[int]:
        """The process ids of the workers that are running."""
        return self._inner.worker_ids()

    def close(self) -> None:
        """Closes the environments, ends the workers, and tells the followers of `dir` to end."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._events = None
        self._envs.stop(self._inner)
        if self._folder is not None:
            self._folder.close(has_finished=kind is None)

    def __reduce__(self) -> str:
        raise TypeError("an agent cannot be pickled; use `dir`, `save` or `export`")

    def __repr__(self) -> str:
        return f"<steadygraph.agents.{self._ALGORITHM} at timestep {self.num_timesteps}>"


def callbacks_of(given: Callback | Iterable[Callback] | None) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    for callback in callbacks:
        if not callable(callback):
            raise ArgumentError(
                f"`callback` must be a function of the agent, and not a {type(callback).__name__}"
            )
    return callbacks
