"""Workers on a Ray cluster of two nodes, on loopback."""

import ipaddress
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import steadygraph as sg
import toys
from ray._private import internal_api, state
from steadygraph.ray import Workers

TESTS = Path(__file__).parent
# Only against a hang: nothing waits this long when all is well.
PATIENCE = 600


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TESTS.parents[1] / "examples/ray_ppo")
        patch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
        import loopback

        others = set(family(psutil.Process()))
        with loopback.cluster(nodes=2, cpus=1):
            yield
            processes = set(family(psutil.Process())) - others
    until(lambda: not any(map(is_alive, processes)))


def family(process):
    return [process, *process.children(recursive=True)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def in_each(workers, function):
    calls = [actor.__ray_call__.remote(lambda _: function()) for actor in workers.actors]
    return ray.get(calls, timeout=PATIENCE)


def stored():
    """The objects in the stores of all nodes, and their bytes."""
    cluster = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    stats = internal_api.get_memory_info_reply(cluster).store_stats
    assert stats.spilled_objects_total == 0
    return stats.num_local_objects, stats.object_store_bytes_used


def counters(on_step=lambda: None):
    return partial(gym.vector.SyncVectorEnv, [partial(toys.Counter, 99, on_step)])


def publish(model, step):
    return model.restore({"w": np.full(model.variables[0].shape, step, np.float32)}, step=step)


def assert_all_of(batches, version):
    for batch in batches:
        assert batch.version == version and set(batch.actions.flat) == {version.step}


def test_a_node_that_fails_to_start_leaves_no_process(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parents[1] / "examples/ray_ppo")
    import loopback

    def start_ray_processes(node):
        raise TimeoutError("The current node timed out during startup.")

    monkeypatch.setattr(loopback.node.Node, "start_ray_processes", start_ray_processes)
    others = set(family(psutil.Process()))
    with pytest.raises(TimeoutError, match="startup"), loopback.cluster(nodes=1, cpus=1):
        pass
    assert not any(map(is_alive, set(family(psutil.Process())) - others))


def test_the_example_solves_cartpole_although_an_actor_is_killed(cluster):
    import train

    before = set(state.actors())
    assert train.train(count=2, seed=0, kill_at=10)
    actors = [actor for key, actor in state.actors().items() if key not in before]
    assert sorted(actor["NumRestarts"] for actor in actors) == [0, 1]


def test_actors_and_the_object_store_are_flat_over_many_versions(cluster, path, full):
    # 256 KiB, so that keeping one version in twenty would show, and at full size one in a hundred.
    model = toys.echo(path, width=1 << 16)

    def private_memory():
        # Not the object store's pages, which count as resident once they have been read.
        process = psutil.Process()
        memory = process.memory_info()
        return memory.rss - memory.shared, process.num_fds()

    with Workers(model, counters(), 2, count=2) as workers:
        assert len(set(in_each(workers, lambda: ray.get_runtime_context().get_node_id()))) == 2
        # The first stride warms up.
        readings, stride = [], 500 if full else 100
        for step in range(1, 5 * stride + 1):
            version = publish(model, step).version
            assert_all_of(workers.collect(timeout=PATIENCE), version)
            if step % stride == 0:
                # The model and the newest version, on each node.
                until(lambda: stored()[0] == 4)
                readings.append((stored()[1], in_each(workers, private_memory)))
        print(readings)
        (first_bytes, first), (last_bytes, last) = readings[0], readings[-1]
        assert abs(last_bytes - first_bytes) < 100
        for (memory, descriptors), (memory_then, descriptors_then) in zip(last, first, strict=True):
            assert memory - memory_then < 4 << 20 and descriptors - descriptors_then < 5
        assert in_each(workers, lambda: "torch" in sys.modules) == [False, False]
        assert_on_loopback()
    until(lambda: stored() == (0, 0))


def assert_on_loopback():
    for process in family(psutil.Process()):
        for connection in process.net_connections() if is_alive(process) else []:
            for end in filter(None, (connection.laddr, connection.raddr)):
                assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback


def test_actors_take_whatever_the_drivers_model_has_taken(cluster, path):
    model = toys.echo(path)
    with Workers(model, counters(), 2, count=1) as workers:
        mask = {"head.mask": np.float64([-np.inf]), "critic": np.zeros(1)}
        model.restore(mask, rename={"head.mask": "w"}, ignore="critic", allow_infinite="w")
        assert set(workers.collect(timeout=PATIENCE)[0].actions.flat) == {-np.inf}


def test_actors_that_follow_a_location_share_their_banks(cluster, path, monkeypatch):
    def banks():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "steadygraph-bank" in line}

    def steps():
        batches = workers.collect(timeout=PATIENCE)
        assert all(set(batch.actions.flat) == {batch.version.step} for batch in batches)
        return {batch.version.step for batch in batches}

    monkeypatch.chdir(path.parent)
    model, publisher = toys.echo(path), sg.Publisher("run")
    publisher.publish({"head.w": np.float32([1])}, 1)
    with Workers(model, counters(), 2, count=2, follow="run", rename={"head.": ""}) as workers:
        assert steps() == {1}
        publisher.publish({"head.w": np.float32([2])}, 2)
        until(lambda: steps() == {2})
        first, second = in_each(workers, banks)
        assert first & second or sys.platform != "linux"


def test_an_actor_that_dies_in_a_batch_catches_up(cluster, path):
    model, poison = toys.echo(path), path.with_name("poison")

    def on_step():
        try:
            poison.unlink()
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    with Workers(model, counters(on_step), 2, count=2) as workers:
        version = publish(model, 1).version
        workers.collect(timeout=PATIENCE)
        poison.touch()
        # No new version comes to carry the news.
        batches = workers.collect(timeout=PATIENCE)
        assert_all_of(batches, version)
        assert sorted(batch.observations[0, 0, 1] for batch in batches) == [0, 2]


def test_a_slow_or_failing_actor_costs_no_other_batch(cluster, path):
    model, brake, fault = toys.echo(path), path.with_name("brake"), path.with_name("fault")

    def on_step():
        if os.environ.get("UNRELIABLE"):
            while brake.exists():
                time.sleep(0.01)
            if fault.exists():
                raise OSError("the simulator is gone")

    with Workers(model, counters(on_step), 2, count=2) as workers:
        mark = workers.actors[1].__ray_call__.remote(lambda _: os.environ.update(UNRELIABLE="1"))
        ray.get(mark, timeout=PATIENCE)
        brake.touch()
        old = publish(model, 1).version
        assert_all_of(workers.collect(1, timeout=PATIENCE), old)
        new = publish(model, 2).version
        with pytest.raises(TimeoutError, match="of 2 batches"):
            workers.collect(timeout=0.1)
        brake.unlink()
        late, fresh = workers.collect(timeout=PATIENCE)
        assert_all_of([late], old)
        assert_all_of([fresh], new)

        fault.touch()
        with pytest.raises(OSError, match="the simulator is gone"):
            workers.collect(timeout=PATIENCE)
        fault.unlink()
        kept, remade = workers.collect(timeout=PATIENCE)
        assert_all_of([kept, remade], new)
        assert (kept.observations[0, 0, 1], remade.observations[0, 0, 1]) == (4, 0)
        with pytest.raises(ValueError, match="from 1 to 2"):
            workers.collect(3)
    with pytest.raises(RuntimeError, match="closed"):
        workers.collect()


def test_mistakes_are_named_before_ray_is_used(path, monkeypatch):
    model = toys.echo(path)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(TypeError, match="`make_envs`"):
        Workers(model, counters()(), 2, count=1)
    with pytest.raises(ValueError, match="`count`"):
        Workers(model, counters(), 2, count=0)
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        Workers(model, counters(), 2, count=1)
