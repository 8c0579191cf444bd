"""`steadygraph train` for a Gymnasium environment. The extension has parsed the arguments."""

from __future__ import annotations

import ast
import json
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygraph import agents
from steadygraph._errors import ArgumentError
from steadygraph.agents import Agent, _reporting

DEFAULT_TIMESTEPS = 1_000_000
QUICK_EPISODES, JUDGING_EPISODES = 5, 100
# Evaluations are spaced so that they take about this share of the time.
EVALUATION_SHARE = 0.1


def setting_of(assignment: str) -> tuple[str, object]:
    """A value is a literal of Python or of JSON, or else text."""
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise ArgumentError(f"--set takes NAME=VALUE, and not {assignment!r}")
    for parse in (json.loads, ast.literal_eval):
        try:
            return name, parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return name, text


@dataclass
class Referee:
    """The callback that ends the training: at the goal, at a limit or after a signal."""

    goal: float | None
    keeps_going: bool
    deadline: float
    most_steps: float
    is_interrupted: bool = False
    evaluation_return: float | None = None
    is_solved: bool = False
    next_evaluation: float = 0.0

    def __call__(self, agent: Agent) -> bool:
        now = time.monotonic()
        if self.goal is not None and now >= self.next_evaluation and not self.is_interrupted:
            self.judge(agent)
            self.next_evaluation = now + max((time.monotonic() - now) / EVALUATION_SHARE, 0.2)
        is_over = (
            self.is_interrupted or now >= self.deadline or agent._inner.steps() >= self.most_steps
        )
        return not is_over and (self.keeps_going or not self.is_solved)

    def judge(self, agent: Agent) -> None:
        """A few episodes decide whether a full evaluation is worth its time."""
        mean = agent.evaluate(QUICK_EPISODES).mean
        if self.goal is not None and mean >= self.goal:
            mean = agent.evaluate(JUDGING_EPISODES).mean
        self.evaluation_return = agent._measured["eval/mean_reward"] = mean
        self.is_solved = self.goal is not None and mean >= self.goal

    def interrupt(self, number: int, frame: object) -> None:
        self.is_interrupted = True
        # A second signal ends the process at once.
        signal.signal(number, signal.SIG_DFL)


def train(given: dict[str, Any]) -> tuple[str, dict[str, object]]:
    own, started = given["gymnasium"], time.monotonic()
    algorithm = own["algorithm"] or "PPO"
    name = f"{given['env']}-{algorithm.lower()}".replace("/", "-").replace(":", "-")
    folder = Path(given["dir"] or Path("runs", name))
    flags = {name: given[name] for name in ("seed", "workers", "device", "precision", "threads")}
    settings = dict(map(setting_of, own["settings"]))
    if taken := settings.keys() & {*flags, "dir", "env"}:
        raise ArgumentError(
            f"`{min(taken)}` has a place of its own on the command line, and no --set"
        )
    settings = {"n_envs": max(given["workers"], 1), **settings, **flags}
    timesteps = DEFAULT_TIMESTEPS if own["timesteps"] is None else own["timesteps"]
    seconds, steps = (
        float("inf") if given[it] is None else given[it] for it in ("seconds", "steps")
    )
    with getattr(agents, algorithm)(given["env"], dir=folder, **settings) as agent:
        goal, resumed_from = agent._envs.spec.reward_threshold, agent.num_timesteps
        referee = Referee(goal, given["keep_going"], started + seconds, steps)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, referee.interrupt)
        if resumed_from < timesteps and (not resumed_from or referee(agent)):
            agent.learn(timesteps, referee)
        if not (referee.is_solved and not referee.keeps_going) and not referee.is_interrupted:
            referee.judge(agent)
        if referee.is_interrupted:
            # Its followers should wait for the run to resume.
            agent._folder.close(has_finished=False)
        metrics, seconds = agent.metrics, time.monotonic() - started

    if referee.is_solved:
        is_new = agent.num_timesteps > resumed_from
        outcome = (
            f"solved in {seconds:.2f} s"
            if is_new
            else "already solved; for a fresh start give another --dir"
        )
    elif agent.num_timesteps >= timesteps:
        outcome = "not solved yet; " * (goal is not None) + "raise --timesteps to go on"
    elif metrics["train/n_updates"] >= steps:
        outcome = "not solved yet; " * (goal is not None) + "raise --steps to go on"
    else:
        outcome = "not solved yet; " * (goal is not None) + "the same command resumes"
    lines = [_reporting.summary(agent.num_timesteps, metrics), outcome]
    return "\n".join([*lines, f"the policy, checkpoints and metrics are in {folder}"]), {
        "timesteps": agent.num_timesteps,
        "step": metrics["train/n_updates"],
        "seconds": seconds,
        "mean_return": metrics.get(_reporting.RETURN),
        "evaluation_return": referee.evaluation_return,
        "solved": referee.is_solved,
        "resumed_from": resumed_from or None,
    }
