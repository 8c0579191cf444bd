"""Values that the extension cannot read as they are. It imports this at the first of them."""

# The values are of libraries that may not be installed.
# ruff: noqa: ANN401

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygraph import _native
from steadygraph._errors import InputError, quoted

OWN_TYPES = {"bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
DLPACK_CUDA = 2
DLPACK_LEGACY_STREAM = 1
ANY_MODE = contextlib.nullcontext()

# For each library that has given a tensor on the model's GPU: the GPU's index, and the stream.
Streams = dict[str, tuple[int, int]]


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The parts of a mapping, list, tuple or dataclass, each with its key, index or field."""
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return ()


def flatten(tensors: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """As in a file, nested keys are joined with dots, and what is no tensor is passed over."""
    for key, value in children(tensors):
        if is_tensor(value):
            yield f"{prefix}{key}", value
        else:
            yield from flatten(value, f"{prefix}{key}.")


def wrong_keys(given: object, names: list[str]) -> InputError:
    found = quoted(given) if isinstance(given, Mapping) else f"a bare {type(given).__name__}"
    return InputError(f"expected a mapping of {quoted(names)}, and got {found}")


def adapt(
    name: str, value: Any, wanted: str | None, device: str, streams: Streams | None
) -> object:
    """Gives a dense array of the wanted type or of its own, or a DLPack capsule of one.

    It lies on the host or on `device`. An array of uint16 holds the bits of bfloat16. With
    `streams`, the caller waits for those, once for all its tensors.
    """
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            # PyTorch waits and allocates as it converts a tensor, or copies it to the host.
            with _native.LocalCaptureMode() if value.is_cuda else ANY_MODE:
                return from_torch(torch, name, value, wanted, device, streams)
        if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
            kind, index = value.__dlpack_device__()
            if kind == DLPACK_CUDA:
                return from_gpu(name, value, index, device, streams)
            if not hasattr(value, "__array__"):
                value = np.from_dlpack(value)
        return from_numpy(name, np.asarray(value), wanted)
    except InputError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise InputError(f"`{name}` cannot be read as an array: {cause}") from cause


def is_float(dtype: str) -> bool:
    return "float" in dtype


def target_type(name: str, own: str, wanted: str | None) -> str:
    """Numbers convert unless that would drop a fraction, or all but whether they are zero."""
    if not (is_float(own) or own == "bool" or own.startswith(("int", "uint"))):
        raise InputError(f"`{name}` holds {own}, and not real numbers")
    if wanted is None:
        return own if own in OWN_TYPES else "float32" if is_float(own) else "int64"
    if is_float(own) and not is_float(wanted):
        raise InputError(f"`{name}` must be {wanted}, and is {own}; convert it if that is meant")
    return wanted


def from_numpy(name: str, array: NDArray[Any], wanted: str | None) -> NDArray[Any]:
    own = array.dtype.name
    target = target_type(name, own, wanted)
    if not is_float(target) and array.size and not np.can_cast(array.dtype, target):
        least, most = (0, 1) if target == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
        if not least <= int(array.min()) <= int(array.max()) <= most:
            raise InputError(f"`{name}` must be {target}, and holds a number that does not fit")
    if target != "bfloat16":
        return np.require(array, target, ["C", "A"])
    if own == "bfloat16":
        return np.require(array, None, ["C", "A"]).view(np.uint16)
    wide = np.require(array, np.float32, ["C", "A"])
    bits = wide.view(np.uint32).astype(np.uint64)
    nearest_even = (bits + 0x7FFF + ((bits >> np.uint64(16)) & np.uint64(1))) // 0x10000
    return np.where(np.isnan(wide), 0x7FC0, nearest_even).astype(np.uint16)


def check_storage(name: str, tensor: Any) -> None:
    """A tensor with no memory gives its offset as its address, and reading it crashes."""
    try:
        if tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel():
            return
    except RuntimeError:
        pass
    if hasattr(tensor, "full_tensor"):
        cure = "call its `full_tensor()`, on every rank, and give the result"
    else:
        cure = "give a plain tensor, as `to_dense()`, `dequantize()` or a full state dict holds"
    kind = type(tensor).__name__
    raise InputError(f"`{name}` cannot be read: this {kind} has no dense data of its own; {cure}")


def wait_for(library: str, gpu: int, stream: Callable[[], int], streams: Streams | None) -> None:
    """Waits for the library's stream now, or notes it in `streams`."""
    if streams is None:
        _native.wait_for_stream(gpu, stream())
    elif library not in streams:
        streams[library] = gpu, stream()


def from_torch(
    torch: Any, name: str, tensor: Any, wanted: str | None, device: str, streams: Streams | None
) -> object:
    own = str(tensor.dtype).removeprefix("torch.")
    target = target_type(name, own, wanted)
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    check_storage(name, tensor)
    tensor = tensor.detach()
    if own != target and not is_float(target):
        return from_numpy(name, tensor.numpy(force=True), target)
    if not tensor.is_cpu and str(tensor.device) != device:
        tensor = tensor.cpu()
    if own != target:
        tensor = tensor.to(getattr(torch, target))
    tensor = tensor.resolve_neg().contiguous()
    if tensor.is_cuda:
        gpu = tensor.device
        wait_for("torch", gpu.index, lambda: torch.cuda.current_stream(gpu).cuda_stream, streams)
    return torch.utils.dlpack.to_dlpack(tensor)


def from_gpu(name: str, value: Any, index: int, device: str, streams: Streams | None) -> object:
    """For CuPy, JAX and the like, which DLPack gives no way to convert."""
    if device != f"cuda:{index}":
        raise InputError(f"`{name}` is on cuda:{index}; copy it to {device} first")
    with _native.LocalCaptureMode():
        capsule = value.__dlpack__(stream=DLPACK_LEGACY_STREAM)
    # The producer has made the legacy stream wait for its work, and our streams wait for no other.
    wait_for("dlpack", index, lambda: DLPACK_LEGACY_STREAM, streams)
    return capsule
