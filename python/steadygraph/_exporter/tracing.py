"""Runs PyTorch's exporter with the settings under which every weight stays an initializer."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from steadygraph._errors import ExportError, summary
from steadygraph._exporter import assumptions, rewriting
from steadygraph._exporter.functions import OPSET
from steadygraph._exporter.signature import Call
from steadygraph._exporter.training import TrainingPlan

Sources: TypeAlias = dict[ir.Value, torch.Tensor]
"""The module's tensor behind each initializer that has one."""


class Trace(NamedTuple):
    model: ir.Model
    sources: Sources
    guards: assumptions.Guards


class FlatModule(nn.Module):
    """Takes and returns plain tensors. The prefix `root.` keeps weights' names apart from ops'."""

    def __init__(self, call: Call, training: TrainingPlan) -> None:
        super().__init__()
        self.root = call.module
        self.call = call
        self.plan = training
        self.branches = assumptions.Branches()
        self.training = False

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rewriter = rewriting.Rewriter(self.plan)
        with self.branches.noted(unless=lambda: rewriter.is_in_call), rewriter.active():
            return tuple(self.call(inputs))


def trace(call: Call, training: TrainingPlan, outputs: int) -> Trace:
    try:
        with quiet(), torch.enable_grad():
            program = export_with_dynamo(flat := FlatModule(call, training))
    except Exception as error:
        raise as_export_error(error) from error
    model = program.model
    if (len(model.graph.inputs), len(model.graph.outputs)) != (len(call.names), outputs):
        raise ExportError("PyTorch's exporter dropped an input or output; remove the unused ones")
    raw = {v: getattr(v.const_value, "raw", None) for v in model.graph.initializers.values()}
    sources = {value: tensor for value, tensor in raw.items() if isinstance(tensor, torch.Tensor)}
    rewriting.turn_dropout_off(model.graph)
    RemoveUnusedNodesPass()(model)
    strip_notes(model)
    assert program.exported_program is not None
    return Trace(
        model, sources, assumptions.of_trace(program.exported_program, call, flat.branches)
    )


def as_export_error(error: BaseException) -> ExportError:
    """Digs the cause out from under PyTorch's wrappers, which say how to file a report."""
    traced = type(error).__name__ == "ConversionError"
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    advice = (
        "Write that operation in terms of others."
        if traced or isinstance(error, NotImplementedError | TypeError)
        else "The forward pass may not branch on a tensor's values: compute both sides, and choose "
        "with `torch.where`. Nor may it loop over or fix the size of a dynamic axis; "
        "`dynamic_axes` says which axes those are."
    )
    return ExportError(f"PyTorch cannot export the module: {summary(error)}\n{advice}")


def export_with_dynamo(flat: FlatModule) -> torch.onnx.ONNXProgram:
    call = flat.call
    dynamic = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in call.axes]
    program = torch.onnx.export(
        flat,
        tuple(call.example),
        dynamic_shapes=(tuple(dynamic),) if call.sizes else None,
        custom_translation_table=rewriting.TRANSLATIONS,
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    names: dict[str, str] = {}
    for value, name, axes in zip(program.model.graph.inputs, call.names, call.axes, strict=True):
        assert value.shape is not None
        for axis, size in axes.items():
            if isinstance(value.shape[axis], int):
                raise torch.onnx.OnnxExporterError(f"`{size}` of `{name}` was fixed by tracing")
            names.setdefault(str(value.shape[axis]), size if size.isidentifier() else f"({size})")
        value.shape = ir.Shape([axes.get(axis, dim) for axis, dim in enumerate(value.shape)])
    for value in program.model.graph.outputs:
        if value.shape is not None and value.producer() is not None:
            value.shape = ir.Shape([renamed(dim, names) for dim in value.shape])
    return program


def renamed(dim: int | ir.SymbolicDim, names: dict[str, str]) -> int | str:
    """A length in the caller's names, in place of the tracer's."""
    if isinstance(dim, int):
        return dim
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(dim))


@contextmanager
def quiet() -> Iterator[None]:
    """Silences advice on options that the caller did not choose. Failures still raise."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def strip_notes(model: ir.Model) -> None:
    """Drops stack traces, which hold local paths, and the other bulky notes on the source."""
    model.graph.metadata_props.clear()
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            node.doc_string = None
            for key in [key for key in node.metadata_props if key != rewriting.MARK]:
                del node.metadata_props[key]
            for value in node.outputs:
                value.metadata_props.clear()
                if not value.is_graph_output():
                    value.shape = value.type = None
