"""`export`, kept apart from its machinery so that importing the package loads no framework."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadygraph._errors import ExportError


def export(
    module: Callable[..., Any],
    args: object,
    path: str | os.PathLike[str],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    keep: Sequence[str] = (),
    ignore: Sequence[str] = (),
    prefix: str | None = None,
    external_data: bool = False,
) -> None:
    """Writes `module` as an ONNX file that its checkpoints can be restored into, and proves it.

    The module is left as it was found, but no other thread may use it during the call.

    Args:
        module: A `torch.nn.Module`, or a bound method of one, such as `agent.get_action`. Either
            way, the weights keep the module's `state_dict()` keys. The file runs as the module
            does in eval mode, with half precision widened to float32. It trains as the module
            does, with its dropout, stopped gradients and frozen parts.
        args: An example: a tuple of positional arguments, or the only one. Each tensor or NumPy
            array in it, also inside dicts, lists and tuples, is an input. The rest are constants.
        path: The file to write. An older one is replaced only once the new one is proven.
        input_names: One per input. By default the names of arguments and dict keys.
        output_names: One per returned tensor. By default dict keys, or `output`, `output.0`...
        kwargs: Keyword arguments of the example. Their inputs follow those of `args`.
        dynamic_axes: Every axis whose size may vary, as `{"ids": {0: "batch", 1: "seq"}}`.
            A length may be a sum, such as `past + seq`. By default axis 0 of each input, called
            `batch`. `{}` fixes all sizes.
        keep: Tensors that keep their exported value and that checkpoints need not hold. Each
            entry is a state dict key or a leading part of one, where `*` stands for any text.
        ignore: Keys that checkpoints hold and the module lacks, written as for `keep`.
        prefix: A leading part of the module's keys that checkpoints may lack, for when the
            module's structure does not reveal it.
        external_data: Puts the weights in `<path>.data`, as is always done from 1.5 GiB up.

    Raises:
        ExportError: If the module cannot be traced, this runtime cannot run the file, or the two
            disagree once the weights of both have been changed.
    """
    try:
        import torch

        from steadygraph._exporter import manifest, pipeline, signature
    except ModuleNotFoundError as error:
        raise ExportError(
            f"exporting needs `{error.name}`: install steadygraph with its `export` extra"
        ) from error

    options = manifest.CheckpointOptions(signature.listed(keep), signature.listed(ignore), prefix)
    # Under inference mode, nothing would show how gradients flow.
    with torch.inference_mode(False):
        call = signature.Call(module, args, kwargs or {}, input_names, dynamic_axes)
        pipeline.run(call, output_names, options, Path(path), external_data)
