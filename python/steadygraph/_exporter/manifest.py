"""Writes down how a checkpoint's keys relate to the file's initializers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from steadygraph._errors import ExportError, quoted
from steadygraph._exporter import hub
from steadygraph._exporter.files import MANIFEST_VERSION
from steadygraph._exporter.patterns import covered, patterns
from steadygraph._exporter.weights import Weights


@dataclass
class CheckpointOptions:
    """What the caller says about checkpoints. Names may come with or without a wrapper's prefix."""

    frozen: Sequence[str]
    ignore: Sequence[str]
    prefix: str | None

    def check(self, weights: Weights) -> None:
        """Catches misspelt names before the slow part."""
        names = [*weights.keys, *weights.unsaved]
        for name in self.frozen:
            if not covered(names, [name], self.prefixes(weights.keys)):
                raise ExportError(f"`keep` names `{name}`, but the module has {quoted(names)}")
        if self.prefix and not covered(names, [self.prefix], []):
            raise ExportError(f"`prefix` is `{self.prefix}`, but the module has {quoted(names)}")

    def frozen_keys(self, weights: Weights) -> set[str]:
        """The frozen state dict keys, with all that are tied to them."""
        keys = covered(weights.saved, self.frozen, self.prefixes(weights.keys))
        return {name for key in keys for name in weights.names(weights.saved[key])}

    def prefixes(self, keys: Sequence[str]) -> list[str]:
        """One prefix for each wrapper that has all the keys under one child, and the caller's."""
        found = []
        steps = [key.split(".")[:-1] for key in keys]
        for depth, children in enumerate(zip(*steps, strict=False), start=1):
            if len(set(children)) > 1:
                break
            found.append(".".join(steps[0][:depth]) + ".")
        return [*found, self.prefix.removesuffix(".") + "."] if self.prefix else found


def describe(
    graph: ir.Graph,
    tensors: Mapping[str, torch.Tensor],
    weights: Weights,
    options: CheckpointOptions,
) -> dict[str, Any]:
    kept = options.frozen_keys(weights)
    fed = {name: t for name, t in tensors.items() if name in weights.saved and name not in kept}
    frozen = [name for name in tensors if name in kept or name in weights.unsaved]
    refuse_copies({n: t for n, t in tensors.items() if n not in weights.saved}, weights, kept)
    aliases = {name: [n for n in weights.names(t) if n in weights.saved] for name, t in fed.items()}
    renamed = hub.saved_names(weights.module)
    for keys in aliases.values():
        keys += [renamed[key] for key in keys if key in renamed]
    ties = {key: name for name, keys in aliases.items() for key in keys if key != name}

    prefixes = options.prefixes([key for key in weights.keys if key not in kept])
    prefixes += hub.base_prefixes(weights.module, list(aliases.values()))
    if needed := covered(fed, options.ignore, prefixes):
        raise ExportError(
            f"`ignore` covers {quoted(needed)}, which the outputs depend on; "
            "to keep the exported values, use `keep`"
        )
    known = {*fed, *ties, *frozen}
    unused = [key for key in (*weights.keys, *weights.unsaved) if key not in known]
    unused += [renamed[key] for key in (*unused, *frozen) if key in renamed]
    unused += hub.ignorable_keys(weights.module) + patterns(options.ignore, prefixes)
    parameters = [name for name in fed if is_trained(weights.saved[name])]
    return {
        "version": MANIFEST_VERSION,
        "parameters": parameters,
        "buffers": [name for name in fed if name not in parameters],
        "frozen": frozen,
        "ties": ties,
        "unused": list(dict.fromkeys(unused)),
        "prefixes": list(dict.fromkeys(prefixes)),
        "infinite": [name for name in (*fed, *frozen) if tensors[name].isinf().any()],
        "nodes": len(graph),
    }


def is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def refuse_copies(constants: Mapping[str, torch.Tensor], weights: Weights, kept: set[str]) -> None:
    """Refuses a constant made from a parameter ahead of the forward pass.

    The proof cannot see one that PyTorch leaves stale as well. Values are compared in sorted
    order, to see through transposes, and only where they are varied enough to rule out chance.
    """
    for name, constant in constants.items():
        if not constant.is_floating_point():
            continue
        values = constant.detach().flatten().sort().values
        if len(values) < 2 or values[0] == values[-1]:
            continue
        for key, weight in weights.saved.items():
            alike = isinstance(weight, nn.Parameter) and weight.numel() == len(values)
            if alike and key not in kept and torch.equal(weight.flatten().sort().values, values):
                raise ExportError(
                    f"`{name}` is a copy of `{key}` that no restore would update; compute it "
                    f"in `forward`, or put `{key}` in `keep` if it never changes"
                )
