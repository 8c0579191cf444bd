"""The stage that times runs and training steps beside PyTorch."""

import json
import math
from pathlib import Path
from statistics import median

from . import CheckError, accuracy, exports, paths, race
from .contestant import Contestant
from .exports import Exports
from .machine import Machine
from .process import Deadline
from .rival import FAMILIES, Rival
from .rows import Row, Verdict
from .workloads import WORKLOADS, Workload

OURS = "steadygraph"
# For a small policy, the most that our time may be of each family's.
GOALS = {"eager": 0.5, "graphs": 1.0}
# Of the largest output in f64. It allows cuDNN's Winograd and FFT convolutions.
TOLERANCE = 3e-4


def check(machine: Machine, exported: Exports, deadline: Deadline) -> list[Row]:
    """Race each workload."""
    exported.finish(deadline.share(0.5))
    rows, lacking = [], exports.lacking()
    with Rival(machine, "timings") as rival:
        for workload in WORKLOADS:
            goal = "≤ 0.5 x eager, ≤ 1 x graphs" if workload.is_small_policy else ""
            rows.append(row := Row(workload.title, goal))
            if reason := exports.why_left_out(workload, machine):
                row.skip(reason)
            elif lacking:
                row.result = f"not installed: {', '.join(lacking)}"
            else:
                with row.attempt():
                    folder = exported.folder(workload)
                    rival.running(deadline.share(0.6))
                    share = deadline.share(1 if workload == WORKLOADS[-1] else 0.5)
                    samples = _measure(row, workload, folder, machine, rival, share)
                    _report(row, workload, samples, machine.rehearses)
    return rows


def _measure(
    row: Row, workload: Workload, folder: Path, machine: Machine, rival: Rival, deadline: Deadline
) -> dict[str, list[float]]:
    """Time the ways whose outputs are right. The others are noted in the row's figures."""
    expected = json.loads((folder / "expected.json").read_text())
    command: list[str | Path] = [paths.MEASURE, workload.job, folder]
    with Contestant(OURS, command, machine.environment(), machine.log("timings")) as ours:
        outputs = {OURS: ours.listen(deadline)} | rival.prepare(workload.job, folder, deadline)
        if workload.job == "run":
            expected = expected[:1] * len(outputs[OURS])
        errors = {way: accuracy.error(calls, expected) for way, calls in outputs.items()}
        wrong = {
            way: f"the output of {way} is off by {error:.1e} of its largest value"
            for way, error in errors.items()
            if error > TOLERANCE
        }
        row.figures = {
            "errors": {way: error for way, error in errors.items() if math.isfinite(error)},
            "left_out": rival.broken[workload.job] | wrong,
        }
        if OURS in wrong:
            raise CheckError(wrong[OURS])
        theirs = {way: rival.running(deadline) for way in outputs if way not in wrong}
        return race.race(theirs | {OURS: ours}, machine.rehearses, deadline)


def _report(row: Row, workload: Workload, samples: dict[str, list[float]], rehearses: bool) -> None:
    def shown(way: str) -> str:
        return race.summary([1e6 * seconds for seconds in samples[way]], "µs")

    cells, ratios = {}, {}
    for family, ways in FAMILIES.items():
        if timed := [way for way in ways if way in samples]:
            best = min(timed, key=lambda way: median(samples[way]))
            ratios[family] = race.ratio(samples[OURS], samples[best])
            cell = f"{shown(best)}; ours {ratios[family]:.2f} x"
            cells[family] = "right, on the CPU" if rehearses else cell
            cells[family] += "".join(f"; `{way}` failed" for way in ways if way not in timed)
        else:
            cells[family] = row.figures["left_out"][ways[0]]
    row.eager, row.graphs = cells["eager"], cells["graphs"]
    row.result = "right output, no timing" if rehearses else shown(OURS)
    if not rehearses:
        row.figures |= {"seconds": samples, "ratios": ratios}

    if len(ratios) < len(FAMILIES):
        row.verdict = Verdict.FAILED
    elif rehearses:
        # The fallback from one way to the other would hide a fault in the runner.
        row.verdict = Verdict.FAILED if row.figures["left_out"] else Verdict.REHEARSED
    elif not workload.is_small_policy:
        row.verdict = Verdict.MEASURED
    else:
        is_met = all(ratios[family] <= most for family, most in GOALS.items())
        row.verdict = Verdict.MET if is_met else Verdict.SLOWER
