"""Traces, names, describes, writes and proves a file, and only then puts it in place."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from steadygraph._errors import ExportError
from steadygraph._exporter import manifest, naming, proof, tracing
from steadygraph._exporter.borrowing import borrowed
from steadygraph._exporter.signature import Call
from steadygraph._exporter.training import TrainingPlan, plan_training
from steadygraph._exporter.weights import Weights

# A protobuf message ends at 2 GiB, and the nodes need room too.
INLINE_BYTES = 3 << 29


def run(
    call: Call,
    output_names: Sequence[str] | None,
    options: manifest.CheckpointOptions,
    path: Path,
    external_data: bool,
) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ExportError(f"cannot write {path}: it must name a file in a folder that exists")
    # Beside the target, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        write = partial(write_proven, call, output_names, options, draft, external_data)
        training = plan_training(call)
        try:
            write(training)
        except ExportError as error:
            if not training.mode_dependent:
                raise
            write(training.without_mode_dependent(call, error))
        data = draft.with_name(f"{draft.name}.data")
        if data.exists():
            data.replace(path.with_name(data.name))
        draft.replace(path)


def write_proven(
    call: Call,
    output_names: Sequence[str] | None,
    options: manifest.CheckpointOptions,
    draft: Path,
    external_data: bool,
    training: TrainingPlan,
) -> None:
    with borrowed(call.module):
        weights = Weights(call.module)
        options.check(weights)
        outputs = call.name_outputs(output_names)
        model, sources, guards = tracing.trace(call, training, len(outputs))
        tensors = naming.assign(model.graph, sources, weights, call.names, outputs)
        described = manifest.describe(model.graph, tensors, weights, options)
        if training.why_not_trainable:
            described["why_not_trainable"] = training.why_not_trainable
        model.metadata_props[manifest.KEY] = json.dumps(described)
        save(model, draft, external_data)
        assumes = proof.prove(draft, call, options.frozen_keys(weights), guards)
    if assumes:
        # The proof has changed the tensors that `model` shares with the module.
        written = ir.load(draft, format="protobuf")
        written.metadata_props[manifest.KEY] = json.dumps(described | {"assumes": assumes})
        ir.save(written, draft, format="protobuf")


def save(model: ir.Model, path: Path, external_data: bool) -> None:
    tensors = [value.const_value for value in model.graph.initializers.values()]
    large = sum(tensor.nbytes for tensor in tensors if tensor is not None) >= INLINE_BYTES
    data = f"{path.name}.data" if external_data or large else None
    ir.save(model, path, format="protobuf", external_data=data)
