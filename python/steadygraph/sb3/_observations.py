"""What a model's vector wrappers do to observations before its policy sees them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)
from torch import nn

from steadygraph._errors import ExportError

PLAIN = "obs"
"""The name of an observation that is no dict."""


class Normalize(nn.Module):
    def __init__(self, wrapper: VecNormalize, statistics: RunningMeanStd) -> None:
        super().__init__()
        self.limit = float(wrapper.clip_obs)
        # The mean is float64. As one float32 it would be off by much of a small spread.
        mean = np.asarray(statistics.mean, np.float32)
        std = np.sqrt(statistics.var + wrapper.epsilon)
        for name, value in {"mean": mean, "mean_rest": statistics.mean - mean, "std": std}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        centred = obs.float() - self.mean - self.mean_rest
        return (centred / self.std).clamp(-self.limit, self.limit)


class ChannelsFirst(nn.Module):
    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return obs.permute(0, 3, 1, 2)


class Preprocessing(nn.Module):
    """A copy of the outermost `VecNormalize` and `VecTransposeImage`, as they are now."""

    def __init__(self, env: VecEnv | None, space: spaces.Space[Any]) -> None:
        super().__init__()
        stages: dict[str, list[nn.Module]] = {key: [] for key in parts(space)}
        while isinstance(env, VecEnvWrapper):
            if isinstance(env, VecNormalize | VecTransposeImage):
                for key, stage in stages_of(env).items():
                    stages[key].insert(0, stage)
            elif env.observation_space != env.venv.observation_space:
                refuse_statistics_under(env)
                break
            env = env.venv
            space = env.observation_space
        self.spaces = parts(space)
        # By position, since a key need not be fit for a module's name.
        self.stages = nn.ModuleList(nn.Sequential(*stages[key]) for key in self.spaces)

    def forward(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {key: run(inputs[key]) for key, run in zip(self.spaces, self.stages, strict=True)}

    def example(self, batch: int) -> dict[str, torch.Tensor]:
        return {
            key: torch.zeros(batch, *(space.shape or ()), dtype=input_type(space))
            for key, space in self.spaces.items()
        }


def parts(space: spaces.Space[Any]) -> dict[str, spaces.Space[Any]]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {PLAIN: space}


def stages_of(wrapper: VecNormalize | VecTransposeImage) -> dict[str, nn.Module]:
    if isinstance(wrapper, VecTransposeImage):
        keys = [] if wrapper.skip else getattr(wrapper, "image_space_keys", [PLAIN])
        return {key: ChannelsFirst() for key in keys}
    if not wrapper.norm_obs:
        return {}
    by_key = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {PLAIN: wrapper.obs_rms}
    return {key: Normalize(wrapper, statistics) for key, statistics in by_key.items()}


def refuse_statistics_under(wrapper: VecEnvWrapper) -> None:
    inner = unwrap_vec_normalize(wrapper)
    if inner is not None and inner.norm_obs:
        name = type(wrapper).__name__
        raise ExportError(
            f"`{name}` changes observations after `VecNormalize`, whose statistics therefore "
            f"cannot go into the file; wrap `VecNormalize` around `{name}` instead"
        )


def input_type(space: spaces.Space[Any]) -> torch.dtype:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return torch.int64
    return torch.uint8 if space.dtype == np.uint8 else torch.float32
