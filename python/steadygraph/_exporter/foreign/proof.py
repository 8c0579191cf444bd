"""Runs the written file beside the trainer, with the weights as they are and with changed ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from steadygraph._errors import Error, ExportError, quoted
from steadygraph._exporter import comparison
from steadygraph._exporter.comparison import JITTER, PERTURBATIONS, Array
from steadygraph._exporter.foreign.trees import Arrays
from steadygraph._model import Model, load
from steadygraph._records import TensorInfo

Run = Callable[[Arrays, Sequence[Array]], Arrays]
"""Gives the trainer's outputs for some weights and inputs."""

EXTRA_ROWS = 3


def prove(path: Path, run: Run, weights: Arrays, kept: Collection[str], example: Arrays) -> None:
    """Raises unless the file gives the trainer's outputs, before a restore and after one."""
    try:
        model = load(path, in_place=True)
    except Error as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise ExportError(f"steadygraph cannot run the exported file: {cause}") from error
    random = np.random.default_rng(0)
    described = dict(
        zip(counterparts("inputs", example, model.inputs), example.values(), strict=True)
    )
    inputs = {info.name: varied(array, info, random) for info, array in described.items()}

    def reference(values: Arrays) -> tuple[Arrays, list[float]]:
        """The trainer's outputs, and how far rounding alone may move each."""
        jittered = {
            key: np.asarray(value * (1 + JITTER * random.standard_normal(value.shape)), np.float32)
            for key, value in values.items()
            if key not in kept and value.dtype.kind == "f"
        }
        outputs, moved = (run(each, list(inputs.values())) for each in (values, values | jittered))
        return outputs, [comparison.largest_gap(outputs[name], moved[name]) for name in outputs]

    compare(model, inputs, *reference(weights), "the weights as they are")
    for change in PERTURBATIONS:
        changed = {
            key: value if key in kept else perturbed(value, change, random)
            for key, value in weights.items()
        }
        outputs, slack = reference(changed)
        is_defined = not any(np.isnan(output).any() for output in outputs.values())
        if is_defined and all(map(comparison.is_stable, outputs.values(), slack)):
            break
    try:
        model.restore(changed)
    except Error as error:
        raise ExportError(f"the weights cannot be restored into the file: {error}") from error
    compare(model, inputs, outputs, slack, "changed weights")


def counterparts(
    side: str, theirs: Mapping[str, Array], ours: Sequence[TensorInfo]
) -> Sequence[TensorInfo]:
    """The file's input or output for each of the trainer's: by name if all fit, or by position."""
    by_name = {info.name: info for info in ours}
    if by_name.keys() == theirs.keys():
        return [by_name[name] for name in theirs]
    if len(ours) != len(theirs):
        raise ExportError(
            f"the file has the {side} {quoted(by_name)}, and the function has {quoted(theirs)}; "
            "export the function as it is called here"
        )
    return ours


def varied(example: Array, info: TensorInfo, random: np.random.Generator) -> Array:
    """Another batch size, if the file takes one, and other values: zeros would hide a layer."""
    if example.ndim and len(example) and info.shape and isinstance(info.shape[0], str):
        example = example[np.arange(len(example) + EXTRA_ROWS) % len(example)]
    if example.dtype == np.uint8:
        return random.integers(256, size=example.shape, dtype=np.uint8)
    return perturbed(example, PERTURBATIONS[0], random) if example.dtype.kind == "f" else example


def perturbed(value: Array, change: float, random: np.random.Generator) -> Array:
    """Other values of the same kind: signs, infinities and the range of indices are kept."""
    if value.dtype.kind == "f":
        noise = random.uniform(-change, change, value.shape)
        return np.where(value == 0, np.abs(noise), value * (1 + noise)).astype(np.float32)
    return np.asarray(value == 0, value.dtype) if value.size == 1 else np.roll(value, 1)


def compare(model: Model, inputs: Arrays, wanted: Arrays, slack: list[float], which: str) -> None:
    if undefined := [name for name, output in wanted.items() if np.isnan(output).any()]:
        raise ExportError(
            f"the file cannot be proven, because with {which} there is NaN in {quoted(undefined)}; "
            "give a realistic example, and put weights that must keep their values in `keep`"
        )
    try:
        found = model.run(inputs)
    except Error as error:
        shapes = [array.shape for array in inputs.values()]
        raise ExportError(f"the file does not run on inputs of shapes {shapes}: {error}") from error
    infos = counterparts("outputs", wanted, model.outputs)
    for info, output, allowed in zip(infos, wanted.values(), slack, strict=True):
        if how := comparison.difference(found[info.name], output, allowed):
            raise ExportError(
                f"with {which}, the file disagrees with the trainer: `{info.name}` {how}. The "
                "function must compute what was exported, from the weights that it is given, in "
                "full float32 and with no random draws. Failing that, the exporter mistranslates "
                "an op"
            )
