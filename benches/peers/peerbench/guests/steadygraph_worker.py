"""The loop of `ort_worker` on our Python package. Usage: MODEL CHECKPOINTS SECONDS."""

import json
import sys
import time

import numpy as np
import steadygraph as sg


def main(path: str, checkpoints: str, seconds: float) -> None:
    """Follow the folder, run the model at batch 1 on one thread, and print the number of steps."""
    model = sg.load(path, threads=1)
    model.follow(checkpoints)
    feed = {
        each.name: np.zeros([1, *map(int, each.shape[1:])], each.dtype) for each in model.inputs
    }
    steps = 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        model.run(feed)
        steps += 1
    print(json.dumps({"steps": steps}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
