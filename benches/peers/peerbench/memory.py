"""Measures a memory row: the peak resident size of a whole worker process."""

import json
import re
import subprocess
import time
from pathlib import Path

from . import BenchmarkError, paths
from .results import Entry, Result
from .rows import MemoryRow, PythonMemoryRow
from .sides import ORT, OURS, environment, guest

# Peaks hardly vary, and each round takes seconds.
MAX_ROUNDS = 3
SECONDS = "2"
POLL_SECONDS = 0.002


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
        ours.samples.append(_peak_mib(ours, worker))
        theirs.samples.append(_peak_mib(theirs, peer))
    return Result(row, [ours, theirs])


def _peak_mib(entry: Entry, command: list[str | Path]) -> float:
    """Watch VmHWM, which starts afresh at exec. `ru_maxrss` would count our own."""
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(1)) as child:
        status = Path(f"/proc/{child.pid}/status")
        while child.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text()):
                peak_kib = max(peak_kib, int(found[1]))
            time.sleep(POLL_SECONDS)
        summary, _ = child.communicate()
    if child.returncode != 0:
        raise BenchmarkError(f"{entry}'s worker ended with status {child.returncode}")
    if not json.loads(summary)["steps"] or not peak_kib:
        raise BenchmarkError(f"{entry}'s worker did no work: {summary.decode()}")
    return peak_kib / 1024
