#!/usr/bin/env python3
"""Trains a small CNN from PyTorch on scikit-learn's digits with `fit`, and scores it with `eval`.

The exit status is 1 unless 97% of the held-out digits are right, and PyTorch and ONNX Runtime count
the same from the files that `fit` leaves.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import steadygraph as sg
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
GOAL = 0.97
STEPS = 400


def small_cnn() -> nn.Module:
    def unit(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*unit(1, 16), *unit(16, 32), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(32 * 4 * 4, 10)).eval()


def call(binary: Path, *arguments: object) -> dict[str, Any]:
    command = [str(word) for word in (binary, *arguments, "--json")]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def check(binary: Path, seed: int, folder: Path) -> bool:
    digits = load_digits()
    pictures = (digits.images * 255 / 16).round().astype(np.uint8)
    x, held_x, y, held_y = train_test_split(
        pictures, digits.target, test_size=0.25, random_state=seed, stratify=digits.target
    )
    for name, arrays in {"train": (x, y), "held": (held_x, held_y)}.items():
        (folder / name).mkdir()
        for file, array in zip(("x.npy", "y.npy"), arrays, strict=True):
            np.save(folder / name / file, array)
    torch.manual_seed(seed)
    network, run = small_cnn(), folder / "run"
    sg.export(network, torch.zeros(2, 1, 8, 8), folder / "cnn.onnx", input_names=["digit"])

    places = ("--data", folder / "train", "--validation", folder / "held", "--dir", run)
    fitted = call(binary, "fit", folder / "cnn.onnx", *places, "--steps", STEPS, "--seed", seed)
    scored = call(binary, "eval", run, "--data", folder / "held")

    trained = load_file(max(run.glob("gen*.safetensors")))
    network.load_state_dict({k: v for k, v in trained.items() if not k.startswith("steadygraph.")})
    logits = network.requires_grad_(False)(torch.tensor(held_x)[:, None] / 255)
    served = onnxruntime.InferenceSession(run / "model.onnx").run(None, {"digit": held_x})[0]
    counts = [int((one.argmax(1) == held_y).sum()) for one in (logits.numpy(), served)]
    loss = nn.functional.cross_entropy(logits, torch.tensor(held_y)).item()
    print(
        f"{scored['accuracy']:.2%} right, {scored['correct']} of {scored['samples']}, after "
        f"{fitted['seconds']:.1f} s; PyTorch counts {counts[0]} and ONNX Runtime {counts[1]}"
    )
    return (
        scored["accuracy"] >= GOAL
        and scored["accuracy"] == fitted["validation_accuracy"]
        and counts == [scored["correct"]] * 2
        and abs(scored["loss"] - loss) < 1e-4
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0], help="of the split and the run")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/debug/steadygraph")
    options, misses = parser.parse_args(), 0
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            misses += not check(options.binary, seed, Path(folder))
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
