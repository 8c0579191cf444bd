"""The GPU under test, and how programs are started on it."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata, util
from pathlib import Path
from typing import Any

from . import CheckError, OutOfTimeError, paths, process
from .process import Deadline

STAND_IN_NAME = "stand-in"


@dataclass
class Machine:
    """What every stage needs. With a folder for the stand-in driver, this is a rehearsal."""

    out: Path
    scratch: Path
    stand_in: Path | None
    libraries: list[Path] = field(default_factory=list)
    compute_capability: tuple[int, ...] = ()

    @property
    def rehearses(self) -> bool:
        """Whether there is no GPU, so that no timing means anything."""
        return self.stand_in is not None

    @property
    def large_width(self) -> str:
        """Of the large model's layers: 112 MiB of weights, or 28 MiB in a rehearsal."""
        return "1024" if self.rehearses else "2048"

    def log(self, name: str) -> Path:
        """The file for a stage's output."""
        return self.out / f"{name}.log"

    def environment(self, allows_tf32: bool = False) -> dict[str, str]:
        """For the bundle's own programs."""
        folders = [self.stand_in, os.environ.get("LD_LIBRARY_PATH"), *self.libraries]
        return self._common(allows_tf32) | {
            "LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder),
            "STEADYGRAPH_BINARY": str(paths.COMMAND_LINE),
        }

    def guest_environment(self, uses_gpu: bool, allows_tf32: bool = False) -> dict[str, str]:
        """For PyTorch, which brings its own libraries."""
        on_the_cpu = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"}
        return self._common(allows_tf32) | ({} if uses_gpu else on_the_cpu)

    def _common(self, allows_tf32: bool) -> dict[str, str]:
        environment = os.environ | {
            # With this, cuBLAS and cuDNN ignore a program that asks for TF32.
            "NVIDIA_TF32_OVERRIDE": "0",
            # The driver compiles the PTX for each new context unless it can write its cache.
            "CUDA_CACHE_PATH": str(self.scratch / "compiled"),
            "CUDA_CACHE_DISABLE": "0",
            # So that what a killed process leaves is removed too.
            "TMPDIR": str(self.scratch),
        }
        if allows_tf32:
            del environment["NVIDIA_TF32_OVERRIDE"]
        return environment

    def measure(self, job: list[str | Path], log: str, deadline: Deadline) -> dict[str, Any]:
        """The figures of one of the measuring program's jobs."""
        outcome = process.run([paths.MEASURE, *job], self.environment(), self.log(log), deadline)
        if outcome.status != 0:
            raise OutOfTimeError if outcome.status is None else CheckError(outcome.reason)
        return json.loads(next(x for x in outcome.output.splitlines() if x.startswith("{")))

    def survey(self, deadline: Deadline) -> dict[str, Any]:
        """Find the GPU and cuBLAS, and refuse a device of the wrong kind."""
        gpu = self.measure(["describe"], "setup", deadline)
        is_stand_in = STAND_IN_NAME in gpu["name"].lower()
        if is_stand_in and not self.rehearses:
            raise CheckError(f"`{gpu['name']}` is not a GPU; only --rehearse takes it")
        if self.rehearses and not is_stand_in:
            raise CheckError(f"`{gpu['name']}` is not the stand-in; leave out --rehearse")
        self.compute_capability = tuple(map(int, gpu["compute_capability"].split(".")))
        if not gpu["cublas"]:
            self.libraries = _cublas_folders()
            gpu = self.measure(["describe"], "setup", deadline)
        return gpu | {
            "driver": STAND_IN_NAME if self.rehearses else self._driver(deadline),
            "pytorch": installed("torch"),
            "commit": json.loads(paths.MANIFEST.read_text())["commit"],
            "rehearsal": self.rehearses,
        }

    def _driver(self, deadline: Deadline) -> str:
        """Its version. The log also gets what else is on the GPU, which would disturb figures."""
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        with suppress(CheckError):
            outcome = process.run(query, os.environ, self.log("setup"), deadline)
            process.run(["nvidia-smi"], os.environ, self.log("setup"), deadline)
            if outcome.status == 0 and outcome.output.split():
                return outcome.output.split()[0]
        return "unknown"


def guest(module: str) -> list[str | Path]:
    """The command that runs a module of `guests`."""
    return [sys.executable, "-u", "-m", f"gpucheck.guests.{module}"]


def installed(package: str) -> str | None:
    """A Python package's version."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cublas_folders() -> list[Path]:
    """Where the toolkit and PyTorch's wheels put it, which the loader may not know of."""
    wheels = util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or [] if wheels else []
    files = [*Path("/usr/local").glob("cuda/lib64/libcublas.so*")]
    files += [file for root in roots for file in Path(root).glob("*/lib/libcublas.so*")]
    return [file.parent for file in files[:1]]
