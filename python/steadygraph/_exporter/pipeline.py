"""Traces, names, describes, writes and proves a file, and only then puts it in place."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from steadygraph._errors import ExportError
from steadygraph._exporter import manifest, naming, proof, tracing
from steadygraph._exporter.borrowing import borrowed
from steadygraph._exporter.files import MANIFEST_KEY, drafted, save
from steadygraph._exporter.signature import Call
from steadygraph._exporter.training import TrainingPlan, plan_training
from steadygraph._exporter.weights import Weights


def run(
    call: Call,
    output_names: Sequence[str] | None,
    options: manifest.CheckpointOptions,
    path: Path,
    external_data: bool,
) -> None:
    with drafted(path) as draft:
        write = partial(write_proven, call, output_names, options, draft, external_data)
        training = plan_training(call)
        try:
            write(training)
        except ExportError as error:
            if not training.mode_dependent:
                raise
            write(training.without_mode_dependent(call, error))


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
        model.metadata_props[MANIFEST_KEY] = json.dumps(described)
        save(model, draft, external_data)
        assumes = proof.prove(draft, call, options.frozen_keys(weights), guards)
    if assumes:
        # The proof has changed the tensors that `model` shares with the module.
        written = ir.load(draft, format="protobuf")
        written.metadata_props[MANIFEST_KEY] = json.dumps(described | {"assumes": assumes})
        ir.save(written, draft, format="protobuf")
