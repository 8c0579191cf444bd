"""Functions that PyTorch's exporter translates wrongly or not at all, written in simpler ones."""

# The arguments are whatever PyTorch takes.
# ruff: noqa: ANN401

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from steadygraph._exporter.modes import Arguments, Function

OPSET = 20

Dropout: TypeAlias = Callable[[Tensor], Tensor]

GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}
"""PyTorch's gates in ONNX's order."""


def attention(given: Arguments, drop: Dropout) -> Tensor:
    """A query that sees no key gives zeros. The exporter's own gives the mean value or NaN."""
    query, key, value = given["query"], given["key"], given["value"]
    mask: Any = given.get("attn_mask")
    if given.get("enable_gqa"):
        key, value = (shared_heads(tensor, query.shape[-3]) for tensor in (key, value))
    scale = given.get("scale")
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    sees_nothing = None
    if given.get("is_causal"):
        mask = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None]
    elif mask is not None:
        is_bool = mask.dtype == torch.bool
        sees_nothing = ~(mask if is_bool else mask != -math.inf).any(-1, keepdim=True)
        mask = mask | sees_nothing if is_bool else mask.masked_fill(sees_nothing, 0.0)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    mixed: Tensor = drop(scores.softmax(-1)) @ value
    return mixed if sees_nothing is None else mixed.masked_fill(sees_nothing, 0.0)


def shared_heads(tensor: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = tensor.shape
    repeated = tensor.unsqueeze(-3).expand(*batch, own, heads // own, length, width)
    return repeated.reshape(*batch, heads, length, width)


def recurrent(cell: str, given: Arguments, drop: Dropout) -> tuple[Tensor, ...]:
    """One ONNX op for each layer. The exporter unrolls `nn.RNN`, which fixes its length."""
    x = given["input"].transpose(0, 1) if given["batch_first"] else given["input"]
    initial = given["hx"] if cell == "LSTM" else [given["hx"]]
    directions, width = 1 + given["bidirectional"], initial[0].shape[-1]
    if width != initial[-1].shape[-1]:
        raise NotImplementedError("ONNX has no LSTM with `proj_size`")
    count = 4 if given["has_biases"] else 2
    attributes = {"hidden_size": width, "direction": ("forward", "bidirectional")[directions - 1]}
    if cell == "GRU":
        attributes["linear_before_reset"] = 1
    elif cell != "LSTM":
        attributes["activations"] = [cell] * directions

    finals = []
    for first in range(0, given["num_layers"] * directions, directions):
        own = given["params"][first * count : (first + directions) * count]
        weights = [in_onnx_order(torch.stack(own[part::count]), cell) for part in range(count)]
        biases = torch.cat(weights[2:], 1) if given["has_biases"] else None
        states = [state[first : first + directions] for state in initial]
        sequence, *last = torch.onnx.ops.symbolic_multi_out(
            cell if cell in GATES else "RNN",
            [drop(x) if first else x, *weights[:2], biases, None, *states],
            attributes,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[(x.shape[0], directions, x.shape[1], width), *(s.shape for s in states)],
            version=OPSET,
        )
        x = sequence.transpose(1, 2).flatten(2)
        finals.append(last)
    x = x.transpose(0, 1) if given["batch_first"] else x
    return x, *(torch.cat(layers) for layers in zip(*finals, strict=True))


def in_onnx_order(weights: Tensor, cell: str) -> Tensor:
    if cell not in GATES:
        return weights
    rows = weights.shape[1] // len(GATES[cell])
    return torch.cat([weights.narrow(1, gate * rows, rows) for gate in GATES[cell]], 1)


def plain_batch_norm(given: Arguments, takes_batch: bool) -> Tensor:
    """A batch norm that is the same in both modes, unlike a `BatchNormalization` node."""
    x = given["input"]
    axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    if takes_batch:
        x = x - x.mean(axes, keepdim=True)
        mean, variance = None, x.square().mean(axes)
    elif x.dtype == torch.float64:
        # The runtime checks a difference for what float32 would lose of it.
        x = x - given["running_mean"].reshape(shape)
        mean, variance = None, given["running_var"]
    else:
        mean, variance = given["running_mean"], given["running_var"]
    scale = (variance + given["eps"]).rsqrt()
    scale = scale if given["weight"] is None else scale * given["weight"]
    shift = torch.zeros_like(scale) if given["bias"] is None else given["bias"]
    shift = shift if mean is None else shift - mean * scale
    result: Tensor = x * scale.reshape(shape) + shift.reshape(shape)
    return result


def embedding(indices: Tensor, weight: Tensor, **given: Any) -> Tensor | None:
    """The row for padding is never trained."""
    if (padding := given["padding_idx"]) is None or given["max_norm"] is not None:
        return None
    rows = functional.embedding(indices, weight)
    is_padding = indices == padding % weight.shape[0]
    return torch.where(is_padding.unsqueeze(-1), rows.detach(), rows)


def nearest(x: Tensor, **given: Any) -> Tensor | None:
    """Picks PyTorch's own pixels, of which `Resize` misses some unless the scales are whole."""
    lengths = tuple(x.shape[2:])
    numbers = pytree.tree_leaves([lengths, given["size"], given["scale_factor"]])
    is_fixed = all(isinstance(number, int | float | None) for number in numbers)
    if not (given["mode"].startswith("nearest") and is_fixed):
        return None

    def picked(axis: int) -> list[int]:
        places = torch.meshgrid([torch.arange(float(n)) for n in lengths], indexing="ij")[axis]
        resized = functional.interpolate(places[None, None], **given)[0, 0].movedim(axis, 0)
        return [int(place) for place in resized.reshape(len(resized), -1)[:, 0]]

    # Tracing is per thread, so another one computes with real tensors.
    with ThreadPoolExecutor(1) as untraced:
        picks = list(untraced.map(picked, range(len(lengths))))
    pairs = zip(picks, lengths, strict=True)
    if all(own == sorted([*range(n)] * (len(own) // n)) for own, n in pairs):
        scales = [len(own) // n for own, n in zip(picks, lengths, strict=True)]
        return functional.interpolate(x, scale_factor=scales)
    for axis, own in enumerate(picks, start=2):
        x = x.index_select(axis, torch.tensor(own))
    return x


def conv3d(input: Tensor, weight: Tensor, bias: Any = None, *more: Any, **named: Any) -> Tensor:
    """For a bias that is missing, the exporter makes up one of the wrong shape."""
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    return torch.conv3d(input, weight, bias, *more, **named)


def max_pool1d(x: Tensor, kernel_size: Any, **given: Any) -> Tensor | None:
    """Pools in two dimensions, since tracing `max_pool1d` would fix a dynamic length."""
    if given.pop("return_indices") or isinstance(x.shape[-1], int):
        return None
    window = {"kernel_size": kernel_size, **given, "stride": given["stride"] or kernel_size}
    for name, across in {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}.items():
        window[name] = across, *pytree.tree_leaves(window[name])
    return functional.max_pool2d(x.unsqueeze(-2), **window).squeeze(-2)


def log_add_exp(input: Tensor, other: Tensor) -> Tensor:
    """The exporter's own overflows from 88 on."""
    return torch.stack(torch.broadcast_tensors(input, other)).logsumexp(0)


def log_add_exp2(input: Tensor, other: Tensor) -> Tensor:
    return log_add_exp(input * math.log(2), other * math.log(2)) / math.log(2)


def log_cumsum_exp(input: Tensor, dim: Any = None, *, axis: Any = None) -> Tensor:
    """The exporter's own loses each term that lies far below the largest of all."""
    dim = axis if dim is None else dim
    sums, length = input.movedim(dim, -1), input.shape[dim]
    if isinstance(length, int):
        for step in (2**power for power in range((length - 1).bit_length())):
            later = log_add_exp(sums[..., step:], sums[..., :-step])
            sums = torch.cat([sums[..., :step], later], -1)
    else:
        places = torch.arange(length)
        sums = torch.where(places <= places[:, None], sums.unsqueeze(-2), -math.inf).logsumexp(-1)
    return sums.movedim(-1, dim)


REWRITTEN: dict[Function, Callable[..., Tensor | None]] = {
    functional.embedding: embedding,
    functional.interpolate: nearest,
    functional.max_pool1d: max_pool1d,
    torch.conv3d: conv3d,
    **dict.fromkeys([torch.logaddexp, Tensor.logaddexp], log_add_exp),
    **dict.fromkeys([torch.logaddexp2, Tensor.logaddexp2], log_add_exp2),
    **dict.fromkeys([torch.logcumsumexp, Tensor.logcumsumexp], log_cumsum_exp),
}
"""Each takes the function's arguments, and gives `None` where the exporter's own will do."""
