"""Exports from other frameworks than PyTorch. Importing this module loads none of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadygraph._errors import ExportError
from steadygraph._rules import names

Weights = Mapping[Any, Any] | str | os.PathLike[str]


@contextlib.contextmanager
def needing(packages: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ExportError(f"exporting needs `{error.name}`: pip install {packages}") from error


def export_jax(
    function: Callable[..., Any],
    weights: Weights,
    args: object,
    path: str | os.PathLike[str],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    keep: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> None:
    """Writes a JAX function as an ONNX file that its weights can be restored into, and proves it.

    It is `export_with` for jax2onnx. Axis 0 of each input is the batch.

    Args:
        function: Called as `function(weights, *args)`, as a Flax module's `apply` is.
        weights: As for `export_with`, as are `args`, `path`, `keep` and `ignore`.
        input_names: One per array of `args`. By default dict keys, or `input`, `input.0`...
        output_names: One per returned array. By default dict keys, or `output`, `output.0`...

    Raises:
        ExportError: As for `export_with`.
    """
    with needing("jax2onnx safetensors"):
        from steadygraph._exporter.foreign import frameworks, pipeline

        signature = frameworks.Signature(args, input_names, output_names)
        rules = pipeline.Rules(names(keep), names(ignore))
        frameworks.export_jax(function, weights, signature, rules, Path(path))


def export_keras(
    model: object,
    args: object,
    path: str | os.PathLike[str],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    keep: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> None:
    """Writes a Keras 3 model as an ONNX file that its weights can be restored into, and proves it.

    It is `export_with` for Keras's own exporter. The keys are those of
    `{weight.path: weight for weight in model.weights}`, and axis 0 of each input is the batch. The
    model is left as it was found, but no other thread may use it during the call.

    Args:
        model: A built model. The file computes `model(*args, training=False)`.
        args: As for `export_with`, as are `path`, `keep` and `ignore`.
        input_names: One per array of `args`. By default dict keys, or `input`, `input.0`...
        output_names: One per returned tensor. By default dict keys, or `output`, `output.0`...

    Raises:
        ExportError: As for `export_with`.
    """
    with needing("keras tensorflow tf2onnx onnx-ir"):
        from steadygraph._exporter.foreign import frameworks, pipeline

        signature = frameworks.Signature(args, input_names, output_names)
        rules = pipeline.Rules(names(keep), names(ignore))
        frameworks.export_keras(model, signature, rules, Path(path))


def export_with(
    exporter: Callable[[Any, str], object],
    function: Callable[..., Any],
    weights: Weights,
    args: object,
    path: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> None:
    """Has any exporter write an ONNX file, makes it take the weights by their keys, and proves it.

    Args:
        exporter: Called as `exporter(weights, path)`, to write a file for those weights. It is
            called three times, with probes that are not fit to run the network with.
        function: Called as `function(weights, *args)`, to give the trainer's own outputs.
        weights: A mapping of arrays, in which mappings, lists, tuples and dataclasses may nest.
            Both functions get that structure, with NumPy arrays whose floats are float32. For the
            path of a checkpoint they get a flat dict. The file starts with these weights.
        args: An example: a tuple of positional arguments, or the only one. Each array in it is an
            input. Inputs and outputs match the file's by name if they can, and else in order.
        path: The file to write. An older one is replaced only once the new one is proven.
        keep: Weights that keep their exported value, whatever a checkpoint holds. Each entry is a
            key or a leading part of one, where `*` stands for any text.
        ignore: Keys that the outputs do not depend on, written as for `keep`.

    Raises:
        ExportError: If a restore could leave anything in the file stale, this runtime cannot run
            it, or it disagrees with `function` once the weights of both have been changed.
    """
    with needing("onnx-ir safetensors"):
        from steadygraph._exporter.foreign import frameworks, pipeline

        signature = frameworks.Signature(args)
        rules = pipeline.Rules(names(keep), names(ignore))
        frameworks.export_with(exporter, function, weights, signature, rules, Path(path))
