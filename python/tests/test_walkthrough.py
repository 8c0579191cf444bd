"""Runs the files of docs/walkthrough.md as a reader would, with fewer updates."""

import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

PAGE = Path(__file__).resolve().parents[2] / "docs/walkthrough.md"
UPDATES, STEPS_PER_UPDATE = 4, 16 * 128

# Keeps the trainer's own weights and the wrapper's own statistics for each step. It then waits
# until the worker has acted on that step, so that the worker reloads however slow the machine is.
TRAINER_SPY = """
import os, time, steadygraph as sg, torch

def publish(self, state_dict, step, original=sg.Publisher.publish):
    statistics = [torch.tensor(array) for array in (envs.obs_rms.mean, envs.obs_rms.var)]
    torch.save((agent.actor.state_dict(), *statistics), f"trainer-{step}.pt")
    original(self, state_dict, step)
    deadline = time.monotonic() + 300
    while not os.path.exists(f"acted-{step}"):
        assert time.monotonic() < deadline, f"the worker has not acted on step {step}"
        time.sleep(0.01)

sg.Publisher.publish = publish
"""

# Keeps each run's step, input and output. With None in `sys.modules`, importing PyTorch fails.
WORKER_SPY = """
import atexit, pathlib, pickle, sys, steadygraph as sg

sys.modules["torch"] = None
runs = []

def run(self, inputs, original=sg.Model.run):
    outputs = original(self, inputs)
    runs.append((outputs.version.step, inputs["obs"].copy(), outputs["logits"]))
    pathlib.Path(f"acted-{outputs.version.step}").touch()
    return outputs

sg.Model.run = run
atexit.register(lambda: pathlib.Path("runs.pickle").write_bytes(pickle.dumps(runs)))
"""


def replaced(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


def test_the_worker_computes_what_the_trainer_did_at_the_step_that_it_reports(tmp_path):
    files = dict(re.findall(r"(?s)```python\n# (\w+\.py)\n(.*?)```", PAGE.read_text()))
    files["train.py"] = TRAINER_SPY + replaced(files["train.py"], "= 40,", f"= {UPDATES},")
    files["worker.py"] = WORKER_SPY + replaced(files["worker.py"], "sleep(2)", "sleep(0.1)")
    for name, code in files.items():
        (tmp_path / name).write_text(code)

    def python(name):
        command = [sys.executable, name]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)

    python("export.py")
    with (tmp_path / "worker.txt").open("w") as printed:
        worker = subprocess.Popen([sys.executable, "worker.py"], cwd=tmp_path, stdout=printed)
    try:
        python("train.py")
        assert worker.wait(timeout=300) == 0
    finally:
        worker.kill()

    published = [update * STEPS_PER_UPDATE for update in range(1, UPDATES + 1)]
    assert f"step {published[-1]}," in (tmp_path / "worker.txt").read_text().splitlines()[-1]
    runs = pickle.loads((tmp_path / "runs.pickle").read_bytes())
    steps, observations, logits = (np.vstack(column) for column in zip(*runs, strict=True))
    assert np.unique(steps).tolist() == published

    actor = runpy.run_path(tmp_path / "agent.py")["Agent"]().actor
    for step in published:
        weights, mean, variance = torch.load(tmp_path / f"trainer-{step}.pt")
        actor.load_state_dict(weights)
        rows = steps[:, 0] == step
        normalized = (torch.tensor(observations[rows]) - mean) / torch.sqrt(variance + 1e-8)
        np.testing.assert_allclose(logits[rows], actor(normalized.float()).detach(), atol=1e-5)

    assert re.findall(r"(\w+) the statistics", python("compare.py").stdout) == ["with", "without"]
