"""Probes, matches, rewrites, describes and proves a file, and only then puts it in place."""

import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from steadygraph._errors import ExportError, quoted, summary
from steadygraph._exporter import files
from steadygraph._exporter.comparison import Array
from steadygraph._exporter.foreign import matching, proof, rewriting
from steadygraph._exporter.foreign.probes import Probes
from steadygraph._exporter.foreign.trees import Arrays
from steadygraph._exporter.patterns import covered, patterns

NOT_TRAINABLE = (
    "its exporter recorded neither which weights are trained nor where gradients stop; "
    "train it in its own framework"
)


@dataclass(frozen=True)
class Network:
    """A network in another framework."""

    weights: Arrays
    example: Arrays
    run: proof.Run
    export: Callable[[Arrays, Path], object]
    """Writes a file for some weights."""


@dataclass(frozen=True)
class Rules:
    """What the caller says about the keys that the file will not take."""

    keep: list[str]
    ignore: list[str]


def run(network: Network, rules: Rules, path: Path) -> None:
    weights = network.weights
    if broken := [key for key, value in weights.items() if np.isnan(value).any()]:
        raise ExportError(f"there is NaN in {quoted(broken)}")
    for name in rules.keep:
        if not under(weights, [name]):
            raise ExportError(f"`keep` names `{name}`, but the weights are {quoted(weights)}")
    kept = under(weights, rules.keep)
    changing = {key: value for key, value in weights.items() if key not in kept}
    probes = Probes(changing)

    def trainer_outputs(values: Arrays, inputs: Sequence[Array]) -> Arrays:
        try:
            return network.run(values, inputs)
        except ExportError:
            raise
        except Exception as error:
            shapes = [array.shape for array in inputs]
            raise ExportError(
                f"the function fails on inputs of shapes {shapes}: {summary(error)}"
            ) from error

    with files.drafted(path) as draft:
        model, copies = matching.match(
            lambda values: exported(network, weights | values, draft.parent), probes
        )
        fed = rewriting.insert_variables(model, copies, probes, weights)
        check_keys(changing, fed, rules)
        model.metadata_props[files.MANIFEST_KEY] = manifest(model, weights, fed, rules)
        files.save(model, draft, external_data=False)
        proof.prove(draft, trainer_outputs, weights, kept, network.example)


def exported(network: Network, weights: Arrays, parent: Path) -> ir.Model:
    """Runs the exporter, and reads all of its file."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        path = Path(folder, "probe.onnx").absolute()
        try:
            network.export(weights, path)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(f"the exporter failed: {summary(error)}") from error
        try:
            model = ir.external_data.load_to_model(ir.load(path, format="protobuf"))
        except Exception as error:
            raise ExportError(
                f"the exporter wrote no ONNX file at the path that it was given: {summary(error)}"
            ) from error
    common.InlinePass()(model)
    common.RemoveInitializersFromInputsPass()(model)
    common.RemoveUnusedNodesPass()(model)
    return model


def with_slashes(names: Iterable[str]) -> list[str]:
    """Keras joins a key's parts with slashes."""
    return [name.removesuffix("/") + rest for name in names for rest in ("", "/*")]


def under(keys: Iterable[str], names: Iterable[str]) -> list[str]:
    return covered(keys, with_slashes(names), [])


def check_keys(weights: Arrays, fed: list[str], rules: Rules) -> None:
    """A weight that the file lacks may be one that the functions took from elsewhere."""
    ignored = under(weights, rules.ignore)
    if needed := [key for key in ignored if key in fed]:
        raise ExportError(
            f"`ignore` covers {quoted(needed)}, which the outputs depend on; "
            "to keep the exported values, use `keep`"
        )
    if lost := [key for key in weights if key not in fed and key not in ignored]:
        raise ExportError(
            f"the file does not depend on {quoted(lost)}. The function must take every weight "
            "from its argument, and none from a closure or a cache. Weights that the outputs do "
            "not need, such as a critic's, go in `ignore`"
        )
    if not fed:
        raise ExportError("there is no weight to restore; pass the arrays that training changes")


def manifest(model: ir.Model, weights: Arrays, fed: list[str], rules: Rules) -> str:
    frozen = under(fed, rules.keep)
    return json.dumps(
        {
            "version": files.MANIFEST_VERSION,
            "parameters": [key for key in fed if key not in frozen],
            "buffers": [],
            "frozen": frozen,
            "ties": {},
            "unused": patterns(with_slashes([*rules.keep, *rules.ignore]), []),
            "prefixes": [],
            "infinite": [key for key in fed if np.isinf(weights[key]).any()],
            "nodes": len(model.graph),
            "why_not_trainable": NOT_TRAINABLE,
        }
    )
