"""Proximal policy optimization."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from steadygraph._rules import Location
from steadygraph.agents._agent import Agent, Options
from steadygraph.agents._environments import EnvSource
from steadygraph.agents._settings import Schedule, count, env_count, flag, norm_limit, number


class PPO(Agent):
    """Proximal policy optimization, for `Discrete`, `MultiDiscrete` and `Box` actions.

    `Agent` has its methods and its other settings. A `network` of your own gives the logits, or the
    means of a `Box`, and then the value. For a `Box`, a third output may be the log of the standard
    deviation.

    A schedule is a number, a function of the progress that remains from 1 to 0, or a text such as
    "lin_3e-4", which falls from that number to 0.

    Args:
        learning_rate: Adam's. It may be a schedule.
        n_steps: The steps of each environment in a round.
        batch_size: The size of a minibatch. A remainder is spread over the others.
        n_epochs: The passes over a round's steps.
        gamma: The discount factor.
        gae_lambda: The lambda of generalised advantage estimation.
        clip_range: How far from 1 the ratio of probabilities may move. It may be a schedule.
        clip_range_vf: How far a value may move. It may be a schedule.
        normalize_advantage: Whether each minibatch's advantages are standardised.
        ent_coef: The weight of the entropy.
        vf_coef: The weight of the value loss.
        max_grad_norm: The norm to which the gradients are clipped.
        target_kl: Ends a round's training once the KL divergence is 1.5 times this.
    """

    _ALGORITHM = "PPO"
    _CRITIC_KEY = "vf"
    _POLICY_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "activation_fn": "tanh",
        "ortho_init": True,
        "log_std_init": 0.0,
    }

    def __init__(
        self,
        env: EnvSource,
        n_envs: int = 1,
        seed: int | None = None,
        dir: Location | None = None,
        *,
        learning_rate: Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: Schedule = 0.2,
        clip_range_vf: Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        target_kl: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        n_envs = env_count(n_envs)
        schedules = {"learning_rate": learning_rate, "clip_range": clip_range}
        if clip_range_vf is not None:
            schedules["clip_range_vf"] = clip_range_vf
        normalizes = flag("normalize_advantage", normalize_advantage)
        settings = {
            "batch_size": count("batch_size", batch_size, 2 if normalizes else 1),
            "n_epochs": count("n_epochs", n_epochs),
            "gamma": number("gamma", gamma, 0, 1),
            "gae_lambda": number("gae_lambda", gae_lambda, 0, 1),
            "clips_values": clip_range_vf is not None,
            "normalize_advantage": normalizes,
            "ent_coef": number("ent_coef", ent_coef),
            "vf_coef": number("vf_coef", vf_coef),
            "max_grad_norm": norm_limit(max_grad_norm),
            "target_kl": None if target_kl is None else number("target_kl", target_kl),
        }
        steps = count("n_steps", n_steps)
        super().__init__(
            env, n_envs, seed, dir, options, settings=settings, steps=steps, schedules=schedules
        )
