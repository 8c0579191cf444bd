"""A side's long-lived process, as the harness sees it.

The protocol, which `guests/serve.py` and `rust/src/serve.rs` both speak: the last
argument is the task, a JSON object. The process does its job three times and prints the
three outputs as one line of JSON. Then, for each number of seconds that it reads, it
times the job for that long and prints the seconds that one call takes.
"""

import json
import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from . import BenchmarkError, machine, paths
from .results import Entry
from .rows import SpeedRow
from .sides import OURS_IN_F32, Side, environment

POLL_SECONDS = 0.005
QUIET_POLLS = 4
SPIN_LIMIT_SECONDS = 30


@dataclass
class Contestant:
    """A running process, and the entry that collects its times."""

    entry: Entry
    process: subprocess.Popen[bytes]

    def outputs(self) -> list[list[float]]:
        """The outputs of its first three calls. To be read once, before any timing."""
        # JSON has no NaN or infinity, so Rust writes them as null.
        lines = json.loads(self._reply())
        return [[float("nan") if x is None else x for x in line] for line in lines]

    def time_slice(self, seconds: float) -> None:
        """Let it work for about so long, and record its microseconds per call."""
        assert self.process.stdin
        with suppress(BrokenPipeError):  # The missing reply is reported instead.
            os.write(self.process.stdin.fileno(), f"{seconds}\n".encode())
        self.entry.samples.append(float(self._reply()) * 1e6)

    def _reply(self) -> bytes:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            status = self.process.wait()
            raise BenchmarkError(f"{self.entry} ended with status {status}")
        self._wait_until_asleep()
        return line

    def _wait_until_asleep(self) -> None:
        """Outwait its pool's spinning, which would take a core from the next side."""
        deadline = time.monotonic() + SPIN_LIMIT_SECONDS
        quiet = 0
        while quiet < QUIET_POLLS:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{self.entry} keeps a core busy while idle")
            time.sleep(POLL_SECONDS)
            quiet = 0 if _is_running(self.process.pid) else quiet + 1


@contextmanager
def start(row: SpeedRow, side: Side, threads: int, convention: str) -> Iterator[Contestant]:
    """Start a side on a row, and end it on leaving the block."""
    # It is on the fixtures' disk, since a sync costs nothing in a /tmp that is memory.
    scratch = TemporaryDirectory(dir=paths.PRODUCTS)
    task = {
        "job": row.job,
        "folder": str(row.folder),
        "threads": threads,
        "convention": convention,
        "avx2": row.avx2,
        "dtype": "f32" if side == OURS_IN_F32 else row.dtype,
        "scratch": scratch.name,
    }
    with (
        scratch,
        launch(Entry(side.title, threads, convention), side.command(), task, row.avx2) as started,
    ):
        yield started


@contextmanager
def launch(
    entry: Entry, command: list[str | Path], task: Mapping[str, object], avx2: bool = False
) -> Iterator[Contestant]:
    """Start a process that speaks the protocol, and end it on leaving the block."""
    threads = entry.threads or 1
    # Pinning holds even a side that has no setting for it to its number of cores.
    with machine.pinned(threads):
        process = subprocess.Popen(
            [*command, json.dumps(task)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(threads, avx2),
        )
    with process:
        try:
            yield Contestant(entry, process)
        finally:
            process.kill()


def _is_running(pid: int) -> bool:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            if "State:\tR" in (thread / "status").read_text():
                return True
    return False
