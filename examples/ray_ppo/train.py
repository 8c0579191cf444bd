"""Trains PPO on CartPole in PyTorch, with Ray actors that collect on steadygraph."""

import argparse
import math
import sys
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import gymnasium as gym
import loopback
import numpy as np
import ray
import steadygraph as sg
import torch
from steadygraph.ray import Workers
from steadygraph.rollout import Batch
from torch import nn
from torch.distributions import Categorical

ENVS, STEPS = 16, 64
GAMMA, LAMBDA, CLIP = 0.98, 0.8, 0.2
EPOCHS, MINIBATCHES = 10, 4
SOLVED, EPISODES, MOST_UPDATES = 475, 100, 300


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    """`forward` is what the actors run, sampling included."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = mlp(2)

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        choice = Categorical(logits=self.logits(obs))
        actions = choice.sample()
        return {"actions": actions, "log_probs": choice.log_prob(actions)}


@torch.no_grad()
def transitions(batch: Batch, critic: nn.Module) -> list[torch.Tensor]:
    """Observations, actions, their log-probabilities, advantages and value targets."""
    obs = torch.tensor(batch.observations)
    values = critic(obs)[..., 0].numpy()
    # A truncated episode would have gone on, so only a terminated one is worth nothing more.
    ahead = critic(torch.tensor(batch.next_observations()))[..., 0].numpy() * ~batch.terminated
    advantages = batch.rewards + GAMMA * ahead - values
    goes_on = ~(batch.terminated | batch.truncated)
    for step in reversed(range(STEPS - 1)):
        advantages[step] += GAMMA * LAMBDA * goes_on[step] * advantages[step + 1]
    log_probs = batch.extras["log_probs"]
    columns = (batch.observations, batch.actions, log_probs, advantages, advantages + values)
    return [torch.tensor(column[batch.valid]) for column in columns]


def update(
    policy: Policy, critic: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> None:
    columns = zip(*(transitions(batch, critic) for batch in batches), strict=True)
    obs, actions, old_log_probs, advantages, targets = map(torch.cat, columns)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs)).chunk(MINIBATCHES):
            log_probs = Categorical(logits=policy.logits(obs[rows])).log_prob(actions[rows])
            ratio = (log_probs - old_log_probs[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratio * advantages[rows], clipped * advantages[rows])
            error = critic(obs[rows])[:, 0] - targets[rows]
            optimizer.zero_grad()
            (error.square().mean() - gain.mean()).backward()
            optimizer.step()


def train(count: int, seed: int, kill_at: int | None = None) -> bool:
    """Returns whether the mean return of the last episodes reached CartPole's threshold."""
    torch.manual_seed(seed)
    policy, critic = Policy(), mlp(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=1e-3)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.onnx")
        sg.export(policy, torch.zeros(1, 4), path)
        model = sg.load(path, threads=1)

    returns: deque[float] = deque(maxlen=EPISODES)
    make_envs = partial(gym.make_vec, "CartPole-v1", ENVS)
    with Workers(model, make_envs, STEPS, count=count, seed=seed) as workers:
        for step in range(MOST_UPDATES):
            model.restore(policy.state_dict(), step=step)
            if step == kill_at:
                print("killing an actor")
                ray.kill(workers.actors[-1], no_restart=False)
            batches = workers.collect()
            assert all(batch.version.step == step for batch in batches)
            returns.extend(np.concatenate([batch.episode_returns for batch in batches]))
            mean = np.mean(returns)
            print(f"update {step}: mean return {mean:.1f}")
            if len(returns) == EPISODES and mean >= SOLVED:
                print(f"solved after {(step + 1) * count * ENVS * STEPS:,} steps")
                return True
            update(policy, critic, optimizer, batches)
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
    torch.set_num_threads(1)
    cpus = math.ceil(args.workers / 2)
    with ray.init(args.address) if args.address else loopback.cluster(nodes=2, cpus=cpus):
        solved = train(args.workers, args.seed, args.kill_at)
    sys.exit(None if solved else f"not solved in {MOST_UPDATES} updates")


if __name__ == "__main__":
    main()
