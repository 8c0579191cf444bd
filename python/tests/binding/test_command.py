"""The `steadygraph` command, as the package installs it."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import save_file

COMMAND = [sys.executable, "-m", "steadygraph"]


@pytest.fixture
def command(tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr if status else json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_exit_status_is_the_binarys(command):
    assert "Usage: steadygraph" in command("nonsense", status=2)
    assert "absent" in command("inspect", "absent.onnx", status=1)
    command("watch", "--", "sh", "-c", "exit 7", status=7)


def test_soak_counts_the_heap(command, policy, obs, tmp_path):
    save_file({"obs": obs}, tmp_path / "in")
    weights = [policy.parent / f"checkpoints/step-{step}.safetensors" for step in (256, 512)]
    flags = [part for path in weights for part in ("--weights", path)]
    report = command("soak", policy, "--input", "in", *flags, "--restores", "50", "--json")
    assert (report["restores"], report["heap_growth_bytes"]) == (50, 0)


def test_train_starts_workers_through_the_interpreter(command):
    report = command("train", "cartpole", "--dir", "run", "--workers", "2", "--json")
    assert report["solved"] and report["restores"] > 0


def test_ctrl_c_ends_a_command(policy, obs, tmp_path):
    save_file({"obs": obs}, tmp_path / "in")
    soak = ["soak", policy, "--input", tmp_path / "in", "--restores", "1000000000"]
    with subprocess.Popen(
        [*COMMAND, *soak, "--weights", policy.parent / "checkpoints"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        threads = Path(f"/proc/{process.pid}/task")
        try:
            # The command's threads show that it has taken over from Python.
            while process.poll() is None and len(list(threads.iterdir())) == 1:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
