"""Our Python package."""

from functools import partial
from itertools import cycle

import steadygraph as sg

from .serve import Work, serve
from .task import Task


def _load(task: Task) -> sg.Model:
    model = sg.load(task.folder / "reloadable.onnx", threads=task.threads)
    model.restore(task.weights[0])
    return model


def export(task: Task) -> Work:
    """Export a module, which includes the proof of its file."""
    from .exporting import export_with

    return export_with(sg.export, task)


def run(task: Task) -> Work:
    """Run plainly, or into a preallocated output."""
    model = _load(task)
    call, result = partial(model.run, {model.inputs[0].name: task.input}), model.outputs[0].name
    if task.convention == "bound":
        call = partial(call, out={result: call()[result] * 0})
    return Work(call, lambda outputs: outputs[result])


def restore(task: Task) -> Work:
    """Restore the two checkpoints in turn."""
    model, files = _load(task), cycle(task.weights)
    result = model.outputs[0].name
    return Work(lambda: model.restore(next(files)), lambda _: model.run(task.input)[result])


def train(task: Task) -> Work:
    """Call `Trainer.step` on NumPy's arrays."""
    model, (target, rate) = _load(task), task.training()

    def stepper(rate: float) -> partial[float]:
        trainer = sg.Trainer(model, loss="mse", optimizer="adam", lr=rate)
        return partial(trainer.step, {model.inputs[0].name: task.input}, target)

    return Work(stepper(0.0), checked=stepper(rate))


if __name__ == "__main__":
    serve(export=export, run=run, restore=restore, train=train)
