"""What an agent shows while it learns: a progress bar, printed lines, and TensorBoard's logs."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from steadygraph._rules import Location

BAR_WIDTH = 20
SECONDS_BETWEEN_REDRAWS = 0.2
RETURN = "rollout/ep_rew_mean"
EVALUATION = "eval/mean_reward"


def summary(timesteps: int, metrics: Mapping[str, float]) -> str:
    shown = {RETURN: "return {:.1f}", EVALUATION: "(greedy {:.1f})", "time/fps": " {:,.0f} steps/s"}
    figures = [form.format(metrics[name]) for name, form in shown.items() if name in metrics]
    return " ".join([f"{timesteps:,} steps ", *figures]).rstrip()


def new_run_folder(root: Location, name: str) -> Path:
    """Numbers the runs as Stable-Baselines3 does: `PPO_1`, `PPO_2` and so on."""
    number = 1
    while True:
        try:
            (folder := Path(root, f"{name}_{number}")).mkdir(parents=True)
        except FileExistsError:
            if not Path(root).is_dir():
                raise
            number += 1
        else:
            return folder


class ProgressBar:
    """One line on standard error. Where that is no terminal, a new line comes every 10 s."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last = first, last
        self._is_terminal = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._is_open = False
        self.next_redraw = time.monotonic()

    def draw(self, timesteps: int, metrics: Mapping[str, float]) -> None:
        share = min(1.0, (timesteps - self._first) / max(self._last - self._first, 1))
        bar = ("#" * int(share * BAR_WIDTH)).ljust(BAR_WIDTH)
        line = f"{share:4.0%} [{bar}] {summary(timesteps, metrics)}"
        if speed := metrics.get("time/fps"):
            minutes, seconds = divmod(round(max(self._last - timesteps, 0) / speed), 60)
            line += f"  {minutes}:{seconds:02} left"
        # A line that wraps cannot be redrawn.
        width = shutil.get_terminal_size((100, 24)).columns - 1
        sys.stderr.write(f"\r{line:<{width}.{width}}" if self._is_terminal else f"{line}\n")
        sys.stderr.flush()
        self._is_open = self._is_terminal
        self.next_redraw = time.monotonic() + (SECONDS_BETWEEN_REDRAWS if self._is_terminal else 10)

    def end_line(self) -> None:
        if self._is_open:
            sys.stderr.write("\n")
            self._is_open = False
