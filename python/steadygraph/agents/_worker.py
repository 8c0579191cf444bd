"""The program of an agent's worker process."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import time
import traceback
from pathlib import Path

import cloudpickle

from steadygraph import _native
from steadygraph.agents._environments import FACTORY_FILE, FAILURE_FILE, Env, close_all, make_envs
from steadygraph.agents._spaces import Spaces


def was_killed(trainer: int, folder: Path) -> bool:
    """Whether the trainer has died, and so cannot remove the folder."""
    # A dying process closes its sockets a moment before its children get another parent.
    deadline = time.monotonic() + 1
    while os.getppid() == trainer and time.monotonic() < deadline:
        if not (folder / FACTORY_FILE).exists() or (folder / FAILURE_FILE).exists():
            break
        time.sleep(0.005)
    return os.getppid() != trainer


def main(folder_name: str, workers: int) -> None:
    folder, trainer = Path(folder_name), os.getppid()
    envs: list[Env] = []

    def make(count: int) -> tuple[list[Env], Spaces]:
        factory, spaces = pickle.loads((folder / FACTORY_FILE).read_bytes())
        envs.extend(make_envs(factory, count, spaces))
        return envs, spaces

    def report(error: BaseException) -> str:
        text = f"in worker {os.getpid()}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        error.add_note(text)
        # Without the file, the trainer still has the text.
        with contextlib.suppress(Exception):
            own = folder / f"{FAILURE_FILE}-{os.getpid()}"
            own.write_bytes(cloudpickle.dumps(error))
            own.replace(folder / FAILURE_FILE)
        return text

    try:
        _native.serve_agent(make, report, workers > 1)
    finally:
        close_all(envs)
        if was_killed(trainer, folder):
            shutil.rmtree(folder, ignore_errors=True)
