"""Makes sampling and argmax comparable between PyTorch and the file.

The two have different random generators, so both are given one fixed draw. And a choice hides
most changes in the scores that it is made from, so those scores are compared as well.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils._python_dispatch import TorchDispatchMode

DRAW = 0.4375
"""Every sample of a standard normal or uniform distribution. Not 0, which would hide a scale."""

NORMAL = {"normal", "normal_", "randn", "randn_like"}
UNIFORM = {"rand", "rand_like", "uniform_"}
CHOOSING = {"argmax", "argmin", "max", "min"}


class FixedDraws(TorchDispatchMode):
    """Replaces PyTorch's samples, and records the scores behind each choice."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[torch.Tensor] = []
        self.unfixed: set[str] = set()
        """The sampling ops that ran and could not be fixed."""

    def __torch_dispatch__(
        self,
        func: Any,  # noqa: ANN401
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Any = None,  # noqa: ANN401
    ) -> object:
        name = func.overloadpacket.__name__
        generator = (
            torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        )
        result = func(*args, **(kwargs or {}))
        if name in CHOOSING:
            self.scores.append(args[0].clone())
        if generator is None or torch.equal(generator, torch.get_rng_state()):
            return result
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if name in NORMAL:
            fixed = given.get("mean", 0.0) + given.get("std", 1.0) * DRAW
        elif name in UNIFORM:
            fixed = given.get("from", 0.0) * (1 - DRAW) + given.get("to", 1.0) * DRAW
        elif name in ("bernoulli", "bernoulli_"):
            fixed = given.get("p", args[0] if name == "bernoulli" else 0.5) > DRAW
        elif name == "multinomial":
            self.scores.append(args[0] / args[0].sum(-1, keepdim=True))
            fixed = args[0].argmax(-1, keepdim=True)
        else:
            self.unfixed.add(name)
            return result
        return result.copy_(torch.as_tensor(fixed))


def sampled_outputs(graph: ir.Graph) -> set[str]:
    """The names of the outputs that depend on a random draw."""
    sampled: set[ir.Value] = set()
    for node in graph:
        draws = node.op_type.startswith("Random") or node.op_type in ("Multinomial", "Bernoulli")
        if draws or not sampled.isdisjoint(node.inputs):
            sampled.update(node.outputs)
    return {str(value.name) for value in graph.outputs if value in sampled}


def fix_draws(graph: ir.Graph) -> bool:
    """Does to the graph what `FixedDraws` does to PyTorch, and says whether that changed it.

    The scores become further outputs.
    """
    count = len(graph)
    for node in list(graph):
        tape = ir.tape.Tape()
        fixed = fixed_draw(node, tape)
        if fixed is not None:
            for index, new in enumerate(tape.nodes):
                new.outputs[0].name = f"{node.outputs[0].name}/fixed.{index}"
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], tape.nodes, node.outputs, [fixed]
            )
    for node in list(graph):
        if node.op_type in ("ArgMax", "ArgMin"):
            scores = ir.node("Cast", node.inputs, {"to": ir.DataType.FLOAT})
            scores.outputs[0].name = f"{node.outputs[0].name}/scores"
            scores.outputs[0].dtype = ir.DataType.FLOAT
            graph.append(scores)
            graph.outputs.append(scores.outputs[0])
    return len(graph) != count


def fixed_draw(node: ir.Node, tape: ir.tape.Tape) -> ir.Value | None:
    """Records on `tape` what stands in for a sampling node."""
    given = {name: attribute.value for name, attribute in node.attributes.items()}

    def constant(value: object, dtype: type = np.float32) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})

    if node.op_type == "Multinomial":
        choice = tape.op("ArgMax", [tape.op("Softmax", node.inputs)], {"axis": 1})
        fixed = tape.op("Expand", [choice, constant([1, given.get("sample_size", 1)], np.int64)])
        return tape.op("Cast", [fixed], {"to": given.get("dtype", ir.DataType.INT32)})
    if node.op_type == "Bernoulli":
        fixed = tape.op("Greater", [node.inputs[0], constant(DRAW)])
    elif node.op_type.startswith("Random"):
        normal = given.get("mean", 0.0) + given.get("scale", 1.0) * DRAW
        uniform = given.get("low", 0.0) * (1 - DRAW) + given.get("high", 1.0) * DRAW
        shape = tape.op("Shape", node.inputs) if node.inputs else constant(given["shape"], np.int64)
        fixed = tape.op(
            "Expand", [constant(normal if "Normal" in node.op_type else uniform), shape]
        )
    else:
        return None
    if "dtype" in given or not node.inputs:
        return tape.op("Cast", [fixed], {"to": given.get("dtype", ir.DataType.FLOAT)})
    return tape.op("CastLike", [fixed, node.inputs[0]])
