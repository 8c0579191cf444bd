"""Measures what a fleet pays for its weights: with shared banks, and with deltas.

It needs Linux, and a release build of the package, `onnx` and `ml_dtypes` installed. Each figure is
a ratio of two things that were measured in turn, in this run.

memory     8 workers follow 96 MiB of weights. Their summed PSS, less that of 8 idle processes
           that have imported the same modules, is divided by the model's size.
processor  The processor time of those 8 for each new version, less what they take for as long
           with no new version, is divided by that of one worker with banks of its own.
run        A run at batch 1 on shared banks, over the same on private ones.
delta      256 MiB in bf16, with 1% of the elements changed at random: the delta's size and its
           restore time, over a full checkpoint's.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import steadygraph as sg
from numpy.typing import NDArray
from onnx import helper, numpy_helper

WORKERS = 8
VERSIONS = 20
WORKER = """
import sys, numpy as np, steadygraph as sg
how, folder = sys.argv[1:]
if how != "idle":
    model = sg.load(f"{folder}/model.onnx", threads=1)
    follower = model.follow(f"{folder}/run", shared=how == "shared", wait=60)
for line in sys.stdin:
    if how != "idle":
        assert follower.wait_for(int(line), 60)
        if int(line) < 3:
            model.run(np.ones((1, model.inputs[0].shape[1]), np.float32))
    print(flush=True)
"""

Weights = dict[str, NDArray[Any]]
Process = subprocess.Popen[str]


def write_model(path: Path, layers: int, width: int) -> Weights:
    """A chain of linear layers in PyTorch's layout."""
    rng = np.random.default_rng(0)
    weights = {f"w{at}": rng.standard_normal((width, width), "f") / 64 for at in range(layers)}
    nodes = [
        helper.make_node("Gemm", [f"x{at}", f"w{at}"], [f"x{at + 1}"], transB=1)
        for at in range(layers)
    ]
    x, y = (helper.make_tensor_value_info(f"x{at}", 1, ["batch", width]) for at in (0, layers))
    initializers = [numpy_helper.from_array(weight, name) for name, weight in weights.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], initializers)), path)
    return weights


@contextlib.contextmanager
def started(how: str, count: int, folder: Path) -> Iterator[list[Process]]:
    command, pipe = [sys.executable, "-c", WORKER, how, str(folder)], subprocess.PIPE
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for _ in range(count)
        ]


def await_step(workers: list[Process], step: int) -> None:
    for worker in workers:
        print(step, file=worker.stdin, flush=True)
    if not all(worker.stdout and worker.stdout.readline() for worker in workers):
        sys.exit("error: a worker has ended")


def pss_bytes(workers: list[Process]) -> int:
    texts = (Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in workers)
    return sum(int(text.split("\nPss:")[1].split()[0]) for text in texts) * 1024


def processor_seconds(workers: list[Process]) -> float:
    threads = (path for it in workers for path in Path(f"/proc/{it.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def follow(how: str, count: int, folder: Path, weights: Weights) -> tuple[int, float]:
    """Gives the workers' memory, and their processor time for each version."""
    with sg.Publisher(folder / "run") as publisher:
        publisher.publish(weights, 0)
        with started(how, count, folder) as workers:

            def spent(steps: list[int], is_new: bool, seconds: float = 0) -> float:
                before = processor_seconds(workers)
                for step in steps:
                    if is_new:
                        publisher.publish(weights, step)
                    time.sleep(seconds / len(steps))
                    await_step(workers, step)
                return processor_seconds(workers) - before

            await_step(workers, 0)
            spent([1, 2, 3], is_new=True)
            began, steps = time.monotonic(), list(range(4, 4 + VERSIONS))
            busy = spent(steps, is_new=True)
            idle = spent(steps, is_new=False, seconds=time.monotonic() - began)
            return pss_bytes(workers), (busy - idle) / VERSIONS


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def seconds_per_run(model: sg.Model, x: NDArray[Any]) -> float:
    return median(seconds_of(lambda: model.run(x)) for _ in range(30))


def show(name: str, ratio: float, target: float, details: str) -> None:
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{name:<34}{ratio:6.3f}  at most {target:.3f}  {verdict:<7}{details}", flush=True)


def measure_sharing(folder: Path) -> None:
    weights = write_model(folder / "model.onnx", 6, 2048)
    size = sum(weight.nbytes for weight in weights.values())
    with started("idle", WORKERS, folder) as workers:
        await_step(workers, 0)
        idle = pss_bytes(workers)
    alone = follow("private", 1, folder, weights)[1]
    private, shared = (follow(how, WORKERS, folder, weights) for how in ("private", "shared"))
    memory = [(used - idle) / size for used, _ in (shared, private)]
    show("memory of 8 workers", memory[0], 2.3, f"{memory[1]:.1f} with private banks")
    details = f"{private[1] / alone:.1f} with private banks; one restore takes {alone * 1e3:.1f} ms"
    show("their processor time", shared[1] / alone, 1.5, details)

    # Another process restores, so that these banks are mapped as any member's are.
    with started("shared", 1, folder) as restorer:
        await_step(restorer, 0)
        for threads, batch in [(1, 1), (2, 1), (2, 64)]:
            models = [sg.load(folder / "model.onnx", threads=threads) for _ in range(2)]
            for model, is_shared in zip(models, (True, False), strict=True):
                model.follow(folder / "run", shared=is_shared, wait=60)
            x = np.ones((batch, 2048), np.float32)
            # Each model has its own threads, which would get in the way if single runs took turns.
            times = [[seconds_per_run(it, x) for it in models] for _ in range(15)]
            on_shared, on_private = map(median, zip(*times, strict=True))
            name = f"run, batch {batch}, {threads} thread(s)"
            show(name, on_shared / on_private, 1.05, f"{on_private * 1e3:.2f} ms on private banks")


def measure_deltas(folder: Path) -> None:
    wide = write_model(folder / "model.onnx", 32, 2048)
    weights = {name: weight.astype(ml_dtypes.bfloat16) for name, weight in wide.items()}
    rng, steps = np.random.default_rng(1), itertools.count()
    changed = [rng.choice(it.size, it.size // 100, replace=False) for it in weights.values()]
    publishers = [sg.Publisher(folder / str(deltas), deltas=deltas) for deltas in (True, False)]
    for threads in (1, 2):
        models = [sg.load(folder / "model.onnx", dtype="bf16", threads=threads) for _ in range(2)]
        rounds = []
        for step in itertools.islice(steps, 11):
            for weight, places in zip(weights.values(), changed, strict=True):
                weight.view(np.uint16).reshape(-1)[places] ^= 1 + step
            figures = []
            for publisher, model in zip(publishers, models, strict=True):
                began = time.perf_counter()
                path = Path(publisher.publish(weights, step))
                figures += [time.perf_counter() - began, path.stat().st_size]
                figures.append(seconds_of(lambda: model.restore(path)))  # noqa: B023
            rounds.append(figures)
        np.testing.assert_equal(models[0].weights(), models[1].weights())
        # The first two restores fill the two banks.
        wrote, size, restored, full_wrote, full_size, full_restored = np.median(rounds[2:], axis=0)
        details = f"{restored * 1e3:.1f} ms for {full_restored * 1e3:.1f}"
        show(f"restore a delta, {threads} thread(s)", restored / full_restored, 1 / 3, details)
    details = f"published in {wrote * 1e3:.0f} ms for {full_wrote * 1e3:.0f}"
    show("size of a delta", size / full_size, 1 / 25, details)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    for measure in (measure_sharing, measure_deltas):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
