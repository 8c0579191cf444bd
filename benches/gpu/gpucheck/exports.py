"""Exports the workloads on the CPU, while the stages that time nothing have the GPU."""

import os
from pathlib import Path
from typing import Self

from . import CheckError, OutOfTimeError
from .machine import Machine, guest, installed
from .process import Child, Deadline
from .workloads import Workload

NEEDED = ["torch", "onnx", "onnxscript", "safetensors"]
MOST_PROCESSES = 4


def lacking() -> list[str]:
    """The packages without which nothing is exported."""
    return [package for package in NEEDED if not installed(package)]


def why_left_out(workload: Workload, machine: Machine) -> str | None:
    """The reason, if the check is complete without it."""
    if machine.rehearses and not workload.suits_stand_in:
        return "too heavy for the stand-in"
    if workload.network == "resnet50" and not installed("torchvision"):
        return "torchvision is not installed"
    return None


class Exports:
    """The exporting processes. Each takes several workloads, since PyTorch is slow to import."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._children: dict[Workload, Child] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(Deadline.after(0))

    def start(self, workloads: list[Workload]) -> None:
        """Set them going."""
        machine = self._machine
        wanted = [] if lacking() else [w for w in workloads if not why_left_out(w, machine)]
        count = min(max(len(os.sched_getaffinity(0)) // 2, 1), MOST_PROCESSES)
        # An export of resnet50 takes as long as all the others, so each has a process to itself.
        slow = [[each] for each in wanted if each.network == "resnet50"]
        quick = [each for each in wanted if each.network != "resnet50"]
        for lot in filter(None, [*slow, *(quick[index::count] for index in range(count))]):
            command = [*guest("export"), machine.scratch, *(each.name for each in lot)]
            child = Child(command, machine.guest_environment(False), machine.log("setup"))
            self._children |= dict.fromkeys(lot, child)

    def finish(self, deadline: Deadline) -> None:
        """Leave the processor to the timings."""
        for child in self._children.values():
            child.end(deadline)

    def folder(self, workload: Workload) -> Path:
        """Where its files are, once the exports have finished."""
        folder = self._machine.scratch / workload.name
        if not folder.exists():
            outcome = self._children[workload].end(Deadline.after(0))
            if outcome.status is None:
                raise OutOfTimeError
            raise CheckError(f"the export failed with {outcome.reason}")
        return folder
