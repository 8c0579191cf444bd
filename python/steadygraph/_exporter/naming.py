"""Gives inputs, outputs and weights their public names, and moves other values out of the way."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from steadygraph._errors import ExportError, quoted
from steadygraph._exporter.files import separate_outputs
from steadygraph._exporter.tracing import Sources
from steadygraph._exporter.weights import Weights


def assign(
    graph: ir.Graph,
    sources: Sources,
    weights: Weights,
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> dict[str, torch.Tensor]:
    """Renames the graph's values. Returns the module's tensors by their initializers' names."""
    separate_outputs(graph)
    initializers = list(graph.initializers.values())
    graph.initializers.clear()
    public: dict[str, ir.Value] = {}
    constants = []
    for value in initializers:
        names = weights.names(sources[value]) if value in sources else []
        if not names:
            constants.append(value)
        elif public.setdefault(names[0], value) is not value:
            value.replace_all_uses_with(public[names[0]])
    initializers = [*public.values(), *constants]

    for name, value in zip([*inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True):
        if name in public:
            raise ExportError(
                f"{quoted([name])} names both an input or output and a weight or another input; "
                "choose another name in `input_names` or `output_names`"
            )
        public[name] = value
    for name, value in public.items():
        value.name = name

    settled = set(public.values())
    taken = {*public, *weights.keys, *weights.unsaved}
    computed = [value for node in graph.all_nodes() for value in node.outputs if value.name]
    for value in (*constants, *computed):
        if value not in settled:
            name = str(value.name).removeprefix("root.")
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name
    for value in initializers:
        graph.register_initializer(value)
    return {str(value.name): sources[value] for value in initializers if value in sources}
