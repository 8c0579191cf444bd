"""Measures a speed row: checks every entry's outputs, then times them in turn."""

import json
import math
import random
import time
from contextlib import ExitStack

from . import BenchmarkError, contestant, machine
from .contestant import Contestant
from .results import Result
from .rows import SpeedRow
from .sides import OURS, Side

THREAD_COUNTS = (1, 2)

# Of the largest output. It allows any order of summation in f32 through 50 layers, but not
# sums in f16 or bf16.
TOLERANCE = 1e-4
# Through ResNet-50 Adam amplifies rounding, so that PyTorch's own third loss can be off by 2e-4.
# We are still held to the above.
PEERS_DEEP_TOLERANCE = 1e-3

# By job, the item of expected.json that each of the three checked calls must give.
EXPECTED = {
    **dict.fromkeys(["export", "load", "run", "rollout"], (0, 0, 0)),
    **dict.fromkeys(["restore", "follow", "publish"], (0, 1, 0)),
    "train": (0, 1, 2),
}


def measure(row: SpeedRow, sides: list[Side], rounds: int, seconds: float) -> Result:
    """Race every entry of the given sides."""
    lineup = [
        (side, threads, convention)
        for side in sides
        for threads in THREAD_COUNTS
        if threads <= len(machine.cores())
        if not row.takes_seconds or threads == min(THREAD_COUNTS[-1], len(machine.cores()))
        if row.job != "rollout" or threads == 1
        for convention in side.conventions(row, threads)
    ]
    with ExitStack() as stack:
        field = [stack.enter_context(contestant.start(row, *each)) for each in lineup]
        for each in field:
            is_eased = row.takes_seconds and each.entry.side != OURS.title
            check(each, row, PEERS_DEEP_TOLERANCE if is_eased else TOLERANCE)
        load = time_in_turns(field, rounds, seconds)
    result = Result(row, [each.entry for each in field], foreign_load=load)
    if row.job in ("run", "train"):
        operations = json.loads((row.folder / "case.json").read_text())["operations"]
        peak = machine.peak_flops(row.avx2) * (result.ours.threads or 1)
        result.share_of_peak = operations / (result.ours.median * 1e-6) / peak
    return result


def time_in_turns(field: list[Contestant], rounds: int, seconds: float) -> float:
    """Time a slice of each in every round, and return the cores that other processes used."""
    pids = [each.process.pid for each in field]
    began, foreign = time.monotonic(), machine.foreign_cpu_seconds(pids)
    # Shuffled, so that nobody always inherits the same neighbour's caches.
    order = random.Random(0)
    for _ in range(rounds):
        for each in order.sample(field, len(field)):
            each.time_slice(seconds)
    return max((machine.foreign_cpu_seconds(pids) - foreign) / (time.monotonic() - began), 0)


def check(subject: Contestant, row: SpeedRow, tolerance: float = TOLERANCE) -> None:
    """Compare the outputs of its first calls with the row's references."""
    references = json.loads((row.folder / "expected.json").read_text())
    expected = [references[index] for index in EXPECTED[row.job]]
    for call, (got, want) in enumerate(zip(subject.outputs(), expected, strict=True)):
        culprit = f"{subject.entry}, call {call + 1}"
        if len(got) != len(want):
            raise BenchmarkError(f"{culprit}: {len(got)} outputs, not {len(want)}")
        limit = tolerance * max(map(abs, want))
        for index, (x, y) in enumerate(zip(got, want, strict=True)):
            if not math.isclose(x, y, rel_tol=0, abs_tol=limit):
                raise BenchmarkError(f"{culprit}: output {index} is {x}, not {y}")
