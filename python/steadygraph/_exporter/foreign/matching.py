"""Finds the constants that are copies of weights, and shows that no other depends on any."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from steadygraph._errors import ExportError, quoted
from steadygraph._exporter.comparison import Array
from steadygraph._exporter.foreign.probes import Probes
from steadygraph._exporter.foreign.trees import Arrays

NUMERIC_ATTRIBUTES = (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS, ir.AttributeType.TENSOR)


class FoldedWeightsError(ExportError):
    """The exporter has computed with weights. `keys` are the likeliest ones."""

    keys: tuple[str, ...] = ()


class Constant(NamedTuple):
    """Numbers that a file holds, and the value that they are, unless they are an attribute."""

    label: str
    array: Array
    value: ir.Value | None = None


class Copy(NamedTuple):
    """A constant that is made of weights' elements, and perhaps of fixed ones."""

    constant: Constant
    positions: Array
    """For each element, its place in the row of all weights, or -1 if it is fixed."""

    def for_row(self, row: Array) -> Array:
        """What the constant must be in an export of other weights."""
        array = self.constant.array
        elements = np.where(self.positions >= 0, row[self.positions], array.ravel())
        return elements.astype(array.dtype).reshape(array.shape)


def constants(model: ir.Model) -> Iterator[Constant]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield Constant(str(value.name), value.const_value.numpy(), value)
        for node in graph:
            for name, attribute in node.attributes.items():
                if attribute.type not in NUMERIC_ATTRIBUTES:
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    array = attribute.as_tensor().numpy()
                else:
                    array = np.array(attribute.value, np.float32)
                if node.op_type == "Constant":
                    yield Constant(str(node.outputs[0].name), array, node.outputs[0])
                else:
                    yield Constant(f"{node.op_type}'s {name}", array)


def digest(array: Array) -> bytes:
    return hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).digest()


def match(export: Callable[[Arrays], ir.Model], probes: Probes) -> tuple[ir.Model, list[Copy]]:
    """Gives an export of the numbered probes, with its constants that are copies of weights.

    The copies must predict every number in two more exports. Those are compared by content, since
    some exporters' names and order differ from one call to the next.
    """
    model = export(probes.weights(probes.numbered(), other_integers=False))
    own = list(constants(model))
    copies: dict[int, Copy] | None = None
    for row in probes.other_rows():
        other = export(probes.weights(row, other_integers=True))
        found = {digest(constant.array): constant.label for constant in constants(other)}
        if copies is None:
            changed = [at for at, constant in enumerate(own) if digest(constant.array) not in found]
            copies = {at: copy for at in changed if (copy := as_copy(own[at], probes))}
        expected = [
            digest(copies[at].for_row(row) if at in copies else constant.array)
            for at, constant in enumerate(own)
        ]
        if found.keys() != set(expected):
            wrong = [own[at].label for at, content in enumerate(expected) if content not in found]
            wrong = wrong or [found[content] for content in found.keys() - set(expected)]
            right = [copy for at, copy in copies.items() if expected[at] in found]
            raise folded(wrong, right, probes)
    return model, list((copies or {}).values())


def as_copy(constant: Constant, probes: Probes) -> Copy | None:
    if constant.value is None or constant.array.dtype not in (np.float32, np.float64):
        return None
    with np.errstate(over="ignore"):
        positions = probes.positions(constant.array)
    return Copy(constant, positions) if (positions >= 0).any() else None


def folded(labels: list[str], right: list[Copy], probes: Probes) -> FoldedWeightsError:
    copied = {probes.keys[owner] for copy in right for owner in probes.owners(copy.positions)}
    lost = tuple(key for key in probes.all_keys if key not in copied)
    error = FoldedWeightsError(
        f"the file's {quoted(labels)} changed with the weights and is no copy of them, so a "
        "restore would leave it stale. The exporter has folded or rounded weights"
        + (f", and kept no copy of {quoted(lost)}" if lost else "")
        + ". Turn its constant folding off, or export those weights as inputs that have their "
        "keys as names. If they never change, put them in `keep`"
    )
    error.keys = lost
    return error
