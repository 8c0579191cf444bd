"""Gymnasium's spaces as the extension takes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from steadygraph._errors import ArgumentError, InputError, NonFiniteError
from steadygraph.rollout._arrays import Array

WHOLE = "obs"
# In an ONNX file an input cannot share its name with an output or a weight.
TAKEN_NAMES = {"actions", "sampled_actions", "log_probs", "logits", "values", "log_std"}


@dataclass(frozen=True)
class Part:
    """One array of an observation. `path` has the keys that lead to it."""

    path: tuple[str | int, ...]
    kind: Literal["floats", "image", "discrete", "multi_discrete"]
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        """Its name in a `rollout.Batch`."""
        return ".".join(map(str, self.path))

    @property
    def name(self) -> str:
        """Its name as an input."""
        return f"{WHOLE}.{self.key}" if self.key in TAKEN_NAMES else self.key or WHOLE

    def of(self, observation: Any) -> Any:  # noqa: ANN401
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise InputError(f"the observation has no part `{self.key}`") from None
        return observation


@dataclass(frozen=True)
class Action:
    kind: Literal["floats", "discrete", "multi_discrete"]
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    cast_to: np.dtype[Any] | None = None
    choices: Array | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Spaces:
    parts: tuple[Part, ...]
    action: Action

    @classmethod
    def of(cls, env: gym.Env[Any, Any]) -> Spaces:
        """Raises `ArgumentError` for a space that no agent supports."""
        return cls(tuple(parts_of(env.observation_space, ())), action_of(env.action_space))

    def batched(self, observations: object) -> tuple[list[Array], bool]:
        """The parts with an axis for the batch, and whether they had one."""
        arrays = [np.asarray(part.of(observations)) for part in self.parts]
        is_batch = arrays[0].shape != self.parts[0].shape
        for index, part in enumerate(self.parts):
            array = arrays[index] if is_batch else arrays[index][None]
            if array.ndim == 0 or array.shape[1:] != part.shape:
                raise InputError(
                    f"`{part.name}` has the shape {arrays[index].shape}, which is not "
                    f"{part.shape} or a batch of that"
                )
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise NonFiniteError(f"`{part.name}` holds a NaN or an infinity")
            if part.sizes:
                array = array.reshape(len(array), len(part.sizes))
                if ((array < 0) | (array >= part.sizes)).any():
                    raise InputError(f"`{part.name}` holds a number that is outside its space")
            arrays[index] = array[:, 0] if part.kind == "discrete" else array
        return arrays, is_batch


def parts_of(space: spaces.Space[Any], path: tuple[str | int, ...]) -> Iterator[Part]:
    subject = f"the observation's `{'.'.join(map(str, path))}`" if path else "the observation space"
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space) > 0:
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(inner, (*path, key))
    elif isinstance(space, spaces.Discrete):
        yield Part(path, "discrete", (), sizes_of(space, subject))
    elif isinstance(space, spaces.MultiDiscrete):
        yield Part(path, "multi_discrete", space.shape, sizes_of(space, subject))
    elif is_image(space):
        yield Part(path, "image", space.shape or ())
    elif isinstance(space, spaces.Box | spaces.MultiBinary) and 0 not in space.shape:
        yield Part(path, "floats", space.shape)
    else:
        raise ArgumentError(
            f"{subject} is {space}, which is not supported; observations are made of Box, "
            "Discrete, MultiDiscrete and MultiBinary, in any Dict or Tuple"
        )


def is_image(space: spaces.Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or space.low.size == 0:
        return False
    return bool(len(space.shape) > 1 and (space.low == 0).all() and (space.high == 255).all())


def action_of(space: spaces.Space[Any]) -> Action:
    subject = "the action space"
    if isinstance(space, spaces.Discrete):
        sizes = sizes_of(space, subject)
        return Action("discrete", (), sizes, choices=np.arange(space.n, dtype=space.dtype))
    if isinstance(space, spaces.MultiDiscrete):
        cast_to = None if space.dtype == np.int64 else space.dtype
        return Action("multi_discrete", space.shape, sizes_of(space, subject), cast_to=cast_to)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and space.low.size > 0:
        low, high = (tuple(bound.ravel().tolist()) for bound in inner_bounds(space))
        cast_to = None if space.dtype == np.float32 else space.dtype
        return Action("floats", space.shape, low=low, high=high, cast_to=cast_to)
    raise ArgumentError(
        f"{subject} is {space}, which is not supported; actions are Discrete, MultiDiscrete or a "
        "Box of floats"
    )


def inner_bounds(space: spaces.Box) -> tuple[Array, Array]:
    """The bounds in float32, rounded inwards so that a clipped action lies in the space."""
    with np.errstate(over="ignore"):
        low, high = space.low.astype(np.float32), space.high.astype(np.float32)
    return (
        np.where(low < space.low, np.nextafter(low, high), low),
        np.where(high > space.high, np.nextafter(high, low), high),
    )


def sizes_of(space: spaces.Discrete[Any] | spaces.MultiDiscrete, subject: str) -> tuple[int, ...]:
    if np.any(space.start != 0):
        raise ArgumentError(
            f"{subject} is {space}, and a `start` other than 0 is not supported; shift it with "
            "Gymnasium's TransformObservation or TransformAction"
        )
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(sizes).tolist())


def as_array(value: object, dtype: str) -> Array:
    """The extension calls it for a value that is not already a dense array of the right type."""
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"{value!r:.60} is not made of numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        array = np.array(given, dtype, order="C")
    if array.dtype.kind != "f" and (array != given).any():
        raise ValueError(f"{given.dtype} values such as {given[array != given][0]} are not {dtype}")
    return array
