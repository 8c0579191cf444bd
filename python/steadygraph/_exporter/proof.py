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

from steadygraph._errors import ExportError, quoted, summary
from steadygraph._exporter import choices, manifest
from steadygraph._exporter.signature import Call

CHANGES = (0.3, 0.03, 0.003)
"""The most by which an element moves, as a share of itself. Zeros move by up to this much.

The first that leaves the network steady is used: a large change in batch norm's statistics can make
a deep one so chaotic that no two runtimes agree.
"""
STEADY = 2e-3
"""The most that `JITTER` moves a steady network's results, as a share of their largest value."""
TOLERANCE = 2e-4
"""As a share of an output's largest value."""
JITTER = 2e-6
"""A change in the weights whose effect exceeds that of float32 rounding, but not by much."""
MOST_SLACK = 0.01
"""The most that is put down to amplified rounding, as a share of the output's largest value."""
NEAR_TIES = 0.01
"""The share of an integer output that rounding may tip the other way."""


class Observed(NamedTuple):
    """What PyTorch gives with changed weights."""

    state: dict[str, torch.Tensor]
    inputs: list[torch.Tensor]
    references: list[tuple[torch.Tensor, float]]
    """The outputs and then the scores behind choices, each with its slack for rounding."""
    escaped: set[str]


def prove(path: Path, call: Call, held: set[str]) -> None:
    """Raises unless the file follows the module. Leaves other weights in the module."""
    torch.manual_seed(0)
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise ExportError(f"PyTorch's exporter made an invalid file: {summary(error)}") from error
    state, inputs, references, escaped = observe(call, held)

    model = ir.load(path)
    described = json.loads(model.metadata_props[manifest.KEY])
    for name in described["parameters"] + described["buffers"]:
        model.graph.initializers[name].const_value = ir.tensor(state[name].numpy(), name=name)
    names = [str(value.name) for value in model.graph.outputs]
    unproven = choices.sampled_outputs(model.graph) if escaped else set()
    choices.fix_draws(model.graph)
    actual = run_file(model, path.with_name(f"{path.name}.proof"), call.names, inputs)

    for name, ours, (theirs, slack) in zip(names, actual, references, strict=False):
        if name not in unproven and (fault := difference(ours, theirs, slack)):
            raise disagreement(f"`{name}` {fault}")
    for scores in [] if unproven else actual[len(names) :]:
        faults = [
            difference(scores.flatten(), theirs.flatten().float(), slack)
            for theirs, slack in references[len(names) :]
            if theirs.numel() == scores.numel()
        ]
        if faults and all(faults):
            raise disagreement(f"the input of an argmax or a sample {faults[0]}")
    if unproven:
        warn(f"{quoted(sorted(unproven))} not proven: drawn by {quoted(sorted(escaped))}")


def warn(message: str) -> None:
    package = str(Path(__file__).parents[1])
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inside = sum(frame.f_code.co_filename.startswith(package) for frame in frames)
    warnings.warn(message, stacklevel=inside + 2)


def disagreement(fault: str) -> ExportError:
    return ExportError(
        f"with other weights and sizes, the file disagrees with PyTorch: {fault}. Either a weight "
        "became a constant (a cached copy, a view kept as an attribute, `.item()`, `.numpy()`) or "
        "a dynamic size did. Compute from the module's own tensors in `forward`, or declare it "
        "with `keep` or `dynamic_axes`"
    )


def perturbed(tensor: torch.Tensor, change: float) -> torch.Tensor:
    """Other values of the same kind: signs, infinities and the range of indices are kept."""
    if tensor.is_floating_point():
        noise = change * (2 * torch.rand_like(tensor) - 1)
        return torch.where(tensor == 0, noise.abs(), tensor * (1 + noise))
    if tensor.numel() == 1:
        return (tensor == 0).to(tensor.dtype)
    return tensor.roll(1)


def observe(call: Call, held: set[str]) -> Observed:
    initial = snapshot(call.module.train())
    if broken := [key for key, value in initial.items() if value.isnan().any()]:
        raise ExportError(f"there is NaN in {quoted(broken)}")
    for change in CHANGES:
        changed = {
            key: perturbed(value, change) for key, value in initial.items() if key not in held
        }
        state = retrain(call.module, changed)
        inputs, outputs, draws = run_module(call)
        after = call.module.state_dict()
        if written := [key for key, value in state.items() if not torch.equal(value, after[key])]:
            raise ExportError(
                f"the forward pass changes {quoted(written)} in eval mode, which the file would "
                "not; pass such state in as an input and return it as an output"
            )
        results = [*outputs, *draws.scores]
        references = list(zip(results, rounding(call, held, inputs, results), strict=True))
        if all(slack <= STEADY * scale_of(result) for result, slack in references):
            break
    return Observed(state, inputs, references, draws.escaped)


def snapshot(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict().items()
    return {key: value.clone() for key, value in state if isinstance(value, torch.Tensor)}


def retrain(module: nn.Module, changed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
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
    for chosen in (apart, *together, *alone, sizes):
        inputs = call.resized(call.example, chosen)
        # An example of zeros would hide the first layer's weights.
        yield chosen, [varied(tensor) for tensor in inputs]
        yield chosen, inputs


def varied(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.uint8:
        return torch.randint_like(tensor, 256)
    return perturbed(tensor, CHANGES[0]) if tensor.is_floating_point() else tensor


@torch.no_grad()
def run_module(call: Call) -> tuple[list[torch.Tensor], list[torch.Tensor], choices.FixedDraws]:
    """Runs the first of the trials that the module accepts."""
    for sizes, inputs in trials(call):
        try:
            with choices.FixedDraws() as draws:
                outputs = call([tensor.clone() for tensor in inputs])
        except Exception as error:
            reason = summary(error)
            continue
        if any(output.isnan().any() for output in outputs):
            reason = "its outputs hold NaN"
            continue
        if same := [name for name, size in sizes.items() if size == call.sizes[name]]:
            warn(f"{quoted(same)} proven only at the example's size, as the module refused others")
        # An output may be a view of a weight, which is about to change again.
        return inputs, [output.clone() for output in outputs], draws
    raise ExportError(
        f"the file cannot be proven, because the module fails once its weights change: {reason}. "
        "Put tensors that must keep their values in `keep`"
    )


@torch.no_grad()
def rounding(
    call: Call, held: set[str], inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> list[float]:
    """How far rounding alone may move each result. A deep network can amplify it greatly."""
    for key, value in call.module.state_dict().items():
        if key not in held and isinstance(value, torch.Tensor) and value.is_floating_point():
            value.mul_(1 + JITTER * torch.randn_like(value))
    with choices.FixedDraws() as draws:
        outputs = call([tensor.clone() for tensor in inputs])
    return [
        float((first.double() - second.double()).abs().nan_to_num(posinf=0.0).max())
        if first.numel() and first.shape == second.shape
        else 0.0
        for first, second in zip(results, [*outputs, *draws.scores], strict=True)
    ]


def run_file(
    model: ir.Model, path: Path, names: Sequence[str], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    try:
        return [torch.tensor(array) for array in evaluate(path, feed)]
    except Exception as error:
        raise ExportError(
            f"the file does not run on inputs of shapes {[tuple(t.shape) for t in inputs]}, "
            f"as the module does: {summary(error)}"
        ) from error


def evaluate(path: Path, feed: Mapping[str, object]) -> Sequence[object]:
    try:
        import onnxruntime
    except ImportError:
        return evaluate_slowly(path, feed)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        # It has no kernel for many ops in float64 and the small integer types.
        return evaluate_slowly(path, feed)
    return session.run(None, feed)


def evaluate_slowly(path: Path, feed: Mapping[str, object]) -> Sequence[object]:
    from onnx.reference import ReferenceEvaluator

    return list(ReferenceEvaluator(onnx.load(path, format="protobuf")).run(None, dict(feed)))


def scale_of(result: torch.Tensor) -> float:
    """The largest magnitude, leaving out masked logits, which would drown the rest."""
    sizes = result.double().abs().nan_to_num(posinf=0.0)
    ordinary = sizes[sizes < 1e8]
    return float((ordinary if ordinary.numel() else sizes).max()) if result.numel() else 0.0


def difference(ours: torch.Tensor, theirs: torch.Tensor, slack: float) -> str | None:
    """Says how two results differ, unless rounding explains it."""
    if ours.shape != theirs.shape:
        return f"has shape {tuple(ours.shape)} instead of {tuple(theirs.shape)}"
    if not theirs.is_floating_point():
        wrong = int((ours != theirs).sum())
        allowed = NEAR_TIES * theirs.numel()
        return f"differs in {wrong} of {theirs.numel()} places" if wrong > allowed else None
    scale = scale_of(theirs)
    own = theirs.abs().nan_to_num(posinf=0.0)
    gap = torch.where(ours == theirs, 0.0, (ours - theirs).abs())
    allowance = TOLERANCE * own.clamp(min=scale) + min(slack, MOST_SLACK * scale) + 1e-7
    if (gap <= allowance).all():
        return None
    return f"is off by {float(gap.max()):.3g} at a scale of {scale:.3g}"
