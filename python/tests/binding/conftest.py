import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import steadygraph as sg

ROOT = Path(__file__).parents[3]
POLICY = ROOT / "examples/cartpole/policy.onnx"


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def policy():
    """CartPole's: `obs` of [batch, 4] gives `logits` of [batch, 2]."""
    return POLICY


@pytest.fixture
def model():
    return sg.load(POLICY, threads=1)


@pytest.fixture
def obs():
    return np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def constant(model):
    """Makes weights under which every logit is the given number."""
    zeros = {name: np.zeros_like(weight) for name, weight in model.weights().items()}
    return lambda number: {**zeros, "4.bias": np.full(2, number, np.float32)}


@pytest.fixture
def parsed(tmp_path):
    """Loads a graph in ONNX's text."""
    import onnx

    def load(text, **options):
        whole = f'<ir_version: 9, opset_import: ["" : 20]> g {text}'
        onnx.save(onnx.parser.parse_model(whole), tmp_path / "parsed.onnx")
        return sg.load(tmp_path / "parsed.onnx", **options)

    return load


@pytest.fixture
def script(tmp_path):
    """Runs a program that has `sg`, `np` and `POLICY`, so that a deadlock is only a failure."""

    def run(text, **variables):
        head = f"import numpy as np, steadygraph as sg\nPOLICY = {str(POLICY)!r}\n"
        (tmp_path / "script.py").write_text(head + textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
