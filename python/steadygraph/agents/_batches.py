"""A `rollout.Batch` as the extension takes it."""

from typing import Any

import numpy as np

from steadygraph._errors import ArgumentError
from steadygraph.agents._spaces import Spaces
from steadygraph.rollout import Batch
from steadygraph.rollout._arrays import Array, split


def fields_of(batch: Batch, spaces: Spaces, needs_log_probs: bool) -> dict[str, Any]:
    if not isinstance(batch, Batch):
        raise TypeError(f"expected a `steadygraph.rollout.Batch`, not a {type(batch).__name__}")
    if needs_log_probs and not {"log_probs", "sampled_actions"} <= batch.extras.keys():
        raise ArgumentError(
            "the batch lacks `log_probs` or `sampled_actions`; collect it with the file of "
            "`agent.export(path, deterministic=False)`"
        )

    def parts(observations: object) -> list[Array]:
        given = split(observations)
        return [fitted(it.name, given.get(it.key), it.shape, it.sizes) for it in spaces.parts]

    def fitted(
        name: str, array: Array | None, shape: tuple[int, ...], sizes: tuple[int, ...]
    ) -> Array:
        if array is None or np.shape(array) != (*batch.rewards.shape, *shape):
            raise ArgumentError(f"the batch has no `{name}` of the agent's shape, {shape}")
        if sizes and not (((rows := array.reshape(-1, len(sizes))) >= 0) & (rows < sizes)).all():
            raise ArgumentError(f"the batch's `{name}` holds a number that is outside its space")
        return array

    # The policy's density is of the action that it drew, and the environment got that one clipped.
    actions = batch.extras["sampled_actions"] if needs_log_probs else batch.actions
    return {
        "observations": parts(batch.observations),
        "next_observations": parts(batch.next_observations()),
        "actions": fitted("actions", actions, spaces.action.shape, spaces.action.sizes),
        "log_probs": batch.extras["log_probs"] if needs_log_probs else np.zeros_like(batch.rewards),
        "rewards": batch.rewards,
        "terminated": batch.terminated,
        "truncated": batch.truncated,
        "valid": batch.valid,
        "envs": batch.rewards.shape[1],
    }
