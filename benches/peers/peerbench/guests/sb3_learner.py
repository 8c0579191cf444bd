"""Stable-Baselines3's agents, or those of SBX, which has its interface and computes with JAX."""

import importlib
from typing import Any

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from .learner import Learn, serve


def make(task: dict[str, Any]) -> Learn:
    torch.set_num_threads(task["threads"])
    algorithm = getattr(importlib.import_module(task["module"]), task["algorithm"])
    envs = make_vec_env(task["env"], task["envs"], seed=0)
    model = algorithm("MlpPolicy", envs, seed=0, device="cpu", **task["settings"])
    # The default logger makes a folder, even when it has nothing to write.
    model.set_logger(Logger(None, []))
    return lambda timesteps: model.learn(timesteps, reset_num_timesteps=False).num_timesteps


if __name__ == "__main__":
    serve(make)
