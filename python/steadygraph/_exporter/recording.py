"""Runs a module once, and records what it computes from what, apart from dropout and batch norm."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from steadygraph._exporter.modes import Function, mode_signature, name_of
from steadygraph._exporter.signature import Call

ALIASED = (
    "writes in place to a tensor whose gradient is stopped, and takes a gradient through the same "
    "memory; write that step out of place"
)


class ModeSetting(NamedTuple):
    """How one call of a dropout, a norm or the like was set. See `ModeSignature.setting`."""

    part: nn.Module
    function: Function
    value: float


class CallResult(NamedTuple):
    """What one call of a submodule returned."""

    part: nn.Module
    dataflow: int
    form: tuple[torch.Size, torch.dtype] | None
    """The shape and type of the result, if that is one tensor."""


class Recording(TorchFunctionMode):
    """Labels each tensor with a hash of how it was made, so that two runs can be compared."""

    def __init__(self, call: Call, draw: float = 0.5) -> None:
        """Each `torch.rand` of one number gives `draw`, since the module may branch on it."""
        super().__init__()
        self.scalar_draws = 0
        self._draw = draw
        self.settings: list[ModeSetting] = []
        self.returns: list[CallResult] = []
        self.untrainable: list[tuple[nn.Module, str]] = []
        """What a part does to gradients that no file can record."""
        self._labels = WeakIdKeyDictionary()
        self._open: list[tuple[nn.Module, list[int]]] = [(call.module, [])]
        """The calls under way, each with the label of its arguments and then of its writes."""
        self._detached: set[torch.UntypedStorage] = set()
        self._overwritten: set[torch.UntypedStorage] = set()

        inputs = [tensor.clone() for tensor in call.example]
        buffers = dict(call.module.named_buffers())
        for name, tensor in [*enumerate(inputs), *call.module.named_parameters(), *buffers.items()]:
            self._labels[tensor] = hash(name)
        self._counters = {id(t) for n, t in buffers.items() if n.endswith("num_batches_tracked")}
        with ExitStack() as stack:
            for part in call.module.modules():
                stack.enter_context(part.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(part.register_forward_hook(self._leave))
            # No backward pass follows, so no activation has to be kept for one.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty))
            with torch.enable_grad(), self:
                self.outputs = call(inputs)
        self._check_gradients(self.outputs)
        # No hook fires when a method returns, and the method itself may branch on the mode.
        dataflow = hash((self._label_of(self.outputs), *self._open[0][1]))
        self.returns.append(CallResult(call.module, dataflow, None))

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        name, kwargs = name_of(func), kwargs or {}
        if args and id(args[0]) in self._counters:
            return func(*args, **kwargs)
        if signature := mode_signature(func, args):
            arguments = signature.bind(args, kwargs)
            self.settings.append(ModeSetting(self._open[-1][0], func, signature.setting(arguments)))
            args, kwargs = (), signature.in_eval_mode(arguments)
        given = tensors_in((args, kwargs))
        before = [(version_of(tensor), tensor.requires_grad) for tensor in given]
        label = hash((name, torch.is_grad_enabled(), self._label_of((args, kwargs))))

        result = func(*args, **kwargs)
        if name in ("rand", "uniform_") and result.numel() == 1:
            self.scalar_draws += 1
            result.fill_(self._draw)

        for tensor, (version, had_gradient) in zip(given, before, strict=True):
            if version_of(tensor) != version:
                self._note_write(tensor, had_gradient, label)
        made = [tensor for tensor in tensors_in(result) if not any(tensor is t for t in given)]
        for position, tensor in enumerate(made):
            self._labels[tensor] = hash((label, position))
            if name in ("detach", "data") or (tensor._is_view() and not torch.is_grad_enabled()):
                self._detached.add(tensor.untyped_storage())
        if made and torch.is_grad_enabled() and name not in ("detach", "data"):
            self._check_gradients(given)
        if name in ("register_hook", "detach_") and before[0][1]:
            self._note_untrainable(f"calls `{name}`; use `detach()` to change a gradient")
        if func is functional.embedding and kwargs.get("scale_grad_by_freq"):
            self._note_untrainable("has `scale_grad_by_freq`; turn that off")
        return result

    def _label_of(self, values: object) -> int:
        def label(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                return self._labels.get(leaf, 0)
            is_plain = isinstance(leaf, int | float | str | slice | torch.dtype | None)
            return repr(leaf) if is_plain else type(leaf)

        return hash(tuple(map(label, pytree.tree_leaves(values))))

    def _note_write(self, tensor: torch.Tensor, had_gradient: bool, label: int) -> None:
        self._labels[tensor] = label
        self._open[-1][1].append(label)
        storage = tensor.untyped_storage()
        if not torch.is_grad_enabled() if had_gradient else storage in self._detached:
            self._overwritten.add(storage)

    def _check_gradients(self, tensors: Sequence[torch.Tensor]) -> None:
        if any(t.requires_grad and t.untyped_storage() in self._overwritten for t in tensors):
            self._note_untrainable(ALIASED)

    def _note_untrainable(self, reason: str) -> None:
        self.untrainable.append((self._open[-1][0], reason))

    def _enter(self, part: nn.Module, args: object, kwargs: object) -> None:
        self._open.append((part, [self._label_of((args, kwargs))]))

    def _leave(self, part: nn.Module, args: Sequence[object], result: object) -> object:
        arguments, *writes = self._open.pop()[1]
        form = (result.shape, result.dtype) if isinstance(result, torch.Tensor) else None
        self.returns.append(CallResult(part, hash((self._label_of(result), *writes)), form))
        if isinstance(result, torch.Tensor) and is_layer(part):
            # A layer that differs by mode must not make all that follows it seem to differ too.
            result = result.clone() if any(result is given for given in args) else result
            self._labels[result] = hash((part, arguments))
        return result


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_layer(part: nn.Module) -> bool:
    return next(part.children(), None) is None


def tensors_in(values: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
