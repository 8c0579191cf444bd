"""The stage that times a language model of Qwen2.5-0.5B's shape."""

from dataclasses import replace
from statistics import median

from . import race
from .machine import Machine
from .process import Deadline
from .restores import judged, race_ways
from .rows import Row, Verdict

# For an H100.
MOST_MILLISECONDS = {
    "a decoding step of 1 sequence": 0.8,
    "a decoding step of 64 sequences": 1.2,
    "reading 64 prompts of 128 tokens": 20,
}


def check(machine: Machine, deadline: Deadline) -> list[Row]:
    """Time the calls. The measuring program has checked the model against the CPU first."""
    rows = [Row(title, f"≤ {most} ms") for title, most in MOST_MILLISECONDS.items()]
    failure = Row("")
    with failure.attempt():
        ways = [f"{count} {job}" for count in (1, 64) for job in ("reading", "decoding")]
        divisor = "16" if machine.rehearses else "1"
        model, samples = race_ways(machine, "generate", divisor, ways, deadline)

        def steps(count: int) -> list[float]:
            reading = median(samples[f"{count} reading"])
            return [(whole - reading) / model["steps"] for whole in samples[f"{count} decoding"]]

        for row, seconds in zip(rows, [steps(1), steps(64), samples["64 reading"]], strict=True):
            times = [each * 1e3 for each in seconds]
            row.figures, row.result = {"seconds": seconds}, race.summary(times, "ms")
            is_met = median(times) <= MOST_MILLISECONDS[row.title]
            row.verdict = Verdict.MET if is_met else Verdict.SLOWER
        return judged(machine, rows)
    return [replace(failure, title=row.title, goal=row.goal) for row in rows]
