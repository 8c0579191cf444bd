"""Measures a memory row: the peak size of a whole worker process, with or without its code."""

import json
import re
import subprocess
import time
from pathlib import Path

from . import BenchmarkError, paths
from .results import Entry, Result
from .rows import MemoryKind, MemoryRow, PythonMemoryRow
from .sides import ORT, OURS, environment, guest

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


def _peak_mib(entry: Entry, command: list[str | Path], kind: MemoryKind) -> float:
    """Run the command, and give the highest figure that it shows."""
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(1)) as child:
        status = Path(f"/proc/{child.pid}/status")
        while child.poll() is None:
            if found := re.search(rf"{FIELDS[kind]}:\s*(\d+) kB", status.read_text()):
                peak_kib = max(peak_kib, int(found[1]))
            time.sleep(POLL_SECONDS)
        summary, _ = child.communicate()
    if child.returncode != 0:
        raise BenchmarkError(f"{entry}'s worker ended with status {child.returncode}")
    if not json.loads(summary)["steps"] or not peak_kib:
        raise BenchmarkError(f"{entry}'s worker did no work: {summary.decode()}")
    return peak_kib / 1024
