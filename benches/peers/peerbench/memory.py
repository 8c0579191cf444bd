"""Measures a memory row: the peak size of a whole worker process, with or without its code."""

import json
import re
import subprocess
import time
from pathlib import Path

from . import BenchmarkError, contestant, paths, race
from .results import Entry, Result
from .rows import FollowerMemoryRow, MemoryKind, MemoryRow, PythonMemoryRow
from .sides import ORT, OURS, OURS_IN_F32, PLAIN, environment, guest

# Peaks hardly vary, and each round takes seconds.
MAX_ROUNDS = 3
SECONDS = "2"
POLL_SECONDS = 0.002
# In /proc/PID/status. VmHWM starts afresh at exec, where `ru_maxrss` would count our own.
FIELDS: dict[MemoryKind, str] = {"private": "RssAnon", "resident": "VmHWM"}


def measure(row: MemoryRow | PythonMemoryRow, rounds: int) -> Result:
    """Run our worker, and the same model file under ONNX Runtime in Python."""
    example = paths.ROOT / "examples" / row.example
    model = example / "policy.onnx"
    if isinstance(row, PythonMemoryRow):
        worker = [*guest("steadygraph_worker"), model, example / "checkpoints", SECONDS]
    else:
        worker = [paths.COMMAND_LINE, "worker", model, "--json"]
        worker += ["--env", row.example, "--follow", example / "checkpoints"]
        worker += ["--seconds", SECONDS]
    peer = [*guest("ort_worker"), model, SECONDS]

    ours, theirs = Entry(OURS.title), Entry(ORT.title)
    for _ in range(min(rounds, MAX_ROUNDS)):
        ours.samples.append(_peak_mib(ours, worker, row.kind))
        theirs.samples.append(_peak_mib(theirs, peer, row.kind))
    return Result(row, [ours, theirs])


def measure_follower(row: FollowerMemoryRow, rounds: int) -> Result:
    """Let a loaded model take version after version, and the same model in f32."""
    entries = []
    for side in (OURS, OURS_IN_F32):
        with contestant.start(row.work, side, 2, PLAIN) as follower:
            race.check(follower, row.work)
            entries.append(Entry(side.title))
            for _ in range(min(rounds, MAX_ROUNDS)):
                # This sets the kernel's peak to the present size.
                Path(f"/proc/{follower.process.pid}/clear_refs").write_text("5")
                follower.time_slice(float(SECONDS))
                entries[-1].samples.append(_size_kib(follower.process.pid, "resident") / 1024)
    return Result(row, entries)


def _size_kib(pid: int, kind: MemoryKind) -> int:
    """Zero for a process that has ended."""
    found = re.search(rf"{FIELDS[kind]}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) if found else 0


def _peak_mib(entry: Entry, command: list[str | Path], kind: MemoryKind) -> float:
    """Run the command, and give the highest figure that it shows."""
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(1)) as child:
        while child.poll() is None:
            peak_kib = max(peak_kib, _size_kib(child.pid, kind))
            time.sleep(POLL_SECONDS)
        summary, _ = child.communicate()
    if child.returncode != 0:
        raise BenchmarkError(f"{entry}'s worker ended with status {child.returncode}")
    if not json.loads(summary)["steps"] or not peak_kib:
        raise BenchmarkError(f"{entry}'s worker did no work: {summary.decode()}")
    return peak_kib / 1024
