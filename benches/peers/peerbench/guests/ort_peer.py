"""ONNX Runtime."""

from functools import partial
from itertools import cycle
from typing import Any

import onnxruntime as ort

from .serve import Work, serve
from .task import Task

ROLLOUT_STEPS = 64


def _options(task: Task) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = task.threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    return options


def _open(path: str, options: ort.SessionOptions) -> ort.InferenceSession:
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def load(task: Task) -> Work:
    """Open a new session, and run it once."""
    options = _options(task)

    def first_output() -> object:
        session = _open(task.frozen[0], options)
        return session.run(None, {session.get_inputs()[0].name: task.input})[0]

    return Work(first_output)


def run(task: Task) -> Work:
    """Run plainly, or with the input and a preallocated output bound once."""
    session = _open(task.frozen[0], _options(task))
    names = [[each.name for each in ends] for ends in (session.get_inputs(), session.get_outputs())]
    feed = dict(zip(names[0], [task.input, *task.more], strict=True))
    plain = partial(session.run, names[1], feed)
    if task.convention == "plain":
        return Work(plain, lambda outputs: outputs[0])

    outputs = [ort.OrtValue.ortvalue_from_numpy(output * 0) for output in plain()]
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name, output in zip(names[1], outputs, strict=True):
        binding.bind_ortvalue_output(name, output)
    return Work(partial(session.run_with_iobinding, binding), lambda _: outputs[0].numpy())


def rollout(task: Task) -> Work:
    """Act greedily in Gymnasium's CartPole, or in its NumPy vector version."""
    import gymnasium

    session, count = _open(task.frozen[0], _options(task)), len(task.input)
    name = session.get_inputs()[0].name
    env: Any = (
        gymnasium.make_vec("CartPole-v1", count) if count > 1 else gymnasium.make("CartPole-v1")
    )
    observation = env.reset(seed=0)[0]

    def together() -> None:
        nonlocal observation
        for _ in range(ROLLOUT_STEPS):
            observation = env.step(session.run(None, {name: observation})[0].argmax(1))[0]

    def alone() -> None:
        nonlocal observation
        for _ in range(ROLLOUT_STEPS):
            action = session.run(None, {name: observation[None]})[0].argmax()
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation = env.reset()[0]

    return Work(together if count > 1 else alone, lambda _: session.run(None, {name: task.input}))


def restore(task: Task) -> Work:
    """Open a new session, which is how a frozen model gets new weights."""
    files, options = cycle(task.frozen), _options(task)
    return Work(
        lambda: _open(next(files), options),
        lambda session: session.run(None, {session.get_inputs()[0].name: task.input}),
    )


if __name__ == "__main__":
    serve(load=load, run=run, restore=restore, rollout=rollout)
