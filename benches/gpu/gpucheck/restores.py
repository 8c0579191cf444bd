"""The stage that times restores of two large models beside a plain copy from pinned memory."""

from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from . import paths, race
from .contestant import Contestant
from .machine import Machine
from .process import Deadline
from .rows import Row, Verdict

PINNED = "pinned"
SOURCES = {
    "file": "a file in the page cache",
    "host": "tensors on the host",
    "device": "tensors on the device",
}
LEAST_SHARE = 0.8
# For a model of Qwen2.5-0.5B's shape in bf16, on an H100 with 16 cores.
MOST_MILLISECONDS = {"file": 40, "device": 2}


def check(machine: Machine, deadline: Deadline) -> list[Row]:
    """Race the sources. The measuring program has checked each against the CPU first."""
    return _in_f32(machine, deadline.share(0.3)) + _in_bf16(machine, deadline)


def race_ways(
    machine: Machine, job: str, size: str, ways: list[str], deadline: Deadline
) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """What the measuring program says of its model, and the seconds of each way."""
    command: list[str | Path] = [paths.MEASURE, job, machine.scratch, size]
    with Contestant("it", command, machine.environment(), machine.log("timings")) as ours:
        model = ours.listen(deadline)
        return model, race.race(dict.fromkeys(ways, ours), machine.rehearses, deadline)


def judged(machine: Machine, rows: list[Row]) -> list[Row]:
    if machine.rehearses:
        for row in rows:
            row.verdict, row.result, row.figures = Verdict.REHEARSED, "ran, no timing", {}
    return rows


def _in_f32(machine: Machine, deadline: Deadline) -> list[Row]:
    pinned = Row("pinned copy to the device")
    goal = f"≥ {LEAST_SHARE:.0%} of the pinned copy"
    titles = {way: f"restore from {source}" for way, source in SOURCES.items()}
    with pinned.attempt():
        ways = [PINNED, *SOURCES]
        model, samples = race_ways(machine, "restore", machine.large_width, ways, deadline)
        rows = {PINNED: pinned} | {way: Row(title, goal) for way, title in titles.items()}
        for way, row in rows.items():
            _report(row, model["bytes"], samples[way], samples[PINNED])
        return judged(machine, list(rows.values()))
    return [pinned, *(replace(pinned, title=title, goal=goal) for title in titles.values())]


def _in_bf16(machine: Machine, deadline: Deadline) -> list[Row]:
    rows = {
        way: Row(f"restore a 0.5B model in bf16 from {SOURCES[way]}", f"≤ {most} ms")
        for way, most in MOST_MILLISECONDS.items()
    }
    failure = Row("")
    with failure.attempt():
        divisor = "16" if machine.rehearses else "1"
        model, samples = race_ways(machine, "restore-bf16", divisor, list(rows), deadline)
        for way, row in rows.items():
            times = [seconds * 1e3 for seconds in samples[way]]
            row.figures = model | {"seconds": samples[way]}
            row.result = f"{model['bytes'] / 2**20:.0f} MiB in {race.summary(times, 'ms')}"
            row.verdict = Verdict.MET if median(times) <= MOST_MILLISECONDS[way] else Verdict.SLOWER
        return judged(machine, list(rows.values()))
    return [replace(failure, title=row.title, goal=row.goal) for row in rows.values()]


def _report(row: Row, size: int, samples: list[float], pinned: list[float]) -> None:
    share = race.ratio(pinned, samples)
    rate = race.summary([size / seconds / 1e9 for seconds in samples], "GB/s")
    row.figures = {"bytes": size, "seconds": samples, "share_of_pinned": share}
    if row.goal:
        row.result = f"{rate}; {share:.0%}"
        row.verdict = Verdict.MET if share >= LEAST_SHARE else Verdict.SLOWER
    else:
        row.result, row.verdict = f"{size / 1e6:.0f} MB at {rate}", Verdict.MEASURED
