"""The export job, which is the same for each exporter but for one call."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime as ort
import torch
from safetensors.torch import load_file

from .networks import NETWORKS
from .serve import Work
from .task import Task


def export_with(
    exporter: Callable[[torch.nn.Module, torch.Tensor, Path], object], task: Task
) -> Work:
    """Export with a dynamic batch. ONNX Runtime gives the file's output."""
    torch.set_num_threads(task.threads)
    network, path = NETWORKS[task.network], Path(task.scratch) / "model.onnx"
    module, example = network.build().eval(), network.sample(2)
    module.load_state_dict(load_file(task.weights[0]))

    def output(_: object) -> object:
        session = ort.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: task.input})[0]

    return Work(lambda: exporter(module, example, path), output)
