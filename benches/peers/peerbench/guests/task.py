"""What a Python contestant is asked to do, and the fixtures for it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Task:
    """A job on a network, in one configuration."""

    job: str
    threads: int
    convention: str
    network: str
    layers: list[dict[str, Any]]
    input: NDArray[Any]
    more: list[NDArray[np.float32]]
    frozen: list[str]
    weights: list[str]
    folder: Path
    avx2: bool = False
    dtype: str = "f32"
    # An empty folder to write to.
    scratch: str = ""

    @classmethod
    def parse(cls, argument: str) -> Self:
        """Read the harness's argument, and the case in the folder that it names."""
        task = json.loads(argument)
        folder = Path(task.pop("folder"))
        case = json.loads((folder / "case.json").read_text())
        return cls(
            **task,
            network=case["network"],
            layers=case["layers"],
            input=np.fromfile(folder / "input.bin", case["dtype"]).reshape(case["shape"]),
            more=[
                np.fromfile(folder / f"input-{index}.bin", np.float32).reshape(shape)
                for index, shape in enumerate(case["more"], 1)
            ],
            frozen=[str(folder / f"frozen-{i}.onnx") for i in range(2)],
            weights=[str(folder / f"weights-{i}.safetensors") for i in range(2)],
            folder=folder,
        )

    def training(self) -> tuple[NDArray[np.float32], float]:
        """A training job's target, and the learning rate of its checked calls."""
        training = json.loads((self.folder / "training.json").read_text())
        return np.array(training["target"], np.float32), training["rate"]
