"""Restores changed weights into both the module and the written file, and compares outputs."""

import json
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import nn

from steadygraph._errors import Error, ExportError, quoted, summary
from steadygraph._exporter import assumptions, choices, comparison
from steadygraph._exporter.assumptions import Guards, Sizes
from steadygraph._exporter.comparison import JITTER, PERTURBATIONS
from steadygraph._exporter.files import MANIFEST_KEY
from steadygraph._exporter.signature import Call
from steadygraph._model import load

LARGE_GAIN = 100.0
"""Inputs are also scaled by this, to tell apart two code paths that agree on small values."""


class Reference(NamedTuple):
    """What PyTorch gives at some sizes."""

    sizes: Sizes
    inputs: list[torch.Tensor]
    results: list[torch.Tensor]
    """The outputs, and then the scores behind choices."""
    unfixed: set[str]
    slack: Sequence[float] = ()
    """For each result, how far rounding alone may move it."""


def prove(path: Path, call: Call, frozen_keys: set[str], guards: Guards) -> list[str]:
    """Raises unless the file follows the module, and gives the conditions on sizes for that.

    It changes the module's weights, so it must run inside `borrowed`.
    """
    torch.manual_seed(0)
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise ExportError(f"PyTorch's exporter made an invalid file: {summary(error)}") from error
    state, reference = make_reference(call, frozen_keys, guards)
    file = FileUnderTest(path, state)
    if mismatch := file.mismatch(call, reference):
        raise ExportError(mismatch)
    if unproven := file.sampled if reference.unfixed else None:
        warn(f"{quoted(sorted(unproven))} not proven: drawn by {quoted(sorted(reference.unfixed))}")

    def agrees(sizes: Sizes, gain: float) -> bool:
        load_weights(call.module, state)
        inputs = [t * gain if t.is_floating_point() else t for t in reference.inputs]
        try:
            other = run_module(call, sizes, call.resized(inputs, sizes))
            file.run(call, other)
        except Exception:
            # Where either cannot take an empty tensor, no wrong result comes of one.
            return 0 in sizes.values()
        return not file.mismatch(call, with_slack(call, frozen_keys, other))

    def is_right(sizes: Sizes) -> bool:
        """Large values show a bound that only one path has, unless they upset every comparison."""
        return agrees(sizes, 1) and (
            agrees(sizes, LARGE_GAIN) or not agrees(reference.sizes, LARGE_GAIN)
        )

    elements = sum(tensor.numel() for tensor in (*reference.inputs, *reference.results))
    return assumptions.needed(guards, call, elements, is_right)


class FileUnderTest:
    """The file on this runtime, with new weights, fixed draws and the scores behind its choices."""

    def __init__(self, path: Path, state: Mapping[str, torch.Tensor]) -> None:
        model = ir.load(path, format="protobuf")
        self.names = [str(value.name) for value in model.graph.outputs]
        self.sampled = choices.sampled_outputs(model.graph)
        described = json.loads(model.metadata_props[MANIFEST_KEY])
        try:
            self._model = load(path, threads=torch.get_num_threads(), in_place=True)
            if choices.fix_draws(model.graph):
                described["nodes"] = len(model.graph)
                model.metadata_props[MANIFEST_KEY] = json.dumps(described)
                ir.save(model, fixed := path.with_name(f"{path.name}.proof"), format="protobuf")
                self._model = load(fixed, threads=torch.get_num_threads(), in_place=True)
            self._model.restore(state)
        except Error as error:
            cause = str(error).removeprefix(f"{path}: ")
            raise ExportError(f"steadygraph cannot run the module: {cause}") from error

    def run(self, call: Call, reference: Reference) -> list[torch.Tensor]:
        outputs = self._model.run(dict(zip(call.names, reference.inputs, strict=True)))
        return [torch.tensor(array) for array in outputs.values()]

    def mismatch(self, call: Call, reference: Reference) -> str | None:
        """Says how the file's results differ from PyTorch's, if they do."""
        try:
            actual, count = self.run(call, reference), len(self.names)
        except Error as error:
            shapes = [tuple(tensor.shape) for tensor in reference.inputs]
            return (
                f"the file does not run on inputs of shapes {shapes}, as the module does: {error}"
            )
        expected = list(zip(reference.results, reference.slack, strict=True))
        unproven = self.sampled if reference.unfixed else set()
        for name, ours, (theirs, slack) in zip(self.names, actual, expected, strict=False):
            if name not in unproven and (mismatch := difference(ours, theirs, slack)):
                return mismatch_message(f"`{name}` {mismatch}", reference)
        for scores in [] if unproven else actual[count:]:
            mismatches = [
                difference(scores.flatten(), theirs.flatten().float(), slack)
                for theirs, slack in expected[count:]
                if theirs.numel() == scores.numel()
            ]
            if mismatches and all(mismatches):
                return mismatch_message(
                    f"the input of an argmax or a sample {mismatches[0]}", reference
                )
        return None


def warn(message: str) -> None:
    package = str(Path(__file__).parents[1])
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inside = sum(frame.f_code.co_filename.startswith(package) for frame in frames)
    warnings.warn(message, stacklevel=inside + 2)


def mismatch_message(how: str, reference: Reference) -> str:
    wide = any(tensor.dtype == torch.float64 for tensor in (*reference.inputs, *reference.results))
    return (
        f"with other weights and sizes, the file disagrees with PyTorch: {how}. Either a weight "
        "became a constant (a cached copy, a view kept as an attribute, `.item()`, `.numpy()`) or "
        "a dynamic size did. Compute from the module's own tensors in `forward`, or declare it "
        "with `keep` or `dynamic_axes`. Failing that, PyTorch's exporter mistranslates an op"
    ) + (", or the module needs its float64, which is computed as float32 here" if wide else "")


def perturbed(tensor: torch.Tensor, change: float) -> torch.Tensor:
    """Other values of the same kind: signs, infinities and the range of indices are kept."""
    if tensor.is_floating_point():
        noise = change * (2 * torch.rand_like(tensor) - 1)
        return torch.where(tensor == 0, noise.abs(), tensor * (1 + noise))
    if tensor.numel() == 1:
        return (tensor == 0).to(tensor.dtype)
    return tensor.roll(1)


def make_reference(
    call: Call, frozen_keys: set[str], guards: Guards
) -> tuple[dict[str, torch.Tensor], Reference]:
    """Gives changed weights, and what PyTorch makes of them."""
    initial = snapshot(call.module.train())
    if broken := [key for key, value in initial.items() if value.isnan().any()]:
        raise ExportError(f"there is NaN in {quoted(broken)}")
    for change in PERTURBATIONS:
        changed = {
            key: perturbed(value, change)
            for key, value in initial.items()
            if key not in frozen_keys
        }
        state = load_weights(call.module, changed)
        reference = run_a_trial(call, guards)
        after = call.module.state_dict()
        if written := [key for key, value in state.items() if not torch.equal(value, after[key])]:
            raise ExportError(
                f"the forward pass changes {quoted(written)} in eval mode, which the file would "
                "not; pass such state in as an input and return it as an output"
            )
        reference = with_slack(call, frozen_keys, reference)
        pairs = zip(reference.results, reference.slack, strict=True)
        if all(comparison.is_stable(as_array(result), slack) for result, slack in pairs):
            break
    if same := [name for name, size in reference.sizes.items() if size == call.sizes[name]]:
        warn(f"{quoted(same)} proven only at the example's size, as the module refused others")
    return state, reference


def snapshot(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict().items()
    return {key: value.clone() for key, value in state if isinstance(value, torch.Tensor)}


def load_weights(module: nn.Module, changed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Loads weights as a trainer would, so that hooks and caches get their turn."""
    # Updated in place, since some modules need the version numbers that it carries.
    checkpoint = module.train().state_dict()
    checkpoint.update(changed)
    try:
        module.load_state_dict(checkpoint)
    except Exception as error:
        raise ExportError(f"the module cannot load its state dict: {summary(error)}") from error
    # Read back, since tied and overlapping tensors have overwritten each other.
    state = snapshot(module)
    module.eval()
    return state


def trials(call: Call) -> Iterator[tuple[dict[str, int], list[torch.Tensor]]]:
    """Sizes and inputs to prove with, from the most telling down to the example itself."""
    sizes = call.sizes
    apart = {name: size + step for step, (name, size) in enumerate(sizes.items(), start=1)}
    together = [{name: size + step for name, size in sizes.items()} for step in (1, -1)]
    alone = [sizes | {name: size + 1} for name, size in sizes.items()]
    further = {name: size + 2 for name, size in sizes.items()}
    for chosen in (apart, *together, further, *alone, sizes):
        inputs = call.resized(call.example, chosen)
        # An example of zeros would hide the first layer's weights.
        yield chosen, [varied(tensor) for tensor in inputs]
        yield chosen, inputs


def varied(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.uint8:
        return torch.randint_like(tensor, 256)
    return perturbed(tensor, PERTURBATIONS[0]) if tensor.is_floating_point() else tensor


@torch.no_grad()
def run_module(call: Call, sizes: Sizes, inputs: list[torch.Tensor]) -> Reference:
    copies = [tensor.clone() for tensor in inputs]
    with choices.FixedDraws() as draws:
        outputs = call(copies)
    # An output may be a view of a weight, which is about to change again.
    results = [*(output.clone() for output in outputs), *draws.scores]
    return Reference(sizes, inputs, results, draws.unfixed)


def run_a_trial(call: Call, guards: Guards) -> Reference:
    """Runs the first of the trials that the trace covers and the module accepts."""
    reason = "tracing assumed other sizes"
    for sizes, inputs in trials(call):
        if not guards.hold(sizes):
            continue
        try:
            reference = run_module(call, sizes, inputs)
        except Exception as error:
            reason = summary(error)
            continue
        if not any(result.isnan().any() for result in reference.results):
            return reference
        reason = "its outputs hold NaN"
    raise ExportError(
        f"the file cannot be proven, because the module fails once its weights change: {reason}. "
        "Put tensors that must keep their values in `keep`"
    )


@torch.no_grad()
def with_slack(call: Call, frozen_keys: set[str], reference: Reference) -> Reference:
    """Measures the slack by jittering the weights. A deep network can amplify rounding greatly."""
    for key, value in call.module.state_dict().items():
        if key not in frozen_keys and isinstance(value, torch.Tensor) and value.is_floating_point():
            value.mul_(1 + JITTER * torch.randn_like(value))
    jittered = run_module(call, reference.sizes, reference.inputs)
    slack = [
        comparison.largest_gap(as_array(first), as_array(second))
        for first, second in zip(reference.results, jittered.results, strict=True)
    ]
    return reference._replace(slack=slack)


def as_array(tensor: torch.Tensor) -> comparison.Array:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def difference(ours: torch.Tensor, theirs: torch.Tensor, slack: float) -> str | None:
    return comparison.difference(as_array(ours), as_array(theirs), slack)
