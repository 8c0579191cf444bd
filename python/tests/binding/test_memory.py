"""Estimates, limits, snapshots, and staying flat."""

import json
import subprocess
import sys

import numpy as np
import pytest
import steadygraph as sg


def test_an_estimate_is_the_peak(policy, model):
    estimate = sg.estimate(policy, {"batch": 1000})
    model.restore(model.weights())
    model.run(np.zeros((1000, 4)))
    assert estimate.total_bytes == model.memory().peak_bytes
    assert estimate.largest("batch", estimate.least_limit_bytes) >= 1000
    assert estimate.largest("batch", "1k") is None
    assert sg.estimate(policy, {"batch": 8}, train=True).optimizer_bytes > 0


def test_work_past_the_limit_is_refused(model):
    sg.memory.set_limit(sg.memory.Snapshot().committed_bytes + (1 << 20))
    try:
        with pytest.raises(MemoryError, match="limit"):
            model.run(np.zeros((100_000, 4)))
        model.run(np.zeros((1, 4)))
    finally:
        sg.memory.set_limit(None)


def test_a_snapshot_names_the_line_that_leaks(model, obs):
    before, leaked = sg.memory.Snapshot(), [model.session() for _ in range(3)]
    for session in leaked:
        session.run(obs)
    after = sg.memory.Snapshot()
    assert f"3 sessions made at {__file__}:" in str(after)
    grown = [block.purpose for block, added in after.since(before).blocks if added > 0]
    assert grown == ["arena"] * 3


def test_calls_and_restores_from_several_threads_leave_the_process_flat(root):
    command = [sys.executable, root / "scripts/check-python-soak", "--restores", "1000"]
    done = subprocess.run([*command, "--calls", "20000"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["calls"] >= 20000
