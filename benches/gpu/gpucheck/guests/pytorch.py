"""PyTorch's end of the protocol in `gpucheck.contestant`. Usage: cuda|cpu.

A request with a job and a folder sets a way up, and is answered with its checked outputs. It may
name a precision, which is otherwise f32.
"""

import gc
import json
import os
import sys
from itertools import repeat
from time import perf_counter

import torch
from peerbench.guests.networks import NETWORKS
from peerbench.guests.serve import CHECKED_CALLS
from peerbench.guests.task import Task
from safetensors.torch import load_file

from .devices import Cpu, Device, Gpu, Work
from .precisions import adapt_input, adapt_module
from .ways import arrange


def _module(task: Task, precision: str, device: Device) -> torch.nn.Module:
    module = NETWORKS[task.network].build()
    module.load_state_dict(load_file(task.weights[0]))
    return adapt_module(module, precision, device).train(task.job == "train")


def _run(task: Task, way: str, precision: str, device: Device) -> Work:
    module = _module(task, precision, device)
    # Not in inference mode: what a capture makes there, a later one for training cannot update.
    with torch.no_grad():
        return arrange(way, module, [adapt_input(torch.tensor(task.input), precision)], device)


def _train(task: Task, way: str, precision: str, device: Device, rate: float) -> Work:
    module = _module(task, precision, device)
    capturable = "graph" in way and isinstance(device, Gpu)
    optimizer = torch.optim.Adam(module.parameters(), rate, fused=True, capturable=capturable)

    def step(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(module(x).type_as(target), target)
        loss.backward()
        optimizer.step()
        # Last, so that a capture starts without gradients and makes them in its own memory.
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    inputs = [adapt_input(torch.tensor(x), precision) for x in (task.input, task.training()[0])]
    work = arrange(way, step, inputs, device)
    # Undoes the warm-up in place, since a graph has the addresses.
    module.load_state_dict(load_file(task.weights[0]))
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    return work


def _prepare(
    task: Task, way: str, precision: str, device: Device
) -> tuple[list[list[float]], Work]:
    """The outputs of the checked calls, and the work to time."""
    device.choose_kernels(precision)
    if task.job == "run":
        checked = timed = _run(task, way, precision, device)
    else:
        # A rate of 0 is the same work, but the gradients never vanish.
        rates = task.training()[1], 0.0
        checked, timed = (_train(task, way, precision, device, rate) for rate in rates)
    with torch.inference_mode(task.job == "run"):
        return [checked().flatten().tolist() for _ in range(CHECKED_CALLS)], timed


def _time(job: str, work: Work, calls: int) -> float:
    gc.disable()
    with torch.inference_mode(job == "run"):
        start = perf_counter()
        for _ in repeat(None, calls):
            work()
        seconds = perf_counter() - start
    gc.enable()
    return seconds


def main() -> None:
    """Answer requests until input ends."""
    # Whatever a library prints goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    device = Gpu() if sys.argv[1] == "cuda" else Cpu()
    print(json.dumps(torch.__version__), file=answers)
    prepared: dict[str, tuple[str, Work]] = {}
    for request in map(json.loads, sys.stdin):
        way, precision = request.pop("way"), request.pop("precision", "f32")
        if "calls" in request:
            print(_time(*prepared[way], request["calls"]), file=answers)
        else:
            task = Task.parse(json.dumps(request | {"threads": 1, "convention": way}))
            outputs, work = _prepare(task, way, precision, device)
            prepared[way] = task.job, work
            print(json.dumps(outputs), file=answers)


if __name__ == "__main__":
    main()
