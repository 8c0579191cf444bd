"""Replaces the copies of weights with variables, and with the nodes that rearrange those."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from steadygraph._errors import ExportError, quoted
from steadygraph._exporter.comparison import Array
from steadygraph._exporter.foreign.matching import Copy
from steadygraph._exporter.foreign.probes import Probes
from steadygraph._exporter.foreign.trees import Arrays

FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def insert_variables(
    model: ir.Model, copies: Sequence[Copy], probes: Probes, weights: Arrays
) -> list[str]:
    """Rewrites the model to hold `weights`, and gives the keys that its outputs depend on."""
    graph = model.graph
    rewriter = Rewriter(graph, weights)
    for value in list(graph.inputs):
        if value.name in weights:
            graph.inputs.remove(value)
            replace(graph, value, rewriter.input(value))
    for copy in copies:
        assert copy.constant.value is not None and copy.constant.value.graph is not None
        replace(copy.constant.value.graph, copy.constant.value, rewriter.copy(copy, probes))
    if rewriter.nodes:
        graph.insert_before(graph[0], rewriter.nodes)
    rewriter.register()
    RemoveUnusedNodesPass()(model)
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_PLAIN_INITIALIZERS)
    return [key for key in weights if key in graph.initializers]


def replace(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """Removes a constant or an input. An output keeps its name, and stays in its own graph."""
    if old.is_graph_output():
        identity = ir.node("Identity", [new])
        graph.append(identity)
        output = identity.outputs[0]
        output.name, output.type, output.shape = old.name, old.type, old.shape
        graph.outputs[:] = [output if value is old else value for value in graph.outputs]
    old.replace_all_uses_with(new)
    if producer := old.producer():
        graph.remove(producer, safe=True)
    elif old.is_initializer():
        del graph.initializers[str(old.name)]


class Rewriter:
    """Makes the new values. They depend on weights alone, so they cost nothing in a run."""

    def __init__(self, graph: ir.Graph, weights: Arrays) -> None:
        self.nodes: list[ir.Node] = []
        self._graph, self._weights = graph, weights
        self._variables: dict[str, ir.Value] = {}
        self._constants: list[ir.Value] = []

    def input(self, value: ir.Value) -> ir.Value:
        return self._cast(self._variable(str(value.name)), value.dtype, str(value.name))

    def copy(self, copy: Copy, probes: Probes) -> ir.Value:
        owners = probes.owners(copy.positions)
        key, wanted = probes.keys[owners[0]], copy.constant.array
        shape = self._weights[key].shape
        is_whole = len(owners) == 1 and wanted.size == self._weights[key].size
        if is_whole and (moved := transposition(copy.positions - probes.starts[owners[0]])):
            value, (lengths, order) = self._variable(key), moved
            if len(order) > 1:
                split = self._reshaped(value, shape, lengths)
                value = self._op("Transpose", split, perm=order)
                shape = tuple(lengths[axis] for axis in order)
            value = self._reshaped(value, shape, wanted.shape)
        else:
            value = self._gathered(copy, owners, probes)
        return self._cast(value, ir.DataType.from_numpy(wanted.dtype), key)

    def register(self) -> None:
        """Adds the initializers, after moving any value that has a key's name out of the way."""
        graph = self._graph
        public = [*graph.inputs, *graph.outputs]
        if clashes := [str(value.name) for value in public if value.name in self._variables]:
            raise ExportError(f"{quoted(clashes)} names both an output and a weight; rename one")
        values = list(self._constants)
        for part in (graph, *graph.subgraphs()):
            values += [*part.inputs, *part.initializers.values()]
            values += [value for node in part for value in node.outputs]
        taken = {*self._weights, *(value.name for value in values)}
        new = {*self._constants, *(node.outputs[0] for node in self.nodes)}
        for count, value in enumerate(values):
            if value in new or (value.name in self._weights and value not in public):
                name = f"derived_{count}"
                while name in taken:
                    name += "_"
                value.name = name
        for value in (*self._variables.values(), *self._constants):
            graph.register_initializer(value)

    def _gathered(self, copy: Copy, owners: list[int], probes: Probes) -> ir.Value:
        """Any other arrangement, such as a recurrent layer's gates, is looked up element-wise."""
        places, parts, start = np.empty(len(copy.positions), np.int32), [], 0
        for owner in owners:
            key, (first, end) = probes.keys[owner], probes.starts[owner : owner + 2]
            is_own = (first <= copy.positions) & (copy.positions < end)
            places[is_own] = copy.positions[is_own] - first + start
            parts.append(
                self._reshaped(self._variable(key), self._weights[key].shape, (int(end - first),))
            )
            start += end - first
        if (is_fixed := copy.positions < 0).any():
            fixed, which = np.unique(copy.constant.array.ravel()[is_fixed], return_inverse=True)
            places[is_fixed] = start + which
            parts.append(self._constant(fixed.astype(np.float32)))
        row = self._op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        return self._op("Gather", row, self._constant(places.reshape(copy.constant.array.shape)))

    def _variable(self, key: str) -> ir.Value:
        if key not in self._variables:
            self._variables[key] = initializer(self._weights[key], key)
        return self._variables[key]

    def _constant(self, array: Array) -> ir.Value:
        self._constants.append(initializer(array, None))
        return self._constants[-1]

    def _reshaped(self, value: ir.Value, own: tuple[int, ...], shape: tuple[int, ...]) -> ir.Value:
        if own == shape:
            return value
        return self._op("Reshape", value, self._constant(np.array(shape, np.int64)))

    def _cast(self, value: ir.Value, dtype: ir.DataType | None, key: str) -> ir.Value:
        if dtype is None or dtype == self._variable(key).dtype:
            return value
        return self._op("Cast", value, to=int(dtype))

    def _op(self, op: str, *inputs: ir.Value, **attributes: int | list[int]) -> ir.Value:
        self.nodes.append(ir.node(op, inputs, attributes))
        return self.nodes[-1].outputs[0]


def initializer(array: Array, name: str | None) -> ir.Value:
    tensor = ir.Tensor(array, name=name)
    return ir.Value(
        name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor
    )


def transposition(places: Array) -> tuple[tuple[int, ...], list[int]] | None:
    """The shape and the order of axes for which a transpose puts elements at these places."""
    axes: list[tuple[int, int]] = []
    rest = places
    while len(rest) > 1:
        # The innermost axis lasts for as long as its stride does.
        steps = np.diff(rest)
        length = int(np.argmax(np.append(steps != steps[0], True))) + 1
        axes.insert(0, (int(steps[0]), length))
        rest = rest[::length]
    stored = sorted(axes, reverse=True)
    lengths, order = tuple(length for _, length in stored), [stored.index(axis) for axis in axes]
    if np.prod(lengths) != len(places) or len(set(order)) < len(order):
        return None
    moved = np.arange(len(places)).reshape(lengths).transpose(order)
    return (lengths, order) if np.array_equal(moved.ravel(), places) else None
