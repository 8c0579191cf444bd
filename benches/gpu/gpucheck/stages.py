"""Runs the stages in turn, and shares the time out among them."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import CheckError, batches, generation, memory, report, restores, sanitizer, suites, timings
from .exports import Exports
from .machine import Machine
from .process import Deadline
from .rows import Row
from .workloads import WORKLOADS, large_batches

# In order, each with its claim on the time that is left. What one does not use goes to the rest.
WEIGHTS = {
    "tests": 85,
    "memory": 16,
    "restores": 22,
    "generation": 12,
    "timings": 36,
    "batches": 32,
    "sanitizer": 8,
}
LOGS = ["setup", "tests", "memory", "timings", "batches", "sanitizer"]


def run(chosen: list[str], out: Path, stand_in: Path | None, seconds: float) -> bool:
    """Print the table, and say whether all required rows pass."""
    deadline = Deadline.after(seconds)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        machine = Machine(out, Path(scratch), stand_in)
        for stale in [*map(machine.log, LOGS), out / "table.md", out / "results.json"]:
            stale.unlink(missing_ok=True)
        try:
            setting = machine.survey(deadline.share(0.25))
        except CheckError as error:
            raise CheckError(
                f"nothing to check on: {error}\nOn a machine with an NVIDIA GPU, unpack the bundle"
                " and run `gpu-check/scripts/gpu-check run`. Without one, there is --rehearse."
            ) from None

        pending = [name for name in WEIGHTS if name in chosen]
        setting["stages_not_run"] = list(WEIGHTS)
        rows: list[Row] = []
        with Exports(machine) as exports:
            workloads = {"timings": WORKLOADS, "batches": large_batches(machine.rehearses)}
            exports.start([each for name in pending for each in workloads.get(name, [])])
            for index, name in enumerate(pending):
                share = WEIGHTS[name] / sum(WEIGHTS[later] for later in pending[index:])
                if name in ("restores", "generation"):
                    # These come before the exports' users, and need a quiet processor.
                    exports.finish(deadline.share(0.25))
                rows += _stage(name, machine, exports, deadline.share(share))
                setting["stages_not_run"].remove(name)
                # After each stage, so that a run which is killed still leaves its figures.
                table = report.write(out, setting, rows)
    print(f"Logs and figures are in {out}\n", file=sys.stderr)
    print(table, end="")
    return not any(row.fails for row in rows)


def _stage(name: str, machine: Machine, exports: Exports, deadline: Deadline) -> list[Row]:
    stages: dict[str, Callable[[], list[Row]]] = {
        "tests": lambda: suites.check(machine, deadline),
        "memory": lambda: memory.check(machine, deadline),
        "restores": lambda: restores.check(machine, deadline),
        "generation": lambda: generation.check(machine, deadline),
        "timings": lambda: timings.check(machine, exports, deadline),
        "batches": lambda: batches.check(machine, exports, deadline),
        "sanitizer": lambda: sanitizer.check(machine, deadline),
    }
    print(f"Stage {name}, for at most {deadline.left:.0f} s", file=sys.stderr)
    whole = Row(name)
    with whole.attempt():
        return stages[name]()
    return [whole]
