"""Runs and exports the networks of JAX, of Keras, and of any framework that the caller drives."""

# The networks are of libraries that may not be installed.
# ruff: noqa: ANN401

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from steadygraph._arrays import flatten
from steadygraph._errors import ExportError, quoted, summary
from steadygraph._exporter.comparison import Array
from steadygraph._exporter.files import separate_outputs
from steadygraph._exporter.foreign import pipeline
from steadygraph._exporter.foreign.matching import FoldedWeightsError
from steadygraph._exporter.foreign.pipeline import Network, Rules
from steadygraph._exporter.foreign.trees import Arrays, filled, named, named_parts, weights_tree

Names = Sequence[str] | None
Export = Callable[[Sequence[str], Arrays, Path], None]
"""Writes a file whose inputs are the example's, and then the weights with the given keys."""


@dataclass(frozen=True)
class Signature:
    """The example's structure, and the names that the caller has chosen."""

    args: Any
    input_names: Names = None
    output_names: Names = None

    def example(self) -> Arrays:
        is_single = isinstance(self.args, tuple) and len(self.args) == 1
        return named_parts("input", self.args[0] if is_single else self.args, self.input_names)

    def positional(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return filled(self.args if isinstance(self.args, tuple) else (self.args,), iter(inputs))

    def outputs(self, result: Any) -> Arrays:
        return named_parts("output", result, self.output_names)


def export_with(
    exporter: Callable[[Any, str], object],
    function: Callable[..., Any],
    weights: Any,
    signature: Signature,
    rules: Rules,
    path: Path,
) -> None:
    tree = weights_tree(weights)

    def nested(values: Arrays) -> Any:
        # The caller's code gets copies, since it may write to them.
        return filled(tree, (value.copy() for value in values.values()))

    def run(values: Arrays, inputs: Sequence[Array]) -> Arrays:
        copies = [array.copy() for array in inputs]
        return signature.outputs(function(nested(values), *signature.positional(copies)))

    def export(values: Arrays, file: Path) -> None:
        exporter(nested(values), str(file))

    pipeline.run(Network(named(flatten(tree)), signature.example(), run, export), rules, path)


def export_jax(
    function: Callable[..., Any], weights: Any, signature: Signature, rules: Rules, path: Path
) -> None:
    import jax
    import jax2onnx

    tree = weights_tree(weights)
    # JAX narrows NumPy's 64-bit integers, and jax2onnx refuses to.
    example = {name: np.asarray(jax.numpy.asarray(a)) for name, a in signature.example().items()}

    def call(values: dict[str, Any], inputs: Sequence[Any]) -> Any:
        return function(filled(tree, iter(values.values())), *signature.positional(inputs))

    def on_device(values: Arrays) -> dict[str, Any]:
        return {key: jax.numpy.asarray(value) for key, value in values.items()}

    def run(values: Arrays, inputs: Sequence[Array]) -> Arrays:
        # A GPU's products would otherwise round their operands.
        with jax.default_matmul_precision("highest"):
            return signature.outputs(call(on_device(values), [*map(jax.numpy.asarray, inputs)]))

    def export(as_inputs: Sequence[str], values: Arrays, file: Path) -> None:
        constants = on_device(values)

        def flat(*inputs: Any) -> list[Any]:
            given = dict(zip(as_inputs, inputs[len(example) :], strict=True))
            result = call(constants | given, inputs[: len(example)])
            return [tensor for _, tensor in flatten([result])]

        shapes = [(("batch", *a.shape[1:]) if a.ndim else (), a.dtype) for a in example.values()]
        shapes += [(values[key].shape, constants[key].dtype) for key in as_inputs]
        inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]
        jax2onnx.to_onnx(flat, inputs, return_mode="file", output_path=str(file))

    export_unfolded(export, run, named(flatten(tree)), example, rules, path)


def export_keras(model: Any, signature: Signature, rules: Rules, path: Path) -> None:
    import keras

    if not (isinstance(model, keras.Layer) and model.built):
        raise ExportError(
            "expected a Keras model that is built; give it an `Input`, or call it once first"
        )
    variables, example = {weight.path: weight for weight in model.weights}, signature.example()
    weights = named((weight.path, keras.ops.convert_to_numpy(weight)) for weight in model.weights)
    # A `Normalization` computes with copies of its weights, and never with its count.
    normalizers = [
        layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.Normalization)
    ]
    counts = [layer.count.path for layer in normalizers if hasattr(layer, "count")]
    rules = Rules(rules.keep, [*rules.ignore, *counts])

    def refresh() -> None:
        for layer in normalizers:
            layer.finalize_state()

    def assign(values: Arrays) -> None:
        for key, value in values.items():
            variables[key].assign(value)
        refresh()

    def call(inputs: Sequence[Any]) -> Any:
        return model(*signature.positional(inputs), training=False)

    def run(values: Arrays, inputs: Sequence[Array]) -> Arrays:
        assign(values)
        result = call([keras.ops.convert_to_tensor(array) for array in inputs])
        arrays = (keras.ops.convert_to_numpy(tensor) for _, tensor in flatten([result]))
        return signature.outputs(filled(result, arrays))

    def export(as_inputs: Sequence[str], values: Arrays, file: Path) -> None:
        class Flat(keras.Model):
            def __init__(self) -> None:
                super().__init__()
                self.model, self.built, self._called = model, True, True

            def call(self, inputs: Sequence[Any]) -> list[Any]:
                given = zip(as_inputs, inputs[len(example) :], strict=True)
                with keras.StatelessScope([(variables[key], value) for key, value in given]):
                    refresh()
                    return [tensor for _, tensor in flatten([call(inputs[: len(example)])])]

        assign(values)
        shapes = [((None, *a.shape[1:]) if a.ndim else (), a.dtype.name) for a in example.values()]
        shapes += [(values[key].shape, variables[key].dtype) for key in as_inputs]
        inputs = [
            keras.InputSpec(dtype, shape, name=f"input_{at}")
            for at, (shape, dtype) in enumerate(shapes)
        ]
        Flat().export(str(file), format="onnx", verbose=False, input_signature=[inputs])

    original = {key: np.array(keras.ops.convert_to_numpy(v)) for key, v in variables.items()}
    try:
        export_unfolded(export, run, weights, example, rules, path)
    finally:
        assign(original)


def export_unfolded(
    export: Export,
    run: Callable[[Arrays, Sequence[Array]], Arrays],
    weights: Arrays,
    example: Arrays,
    rules: Rules,
    path: Path,
) -> None:
    """Exports again with the folded weights as inputs, if any are folded. Inputs never are.

    The others stay constants, because exporters find their fused ops, such as `LSTM`, only then.
    """
    try:
        outputs = list(run(weights, list(example.values())))
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"the network fails on the example: {summary(error)}") from error
    names = [*example, *outputs]
    if clashes := {name for name in names if names.count(name) > 1 or name in weights}:
        raise ExportError(
            f"{quoted(sorted(clashes))} names two of the inputs, outputs and weights; "
            "choose another name in `input_names` or `output_names`"
        )

    def export_named(as_inputs: Sequence[str], values: Arrays, file: Path) -> None:
        export(as_inputs, values, file)
        model = ir.load(file)
        rename(model.graph, [*example, *as_inputs], outputs)
        for value, array in zip(model.graph.inputs, example.values(), strict=False):
            value.shape = ir.Shape(["batch", *array.shape[1:]] if array.ndim else [])
        ir.save(model, file)

    def attempt(as_inputs: Sequence[str]) -> None:
        network = Network(weights, example, run, functools.partial(export_named, as_inputs))
        pipeline.run(network, rules, path)

    try:
        attempt([])
    except FoldedWeightsError as error:
        try:
            attempt(error.keys)
        except FoldedWeightsError:
            # A weight that has a copy in the file is folded as well.
            attempt(list(weights))


def rename(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Gives the inputs and outputs our names, and moves other values out of the way."""
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        raise ExportError(
            f"the exporter did not keep the inputs {quoted(inputs)} and the outputs "
            f"{quoted(outputs)}; leave out what the network does not use"
        )
    separate_outputs(graph)
    names = {*inputs, *outputs}
    computed = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*computed, *list(graph.initializers.values())):
        if value.name in names:
            value.name = f"exported/{value.name}"
    for value, name in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
        value.name = name
