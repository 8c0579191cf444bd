"""Shared banks between real processes, and deltas against PyTorch and the documented format."""

import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import steadygraph as sg
import torch
from safetensors.torch import load_file, save_file
from torch import nn

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="banks are shared only on Linux")


def decode(path):
    """Reads a delta as docs/fleet.md describes it, with none of the package's code."""
    file = path.read_bytes()
    magic, length, checksum = struct.unpack_from("<8sQI", file)
    text, data = file[20 : 20 + length], file[20 + length :]
    assert (magic, zlib.crc32(text)) == (b"\x89SGDELTA", checksum)
    header, tensors = json.loads(text), {}
    base_name = f"gen{header['generation']}-step{header['base_step']:09}.safetensors"
    base = load_file(path.with_name(base_name))
    for entry in header["tensors"]:
        tensor = base[entry["name"]]
        bits = tensor.reshape(-1).view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")
        if changes := entry["changes"]:
            assert zlib.crc32(bits) == changes["base_crc32"]
            records = np.frombuffer(data, [("gap", "<u2"), ("value", bits.dtype)], changes["count"])
            assert zlib.crc32(records) == changes["crc32"]
            bits[np.cumsum(records["gap"].astype(np.int64) + 1) - 1] = records["value"]
        else:
            records = bits[:] = np.frombuffer(data, bits.dtype, bits.size)
        assert (zlib.crc32(bits), list(tensor.shape)) == (entry["crc32"], entry["shape"])
        tensors[entry["name"]], data = tensor, data[records.nbytes :]
    assert not data
    return tensors


def test_a_pytorch_trainer_in_bf16_is_followed_through_deltas(tmp_path):
    def make():
        return nn.Sequential(nn.Embedding(2000, 96), nn.Linear(96, 96), nn.LayerNorm(96))

    trained, rounded, ids = make(), make(), torch.randint(2000, (4, 3))
    sg.export(trained, ids, tmp_path / "model.onnx")
    model = sg.load(tmp_path / "model.onnx", dtype="bf16", initial_weights=False)
    optimizer, follower = (
        torch.optim.AdamW(trained.parameters(), 1e-5),
        model.follow(tmp_path / "a"),
    )
    with sg.Publisher(tmp_path / "a", deltas=True) as publisher:
        for step in range(6):
            optimizer.zero_grad()
            trained(ids).sin().sum().backward()
            optimizer.step()
            state = {name: it.bfloat16() for name, it in trained.state_dict().items()}
            path = Path(publisher.publish(state, step))
            assert follower.wait_for(step, 60)
            rounded.load_state_dict(state)
            wanted = rounded(ids).detach()
            np.testing.assert_allclose(model.run(ids)["output"], wanted, atol=1e-4)
            torch.testing.assert_close(
                decode(path) if step else load_file(path), state, rtol=0, atol=0
            )
    assert path.stat().st_size * 20 < next((tmp_path / "a").glob("*.safetensors")).stat().st_size


def test_the_golden_deltas_follow_the_documented_format(root):
    golden = root / "tests/golden/1"
    wanted = load_file(golden / "deltas-at-step-3.safetensors")
    torch.testing.assert_close(decode(max(golden.glob("deltas/*.delta"))), wanted, rtol=0, atol=0)


@ON_LINUX
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_go_on_sharing_and_outlive_the_restorer(script, method):
    script(f"""
    import multiprocessing, os

    def logit(model):
        return float(model.run(np.zeros((1, 4), "f"))["logits"][0, 0])

    def child(model, pipe):
        while step := pipe.recv():
            while logit(model) != step:
                pass
            usage = model.memory()
            purposes = [it.purpose for it in usage.blocks]
            pipe.send((model.version.step, usage.shared_bytes > 0, purposes))

    if __name__ == "__main__":
        model, publisher = sg.load(POLICY, threads=1), sg.Publisher("run")
        weights = {{name: 0 * weight for name, weight in model.weights().items()}}

        def publish(step):
            publisher.publish(weights | {{"4.bias": np.full(2, step, "f")}}, step)
            for pipe, _ in pipes:
                pipe.send(step)
            answers = [pipe.recv() for pipe, _ in pipes]
            assert all(answer[:2] == (step, True) for answer in answers), answers
            return sum(answer[2].count("weights") for answer in answers)

        pipes = []
        publish(1)
        follower = model.follow("run", shared=True)
        context = multiprocessing.get_context("{method}")
        assert (follower.status.restorer, follower.status.stragglers) == (os.getpid(), ())
        pipes = [context.Pipe() for _ in range(3)]
        for _, theirs in pipes:
            context.Process(target=child, args=(model, theirs), daemon=True).start()
        assert [publish(step) for step in range(2, 9)][-1] == 0
        assert follower.wait_for(8, 60)
        follower.close()
        assert [publish(step) for step in range(9, 15)][-1] in (2, 3)
        assert logit(model) == 8
    """)


# The first process to follow is the restorer.
WITH_A_RESTORER = """
    import os, signal, subprocess, sys, time

    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, follower.status
            time.sleep(0.01)

    def start_restorer(first=""):
        program = f'''
    import steadygraph as sg
    model = sg.load({POLICY!r})
    follower = model.follow("run", shared=True, wait=60)
    {first}
    print(flush=True)
    open(0).read()'''
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        restorer = subprocess.Popen([sys.executable, "-c", program], **pipes)
        restorer.stdout.readline()
        return restorer

    model, publisher, steps = sg.load(POLICY), sg.Publisher("run"), []

    def follow():
        note = lambda report: steps.append(report.version.step)
        return model.follow("run", shared=True, on_restore=note, wait=60)
"""


@ON_LINUX
@pytest.mark.parametrize(
    ("before", "meanwhile", "wanted"),
    [("", "sg.hold('run', 1)", [2, 1]), ("sg.hold('run', 1)", "sg.release('run')", [1, 2])],
)
def test_a_continued_restorer_offers_nothing_stale(script, before, meanwhile, wanted):
    script(f"""{WITH_A_RESTORER}
    for step in (1, 2):
        os.utime(publisher.publish(model.weights(), step), (1e9, 1e9))
    {before}
    restorer = start_restorer()
    follower = follow()
    restorer.send_signal(signal.SIGSTOP)
    try:
        {meanwhile}
        until(lambda: steps == {wanted})
    finally:
        restorer.send_signal(signal.SIGCONT)
    until(lambda: follower.status.restorer == restorer.pid)
    time.sleep(1)
    assert steps == {wanted}, steps
    """)


@ON_LINUX
def test_a_restorer_without_memory_steps_down(script):
    script(f"""{WITH_A_RESTORER}
    publisher.publish(model.weights(), 1)
    restorer = start_restorer("sg.memory.set_limit(model.memory().committed_bytes)")
    follower = follow()
    assert follower.status.restorer == restorer.pid
    for step in range(2, 6):
        publisher.publish(model.weights(), step)
        assert follower.wait_for(step, 60), follower.status
    assert follower.status.restorer == os.getpid()
    """)


@ON_LINUX
@pytest.mark.parametrize("parent_stays", [True, False])
def test_a_forked_child_follows_a_file_back(script, parent_stays):
    script(f"""{WITH_A_RESTORER}
    from safetensors.numpy import save_file

    for bias, name in enumerate(["good", "latest"]):
        weights = model.weights() | {{"4.bias": np.full(2, bias, "f")}}
        save_file(weights, name)
        time.sleep(0.05)
    follower, (wait, go) = model.follow("latest", shared=True, wait=60), os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        until(lambda: model.weights()["4.bias"][0] == 0)
        os._exit(0)
    os.replace("good", "latest")
    until(lambda: model.weights()["4.bias"][0] == 0)
    if not {parent_stays}:
        follower.close()
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    """)


@ON_LINUX
def test_watch_counts_shared_banks_once(tmp_path, parsed):
    import onnx

    # The weights take 64 MiB.
    parsed("(float[n, 4096] x) => (float[n, 4096] y) <float[1] w = {0}> { y = Add(x, w) }")
    proto, weights = onnx.load(tmp_path / "parsed.onnx"), np.ones((4096, 4096), np.float32)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    proto.graph.node[0].op_type = "MatMul"
    onnx.save(proto, tmp_path / "large.onnx")
    sg.Publisher(tmp_path / "run").publish({"w": weights}, 1)
    worker = """
import sys, time, steadygraph as sg
model = sg.load("large.onnx", initial_weights=False)
model.follow("run", shared=sys.argv[1] == "True", wait=60)
open(f"ready-{sys.argv[1]}", "a").write("x")
while open(f"ready-{sys.argv[1]}").read() != "xxxx":
    time.sleep(0.05)
time.sleep(2)
"""

    def held_mib(is_shared):
        four = ["sh", "-c", 'for _ in 1 2 3 4; do "$@" & done; wait', "sh", sys.executable]
        watch = [sys.executable, "-m", "steadygraph", "--json", "watch", "--"]
        printed = subprocess.check_output([*watch, *four, "-c", worker, is_shared], cwd=tmp_path)
        return json.loads(printed)["peak_held_bytes"] / 2**20

    assert held_mib("False") - held_mib("True") == pytest.approx(3 * 64, abs=32)


@ON_LINUX
def test_the_command_line_shares_banks_and_estimates_a_fleet(tmp_path, policy, model):
    save_file(
        {name: torch.from_numpy(it) for name, it in model.weights().items()},
        tmp_path / "w.safetensors",
    )
    follower = model.follow(tmp_path, shared=True)
    words = [
        "worker",
        policy,
        "--env",
        "cartpole",
        "--follow",
        tmp_path,
        "--shared",
        "--seconds",
        "0.2",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "steadygraph", "--json", *words], capture_output=True
    )
    report = json.loads(done.stdout)
    assert (report["restores"], report["restorer"]) == (1, follower.status.restorer)

    estimate = sg.estimate(policy, {"batch": 1})
    words = ["--json", "estimate", policy, "--shared-by", "8"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "steadygraph", *words]))
    assert report["fleet_bytes"] == estimate.total_bytes + 7 * estimate.arena_bytes
    assert estimate.shareable_bytes == estimate.total_bytes - estimate.arena_bytes
