"""The conditions on sizes under which a trace holds, such as that of a branch on the batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import islice, permutations, product
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias
from unittest.mock import patch

import sympy
import torch

from steadygraph._errors import ExportError
from steadygraph._exporter.signature import Call, length_of

Sizes: TypeAlias = Mapping[str, int]
Guard: TypeAlias = Any
"""A condition in SymPy, over the names of the dynamic axes."""

NEAR = 256
"""Sizes are searched one by one this far from the example's, and beyond by a guard's numbers."""
MAX_ELEMENTS = 1 << 22
"""The most elements in the inputs and outputs of a trial that is further away than `NEAR`."""


class Guards(NamedTuple):
    """All that tracing assumed."""

    branches: list[Guard]
    """What the module's own code asked about sizes."""
    others: list[Guard]
    """What PyTorch's functions asked. Most of it only chose between equivalent kernels."""

    def hold(self, sizes: Sizes) -> bool:
        return all(holds(guard, sizes) for guard in (*self.branches, *self.others))


class Branches:
    """Collects the conditions on sizes that Python code branches on while it is traced."""

    def __init__(self) -> None:
        self.taken: list[Any] = []

    def noted(self, unless: Callable[[], bool]) -> AbstractContextManager[object]:
        self.taken.clear()
        decide, thread = torch.SymBool.__bool__, get_ident()

        def noting(condition: torch.SymBool) -> bool:
            outcome: bool = decide(condition)
            if get_ident() == thread and not unless():
                self.taken.append(
                    condition.node.expr if outcome else sympy.Not(condition.node.expr)
                )
            return outcome

        return patch.object(torch.SymBool, "__bool__", noting)


def symbol(name: str) -> Any:  # noqa: ANN401
    return sympy.Symbol(name, integer=True, nonnegative=True)


def of_trace(program: torch.export.ExportedProgram, call: Call, branches: Branches) -> Guards:
    nodes = {node.name: node for node in program.graph.nodes}
    inputs = [nodes[name].meta["val"] for name in program.graph_signature.user_inputs]
    symbols, declared, guards = {name: symbol(name) for name in call.sizes}, {}, []
    for tensor, axes in zip(inputs, call.axes, strict=True):
        for axis, text in axes.items():
            traced = tensor.shape[axis].node
            declared[traced._expr] = length_of(text, symbols)
            guards.append(sympy.Eq(traced._expr, traced.expr))
    if not declared:
        return Guards([], [])
    known = traced.shape_env
    for length, bounds in known.var_to_range.items():
        if length in declared:
            guards.append(length >= bounds.lower)
            guards += [length <= bounds.upper] if bounds.upper.is_Integer else []
    guards += [sympy.Eq(length, other) for length, other in known.replacements.items()]
    guards += [guard.expr for guard in known.guards]
    guards += [one.expr for asserts in known.deferred_runtime_asserts.values() for one in asserts]

    def in_own_names(guards: Sequence[Any]) -> list[Guard]:
        # The others are about tensors' values, which the runtime checks itself.
        named = (one.xreplace(declared) for one in guards if one.free_symbols <= set(declared))
        parts = (part for one in named for part in sympy.And.make_args(sympy.to_nnf(one, False)))
        return [part for part in dict.fromkeys(parts) if part.free_symbols]

    return Guards(in_own_names(branches.taken), in_own_names(guards))


def holds(guard: Guard, sizes: Sizes) -> bool:
    try:
        return bool(guard.xreplace({symbol(name): sympy.Integer(n) for name, n in sizes.items()}))
    except (ZeroDivisionError, AssertionError, TypeError):
        return False


def needed(
    guards: Guards, call: Call, elements: int, is_right: Callable[[Sizes], bool]
) -> list[str]:
    """The conditions on sizes without which the file may be wrong, in the runtime's syntax.

    At the example's sizes, the inputs and outputs have this many `elements`.
    """
    example, kept = call.sizes, []
    is_right_at = cache(lambda lengths: is_right(dict(zip(example, lengths, strict=True))))

    def is_affordable(sizes: Sizes) -> bool:
        growth = math.prod(max(1, sizes[name] / size) for name, size in example.items())
        is_near = all(sizes[name] < size + NEAR for name, size in example.items())
        return is_near or elements * growth <= MAX_ELEMENTS

    for guard in (*guards.branches, *guards.others):
        tried = violating_sizes(guard, example)
        if guard in guards.branches:
            # A real branch may agree on any values that are tried. But libraries take shortcuts
            # for a single step and for an empty cache, and must not be refused those.
            may_drop = all(min(sizes.values()) <= 1 for sizes in tried)
        else:
            may_drop = all(map(is_affordable, tried))
        if not (tried and may_drop and all(is_right_at(tuple(sizes.values())) for sizes in tried)):
            if not holds(guard, call.given_sizes):
                raise ExportError(
                    f"the module takes another path where {guard} is false, as in the example, "
                    "and no size below 2 can be traced; leave that axis out of `dynamic_axes`"
                )
            kept += conditions(guard, example)
    return list(dict.fromkeys(kept))


def violating_sizes(guard: Guard, example: Sizes) -> list[Sizes]:
    """Sizes that break a guard: the nearest on each axis and one beyond, or else the smallest."""
    names = [name for name in example if symbol(name) in guard.free_symbols]
    numbers = sorted(abs(int(n)) + step for n in guard.atoms(sympy.Integer) for step in (0, 1, 2))
    found: list[Sizes] = []
    for name, size in ((name, example[name]) for name in names):
        above = [*range(size + 1, size + NEAR), *(n for n in numbers if n >= size + NEAR)]
        for steps in (range(size - 1, -1, -1), above):
            changed = ({**example, name: step} for step in steps)
            if nearest := next((sizes for sizes in changed if not holds(guard, sizes)), None):
                beyond = {
                    **example,
                    name: max(0, nearest[name] + 3 * (1 if steps is above else -1)),
                }
                found += [nearest] if holds(guard, beyond) else [nearest, beyond]
    lengths = product(range(3), repeat=min(len(names), 4))
    small = ({**example, **dict(zip(names, own, strict=False))} for own in lengths)
    return found or [*islice((sizes for sizes in small if not holds(guard, sizes)), 8)]


def conditions(guard: Guard, example: Sizes) -> list[str]:
    if isinstance(guard, sympy.And):
        return [text for part in guard.args for text in conditions(part, example)]
    if isinstance(guard, sympy.Or):
        return conditions(next(part for part in guard.args if holds(part, example)), example)
    for length, least in permutations(guard.args, 2) if isinstance(guard, sympy.Eq) else ():
        # A slice that was not cut short is recorded as `min(512, seq) = seq`.
        if type(least).__name__ == "Min" and length in least.args:
            return [f"{formatted(length)} <= {formatted(n)}" for n in least.args if n != length]
    try:
        if guard.rel_op in ("==", "!="):
            return [as_comparison(guard.lhs - guard.rhs, guard.rel_op.replace("==", "="))]
        return [as_comparison(guard.lts - guard.gts + int(guard.rel_op in ("<", ">")), "<=")]
    except (AttributeError, ValueError):
        raise ExportError(
            f"the traced module is right only where {guard}, which a run cannot check; leave that "
            "axis out of `dynamic_axes`"
        ) from None


def as_comparison(difference: Any, sign: str) -> str:  # noqa: ANN401
    """Writes `difference sign 0`, with the negative terms moved to the right."""
    terms = sympy.Add.make_args(sympy.expand(difference, deep=False))
    right = -sympy.Add(*(term for term in terms if term.could_extract_minus_sign()))
    return f"{formatted(sympy.Add(*terms, right))} {sign} {formatted(right)}"


def formatted(length: Any) -> str:  # noqa: ANN401
    """A sum of products, with no brackets but those of `floor_div`, `min` and `max`."""
    kind, parts = type(length).__name__, length.args
    if length.is_Integer or length.is_Symbol:
        return str(length)
    if kind in ("FloorDiv", "CleanDiv"):
        return f"floor_div({formatted(parts[0])}, {formatted(parts[1])})"
    if kind in ("Min", "Max"):
        rest = type(length)(*parts[1:])
        return f"{kind.lower()}({formatted(parts[0])}, {formatted(rest)})"
    if kind in ("Mod", "PythonMod"):
        quotient = sympy.Symbol(f"floor_div({formatted(parts[0])}, {formatted(parts[1])})")
        return f"max(0, {formatted(parts[0] - quotient * parts[1])})"
    if kind == "Pow" and parts[1].is_Integer and parts[1] > 0 and not parts[0].is_Add:
        return "*".join([formatted(parts[0])] * int(parts[1]))
    if (expanded := sympy.expand(length, deep=False)) != length:
        return formatted(expanded)
    if kind in ("Add", "Mul"):
        return (" + " if kind == "Add" else "*").join(map(formatted, parts))
    raise ValueError(kind)
