"""What is measured, and the target of each row."""

from dataclasses import dataclass
from pathlib import Path

from . import paths

CONVOLUTIONAL = {"nature", "resnet50"}
# Not a plain list of layers, so a side that reads no ONNX would need it written by hand.
BRANCHING = {"resnet50"}


@dataclass(frozen=True)
class SpeedRow:
    """A job on a network. The target is the least ratio of a peer's time to ours."""

    job: str
    network: str
    batch: int | None
    target: float
    from_python: bool = False

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        batch = f"-{self.batch}" if self.batch else ""
        return f"{'python-' * self.from_python}{self.job}-{self.network}{batch}"

    @property
    def title(self) -> str:
        """What the table shows."""
        batch = f", batch {self.batch}" if self.batch else ""
        job = "train step" if self.job == "train" else self.job
        return f"{job} {self.network}{batch}{', from Python' * self.from_python}"

    @property
    def takes_seconds(self) -> bool:
        """Whether a call is so long that fewer threads could only lose."""
        return self.job == "train" and self.network == "resnet50"

    @property
    def folder(self) -> Path:
        """Where its models, checkpoints and input are. A restore shares those of batch 1."""
        if self.job == "train":
            return paths.FIXTURES / self.name
        return paths.FIXTURES / f"{self.network}-{self.batch or 1}"


@dataclass(frozen=True)
class MemoryRow:
    """A worker on one of the examples. The target is the most MiB that it may hold."""

    example: str
    target: float

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"memory-{self.example}"

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"resident memory of a {self.example} worker"


@dataclass(frozen=True)
class PythonMemoryRow:
    """The least Python worker. The target is the least ratio of the peer's size to ours."""

    example: str
    target: float

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"python-memory-{self.example}"

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"resident memory of a {self.example} worker in Python"


@dataclass(frozen=True)
class SolveRow:
    """PPO from scratch. The target is the least ratio of the peer's median time to ours."""

    target: float
    name: str = "solve-cartpole"
    title: str = "PPO solves CartPole-v1, median of seeds"


Row = SpeedRow | SolveRow | MemoryRow | PythonMemoryRow

ROWS: list[Row] = [
    SpeedRow("run", "cartpole", batch=1, target=10),
    SpeedRow("run", "taxi", batch=1, target=10),
    SpeedRow("run", "humanoid", batch=1, target=1.5),
    SpeedRow("run", "cartpole", batch=256, target=2),
    SpeedRow("run", "humanoid", batch=256, target=1.15),
    SpeedRow("run", "nature", batch=1, target=1.2),
    SpeedRow("run", "nature", batch=32, target=1.2),
    SpeedRow("run", "resnet50", batch=1, target=1.1),
    SpeedRow("restore", "cartpole", batch=None, target=10),
    SpeedRow("restore", "nature", batch=None, target=1),
    SpeedRow("restore", "resnet50", batch=None, target=1),
    SpeedRow("train", "cartpole", batch=64, target=4),
    SpeedRow("train", "humanoid", batch=256, target=2),
    SpeedRow("train", "nature", batch=32, target=2),
    SpeedRow("train", "resnet50", batch=8, target=1.2),
    SolveRow(target=10),
    MemoryRow("cartpole", target=10),
    SpeedRow("run", "cartpole", batch=1, target=5, from_python=True),
    PythonMemoryRow("cartpole", target=1),
]
