"""Finishes and writes an exported file, and puts it in place."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from steadygraph._errors import ExportError

MANIFEST_KEY = "steadygraph.manifest"
MANIFEST_VERSION = 1
# A protobuf message ends at 2 GiB, and the nodes need room too.
INLINE_BYTES = 3 << 29


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Gives a path in an empty folder. Its file replaces `path` only if the block succeeds."""
    if path.is_dir() or not path.parent.is_dir():
        raise ExportError(f"cannot write {path}: it must name a file in a folder that exists")
    # Beside the target, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        data = draft.with_name(f"{draft.name}.data")
        if data.exists():
            data.replace(path.with_name(data.name))
        draft.replace(path)


def save(model: ir.Model, path: Path, external_data: bool) -> None:
    tensors = [value.const_value for value in model.graph.initializers.values()]
    large = sum(tensor.nbytes for tensor in tensors if tensor is not None) >= INLINE_BYTES
    data = f"{path.name}.data" if external_data or large else None
    ir.save(model, path, format="protobuf", external_data=data)


def separate_outputs(graph: ir.Graph) -> None:
    """An output that is an input, a weight or an earlier output needs a value of its own."""
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            node = ir.node("Identity", [value])
            graph.append(node)
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = node.outputs[0]
