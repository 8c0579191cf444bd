"""The stage that times large batches at each precision, beside PyTorch's CUDA graphs."""

import math
from pathlib import Path

from . import CheckError, accuracy, exports, paths, race
from .contestant import Contestant
from .exports import Exports
from .machine import Machine
from .process import Deadline
from .rival import Rival
from .rows import Row, Verdict
from .workloads import Workload, large_batches

OURS = "steadygraph"
THEIRS = "resident graph"
PRECISIONS = ["f32", "tf32", "bf16"]
# The first compute capability with tensor cores for TF32 and bf16.
AMPERE = (8, 0)
LEAST_SPEEDUP = 1.2
# For a run, a share of the largest output in f64. For training, a share of how far the loss in f64
# moves over the checked steps, so that a side whose steps do nothing is off by about 1. TF32
# needs nearly as much as bf16, since a library may cut its operands off instead of rounding them.
TOLERANCES = {
    "run": {"f32": 3e-4, "tf32": 3e-2, "bf16": 5e-2},
    "train": {"f32": 3e-3, "tf32": 2e-2, "bf16": 3e-2},
}


def check(machine: Machine, exported: Exports, deadline: Deadline) -> list[Row]:
    """Race each workload at each precision."""
    exported.finish(deadline.share(0.5))
    cases = [(each, name) for each in large_batches(machine.rehearses) for name in PRECISIONS]
    rows, lacking = [], exports.lacking()
    references: dict[Workload, list[list[float]]] = {}
    with Rival(machine, "batches", allows_tf32=True) as rival:
        for workload, precision in cases:
            title, is_heavy = f"{workload.title} in {precision}", workload.network == "resnet50"
            row = Row(title, f"≥ {LEAST_SPEEDUP} x as fast as graphs", required=not is_heavy)
            rows.append(row)
            if reason := _why_left_out(workload, precision, machine):
                row.skip(reason)
                continue
            if lacking:
                row.result = f"not installed: {', '.join(lacking)}"
                continue
            with row.attempt():
                folder = exported.folder(workload)
                if is_heavy and workload.job == "train":
                    # The graphs of all three precisions together would need a very large GPU.
                    rival.end()
                # The heavy rows come last, where one that finishes is worth more than a fair share.
                share = deadline.share(1 if is_heavy else 0.5)
                theirs = rival.running(share)
                if workload not in references:
                    references[workload] = _reference(theirs, workload, folder, share)
                with _start_ours(workload, precision, folder, machine) as ours:
                    outputs = {
                        OURS: ours.listen(share),
                        "PyTorch": theirs.ask(_request(THEIRS, workload, precision, folder), share),
                    }
                    _compare(row, workload, precision, outputs, references[workload])
                    samples = race.race({OURS: ours, THEIRS: theirs}, machine.rehearses, share)
                _report(row, samples, machine.rehearses)
    return rows


def _why_left_out(workload: Workload, precision: str, machine: Machine) -> str | None:
    if precision != "f32" and machine.compute_capability < AMPERE:
        return f"this GPU has no tensor cores for {precision}, which need compute capability 8.0"
    return exports.why_left_out(workload, machine)


def _request(way: str, workload: Workload, precision: str, folder: Path) -> dict[str, str]:
    return {"way": way, "job": workload.job, "precision": precision, "folder": str(folder)}


def _reference(
    theirs: Contestant, workload: Workload, folder: Path, deadline: Deadline
) -> list[list[float]]:
    """PyTorch's outputs in f64. They come from the GPU, since a CPU would take minutes."""
    expected = theirs.ask(_request("eager", workload, "f64", folder), deadline)
    if not all(math.isfinite(x) for call in expected for x in call):
        raise CheckError("the reference in f64 is not finite")
    return expected


def _start_ours(workload: Workload, precision: str, folder: Path, machine: Machine) -> Contestant:
    command: list[str | Path] = [paths.MEASURE, f"{workload.job}-resident", folder, precision]
    environment = machine.environment(allows_tf32=precision != "f32")
    return Contestant(OURS, command, environment, machine.log("batches"))


def _compare(
    row: Row,
    workload: Workload,
    precision: str,
    outputs: dict[str, accuracy.Calls],
    expected: list[list[float]],
) -> None:
    """Note each side's error in the row's figures, and raise if one is too large."""
    scale, unit = None, "its largest value"
    if workload.job == "train":
        losses = [loss for (loss,) in expected]
        scale, unit = max(losses) - min(losses), "the change in the loss"
    errors = {side: accuracy.error(calls, expected, scale) for side, calls in outputs.items()}
    row.figures = {"errors": {side: x for side, x in errors.items() if math.isfinite(x)}}
    for side, error in errors.items():
        if error > TOLERANCES[workload.job][precision]:
            raise CheckError(f"the output of {side} is off by {error:.1e} of {unit}")


def _report(row: Row, samples: dict[str, list[float]], rehearses: bool) -> None:
    if rehearses:
        row.result, row.graphs = "right output, no timing", "right, on the CPU"
        row.verdict = Verdict.REHEARSED
        return
    shown = {way: race.summary([1e6 * x for x in times], "µs") for way, times in samples.items()}
    speedup = race.ratio(samples[THEIRS], samples[OURS])
    row.result, row.graphs = shown[OURS], f"{shown[THEIRS]}; ours {speedup:.2f} x as fast"
    row.figures |= {"seconds": samples, "speedup": speedup}
    row.verdict = Verdict.MET if speedup >= LEAST_SPEEDUP else Verdict.SLOWER
