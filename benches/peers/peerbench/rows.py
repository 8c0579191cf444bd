"""What is measured, and the target of each row."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from . import paths

CONVOLUTIONAL = {"nature", "impala", "resnet50", "mobilenet"}
# Not a plain list of layers, so a side that reads no ONNX would need it written by hand.
BRANCHING = {
    "lstm",
    "impala",
    "transformer",
    "resnet50",
    "mobilenet",
    "minilm",
    "distilgpt2",
    "smollm2",
}
VERBS = {"train": "train step"}

MemoryKind = Literal["private", "resident"]


@dataclass(frozen=True)
class SpeedRow:
    """A job on a network. The target is the least ratio of a peer's time to ours.

    With `rivals`, only those peers enter. With `against`, all enter and only those count for the
    target. With `avx2`, every side is held to that. `dtype` is that of the checkpoints, and the
    one in which the sides keep their weights.
    """

    job: str
    network: str
    batch: int | None
    target: float
    rivals: tuple[str, ...] = ()
    avx2: bool = False
    from_python: bool = False
    from_c: bool = False
    against: tuple[str, ...] = ()
    dtype: Literal["f32", "bf16"] = "f32"

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        batch = f"-{self.batch}" if self.batch else ""
        job = "avx2" if self.avx2 else f"{'python-' * self.from_python}{self.job}"
        if self.from_c:
            job = "c-overhead" if self.rivals == OWN_RUST else f"c-{job}"
        return f"{job}-{self.network}{batch}{self._dtype_suffix}"

    @property
    def title(self) -> str:
        """What the table shows."""
        batch = f", batch {self.batch}" if self.batch else ""
        manner = ", AVX2" * self.avx2 + ", from Python" * self.from_python
        manner += ", from C" * self.from_c + " against Rust" * (self.rivals == OWN_RUST)
        manner += f", {self.dtype}" * (self.dtype != "f32")
        return f"{VERBS.get(self.job, self.job)} {self.network}{batch}{manner}"

    @property
    def is_small(self) -> bool:
        """Whether a call is too short to gain from a second thread."""
        return self.network in ("cartpole", "taxi") or (self.network, self.batch) == ("humanoid", 1)

    @property
    def takes_seconds(self) -> bool:
        """Whether a call is so long that fewer threads could only lose."""
        return self.job == "export" or (self.job, self.network) == ("train", "resnet50")

    @property
    def folder(self) -> Path:
        """Where its models, checkpoints and input are. No batch means that of 1."""
        if self.job == "train":
            return paths.FIXTURES / f"train-{self.network}-{self.batch}"
        return paths.FIXTURES / f"{self.network}-{self.batch or 1}{self._dtype_suffix}"

    @property
    def _dtype_suffix(self) -> str:
        return "" if self.dtype == "f32" else f"-{self.dtype}"


@dataclass(frozen=True)
class MemoryRow:
    """A worker on one of the examples. The target is the most MiB that it may hold."""

    example: str
    kind: MemoryKind
    target: float

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"memory-{self.kind}-{self.example}"

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"{self.kind} memory of a {self.example} worker"


@dataclass(frozen=True)
class FollowerMemoryRow:
    """A model that follows a folder. The target is the most MiB that its process may hold."""

    work: SpeedRow
    target: float

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"memory-{self.work.name}"

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"resident memory to {self.work.title}"


@dataclass(frozen=True)
class PythonMemoryRow:
    """The least Python worker. The target is the least ratio of the peer's size to ours."""

    example: str
    kind: MemoryKind
    target: float

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"python-memory-{self.kind}-{self.example}"

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"{self.kind} memory of a {self.example} worker in Python"


@dataclass(frozen=True)
class SolveRow:
    """PPO from scratch. The target is the least ratio of the peer's median time to ours."""

    target: float
    name: str = "solve-cartpole"
    title: str = "PPO solves CartPole-v1, median of seeds"


@dataclass(frozen=True)
class ControlRow:
    """We against ourselves. The target is the least ratio of the control's figure to ours."""

    name: str
    title: str
    control: str
    target: float


@dataclass(frozen=True)
class GenerationRow:
    """SmolLM2-135M. The target is the least ratio of the peer's time to ours.

    For the job `start` it is the most seconds from a new process to its first token.
    """

    job: Literal["decode", "prompts", "start"]
    sequences: int
    target: float

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"generate-{self.job}-{self.sequences}"

    @property
    def title(self) -> str:
        """What the table shows."""
        if self.job == "start":
            return "smollm2, from a new process to the first token"
        work = "decoding" if self.job == "decode" else "reading prompts"
        return f"smollm2, {work}, {self.sequences} at once, for each token"


@dataclass(frozen=True)
class LearningRow:
    """Training in Gymnasium. The target is the least ratio of Stable-Baselines3's time to ours.

    `timesteps` are those of a slice, and `settings` are those that differ from its defaults.
    """

    algorithm: str
    env: str
    envs: int
    timesteps: int
    target: float
    settings: dict[str, object] = field(default_factory=dict, hash=False)
    against: tuple[str, ...] = ("sb3",)

    @property
    def name(self) -> str:
        """What `--rows` matches."""
        return f"learn-{self.algorithm}-{self.env.partition('-')[0]}".lower()

    @property
    def title(self) -> str:
        """What the table shows."""
        return f"{self.algorithm}, {self.env}, {self.envs} at once, for each timestep"


Row = (
    SpeedRow
    | SolveRow
    | MemoryRow
    | FollowerMemoryRow
    | PythonMemoryRow
    | ControlRow
    | GenerationRow
    | LearningRow
)


def is_limit(row: Row) -> bool:
    """Whether the row's target bounds our own figure, and not a ratio."""
    starts = isinstance(row, GenerationRow) and row.job == "start"
    return starts or isinstance(row, MemoryRow | FollowerMemoryRow)


ORT_ALONE = ("ort",)
INFERENCE_ENGINES = ("ort", "openvino")
PYTORCH = ("pytorch",)
TRAINERS = ("pytorch", "jax")
ONNX_READERS = ("ort", "openvino", "tract", "rten")
OWN_F32 = ("steadygraph",)
OWN_RUST = ("steadygraph from Rust",)
SMOLLM2_FILE_MIB = 256.6
# ONNX Runtime has no setting that holds it to an instruction set.
HELD_TO_AVX2 = ("openvino", "pytorch")
DISTURBED = ControlRow(
    "control-restores", "p99 of a run while resnet50 is restored each second", "idle", 1 / 1.2
)
CROWDED = ControlRow("control-crowd", "eight workers on two cores", "one thread each", 0.95)

ROWS: list[Row] = [
    SpeedRow("run", "cartpole", batch=1, target=20),
    SpeedRow("run", "taxi", batch=1, target=25),
    SpeedRow("run", "humanoid", batch=1, target=2),
    SpeedRow("run", "cartpole", batch=256, target=2),
    SpeedRow("run", "humanoid", batch=256, target=1.15),
    SpeedRow("run", "nature", batch=1, target=1.3),
    SpeedRow("run", "nature", batch=32, target=1.3),
    SpeedRow("run", "resnet50", batch=1, target=1.3),
    SpeedRow("run", "mobilenet", batch=1, target=1.2, rivals=INFERENCE_ENGINES),
    SpeedRow("run", "minilm", batch=1, target=1.1, rivals=ORT_ALONE),
    SpeedRow("run", "distilgpt2", batch=1, target=1.1, rivals=ORT_ALONE),
    SpeedRow("restore", "cartpole", batch=None, target=1.5, against=("candle", "rten")),
    SpeedRow("restore", "nature", batch=None, target=1.2, against=PYTORCH),
    SpeedRow("restore", "resnet50", batch=None, target=2, against=PYTORCH),
    SpeedRow("restore", "smollm2", batch=None, target=1.2, rivals=PYTORCH, dtype="bf16"),
    SpeedRow("publish", "nature", batch=None, target=1, rivals=PYTORCH),
    SpeedRow("publish", "resnet50", batch=None, target=1, rivals=PYTORCH),
    SpeedRow("train", "cartpole", batch=64, target=4),
    SpeedRow("train", "humanoid", batch=256, target=2),
    SpeedRow("train", "nature", batch=32, target=2),
    SpeedRow("train", "resnet50", batch=8, target=1.5),
    SpeedRow("rollout", "cartpole", batch=1, target=100, rivals=ORT_ALONE),
    SpeedRow("rollout", "cartpole", batch=256, target=4, rivals=ORT_ALONE),
    SolveRow(target=10),
    *(
        SpeedRow("run", network, batch, target=1, rivals=INFERENCE_ENGINES)
        for network, batches in [
            ("locomotion", [1, 4096]),
            ("lstm", [1, 64]),
            ("impala", [1, 64]),
            ("transformer", [1, 64]),
            ("width100", [3, 17, 1000]),
            ("width400", [3, 17, 1000]),
            ("nature", [3]),
        ]
        for batch in batches
    ),
    *(
        SpeedRow("train", network, batch, target=1, rivals=PYTORCH)
        for network, batch in [("locomotion", 4096), ("impala", 32), ("transformer", 64)]
    ),
    *(
        SpeedRow("run", network, batch, target=1, rivals=HELD_TO_AVX2, avx2=True)
        for network, batch in [("humanoid", 256), ("nature", 32), ("resnet50", 1)]
    ),
    *(
        SpeedRow("run", network, batch, target, rivals=OWN_F32, dtype="bf16")
        for network, batch, target in [
            ("width4096", 1, 1.7),
            ("smollm2", 1, 1.7),
            ("humanoid", 256, 1 / 1.05),
            ("nature", 256, 1 / 1.05),
            ("width400", 256, 1 / 1.05),
        ]
    ),
    DISTURBED,
    CROWDED,
    FollowerMemoryRow(
        SpeedRow("follow", "smollm2", batch=None, target=1, rivals=OWN_F32, dtype="bf16"),
        target=2 * SMOLLM2_FILE_MIB + 16,
    ),
    MemoryRow("cartpole", "private", target=2),
    MemoryRow("cartpole", "resident", target=10),
    *(
        SpeedRow("load", network, batch=None, target=1, rivals=ONNX_READERS)
        for network in ["cartpole", "nature", "resnet50"]
    ),
    *(
        SpeedRow("export", network, batch=None, target=1, rivals=PYTORCH, from_python=True)
        for network in ["cartpole", "resnet50"]
    ),
    SpeedRow("run", "cartpole", batch=1, target=5, rivals=ORT_ALONE, from_python=True),
    SpeedRow("restore", "cartpole", batch=None, target=1, rivals=PYTORCH, from_python=True),
    SpeedRow("train", "cartpole", batch=64, target=1, rivals=TRAINERS, from_python=True),
    SpeedRow("run", "cartpole", batch=1, target=1, rivals=ORT_ALONE, from_c=True),
    SpeedRow("run", "cartpole", batch=1, target=1 / 1.2, rivals=OWN_RUST, from_c=True),
    PythonMemoryRow("cartpole", "private", target=1),
    PythonMemoryRow("cartpole", "resident", target=1),
    GenerationRow("decode", 1, target=1.5),
    GenerationRow("decode", 8, target=2),
    GenerationRow("decode", 32, target=2),
    GenerationRow("prompts", 8, target=1.6),
    GenerationRow("start", 1, target=1),
    LearningRow("PPO", "Pendulum-v1", 4, timesteps=8192, target=8),
    LearningRow(
        "PPO",
        "LunarLander-v3",
        16,
        timesteps=16384,
        target=3.5,
        settings={
            "n_steps": 1024,
            "n_epochs": 4,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "ent_coef": 0.01,
        },
    ),
    LearningRow("SAC", "Pendulum-v1", 1, timesteps=300, target=3),
    # SBX has another network by default.
    LearningRow(
        "DQN",
        "CartPole-v1",
        1,
        timesteps=4000,
        target=1,
        settings={"policy_kwargs": {"net_arch": [64, 64]}},
    ),
]
