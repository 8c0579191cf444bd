"""A module's call as ONNX sees it: flat, named tensors in and out."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from steadygraph._errors import ExportError, quoted, summary
from steadygraph._exporter.borrowing import portable
from steadygraph._exporter.target import argument_names, owning_module

FACTOR = r"(?:\d+|[^\W\d]\w*)"
LENGTH = re.compile(rf"(?=.*[^\W\d]){FACTOR}(?: *[-+*] *{FACTOR})*")
"""A name, or a sum of products of names and numbers, such as `past + seq`."""


class Call:
    """A module, or one of its methods, with its example arguments."""

    def __init__(
        self,
        target: Callable[..., Any],
        args: object,
        kwargs: Mapping[str, Any],
        names: Sequence[str] | None,
        dynamic_axes: Mapping[str, Mapping[int, str]] | None,
    ) -> None:
        self.module = owning_module(target)
        self._target = target
        positional = args if isinstance(args, tuple) else (args,)
        labelled = dict(zip(argument_names(target, len(positional)), positional, strict=True))
        self._positional = list(labelled)
        found, self._structure = pytree.tree_flatten_with_path(labelled | dict(kwargs))
        self._leaves = [leaf for _, leaf in found]
        self._slots = [
            slot
            for slot, leaf in enumerate(self._leaves)
            if isinstance(leaf, torch.Tensor | np.ndarray)
        ]
        if not self._slots:
            raise ExportError("the example arguments hold no tensor")
        self.names = choose_names("input", names, [found[slot][0] for slot in self._slots])
        # Clones, since the tracer takes one tensor passed twice for one input.
        given = [portable(torch.as_tensor(self._leaves[slot])).clone() for slot in self._slots]
        self.axes = resolve_axes(dict(zip(self.names, given, strict=True)), dynamic_axes)
        self.given_sizes = self._measure(given)
        # The tracer builds a size of 0 or 1 into the graph, even on an axis that it calls dynamic.
        self.sizes = {name: max(size, 2) for name, size in self.given_sizes.items()}
        self.example = self.resized(given, self.sizes)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        leaves = pytree.tree_leaves(self._invoke(inputs))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def name_outputs(self, names: Sequence[str] | None) -> list[str]:
        """Runs the example to learn what the module returns."""
        try:
            with torch.no_grad():
                result = self._invoke([tensor.clone() for tensor in self.example])
        except Exception as error:
            raise ExportError(
                f"the module fails on the example, with dynamic sizes {self.sizes}: "
                f"{summary(error)}. If an axis cannot vary, leave it out of `dynamic_axes`"
            ) from error
        found, _ = pytree.tree_flatten_with_path({"output": result})
        paths = [path for path, leaf in found if isinstance(leaf, torch.Tensor)]
        if not paths:
            raise ExportError(f"the module returns a {type(result).__name__} with no tensor in it")
        return choose_names("output", names, paths)

    def resized(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        """Repeats or drops entries along the dynamic axes, so that the values stay valid."""
        result = []
        for tensor, axes in zip(inputs, self.axes, strict=True):
            for axis, text in axes.items():
                if tensor.shape[axis] == 0:
                    tensor = tensor.new_zeros((*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]))
                places = torch.arange(length_of(text, sizes)) % tensor.shape[axis]
                tensor = tensor.index_select(axis, places)
            result.append(tensor.contiguous())
        return result

    def _invoke(self, inputs: Sequence[torch.Tensor]) -> object:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, inputs, strict=True):
            leaves[slot] = tensor
        arguments = pytree.tree_unflatten(leaves, self._structure)
        positional = [arguments.pop(name) for name in self._positional]
        return self._target(*positional, **arguments)

    def _measure(self, inputs: Sequence[torch.Tensor]) -> dict[str, int]:
        found = [
            (text, tensor.shape[axis], f"axis {axis} of `{name}`")
            for name, tensor, axes in zip(self.names, inputs, self.axes, strict=True)
            for axis, text in axes.items()
        ]
        sizes: dict[str, int] = {}
        for text, length, where in sorted(found, key=lambda one: not one[0].isidentifier()):
            if text.isidentifier():
                sizes.setdefault(text, length)
            try:
                expected = length_of(text, sizes)
            except KeyError as name:
                raise ExportError(
                    f"`{text}` on {where} needs an axis whose length is {name} alone"
                ) from None
            if expected != length:
                raise ExportError(
                    f"`{text}` is {length} on {where} but {expected} before that; name the axes "
                    "that vary in `dynamic_axes`"
                )
        return sizes


def length_of(text: str, sizes: Mapping[str, Any]) -> Any:  # noqa: ANN401
    """The value of a `LENGTH`, as a number or, if the sizes are symbols, as an expression."""
    terms = re.findall(r"([-+]?)([^-+]+)", text.replace(" ", ""))
    return sum(
        math.prod(
            (int(factor) if factor.isdigit() else sizes[factor] for factor in term.split("*")),
            start=-1 if sign == "-" else 1,
        )
        for sign, term in terms
    )


def listed(names: Iterable[str]) -> list[str]:
    """Takes a lone string as one name rather than as its letters."""
    return [names] if isinstance(names, str) else list(names)


def choose_names(kind: str, given: Sequence[str] | None, paths: Sequence[Any]) -> list[str]:
    """The names given, or else ones made from each tensor's place among dicts and tuples."""
    whole = [[path_step(step) for step in path] for path in paths]
    short = [
        ".".join(steps[1:] if steps[1:] and steps[1][0].isalpha() else steps) for steps in whole
    ]
    default = short if len(set(short)) == len(short) else [".".join(steps) for steps in whole]
    names = default if given is None else listed(given)
    if len(names) != len(default):
        raise ExportError(
            f"`{kind}_names` has {len(names)} names for {len(default)} tensors: {quoted(default)}"
        )
    if len(set(names)) != len(names) or not all(names):
        raise ExportError(f"`{kind}_names` must be distinct and not empty: {quoted(names)}")
    return names


def path_step(step: object) -> str:
    return str(
        next(getattr(step, field) for field in ("key", "idx", "name") if hasattr(step, field))
    )


def resolve_axes(
    inputs: Mapping[str, torch.Tensor], given: Mapping[str, Mapping[int, str]] | None
) -> list[dict[int, str]]:
    if given is None:
        return [{0: "batch"} if tensor.ndim else {} for tensor in inputs.values()]
    for name, axes in given.items():
        if name not in inputs:
            raise ExportError(f"`dynamic_axes` names `{name}`, but the inputs are {quoted(inputs)}")
        rank = inputs[name].ndim
        if not isinstance(axes, Mapping) or not all(
            axis in range(-rank, rank) and isinstance(size, str) and LENGTH.fullmatch(size)
            for axis, size in axes.items()
        ):
            raise ExportError(
                f"`dynamic_axes` gives {axes!r} for `{name}`, which has {rank} axes; "
                'expected axes with names or sums, such as {0: "batch", 1: "past + seq"}'
            )
    return [
        {axis % tensor.ndim: size for axis, size in given.get(name, {}).items()}
        for name, tensor in inputs.items()
    ]
