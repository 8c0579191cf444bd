"""A user's own exported network."""

import os

from steadygraph import _native
from steadygraph._errors import ArgumentError
from steadygraph._model import Model, load
from steadygraph.agents._spaces import Action


def graph_of(network: object, action: Action | None) -> _native.Graph:
    """With `action`, the first output must have a number for each of its choices or elements."""
    if isinstance(network, str | os.PathLike):
        network = load(network)
    if not isinstance(network, Model):
        raise ArgumentError(
            f"`network` must be an ONNX file or a model, and not a {type(network).__name__}; "
            "write a PyTorch module with `steadygraph.export`"
        )
    if network.state:
        raise ArgumentError("a `network` with recurrent state is not supported")
    for given in network.inputs:
        if not given.shape or not isinstance(given.shape[0], str):
            raise ArgumentError(
                f"`network` must take a batch of any size, and `{given.name}` is {given.shape}"
            )
    first = network.outputs[0]
    if action is not None and first.shape[1:] != (width := sum(action.sizes) + len(action.low),):
        raise ArgumentError(
            f"the first output of `network`, `{first.name}`, has the shape {first.shape}, and the "
            f"action space needs (batch, {width})"
        )
    return network._source.graph(network.weights())
