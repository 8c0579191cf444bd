"""Trains PPO on CartPole, with Ray actors that collect the experience. Needs no PyTorch."""

import argparse
import math
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import loopback
import ray
import steadygraph as sg
from steadygraph.agents import PPO
from steadygraph.ray import Workers

ENV, ENVS, STEPS = "CartPole-v1", 16, 64
SOLVED, MOST_UPDATES = 475, 300


def train(count: int, seed: int, kill_at: int | None = None) -> bool:
    """Returns whether the mean return of the last 100 episodes reached CartPole's threshold."""
    agent = PPO(ENV, seed=seed, learning_rate=1e-3, batch_size=512, gamma=0.98, gae_lambda=0.8)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.onnx")
        agent.export(path, deterministic=False)
        model = sg.load(path, threads=1)

    make_envs = partial(gym.make_vec, ENV, ENVS)
    with Workers(model, make_envs, STEPS, count=count, seed=seed) as workers:
        for step in range(MOST_UPDATES):
            model.restore(agent.weights(), step=step)
            if step == kill_at:
                print("killing an actor")
                ray.kill(workers.actors[-1], no_restart=False)
            batches = workers.collect()
            assert all(batch.version.step == step for batch in batches)
            mean = agent.update(batches).metrics["rollout/ep_rew_mean"]
            print(f"update {step}: mean return {mean:.1f}")
            if mean >= SOLVED:
                print(f"solved after {agent.num_timesteps:,} steps")
                return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="a Ray cluster; by default two nodes start on loopback")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-at", type=int, metavar="UPDATE", help="when to kill an actor")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    cpus = math.ceil(args.workers / 2)
    with ray.init(args.address) if args.address else loopback.cluster(nodes=2, cpus=cpus):
        solved = train(args.workers, args.seed, args.kill_at)
    sys.exit(None if solved else f"not solved in {MOST_UPDATES} updates")


if __name__ == "__main__":
    main()
