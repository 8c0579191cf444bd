"""Reinforcement learning in any Gymnasium environment. Needs only NumPy and Gymnasium.

    agent = PPO("CartPole-v1", n_envs=8, dir="runs/ppo")
    agent.learn(100_000)
    actions = agent.predict(observations)

The settings have Stable-Baselines3's names and defaults. `help(Agent)` has what the three share.
"""

from steadygraph.agents._agent import Agent, Evaluation
from steadygraph.agents._off_policy import DQN, SAC
from steadygraph.agents._ppo import PPO

__all__ = ["DQN", "PPO", "SAC", "Agent", "Evaluation"]
