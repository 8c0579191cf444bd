"""Changes PyTorch's calls while they are traced, so that the file keeps what training needs."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from types import FunctionType
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from steadygraph._exporter import functions
from steadygraph._exporter.modes import (
    DROPOUTS,
    MODE_SIGNATURES,
    RECURRENT,
    Arguments,
    Function,
    mode_signature,
    name_of,
)
from steadygraph._exporter.recording import tensors_in
from steadygraph._exporter.training import AS_IN_EVAL, TrainingPlan

MARK = "steadygraph.training"
"""The key, in a node's metadata, of what the node means in training."""
IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


def stop_gradient(x: ir.Value) -> ir.Value:
    same: Any = op.Identity(x)  # type: ignore[type-var, unused-ignore]
    same.producer().metadata_props[MARK] = "stop_gradient"
    return same


def log_sigmoid(x: ir.Value) -> Any:  # noqa: ANN401
    """The exporter's own is the logarithm of a sigmoid, and so infinite below -88."""
    return op.Neg(op.Softplus(op.Neg(x)))


TRANSLATIONS: dict[Function, Function] = {
    torch.ops.aten.detach.default: stop_gradient,
    torch.ops.aten.log_sigmoid.default: log_sigmoid,
}


def turn_dropout_off(graph: ir.Graph) -> None:
    """Each `Dropout` was traced as in training, and stands for one that drops only there."""
    for node in graph.all_nodes():
        if node.op_type == "Dropout":
            node.resize_inputs(2)


def undispatched(function: Function) -> Function:
    """A copy of a `torch.nn.functional` function that runs its own body under a function mode."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


class MeantFor(Enum):
    BOTH_MODES = auto()
    TRAINING = auto()


class Rewriter(TorchFunctionMode):
    """Intercepts PyTorch's functions during one traced call in eval mode."""

    def __init__(self, training: TrainingPlan) -> None:
        super().__init__()
        self.is_in_call = False
        """Whether one of PyTorch's functions is running, and not the module's own code."""
        self._frozen: set[int] = set()
        """The ids of the parameters whose gradients the forward pass has turned off for now."""
        self._training = training
        self._settings = deque(training.settings)
        self._meant_for: MeantFor | None = None
        """The modes that calls are meant for, inside one that has set their mode already."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self._training.mode_dependent:
                both = partial(self._in_both_modes, part, part.forward)
                stack.enter_context(patch.object(part, "forward", both))
            with self:
                yield
        if self._settings:
            self._note_mismatch()

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        outer, self.is_in_call = self.is_in_call, True
        try:
            return self._with_gradients_stopped(func, args, dict(kwargs or {}))
        finally:
            self.is_in_call = outer

    def _with_gradients_stopped(
        self, func: Function, args: Sequence[Any], kwargs: Arguments
    ) -> object:
        name = name_of(func)
        if name == "data":
            return args[0].detach()
        if name.startswith("requires_grad") or func == Tensor.requires_grad.__set__:
            had_gradient, result = args[0].requires_grad, func(*args, **kwargs)
            if had_gradient != args[0].requires_grad:
                (self._frozen.add if had_gradient else self._frozen.discard)(id(args[0]))
            return result
        if self._frozen:
            args, kwargs = pytree.tree_map(
                lambda leaf: leaf.detach() if id(leaf) in self._frozen else leaf, (args, kwargs)
            )
        if torch.is_grad_enabled():
            return self._call(func, args, kwargs)
        if name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            others = pytree.tree_map_only(Tensor, Tensor.detach, args[1:])
            return func(*args[:1], *others, **kwargs)
        result, operands = self._call(func, args, kwargs), tensors_in((args, kwargs))

        def stopped(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or any(tensor is other for other in operands):
                return tensor
            # A write to a view of it would be stopped too, even one that is made with gradients.
            return tensor.detach() if tensor._is_view() else tensor.detach().clone()

        return pytree.tree_map_only(Tensor, stopped, result) if tensors_in(result) else result

    def _call(self, func: Function, args: Sequence[Any], kwargs: Arguments) -> object:
        if signature := mode_signature(func, args):
            arguments = signature.bind(args, kwargs)
            return self._call_with_mode(func, arguments, signature.setting(arguments))
        if func is functional.batch_norm:
            return functions.plain_batch_norm(
                MODE_SIGNATURES[func].bind(args, kwargs), takes_batch=True
            )
        written = (
            functions.REWRITTEN[func](*args, **kwargs) if func in functions.REWRITTEN else None
        )
        return func(*args, **kwargs) if written is None else written

    def _call_with_mode(self, func: Function, given: Arguments, setting: float) -> object:
        in_eval, in_training = self._settings_of(func, setting)

        def drop(x: Tensor) -> Tensor:
            if in_eval:
                return x * (torch.rand_like(x) < 1 - in_eval) / (1 - in_eval or 1)
            return torch.dropout(x, in_training, train=True) if in_training else x

        if func in DROPOUTS:
            x, shared = given["input"], DROPOUTS[func]
            if not (in_eval or in_training):
                return x
            # Without a batch axis, `dropout2d` takes the first two axes all the same.
            kept = x.shape[: 2 if shared == 2 else x.ndim - (shared or 0)]
            y = x * drop(x.new_ones(*kept, *[1] * (x.ndim - len(kept)))) if shared else drop(x)
            return x.copy_(y) if given["inplace"] else y
        if func in RECURRENT:
            return functions.recurrent(RECURRENT[func], given, drop)
        if func is functional.scaled_dot_product_attention:
            return functions.attention(given, drop)
        if func is functional.batch_norm:
            return (
                func(**given)
                if in_eval or in_training
                else functions.plain_batch_norm(given, False)
            )
        # Multi-head attention is opened up, for the attention inside it.
        arguments = given | {"training": True, "dropout_p": in_eval or in_training}
        meant_for = MeantFor.BOTH_MODES if in_eval else MeantFor.TRAINING
        with patch.object(self, "_meant_for", meant_for), self:
            return undispatched(func)(**arguments)

    def _settings_of(self, func: Function, setting: float) -> tuple[float, float]:
        """The call's setting in eval mode, and in training mode."""
        if self._meant_for:
            return (setting if self._meant_for is MeantFor.BOTH_MODES else 0.0), setting
        if self._settings and self._settings[0].function is func:
            return setting, self._settings.popleft().value
        self._note_mismatch()
        return setting, 1.0 if func is functional.batch_norm else 0.0

    def _note_mismatch(self) -> None:
        reason = f"it has other dropouts or batch norms when it is traced; {AS_IN_EVAL}"
        self._training.why_not_trainable = self._training.why_not_trainable or reason

    def _in_both_modes(
        self, part: nn.Module, forward: Function, *args: object, **kwargs: object
    ) -> Tensor:
        with patch.object(self, "_meant_for", MeantFor.BOTH_MODES):
            with patch.object(part, "training", True):
                copies, named = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
                in_training = forward(*copies, **named)
            in_eval = forward(*args, **kwargs)
        return torch.onnx.ops.symbolic(
            "Where",
            [torch.tensor(False), in_training, in_eval],
            dtype=in_eval.dtype,
            shape=in_eval.shape,
            version=functions.OPSET,
            metadata_props={MARK: "by_mode"},
        )
