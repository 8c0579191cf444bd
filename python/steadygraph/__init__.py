"""A static-graph runtime whose memory stays flat however often its weights are replaced.

    model = steadygraph.load("policy.onnx")
    model.follow("checkpoints")
    outputs = model.run({"obs": observations})

Importing it starts no thread, touches no GPU and loads no framework, not even NumPy.
"""

import atexit as _atexit
import os as _os

from steadygraph import _native, memory
from steadygraph._devices import DeviceInfo, devices
from steadygraph._errors import (
    ArgumentError,
    DeviceError,
    Error,
    ExportError,
    InputError,
    ModelError,
    NonFiniteError,
    NotFoundError,
    OutOfMemoryError,
    RestoreError,
)
from steadygraph._export import export
from steadygraph._export_foreign import export_jax, export_keras, export_with
from steadygraph._follower import Follower, hold, release
from steadygraph._language_model import LanguageModel
from steadygraph._model import Model, estimate, load
from steadygraph._native import GpuArray, Session
from steadygraph._publisher import Publisher
from steadygraph._records import (
    Completion,
    FollowStatus,
    Outputs,
    RestoreReport,
    TensorInfo,
    Version,
)
from steadygraph._trainer import Trainer
from steadygraph.memory import Estimate

__version__ = _native.VERSION

__all__ = [
    "ArgumentError",
    "Completion",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "Estimate",
    "ExportError",
    "FollowStatus",
    "Follower",
    "GpuArray",
    "InputError",
    "LanguageModel",
    "Model",
    "ModelError",
    "NonFiniteError",
    "NotFoundError",
    "OutOfMemoryError",
    "Outputs",
    "Publisher",
    "RestoreError",
    "RestoreReport",
    "Session",
    "TensorInfo",
    "Trainer",
    "Version",
    "devices",
    "estimate",
    "export",
    "export_jax",
    "export_keras",
    "export_with",
    "hold",
    "load",
    "memory",
    "release",
]

_atexit.register(_native.before_exit)
_os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.after_fork_in_parent,
    after_in_child=_native.after_fork_in_child,
)
