"""PyTorch's process. One serves all workloads, since it is slow to start."""

from pathlib import Path
from typing import Self

from . import CheckError, OutOfTimeError
from .contestant import Contestant
from .machine import Machine, guest
from .process import Deadline

# The faster way of each family counts.
FAMILIES = {"eager": ["eager", "eager, pinned"], "graphs": ["graph", "graph with copies"]}


class Rival:
    """A failed capture can spoil a whole process, so after any failure a new one starts."""

    def __init__(self, machine: Machine, log: str, allows_tf32: bool = False) -> None:
        self._machine, self._log, self._allows_tf32 = machine, machine.log(log), allows_tf32
        self._contestant: Contestant | None = None
        # By job and way, why it is not tried again.
        self.broken: dict[str, dict[str, str]] = {"run": {}, "train": {}}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        """End its process, which is the only way to free the memory of its graphs."""
        if self._contestant:
            self._contestant.end(Deadline.after(0))

    def running(self, deadline: Deadline) -> Contestant:
        """Its process, once that is ready."""
        if self._contestant is None or self._contestant.process.poll() is not None:
            self.end()
            machine, uses_gpu = self._machine, not self._machine.rehearses
            command = [*guest("pytorch"), "cuda" if uses_gpu else "cpu"]
            environment = machine.guest_environment(uses_gpu, self._allows_tf32)
            self._contestant = Contestant("PyTorch", command, environment, self._log)
            self._contestant.listen(deadline)
        return self._contestant

    def prepare(self, job: str, folder: Path, deadline: Deadline) -> dict[str, list[list[float]]]:
        """Set up each way that works, and give the outputs of its checked calls."""
        contestant, outputs = self.running(deadline), {}
        for way in (way for ways in FAMILIES.values() for way in ways):
            if way in self.broken[job]:
                continue
            try:
                request = {"way": way, "job": job, "folder": str(folder)}
                outputs[way] = contestant.ask(request, deadline)
            except OutOfTimeError:
                raise
            except CheckError as error:
                self.broken[job][way] = str(error)
                return self.prepare(job, folder, deadline)
        return outputs
