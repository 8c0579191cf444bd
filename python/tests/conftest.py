import json
import os

import pytest
import steadygraph as sg
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)


class Exported:
    """A written file, read without the exporter's own code."""

    def __init__(self, path):
        # Late, so that the GPU's tests run where only PyTorch is installed.
        import onnx

        self.path = path
        self.model = onnx.load(path)
        self.graph = self.model.graph
        metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        self.manifest = json.loads(metadata["steadygraph.manifest"])
        self.initializers = {tensor.name: tensor for tensor in self.graph.initializer}
        self.outputs = [value.name for value in self.graph.output]
        self.inputs = {
            value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in self.graph.input
        }

    def run(self, **inputs):
        import onnxruntime

        session = onnxruntime.InferenceSession(self.path)
        arrays = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        return [torch.from_numpy(array) for array in arrays]


@pytest.fixture
def full():
    """Whether the long tests take their full sizes, as under `scripts/check-python-jobs`."""
    return "FULL_SIZE" in os.environ


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def read():
    return Exported


@pytest.fixture
def export(path):
    def run(module, args=None, **options):
        sg.export(module, torch.randn(2, 3) if args is None else args, path, **options)
        return Exported(path)

    return run


@pytest.fixture
def net():
    """Makes a module from its forward function and its parts. It has a layer `fc` of 3 by 3."""

    def make(forward, **parts):
        module = type("Net", (torch.nn.Module,), {"forward": forward})()
        for name, part in {"fc": torch.nn.Linear(3, 3), **parts}.items():
            setattr(module, name, part)
        return module

    return make
