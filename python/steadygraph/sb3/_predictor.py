"""`predict` as a module that can be traced, and the weights that feed it."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from inspect import signature
from types import MappingProxyType

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from steadygraph import _export
from steadygraph._errors import ExportError
from steadygraph.sb3._observations import PLAIN, Preprocessing

LSTM_STATE: Mapping[str, str] = MappingProxyType({"lstm_h": "next_lstm_h", "lstm_c": "next_lstm_c"})
"""The `state` to load a recurrent policy with, so that each session keeps its own."""


def export(
    model: BaseAlgorithm, path: str | os.PathLike[str], *, deterministic: bool = False
) -> None:
    """Writes a file whose output `actions` is what `model.predict` returns.

    Its input is `obs`, or one per key of a dict, with a leading batch axis. It takes them as they
    are before the `VecNormalize` and `VecTransposeImage` of the model's environment. A recurrent
    policy also takes `episode_starts` and `LSTM_STATE`, and a maskable one `action_mask`.

    Args:
        model: It need not be trained. Load a saved one with its `env`, if that had such wrappers.
        path: The file to write.
        deterministic: As for `predict`. Otherwise the file samples, from the session's seed.

    Raises:
        ExportError: As `steadygraph.export` does.
    """
    predictor = Predictor(model, deterministic)
    # An off-policy algorithm keeps a raw observation with or without that wrapper.
    on_policy = isinstance(model, OnPolicyAlgorithm)
    if on_policy and model.get_env() is None and model._last_original_obs is not None:
        raise ExportError(
            "the model was trained under `VecNormalize` but has no environment, so the file would "
            "not normalise observations; load it with `env=VecNormalize.load(...)`"
        )
    example = predictor.example()
    outputs = ["actions", *(LSTM_STATE.values() if predictor.recurrent else ())]
    axes = {name: {int(name in LSTM_STATE): "batch"} for name in example}
    with traceable_distributions(predictor):
        _export.export(predictor, example, path, list(example), outputs, dynamic_axes=axes)


def state_dict(model: BaseAlgorithm) -> dict[str, torch.Tensor]:
    """The policy's state dict, with the `VecNormalize` statistics and exploration rate of now."""
    return dict(extended_policy(model).state_dict())


def extended_policy(model: BaseAlgorithm) -> nn.Module:
    """A view of the policy that also holds what else `predict` depends on.

    Inside it, and not beside it, so that the policy's own keys stay as SB3 saves them.
    """
    if not isinstance(model, BaseAlgorithm):
        raise ExportError(f"expected an algorithm such as PPO, not a {type(model).__name__}")
    policy = copy.copy(model.policy)
    policy._modules, policy._buffers = dict(policy._modules), dict(policy._buffers)
    policy.add_module("vec_env", Preprocessing(model.get_env(), model.observation_space))
    if (rate := getattr(model, "exploration_rate", None)) is not None:
        policy.register_buffer("exploration_rate", torch.tensor(float(rate)))
    return policy


class Predictor(nn.Module):
    def __init__(self, model: BaseAlgorithm, deterministic: bool) -> None:
        super().__init__()
        self.policy = extended_policy(model)
        self.deterministic = deterministic
        # By signature, so that sb3-contrib need not be installed.
        arguments = signature(self.policy._predict).parameters
        self.recurrent = "lstm_states" in arguments
        self.masked = "action_masks" in arguments
        if self.recurrent:
            self.policy._process_sequence = lstm_step
        space = model.action_space
        if isinstance(space, spaces.Box):
            for name, bound in (("low", space.low), ("high", space.high)):
                self.register_buffer(name, torch.tensor(bound).float(), persistent=False)

    def example(self, batch: int = 2) -> dict[str, torch.Tensor]:
        inputs = self.policy.vec_env.example(batch)
        if self.recurrent:
            layers, _, width = self.policy.lstm_hidden_state_shape
            inputs["episode_starts"] = torch.arange(batch) == 0
            inputs |= {name: torch.zeros(layers, batch, width) for name in LSTM_STATE}
        if self.masked:
            choices = self.policy.action_net.out_features
            inputs.setdefault("action_mask", torch.ones(batch, choices, dtype=torch.bool))
        return inputs

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        policy = self.policy
        obs = policy.vec_env(inputs)
        if not isinstance(policy.observation_space, spaces.Dict):
            obs = obs[PLAIN]
        state = ()
        if self.recurrent:
            before = tuple(inputs[name] for name in LSTM_STATE)
            starts = inputs["episode_starts"]
            actions, state = policy._predict(obs, before, starts, deterministic=self.deterministic)
        else:
            mask = {"action_masks": inputs["action_mask"]} if self.masked else {}
            actions = policy._predict(obs, deterministic=self.deterministic, **mask)
        return self.for_env(actions.reshape(-1, *policy.action_space.shape)), *state

    def for_env(self, actions: torch.Tensor) -> torch.Tensor:
        policy = self.policy
        if isinstance(policy.action_space, spaces.Box):
            if policy.squash_output:
                return self.low + 0.5 * (actions + 1.0) * (self.high - self.low)
            return actions.maximum(self.low).minimum(self.high)
        if hasattr(policy, "exploration_rate") and not self.deterministic:
            like, choices = actions.float(), int(policy.action_space.n)
            random = (torch.rand_like(like) * choices).clamp(max=choices - 1).long()
            return torch.where(torch.rand_like(like) < policy.exploration_rate, random, actions)
        return actions


def lstm_step(
    features: torch.Tensor, state: tuple[torch.Tensor, ...], starts: torch.Tensor, lstm: nn.LSTM
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Stands in for sb3-contrib's, which branches on whether any episode starts."""
    state = tuple(torch.where(starts[None, :, None], 0.0, part) for part in state)
    output, state = lstm(features[None], state)
    return output[0], state


@contextmanager
def traceable_distributions(module: nn.Module) -> Iterator[None]:
    """Lends copies, since a distribution keeps its last tensors, which would be the tracer's."""
    with ExitStack() as undo:
        for part in module.modules():
            if (original := getattr(part, "action_dist", None)) is not None:
                undo.callback(setattr, part, "action_dist", original)
                part.action_dist = lent = copy.copy(original)
                if isinstance(lent, StateDependentNoiseDistribution):
                    draw_afresh(lent)
        yield


def draw_afresh(sde: StateDependentNoiseDistribution) -> None:
    """gSDE's noise is a matrix that the trainer redraws. In the file it would never change."""

    def get_noise(latent_sde: torch.Tensor) -> torch.Tensor:
        return sde.distribution.stddev * torch.randn_like(sde.distribution.mean)

    vars(sde)["get_noise"] = get_noise
