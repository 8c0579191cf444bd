"""Our Python package."""

from functools import partial

import steadygraph as sg

from .serve import Work, serve
from .task import Task


def run(task: Task) -> Work:
    """Run plainly, or into a preallocated output."""
    model = sg.load(task.folder / "reloadable.onnx", threads=task.threads)
    model.restore(task.weights[0])
    call, result = partial(model.run, {model.inputs[0].name: task.input}), model.outputs[0].name
    if task.convention == "bound":
        call = partial(call, out={result: call()[result] * 0})
    return Work(call, lambda outputs: outputs[result])


if __name__ == "__main__":
    serve(run=run)
