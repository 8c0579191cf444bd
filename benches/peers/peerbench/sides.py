"""Who takes part, and how each is started."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from . import paths
from .rows import BRANCHING, CONVOLUTIONAL, SpeedRow

PLAIN = "plain"
CHANNELS_LAST = "channels_last"


@dataclass(frozen=True)
class Side:
    """A runtime. `variants` gives, by job, the conventions to try besides the plain one."""

    name: str
    title: str
    language: Literal["python", "rust"]
    package: str
    variants: dict[str, list[str]] = field(default_factory=dict)
    builds_from_layers: bool = False
    trains: bool = False

    def does(self, job: str) -> bool:
        """Whether it has a contestant for the job."""
        return self.trains or job != "train"

    def enters(self, row: SpeedRow) -> bool:
        """Whether it does the row's job, without a network written for it by hand."""
        if row.from_python:
            return self in (OURS_IN_PYTHON, ORT)
        if self == OURS_IN_PYTHON:
            return False
        return self.does(row.job) and not (self.builds_from_layers and row.network in BRANCHING)

    def conventions(self, row: SpeedRow) -> list[str]:
        """The ways in which it does the row's job."""
        ways = [PLAIN, *self.variants.get(row.job, [])]
        return [way for way in ways if CHANNELS_LAST not in way or row.network in CONVOLUTIONAL]

    def command(self) -> list[str | Path]:
        """The program that takes this side's tasks."""
        if self.language == "rust":
            return [paths.CARGO_TARGET / "release" / self.name]
        return guest(f"{self.name}_peer")


OURS = Side("steadygraph", "steadygraph", "rust", "steadygraph", trains=True)
OURS_IN_PYTHON = Side("steadygraph", OURS.title, "python", "steadygraph", {"run": ["bound"]})
ORT = Side("ort", "ONNX Runtime", "python", "onnxruntime", {"run": ["bound"]})
PEERS = [
    ORT,
    Side("openvino", "OpenVINO", "python", "openvino"),
    Side(
        "pytorch",
        "PyTorch",
        "python",
        "torch",
        {"run": [CHANNELS_LAST], "train": ["foreach", "fused", f"fused {CHANNELS_LAST}"]},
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
# Not a runtime, so it is in no speed row.
SB3 = Side("sb3", "Stable-Baselines3", "python", "stable_baselines3")


def guest(module: str) -> list[str | Path]:
    """The command that runs a module of `guests` in the venv."""
    return [paths.PYTHON, "-m", f"peerbench.guests.{module}"]


def environment(threads: int) -> dict[str, str]:
    """A child's environment, for the libraries that size their pools from it."""
    libraries = ["OMP", "MKL", "OPENBLAS", "RAYON", "CANDLE", "RTEN"]
    return os.environ | {f"{name}_NUM_THREADS": str(threads) for name in libraries}
