"""The conditions on sizes under which a trace holds, such as that of a branch on the batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice, permutations, product
from typing import Any, TypeAlias

import sympy
import torch

from steadygraph._errors import ExportError
from steadygraph._exporter.signature import Call, length_of

Sizes: TypeAlias = Mapping[str, int]
Guard: TypeAlias = Any
"""A condition in SymPy, over the names of the dynamic axes."""

FURTHEST_TRIED = 256
"""A condition that only sizes further above the example's break is kept untried, since those may take long to run."""


def symbol(name: str) -> Any:  # noqa: ANN401
    return sympy.Symbol(name, integer=True, nonnegative=True)


def of_trace(program: torch.export.ExportedProgram, call: Call) -> list[Guard]:
    """All that tracing assumed. Much of it only chose between PyTorch's equivalent kernels."""
    nodes = {node.name: node for node in program.graph.nodes}
    inputs = [nodes[name].meta["val"] for name in program.graph_signature.user_inputs]
    symbols, declared, guards = {name: symbol(name) for name in call.sizes}, {}, []
    for tensor, axes in zip(inputs, call.axes, strict=True):
        for axis, text in axes.items():
            traced = tensor.shape[axis].node
            declared[traced._expr] = length_of(text, symbols)
            guards.append(sympy.Eq(traced._expr, traced.expr))
    if not declared:
        return []
    known = traced.shape_env
    for length, bounds in known.var_to_range.items():
        if length in declared:
            guards.append(length >= bounds.lower)
            guards += [length <= bounds.upper] if bounds.upper.is_Integer else []
    guards += [sympy.Eq(length, other) for length, other in known.replacements.items()]
    guards += [guard.expr for guard in known.guards]
    guards += [one.expr for asserts in known.deferred_runtime_asserts.values() for one in asserts]
    # The others are about tensors' values, which the runtime checks itself.
    guards = [guard.xreplace(declared) for guard in guards if guard.free_symbols <= set(declared)]
    parts = (part for guard in guards for part in sympy.And.make_args(sympy.to_nnf(guard, False)))
    return [part for part in dict.fromkeys(parts) if part.free_symbols]


def holds(guard: Guard, sizes: Sizes) -> bool:
    try:
        return bool(guard.xreplace({symbol(name): sympy.Integer(n) for name, n in sizes.items()}))
    except (ZeroDivisionError, AssertionError, TypeError):
        return False


def needed(guards: Sequence[Guard], example: Sizes, is_right: Callable[[Sizes], bool]) -> list[str]:
    """As the runtime reads them, those without which the file has not been seen to be right."""
    verdicts: dict[tuple[int, ...], bool] = {}

    def is_right_at(sizes: Sizes) -> bool:
        if (key := tuple(sizes.values())) not in verdicts:
            verdicts[key] = is_right(sizes)
        return verdicts[key]

    kept = []
    for guard in guards:
        tried = breaches(guard, example)
        alone = [s for s in tried if all(holds(g, s) for g in guards if g is not guard)]
        if not (tried and all(map(is_right_at, alone or tried))):
            kept += conditions(guard, example)
    return list(dict.fromkeys(kept))


def breaches(guard: Guard, example: Sizes) -> list[Sizes]:
    """The nearest sizes that break it along each axis, or else the smallest along several."""
    names = [name for name in example if symbol(name) in guard.free_symbols]
    found: list[Sizes] = []
    for name, size in ((name, example[name]) for name in names):
        for steps in (range(size - 1, -1, -1), range(size + 1, size + FURTHEST_TRIED)):
            changed = ({**example, name: step} for step in steps)
            found += islice((sizes for sizes in changed if not holds(guard, sizes)), 1)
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
            return [f"{written(length)} <= {written(n)}" for n in least.args if n != length]
    try:
        if guard.rel_op in ("==", "!="):
            return [f"{written(guard.lhs)} {guard.rel_op.replace('==', '=')} {written(guard.rhs)}"]
        most = guard.gts - int(guard.rel_op in ("<", ">"))
        return [f"{written(guard.lts)} <= {written(most)}"]
    except (AttributeError, ValueError):
        raise ExportError(
            f"the traced module is right only where {guard}, which a run cannot check; leave that "
            "axis out of `dynamic_axes`"
        ) from None


def written(length: Any) -> str:  # noqa: ANN401
    """A sum of products, with no brackets but those of `floor_div`, `min` and `max`."""
    kind, parts = type(length).__name__, length.args
    if length.is_Integer or length.is_Symbol:
        return str(length)
    if kind in ("FloorDiv", "CleanDiv"):
        return f"floor_div({written(parts[0])}, {written(parts[1])})"
    if kind in ("Min", "Max"):
        rest = type(length)(*parts[1:])
        return f"{kind.lower()}({written(parts[0])}, {written(rest)})"
    if kind in ("Mod", "PythonMod"):
        quotient = sympy.Symbol(f"floor_div({written(parts[0])}, {written(parts[1])})")
        return f"max(0, {written(parts[0] - quotient * parts[1])})"
    if kind == "Pow" and parts[1].is_Integer and parts[1] > 0 and not parts[0].is_Add:
        return "*".join([written(parts[0])] * int(parts[1]))
    if (expanded := sympy.expand(length, deep=False)) != length:
        return written(expanded)
    if kind in ("Add", "Mul"):
        return (" + " if kind == "Add" else "*").join(map(written, parts))
    raise ValueError(kind)
