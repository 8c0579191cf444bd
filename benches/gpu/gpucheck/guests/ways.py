"""PyTorch's ways from inputs in pageable memory to an output on the host.

The exception is `resident graph`, whose inputs and output stay on the device.
"""

from collections.abc import Callable

import numpy as np
import torch

from .devices import Device, Work

Step = Callable[..., torch.Tensor]


def arrange(way: str, step: Step, inputs: list[torch.Tensor], device: Device) -> Work:
    """Wrap a step that works on the device. It may be taken a few times meanwhile."""

    def plain() -> torch.Tensor:
        return step(*[x.to(device.name) for x in inputs]).cpu()

    if way == "eager":
        return plain
    if way == "resident graph":
        return _resident(step, [x.to(device.name) for x in inputs], device)

    # Nothing may be pinned during a capture.
    staged, output = [device.pinned(x) for x in inputs], device.pinned(plain())
    resident = [x.to(device.name, copy=True) for x in inputs]
    uploads = list(zip(resident, staged, strict=True))
    fills = [(to.numpy(), x.numpy()) for to, x in zip(staged, inputs, strict=True)]

    def on_device() -> torch.Tensor:
        return step(*resident)

    middle = device.capture(on_device) if way == "graph" else on_device

    def with_copies() -> torch.Tensor:
        for to, x in uploads:
            to.copy_(x, non_blocking=True)
        return output.copy_(middle(), non_blocking=True)

    queue = device.capture(with_copies) if way == "graph with copies" else with_copies
    # So that a way which copies nothing cannot pass the check.
    for buffer in (*staged, *resident, output):
        buffer.zero_()

    def call() -> torch.Tensor:
        for to, x in fills:
            np.copyto(to, x)
        queue()
        device.wait()
        return output

    return call


def _resident(step: Step, inputs: list[torch.Tensor], device: Device) -> Work:
    replay = device.capture(lambda: step(*inputs))

    def call() -> torch.Tensor:
        output = replay()
        device.wait()
        return output

    return call
