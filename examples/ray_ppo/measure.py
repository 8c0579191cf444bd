"""Measures what a batch of CartPole costs an actor, the driver and Ray, in CPU time and bytes."""

import pickle
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gymnasium as gym
import loopback
import numpy as np
import psutil
import steadygraph as sg
from steadygraph.ray import Workers
from steadygraph.rollout import Worker

POLICY = Path(__file__).parents[1] / "cartpole/policy.onnx"
ROUNDS = 5


def greedy(outputs: sg.Outputs) -> object:
    return outputs["logits"].argmax(-1)


def load() -> sg.Model:
    model = sg.load(POLICY, threads=1)
    model.restore(POLICY.with_name("checkpoints"))
    return model


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):,.2f} ({min(values):,.2f} to {max(values):,.2f})"


def without_ray(envs: int, steps: int = 2000) -> None:
    worker = Worker(load(), gym.make_vec("CartPole-v1", envs), steps, act=greedy, seed=0)
    alone = gym.make_vec("CartPole-v1", envs)
    alone.reset(seed=0)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        start = time.process_time()
        batch = worker.collect()
        middle = time.process_time()
        for actions in batch.actions:
            alone.step(actions)
        ours.append((middle - start) / steps * 1e6)
        theirs.append((time.process_time() - middle) / steps * 1e6)
    print(f"{envs} envs, µs a step: worker {spread(ours)}, environments alone {spread(theirs)}")


def cpu_seconds() -> dict[str, float]:
    driver = psutil.Process()
    seconds = defaultdict(float, driver=sum(driver.cpu_times()[:2]))
    for process in driver.children(recursive=True):
        seconds["actors" if is_actor(process) else "rest of Ray"] += sum(process.cpu_times()[:2])
    return seconds


def is_actor(process: psutil.Process) -> bool:
    return process.name().startswith("ray::_Actor")


def with_ray(envs: int, steps: int, versions: int = 100) -> None:
    model = load()
    weights = model.weights()
    costs: dict[str, list[float]] = {}
    make_envs = partial(gym.make_vec, "CartPole-v1", envs)
    with Workers(model, make_envs, steps, count=2, act=greedy, seed=0) as workers:
        batch_bytes = len(pickle.dumps(workers.collect()[0]))
        for _ in range(ROUNDS):
            before = cpu_seconds()
            for _ in range(versions):
                model.restore(weights)
                workers.collect()
            for who, seconds in cpu_seconds().items():
                costs.setdefault(who, []).append((seconds - before[who]) / (2 * versions) * 1e3)
        actors = filter(is_actor, psutil.Process().children(recursive=True))
        memory = np.mean([(m.rss, m.uss) for m in (a.memory_full_info() for a in actors)], axis=0)
    print(f"{envs} envs, {steps} steps: {batch_bytes:,} bytes a batch")
    print("  MiB an actor: {:.0f} resident, {:.0f} its own".format(*memory / 2**20))
    for who, milliseconds in costs.items():
        print(f"  ms a batch, {who}: {spread(milliseconds)}")


if __name__ == "__main__":
    for count in (1, 16, 256):
        without_ray(count)
    with loopback.cluster(nodes=2, cpus=1):
        with_ray(envs=16, steps=64)
        with_ray(envs=64, steps=128)
