"""Nested weights, inputs and outputs as named arrays, and back."""

# The trees are of libraries that may not be installed.
# ruff: noqa: ANN401

import copy
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steadygraph._arrays import children, flatten, is_float, is_tensor
from steadygraph._errors import ExportError, quoted, summary
from steadygraph._exporter.comparison import Array

Arrays = dict[str, Array]


def as_array(name: str, tensor: Any) -> Array:
    """A copy on the host. Floats become float32, which they are computed in."""
    try:
        array = np.asarray(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ExportError(
            f"`{name}` cannot be read as an array ({summary(error)}); leave it out"
        ) from error
    if not (is_float(array.dtype.name) or array.dtype.kind in "biu"):
        raise ExportError(f"`{name}` holds {array.dtype}, and not real numbers; leave it out")
    return array.astype(np.float32 if is_float(array.dtype.name) else array.dtype, order="C")


def named(tensors: Iterable[tuple[str, Any]]) -> Arrays:
    listed = list(tensors)
    if twice := [name for name, count in Counter(name for name, _ in listed).items() if count > 1]:
        raise ExportError(f"several tensors are called {quoted(twice)}; give each its own name")
    return {name: as_array(name, tensor) for name, tensor in listed}


def named_parts(kind: str, tree: Any, names: Sequence[str] | None = None) -> Arrays:
    """The arrays of the inputs or outputs. A mapping's have its keys, and others have `kind`."""
    found = list(flatten(tree if isinstance(tree, Mapping) else {kind: tree}))
    if not found:
        raise ExportError(f"the {kind} is a {type(tree).__name__} with no array in it")
    if names is None:
        return named(found)
    names = [names] if isinstance(names, str) else names
    if len(names) != len(found):
        raise ExportError(
            f"`{kind}_names` has {len(names)} names for {quoted(name for name, _ in found)}"
        )
    return named(zip(names, (tensor for _, tensor in found), strict=True))


def filled(tree: Any, tensors: Iterator[Any]) -> Any:
    """A copy of the tree that has other tensors, which come in the order of `flatten`."""
    if is_tensor(tree):
        return next(tensors)
    if next(flatten(tree), None) is None:
        return tree
    parts = {key: filled(child, tensors) for key, child in children(tree)}
    kind: Any = type(tree)
    if isinstance(tree, list | tuple):
        return getattr(kind, "_make", kind)(parts.values())
    if isinstance(tree, dict):
        # The constructor of a subclass, such as `defaultdict`, may take something else.
        mapping = copy.copy(tree)
        mapping.update(parts)
        return mapping
    if isinstance(tree, Mapping):
        return kind(parts)
    instance = copy.copy(tree)
    for field, part in parts.items():
        # The dataclass may be frozen.
        object.__setattr__(instance, field, part)
    return instance


def weights_tree(weights: Any) -> Mapping[Any, Any]:
    """The weights as a mapping in which `restore` and `publish` would find all of them."""
    if isinstance(weights, str | os.PathLike):
        return read_checkpoint(Path(weights))
    if not isinstance(weights, Mapping):
        raise ExportError(
            f"the weights must be a mapping or a checkpoint's path, and not a "
            f'{type(weights).__name__}; wrap them, as in `{{"policy": weights}}`'
        )
    if jax := sys.modules.get("jax"):
        hidden = {
            type(node).__name__
            for node in opaque_nodes(weights)
            if any(map(is_tensor, jax.tree.leaves(node)))
        }
        if hidden:
            raise ExportError(
                f"some weights are inside a {quoted(sorted(hidden))}, where no checkpoint would "
                "have them; use only mappings, lists, tuples and dataclasses"
            )
    return weights


def opaque_nodes(tree: Any) -> Iterator[Any]:
    """Yields what `flatten` passes over."""
    if not is_tensor(tree):
        parts = [child for _, child in children(tree)]
        yield from (node for part in parts for node in opaque_nodes(part)) if parts else [tree]


def read_checkpoint(path: Path) -> Arrays:
    """The command converts every format that a restore reads, and keeps the keys."""
    from safetensors.numpy import load_file

    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "weights.safetensors")
        files = [str(path.absolute()), str(converted)]
        command = [sys.executable, "-m", "steadygraph", "convert", *files]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise ExportError(f"the weights cannot be read: {done.stderr.strip()}")
        # The other keys are a trainer's own state, which a restore passes over.
        return {k: v for k, v in load_file(converted).items() if not k.startswith("steadygraph.")}
