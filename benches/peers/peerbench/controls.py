"""Measures a control row: what a busy neighbour costs us."""

import json
import subprocess
from pathlib import Path

from . import BenchmarkError, machine, paths
from .results import Entry, Result
from .rows import DISTURBED, ControlRow, SpeedRow
from .sides import OURS

MAX_ROUNDS = 5
RESTORED = SpeedRow("run", "resnet50", batch=1, target=1)
WORKERS = 8
# Enough for each step to be shared between threads.
ENVIRONMENTS = "1024"


def measure(row: ControlRow, rounds: int) -> Result:
    """Take our figure and the control's in turn."""
    ours, control = Entry(OURS.title), Entry(row.control)
    with machine.pinned(2):
        for _ in range(min(rounds, MAX_ROUNDS)):
            if row == DISTURBED:
                idle, busy = json.loads(subprocess.check_output([paths.DISTURBED, RESTORED.folder]))
            else:
                idle, busy = _step_of_crowd(["--threads", "1"]), _step_of_crowd([])
            control.samples.append(idle * 1e6)
            ours.samples.append(busy * 1e6)
    return Result(row, [ours, control])


def _step_of_crowd(options: list[str]) -> float:
    """The seconds in which the workers together make one step of their environments."""
    example = paths.ROOT / "examples" / "cartpole"
    command: list[str | Path] = [paths.COMMAND_LINE, "worker", example / "policy.onnx", "--json"]
    command += ["--env", "cartpole", "--follow", example / "checkpoints", "--seconds", "2"]
    command += ["--envs", ENVIRONMENTS, *options]
    crowd = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(WORKERS)]
    printed = [worker.communicate()[0] for worker in crowd]
    if any(worker.returncode for worker in crowd):
        raise BenchmarkError("a worker failed")
    rate = sum(each["steps"] / each["seconds"] for each in map(json.loads, printed))
    return float(int(ENVIRONMENTS) / rate)
