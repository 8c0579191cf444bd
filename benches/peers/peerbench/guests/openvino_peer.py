"""OpenVINO."""

from functools import partial
from itertools import cycle

import openvino as ov

from .serve import Work, serve
from .task import Task


def _compile(core: ov.Core, path: str, task: Task) -> ov.CompiledModel:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": task.threads,
        # The default is bf16 or f16 where the processor has them.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    return core.compile_model(path, "CPU", config)


def load(task: Task) -> Work:
    """Compile a new model, and run it once."""
    core = ov.Core()
    return Work(lambda: _compile(core, task.frozen[0], task)(task.input)[0])


def run(task: Task) -> Work:
    """Reuse one request, with its inputs set once and its output left in place."""
    request = _compile(ov.Core(), task.frozen[0], task).create_infer_request()
    for index, array in enumerate([task.input, *task.more]):
        request.set_input_tensor(index, ov.Tensor(array))
    return Work(partial(request.infer, share_outputs=True), lambda result: result[0])


def restore(task: Task) -> Work:
    """Compile a new model, which is how a frozen one gets new weights."""
    core, files = ov.Core(), cycle(task.frozen)
    return Work(lambda: _compile(core, next(files), task), lambda model: model(task.input)[0])


if __name__ == "__main__":
    serve(load=load, run=run, restore=restore)
