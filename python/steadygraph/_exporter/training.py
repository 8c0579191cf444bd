"""Finds out how a module's training differs from the eval mode that it is traced in."""

import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.nn.modules.dropout import _DropoutNd

from steadygraph._errors import quoted, summary
from steadygraph._exporter.borrowing import borrowed
from steadygraph._exporter.recording import ModeSetting, Recording, is_layer, version_of
from steadygraph._exporter.signature import Call

AS_IN_EVAL = (
    "to train it as it runs in eval mode, call `train()` on the module and then `eval()` on that "
    "part, and export again"
)


class UntrainableError(Exception):
    """The module does something in training that a file cannot record."""


@dataclass
class TrainingPlan:
    """What a trace in eval mode has to add, for training to do what PyTorch's does."""

    settings: list[ModeSetting] = field(default_factory=list)
    """The settings of the dropouts and norms in training mode, outside `mode_dependent` layers."""
    mode_dependent: list[nn.Module] = field(default_factory=list)
    """The layers that compute something else in training mode, and are traced in both."""
    why_not_trainable: str | None = None

    def without_mode_dependent(self, call: Call, cause: Exception) -> "TrainingPlan":
        where = quoted(path_of(call.module, part) for part in self.mode_dependent)
        reason = f"{where} cannot be exported in training mode ({summary(cause)}); {AS_IN_EVAL}"
        return TrainingPlan(why_not_trainable=reason)


def plan_training(call: Call) -> TrainingPlan:
    """Runs the module in both modes, and leaves it as it was."""
    modes = {part: part.training for part in call.module.modules()}
    # A module that is wholly in eval mode was put there to run, and not to freeze a part of it.
    is_training = any(
        part.training and (part._parameters or isinstance(part, _DropoutNd)) for part in modes
    )
    with borrowed(call.module):
        try:
            # A first run may fill a cache.
            Recording(call)
            in_eval = Recording(call)
            before = state_of(call.module)
            call.module.train()
            for part, training in modes.items() if is_training else ():
                part.training = training
            return in_training_mode(call, in_eval, before)
        except UntrainableError as reason:
            return TrainingPlan(why_not_trainable=str(reason))
        except Exception as error:
            return TrainingPlan(why_not_trainable=f"it fails in training mode: {summary(error)}")


def in_training_mode(
    call: Call, in_eval: Recording, before: Mapping[str, torch.Tensor]
) -> TrainingPlan:
    generators, found = python_rng_states(), []
    for draw in (1e-9, 1 - 1e-7):
        recording = Recording(call, draw)
        check_state(call.module, before)
        check_gradients(call.module, recording)
        found.append(compare(call.module, in_eval, recording))
        if not recording.scalar_draws:
            break
    if python_rng_states() != generators:
        raise UntrainableError(
            "a part draws from Python's or NumPy's generator in training mode, which a file "
            f"cannot; draw with PyTorch or, {AS_IN_EVAL}"
        )
    return max(found, key=lambda training: len(training.mode_dependent))


def python_rng_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def path_of(module: nn.Module, part: nn.Module) -> str:
    path = next(path for path, other in module.named_modules() if other is part)
    return f"{path} ({type(part).__name__})" if path else type(part).__name__


def state_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers' values and the parameters' versions. Batch norms' counters are accounted for."""
    state = {name: torch.tensor(version_of(tensor)) for name, tensor in module.named_parameters()}
    buffers = module.named_buffers()
    return state | {n: t.clone() for n, t in buffers if not n.endswith("num_batches_tracked")}


def check_state(module: nn.Module, before: Mapping[str, torch.Tensor]) -> None:
    after = state_of(module)
    if written := [name for name in before if not torch.equal(before[name], after[name])]:
        raise UntrainableError(f"a part writes {quoted(written)} in training mode; {AS_IN_EVAL}")


def check_gradients(module: nn.Module, recording: Recording) -> None:
    for node in autograd_nodes(recording.outputs):
        if isinstance(node, BackwardCFunction):
            raise UntrainableError(
                f"`{type(node).__name__}` is a backward pass of the module's own, which no file "
                "can hold; write it with `detach()`, as in `x + (x.round() - x).detach()`"
            )
    if hooked := [name for name, tensor in module.named_parameters() if tensor._backward_hooks]:
        raise UntrainableError(f"hooks may change the gradients of {quoted(hooked)}; remove them")
    for part, reason in recording.untrainable:
        raise UntrainableError(f"`{path_of(module, part)}` {reason}")


def autograd_nodes(outputs: Sequence[torch.Tensor]) -> Iterator[object]:
    pending, seen = deque(output.grad_fn for output in outputs), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(source for source, _ in node.next_functions)
            yield node


def compare(module: nn.Module, in_eval: Recording, in_training: Recording) -> TrainingPlan:
    def differs(part: nn.Module) -> UntrainableError:
        return UntrainableError(
            f"`{path_of(module, part)}` computes something else in training mode, which a file can "
            f"record only of a layer that has no children and returns one tensor; {AS_IN_EVAL}"
        )

    norms = {one.part for one in in_training.settings if one.function is functional.batch_norm}
    mode_dependent: dict[nn.Module, None] = {}
    for plain, trained in zip_longest(in_eval.returns, in_training.returns):
        if plain is None or trained is None or plain.part is not trained.part:
            raise differs(parent_of(module, [one.part for one in (plain, trained) if one]))
        if plain != trained:
            part, fits = plain.part, plain.form is not None and plain.form == trained.form
            if part in norms and getattr(part, "momentum", 0) is None:
                raise UntrainableError(f"`{path_of(module, part)}` has no `momentum`; give it one")
            if not (fits and is_layer(part)) or part in norms:
                raise differs(part)
            mode_dependent[part] = None

    settings = [
        [setting for setting in recording.settings if setting.part not in mode_dependent]
        for recording in (in_eval, in_training)
    ]
    for first, second in zip_longest(*settings):
        if first is None or second is None or first[:2] != second[:2]:
            raise differs((second or first).part)
        if first.value not in (0.0, second.value):
            raise differs(first.part)
    return TrainingPlan(settings[1], list(mode_dependent))


def parent_of(module: nn.Module, parts: Sequence[nn.Module]) -> nn.Module:
    """The innermost module that has all these parts under it."""
    holders = (other for other in module.modules() if set(parts) <= set(other.modules()))
    return [*holders][-1]
