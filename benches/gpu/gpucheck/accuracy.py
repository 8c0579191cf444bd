"""How far the outputs of a side's checked calls are from the reference."""

import math
from collections.abc import Sequence

# JSON has no NaN or infinity, so Rust writes them as null.
Calls = Sequence[Sequence[float | None]]


def error(calls: Calls, expected: list[list[float]], scale: float | None = None) -> float:
    """The largest difference, as a share of the scale, or else of that call's largest output."""
    worst = 0.0
    for got, wanted in zip(calls, expected, strict=True):
        finite = [x for x in got if x is not None and math.isfinite(x)]
        if not len(finite) == len(got) == len(wanted):
            return math.inf
        gap = max(abs(x - y) for x, y in zip(finite, wanted, strict=True))
        worst = max(worst, gap / (max(map(abs, wanted)) if scale is None else scale))
    return worst
