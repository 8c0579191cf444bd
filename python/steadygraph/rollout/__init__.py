"""Collects experience from a Gymnasium vector environment. Needs no PyTorch."""

from steadygraph.rollout._batch import Batch
from steadygraph.rollout._worker import Worker

__all__ = ["Batch", "Worker"]
