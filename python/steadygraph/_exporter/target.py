"""Finds the module behind what the caller exports, which is that module or one of its methods."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from steadygraph._errors import ExportError, quoted


def owning_module(target: Callable[..., Any]) -> nn.Module:
    """The module whose `state_dict()` holds the weights that `target` computes with."""
    if isinstance(target, nn.Module):
        check_has_forward(target)
        return target
    method = without_wrappers(target)
    owner = getattr(method, "__self__", None)
    if isinstance(owner, nn.Module):
        return owner
    if inspect.ismethod(method):
        given = f"`{method.__name__}` is a method of a {type(owner).__name__}, which is no module"
    elif inspect.isroutine(method):
        given = f"`{method.__name__}` is a plain function, which has no `state_dict()`"
    elif inspect.isclass(method):
        given = f"`{method.__name__}` is a class, and not an instance of it"
    else:
        given = f"it is a {type(method).__name__}"
    raise ExportError(
        f"expected a torch.nn.Module or a method of one, such as `agent.get_action`, but {given}"
    )


def without_wrappers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Looks through `functools.partial`, and through wrappers such as `torch.compile(method)`."""
    inner: Callable[..., Any] = inspect.unwrap(function, stop=inspect.ismethod)
    return without_wrappers(inner.func) if isinstance(inner, partial) else inner


def check_has_forward(module: nn.Module) -> None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        check_has_forward(module.module)
    elif (uncompiled := module._modules.get("_orig_mod")) is not None:
        check_has_forward(uncompiled)
    elif getattr(module.forward, "__func__", None) is nn.Module.forward:
        methods = [
            name
            for name, _ in inspect.getmembers(type(module), inspect.isfunction)
            if not name.startswith("_") and not hasattr(nn.Module, name)
        ]
        raise ExportError(
            f"{type(module).__name__} has no `forward`; pass the method to export, as in "
            "`export(agent.get_action, ...)`"
            + (f". Its methods are {quoted(methods)}" if methods else "")
        )


def argument_names(target: Callable[..., Any], count: int) -> list[str]:
    """Names for the first `count` positional arguments."""
    function = target.forward if isinstance(target, nn.Module) else target
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"input.{index}" for index in range(len(names), count)]
