"""An agent's end of the protocol in `peerbench.contestant`. Each time is for one timestep."""

import json
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

Learn = Callable[[int], int]
"""Trains for about so many timesteps, and gives the number of timesteps so far."""


def serve(make: Callable[[dict[str, Any]], Learn]) -> None:
    """Warm up for one slice, which also compiles, and then time slices until input ends."""
    task = json.loads(sys.argv[1])
    learn = make(task)
    done = learn(task["timesteps"])
    print(json.dumps([[done]]), flush=True)
    for _ in sys.stdin:
        began, before, done = perf_counter(), done, learn(task["timesteps"])
        print((perf_counter() - began) / (done - before), flush=True)
