"""How far a proof changes the weights, and how closely the results must then agree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PERTURBATIONS = (0.3, 0.03, 0.003)
"""The most by which an element moves, as a share of itself. Zeros move by up to this much.

The first that leaves the network stable is used: a large change in batch norm's statistics can make
a deep one so chaotic that no two runtimes agree.
"""
STABLE = 2e-3
"""The most that `JITTER` moves a stable network's results, as a share of their largest value."""
TOLERANCE = 2e-4
"""The difference that is allowed, as a share of an output's largest value."""
JITTER = 2e-6
"""A change in the weights whose effect exceeds that of float32 rounding, but not by much."""
MAX_SLACK = 0.01
"""The most that is put down to amplified rounding, as a share of the output's largest value."""
NEAR_TIES = 0.01
"""The share of an integer output that rounding may tip the other way."""


def magnitudes(values: Array) -> Array:
    """Absolute values, with 0 for those that are not finite."""
    return np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0.0)


def scale_of(result: Array) -> float:
    """The largest magnitude, leaving out masked logits, which would drown the rest."""
    sizes = np.ravel(magnitudes(result))
    ordinary = sizes[sizes < 1e8]
    return float((ordinary if ordinary.size else sizes).max(initial=0.0))


@np.errstate(invalid="ignore")
def largest_gap(first: Array, second: Array) -> float:
    if first.shape != second.shape:
        return 0.0
    return float(magnitudes(first.astype(np.float64) - second).max(initial=0.0))


def is_stable(result: Array, slack: float) -> bool:
    """`slack` is how far `JITTER` has moved the result."""
    return slack <= STABLE * scale_of(result)


@np.errstate(invalid="ignore")
def difference(ours: Array, theirs: Array, slack: float) -> str | None:
    """Says how two results differ, unless rounding explains it."""
    if ours.shape != theirs.shape:
        return f"has shape {ours.shape} instead of {theirs.shape}"
    if theirs.dtype.kind != "f":
        wrong = int((ours != theirs).sum())
        allowed = NEAR_TIES * theirs.size
        return f"differs in {wrong} of {theirs.size} places" if wrong > allowed else None
    scale = scale_of(theirs)
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    gap = np.where(is_same, 0.0, np.abs(ours - theirs))
    own = np.maximum(magnitudes(theirs), scale)
    if (gap <= TOLERANCE * own + min(slack, MAX_SLACK * scale) + 1e-7).all():
        return None
    return f"is off by {float(gap.max()):.3g} at a scale of {scale:.3g}"
