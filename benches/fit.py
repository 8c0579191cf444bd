"""Times `steadygraph fit` beside the same training as a loop in PyTorch.

It needs `cargo build --release`, and the package and PyTorch installed. Both sides take steps of
Adam on shuffled batches of bytes, each with its better number of threads. Our time is that of the
whole process, which streams the samples from a file, and saves a checkpoint and a model. PyTorch's
is that of its loop alone, over samples that are in memory. Figures are medians of three rounds.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import steadygraph as sg
import torch
from torch import nn

BINARY = Path(__file__).resolve().parents[1] / "target" / "release" / "steadygraph"
SAMPLES, CLASSES, BATCH, ROUNDS = 20_000, 10, 64, 3


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, CLASSES))


def ours(folder: Path, steps: int, threads: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        places = [folder / "network.onnx", "--data", folder / "data", "--dir", run]
        settings = ["--steps", steps, "--batch", BATCH, "--threads", threads]
        began = time.perf_counter()
        command = [str(word) for word in (BINARY, "fit", *places, *settings)]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began


def pytorch(build: Callable[[], nn.Module], folder: Path, steps: int, threads: int) -> float:
    torch.set_num_threads(threads)
    x, y = (torch.tensor(np.load(folder / "data" / name)) for name in ("x.npy", "y.npy"))
    x, network = x.contiguous(memory_format=torch.channels_last), build()
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    began = time.perf_counter()
    for rows in torch.randint(SAMPLES, (steps, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[rows] / 255), y[rows]).backward()
        optimizer.step()
    return time.perf_counter() - began


def compare(build: Callable[[], nn.Module], shape: tuple[int, ...], steps: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng = Path(scratch), np.random.default_rng(0)
        (folder / "data").mkdir()
        np.save(folder / "data" / "x.npy", rng.integers(256, size=(SAMPLES, *shape), dtype="u1"))
        np.save(folder / "data" / "y.npy", rng.integers(CLASSES, size=SAMPLES))
        sg.export(build().eval(), torch.zeros(2, *shape), folder / "network.onnx")
        sides = [partial(ours, folder, steps), partial(pytorch, build, folder, steps)]
        counts = {1, len(os.sched_getaffinity(0))}
        rounds = [[min(map(side, counts)) for side in sides] for _ in range(ROUNDS)]
    own, theirs = (1e6 * median(times) / steps for times in zip(*rounds, strict=True))
    ratio = median(peer / fit for fit, peer in rounds)
    print(f"{build.__name__}: {own:.0f} µs a step, PyTorch {theirs:.0f} µs, a ratio of {ratio:.2f}")


if __name__ == "__main__":
    compare(mlp, (1, 28, 28), steps=3000)
    compare(cnn, (3, 32, 32), steps=60)
