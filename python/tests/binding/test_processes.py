"""Importing, pickling, spawning and forking."""

import pickle
import shutil
import subprocess
import sys

import pytest
import steadygraph as sg
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file


def test_importing_starts_and_loads_nothing():
    program = """if True:
        import os, sys, steadygraph
        assert len(os.listdir("/proc/self/task")) == 1
        assert not {"numpy", "torch", "onnx"} & set(sys.modules)
        assert "libcuda" not in open("/proc/self/maps").read()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "file", ["lstm/dynamo", "lstm/legacy_folded", "resnet/dynamo_optimized", "llama/sg"]
)
def test_a_pickle_needs_no_file(root, tmp_path, file):
    original = root / f"tests/fixtures/models/{file}.onnx"
    shutil.copytree(original.parent, tmp_path / "copy")
    model = sg.load(tmp_path / "copy" / original.name)
    shutil.rmtree(tmp_path / "copy")
    if model.why_not_restorable is None:
        model.restore({name: weight / 2 for name, weight in model.weights().items()}, step=3)
    again, inputs = (
        pickle.loads(pickle.dumps(model)),
        load_file(original.parent / "input.safetensors"),
    )
    assert (again.version, again.why_not_restorable) == (model.version, model.why_not_restorable)
    for name, output in model.run(inputs).items():
        assert_array_equal(again.run(inputs)[name], output, strict=True)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_goes_on_following(script, method):
    script(f"""
        import multiprocessing, time

        def work(model, is_up):
            assert model.run(np.zeros((1, 4))).version.step == 1
            is_up.set()
            while model.run(np.zeros((1, 4))).version.step != 2:
                time.sleep(0.01)

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            model, publisher, is_up = sg.load(POLICY), sg.Publisher("out"), context.Event()
            publisher.publish(model.weights(), step=1)
            model.follow("out")
            child = context.Process(target=work, args=(model, is_up), daemon=True)
            child.start()
            assert is_up.wait(100)
            publisher.publish(model.weights(), step=2)
            child.join(100)
            assert child.exitcode == 0
    """)


@pytest.mark.parametrize(
    ("making", "using"),
    [
        ("model = sg.load(POLICY)", "model.run([[0, 0, 0, 0]]), model.restore(model.weights())"),
        ("publisher = sg.Publisher('out')", "publisher.publish({'w': np.ones(2)}, step=1)"),
    ],
)
def test_first_uses_import_nothing_that_a_fork_could_interrupt(script, making, using):
    script(f"""
        import sys

        {making}
        before = set(sys.modules)
        {using}
        assert set(sys.modules) == before, set(sys.modules) - before
    """)


def test_a_fork_amid_runs_and_restores_finds_no_lock_taken(script):
    script("""
        import itertools, os, signal, threading

        model, publisher = sg.load(POLICY, threads=2, poll_interval=0.001), sg.Publisher("out")
        weights, large, steps = model.weights(), np.zeros((512, 4)), itertools.count()
        follower, is_done = model.follow("out"), threading.Event()

        def repeat(work):
            while not is_done.is_set():
                work()

        jobs = [
            lambda: model.run(large),
            lambda: model.restore(weights),
            lambda: model.snapshot(),
            lambda: publisher.publish(weights, step=next(steps)),
            lambda: follower.wait_newer(timeout=0.01),
        ]
        threads = [threading.Thread(target=repeat, args=(job,), daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        for _ in range(20):
            if not (child := os.fork()):
                signal.alarm(60)
                model.restore(weights), model.restore(weights), model.run(large)
                sg.memory.Snapshot(), follower.status, follower.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        is_done.set()
        for thread in threads:
            thread.join()
    """)


def test_a_child_that_ends_leaves_its_parent_the_folder(script):
    printed = script("""
        import os

        publisher = sg.Publisher("out")
        if not (child := os.fork()):
            publisher.close()
            os._exit(0)
        os.waitpid(child, 0)
        try:
            sg.Publisher("out")
        except sg.Error as error:
            print(error.kind)
    """)
    assert printed == "Busy\n"


def test_a_forked_helper_does_not_keep_a_dead_trainers_folder(script):
    script("""
        import os

        (read_end, write_end), (is_up, tell) = os.pipe(), os.pipe()
        if not (trainer := os.fork()):
            publisher = sg.Publisher("out")
            if not os.fork():
                os.close(write_end)
                os.write(tell, b"up")
                os.read(read_end, 1)
            os._exit(0)
        os.waitpid(trainer, 0)
        os.read(is_up, 2)
        sg.Publisher("out")
    """)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_that_returns_writes_its_last_step(script, method):
    script(f"""
        import multiprocessing, pathlib

        def train(folder):
            global publisher
            publisher = sg.Publisher(folder, in_background=True)
            for step in (1, 2, 3):
                publisher.publish({{"w": np.zeros(1 << 21, "f")}}, step)

        if __name__ == "__main__":
            for folder in "abc":
                child = multiprocessing.get_context({method!r}).Process(target=train, args=[folder])
                child.start()
                child.join()
                assert list(pathlib.Path(folder).glob("*step000000003*"))
    """)
