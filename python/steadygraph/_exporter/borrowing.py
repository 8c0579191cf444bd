"""Lends the caller's module to an export, and gives it back as it was.

A deep copy would not do. It fails on many live modules, parts weights that share storage, and
leaves closures and hooks pointing at the original: the very cases that the proof has to see.
"""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.backends import mha
from torch.distributions import Distribution

from steadygraph._errors import ExportError, quoted


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def portable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as the runtime computes with it. Shares its memory if that is no change."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype)


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Puts `module` in eval mode and on the CPU. Whatever is then done to it is undone."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    empty = [name for name, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta]
    if empty:
        raise ExportError(f"{quoted(empty)} hold no data yet; initialise the module first")
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        # The fast path is not traced, and gives other results for padding.
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Validation branches on values, which cannot be traced.
        undo.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        for part in module.modules():
            for table in (vars(part), part._parameters, part._buffers):
                undo.callback(refill, table, dict(table))
        working: dict[Hashable, torch.Tensor] = {}
        for tensor in tensors.values():
            original = tensor.data
            undo.callback(setattr, tensor, "data", original)
            tensor.data = working.setdefault(identity(tensor), portable(original))
            if identity(tensor) == identity(original):
                undo.callback(original.copy_, original.clone())
        module.eval()
        yield


def refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
    table.clear()
    table.update(entries)
