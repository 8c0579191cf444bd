"""The machine's cores, and a description of its hardware and software."""

import os
import platform
import re
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from . import paths
from .sides import LLAMA_CPP, PEERS, SB3, SBX

VECTOR_EXTENSIONS = ("avx2", "fma", "avx512f", "amx_tile", "asimd", "sve")


def cores() -> list[int]:
    """One usable CPU of each physical core, since siblings share their vector units."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        siblings = topology / "thread_siblings_list"
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(by_core.values())


@contextmanager
def pinned(count: int) -> Iterator[None]:
    """Confine the processes started in this block to the first `count` cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores()[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def foreign_cpu_seconds(children: list[int]) -> float:
    """A clock of the CPU time that goes to neither this process, these children nor ended ones."""
    user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    ticks = user + nice + system + stolen
    for pid in (os.getpid(), *children):
        after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        # User and system time: its own, then that of the children it has waited for.
        ticks -= sum(map(int, after_name[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


@cache
def peak_flops(avx2: bool) -> float:
    """What one core reaches with nothing but multiply-adds in registers."""
    return float(subprocess.check_output([paths.PEAK, *["avx2"] * avx2]))


def hardware() -> str:
    """The processor and the kernel."""
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", info)
    extensions = [name for name in VECTOR_EXTENSIONS if name in info.split()]
    return (
        f"{model[1] if model else platform.machine()}, {len(cores())} cores"
        f" ({', '.join(extensions)}) of {peak_flops(False) / 1e9:.0f} GFLOP/s each,"
        f" Linux {platform.release()}"
    )


def versions() -> str:
    """Our commit, the peers' versions and the toolchains'."""
    lock = tomllib.loads((paths.CRATE / "Cargo.lock").read_text())
    pins = {
        "rust": {package["name"]: package["version"] for package in lock["package"]},
        "python": dict(re.findall(r"(?m)^(\S+)==(\S+)", paths.REQUIREMENTS.read_text())),
    }
    commit = _output("git", "describe", "--always", "--dirty")
    return ", ".join(
        [
            f"steadygraph {pins['rust']['steadygraph']} ({commit})",
            *(
                f"{peer.title} {pins[peer.language][peer.package]}"
                for peer in (*PEERS, SB3, SBX, LLAMA_CPP)
            ),
            _output(str(paths.PYTHON), "--version"),
            _output("rustc", "--version"),
        ]
    )


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, cwd=paths.ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
