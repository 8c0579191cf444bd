"""PyTorch, eager and compiled."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from .exporting import export_with
from .networks import NETWORKS, store_as
from .serve import Work, serve
from .task import Task


def _build(task: Task) -> torch.nn.Module:
    torch.set_num_threads(task.threads)
    return NETWORKS[task.network].build().eval()


def _load(task: Task) -> tuple[torch.nn.Module, torch.Tensor]:
    module = _build(task)
    module.load_state_dict(load_file(task.weights[0]))
    x = torch.tensor(task.input)
    if "channels_last" in task.convention:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        x = x.contiguous(memory_format=torch.channels_last)
    if task.convention == "compiled":
        # Freezing folds and packs the weights, as the other peers do.
        options = {"freezing": task.job == "run", "compile_threads": 1}
        module = torch.compile(module, options=options)
    return module, x


def export(task: Task) -> Work:
    """Call `torch.onnx.export` with its default settings."""
    axes = ({0: torch.export.Dim("batch")},)
    onnx = partial(torch.onnx.export, dynamic_shapes=axes, verbose=False)
    return export_with(lambda module, x, path: onnx(module, (x,), path), task)


def run(task: Task) -> Work:
    """Call the module on a tensor that is made, and laid out, once."""
    module, x = _load(task)
    return Work(partial(module, x))


def restore(task: Task) -> Work:
    """Read a checkpoint and copy it into the live module."""
    module, files = store_as(_build(task), task.dtype), cycle(task.weights)
    return Work(
        lambda: module.load_state_dict(load_file(next(files))),
        lambda _: _output(task, module, module.state_dict()),
    )


def publish(task: Task) -> Work:
    """Save tensors that are in memory, and wait until the disk has them."""
    module, path = _build(task), Path(task.scratch) / "weights.safetensors"
    states = cycle(
        [{key: each.clone() for key, each in load_file(file).items()} for file in task.weights]
    )

    def save() -> None:
        save_file(next(states), path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return Work(save, lambda _: _output(task, module, load_file(path)))


def _output(task: Task, module: torch.nn.Module, state: dict[str, torch.Tensor]) -> torch.Tensor:
    """What the module computes in f32 with these weights."""
    wide = {key: each.float() if each.is_floating_point() else each for key, each in state.items()}
    inputs = tuple(map(torch.tensor, (task.input, *task.more)))
    return torch.func.functional_call(module, wide, inputs)


def _stepper(task: Task, target: torch.Tensor, rate: float) -> Callable[[], torch.Tensor]:
    module, x = _load(task)
    foreach = "foreach" in task.convention
    fused = "fused" in task.convention or task.convention == "compiled"
    optimizer = torch.optim.Adam(module.train().parameters(), rate, foreach=foreach, fused=fused)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(x), target)
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(task: Task) -> Work:
    """Take the usual step, with the implementation of Adam that the convention names."""
    target, rate = task.training()
    stepper = partial(_stepper, task, torch.tensor(target))
    return Work(stepper(0.0), torch.Tensor.detach, checked=stepper(rate))


if __name__ == "__main__":
    own = Task.parse(sys.argv[1])
    infers = own.job not in ("export", "train")
    # Freezing does not work in inference mode.
    with (
        torch.inference_mode(infers and own.convention != "compiled"),
        torch.set_grad_enabled(not infers),
    ):
        serve(export=export, run=run, restore=restore, publish=publish, train=train)
