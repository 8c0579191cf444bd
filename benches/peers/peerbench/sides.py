"""Who takes part, and how each is started."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from . import paths
from .rows import BRANCHING, CONVOLUTIONAL, OWN_F32, OWN_RUST, SpeedRow

PLAIN = "plain"
CHANNELS_LAST = "channels_last"
COMPILED = "compiled"
AVX2_LIMITS = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Side:
    """A runtime. `variants` gives, by job, the conventions to try besides the plain one."""

    name: str
    title: str
    language: Literal["c", "python", "rust"]
    package: str
    variants: dict[str, list[str]] = field(default_factory=dict)
    builds_from_layers: bool = False
    trains: bool = False

    def does(self, job: str) -> bool:
        """Whether it has a contestant for the job."""
        return self.trains or job != "train"

    def enters(self, row: SpeedRow) -> bool:
        """Whether it does the row's job, without a network written for it by hand."""
        return self.is_invited(row) and not (self.builds_from_layers and row.network in BRANCHING)

    def is_invited(self, row: SpeedRow) -> bool:
        """Whether it does the row's job, and the row is not kept to other peers."""
        if row.from_c:
            return self in (OURS_IN_C, OURS_IN_RUST if row.rivals == OWN_RUST else ORT_IN_C)
        if self in (OURS_IN_C, OURS_IN_RUST, ORT_IN_C):
            return False
        if self == OURS_IN_F32:
            return row.rivals == OWN_F32
        if row.from_python or self == OURS_IN_PYTHON:
            is_rival = self != OURS and self.name in row.rivals
            return row.from_python and (self == OURS_IN_PYTHON or is_rival)
        return self.does(row.job) and (not row.rivals or self.name in (OURS.name, *row.rivals))

    def conventions(self, row: SpeedRow, threads: int) -> list[str]:
        """The ways in which it does the row's job."""
        ways = [PLAIN, *self.variants.get(row.job, [])]
        ways = [way for way in ways if CHANNELS_LAST not in way or row.network in CONVOLUTIONAL]
        # Compiling takes up to minutes, and is done anew for each number of threads.
        compiles = not row.avx2 and row.is_small == (threads == 1)
        return [way for way in ways if way != COMPILED or compiles]

    def command(self) -> list[str | Path]:
        """The program that takes this side's tasks."""
        if self.language == "rust":
            return [paths.CARGO_TARGET / "release" / self.name]
        if self.language == "c":
            return [paths.C_CALLER, paths.C_PRODUCTS / f"{self.name}.so"]
        return guest(f"{self.name}_peer")


OURS = Side("steadygraph", "steadygraph", "rust", "steadygraph", trains=True)
OURS_IN_PYTHON = Side("steadygraph", OURS.title, "python", "steadygraph", {"run": ["bound"]})
OURS_IN_F32 = Side("steadygraph", "steadygraph in f32", "rust", "steadygraph")
OURS_IN_C = Side("steadygraph", OURS.title, "c", "steadygraph")
OURS_IN_RUST = Side("steadygraph", "steadygraph from Rust", "rust", "steadygraph")
ORT = Side("ort", "ONNX Runtime", "python", "onnxruntime", {"run": ["bound"]})
ORT_IN_C = Side("ort", ORT.title, "c", "onnxruntime", {"run": ["preallocated", "bound"]})
PEERS = [
    ORT,
    Side("openvino", "OpenVINO", "python", "openvino"),
    Side(
        "pytorch",
        "PyTorch",
        "python",
        "torch",
        {
            "run": [CHANNELS_LAST, COMPILED],
            "train": ["foreach", "fused", f"fused {CHANNELS_LAST}", COMPILED],
        },
        trains=True,
    ),
    Side(
        "jax",
        "JAX",
        "python",
        "jax",
        {"run": [CHANNELS_LAST], "train": ["transposed", f"transposed {CHANNELS_LAST}"]},
        builds_from_layers=True,
        trains=True,
    ),
    Side("tract", "tract", "rust", "tract-onnx"),
    Side("rten", "rten", "rust", "rten", {"run": ["prepacked"]}),
    Side(
        "candle", "candle", "rust", "candle-core", {"run": ["transposed"]}, builds_from_layers=True
    ),
]
# These are not runtimes, so they are in no speed row.
SB3 = Side("sb3", "Stable-Baselines3", "python", "stable_baselines3")
SBX = Side("sbx", "SBX", "python", "sbx-rl")
# It runs only language models.
LLAMA_CPP = Side("llama_cpp", "llama.cpp", "python", "llama-cpp-python")


def guest(module: str) -> list[str | Path]:
    """The command that runs a module of `guests` in the venv."""
    return [paths.PYTHON, "-m", f"peerbench.guests.{module}"]


def environment(threads: int, avx2: bool = False) -> dict[str, str]:
    """A child's environment, for the libraries that take their settings from it."""
    libraries = ["OMP", "MKL", "OPENBLAS", "RAYON", "CANDLE", "RTEN"]
    pools = {f"{name}_NUM_THREADS": str(threads) for name in libraries}
    own = {
        "TORCHINDUCTOR_CACHE_DIR": str(paths.PRODUCTS / "inductor"),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    return os.environ | pools | own | (AVX2_LIMITS if avx2 else {})
