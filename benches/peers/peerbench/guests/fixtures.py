"""Writes the files that every side of a row reads. Usage: JOB NETWORK BATCH FOLDER DTYPE.

reloadable.onnx            unoptimised, with a dynamic batch and weights of its own
weights-{0,1}.safetensors  a checkpoint, and a second one where restores are timed
frozen-{0,1}.onnx          each checkpoint as an optimised model of fixed shape
input.bin                  the input's elements, row-major and little-endian
input-N.bin                any further inputs, which are floats
case.json                  their shapes and type, the operations in a call, and the layers
                           for sides that read no ONNX
expected.json              each checkpoint's output, computed in f64

In bf16 there is no frozen model, since no peer that needs one enters.

For training there is one checkpoint and no frozen model, and instead:

training.json              the target, and the learning rate of the checked steps
expected.json              the loss at each checked step, computed in f64
"""

import json
import logging
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .networks import NETWORKS, Network, store_as
from .serve import CHECKED_CALLS

RESTORED = {"cartpole", "nature", "resnet50"}
CALIBRATION_BATCH = 4
# Large enough that a wrong step moves the next loss by far more than the tolerance.
RATE = 1e-3


def write(job: str, name: str, batch: int, folder: Path, dtype: str = "f32") -> None:
    """Fill the folder."""
    network = NETWORKS[name]
    module, inputs, case = _write_network(name, batch, folder)
    case["operations"] = _operations(module, inputs, trains=job == "train")
    (folder / "case.json").write_text(json.dumps(case))

    if job == "train":
        expected = _write_training(network, inputs[0], folder)
    elif dtype != "f32":
        expected = _write_narrow(network, inputs, folder, dtype)
    else:
        checkpoints = 2 if batch == 1 and name in RESTORED else 1
        expected = _write_inference(network, inputs, folder, checkpoints)
    (folder / "expected.json").write_text(json.dumps(expected))


def write_without_running(job: str, name: str, batch: int, folder: Path) -> None:
    """Fill the folder for a batch that is too large for the CPU.

    There is one checkpoint, and no frozen model, count of operations or expected.json.
    """
    _, (x, *_), case = _write_network(name, batch, folder)
    (folder / "case.json").write_text(json.dumps(case))
    module = _instance(NETWORKS[name])
    save_file(module.state_dict(), folder / "weights-0.safetensors")
    if job == "train":
        # Noise alone averages out over a large batch, so that no step would move the loss.
        mean = torch.randn_like(module(x[:1]))
        _write_target(mean + torch.randn(batch, *mean.shape[1:]), folder)


def _write_network(
    name: str, batch: int, folder: Path
) -> tuple[nn.Module, tuple[torch.Tensor, ...], dict[str, Any]]:
    """Write reloadable.onnx and the inputs. Give the module, the inputs and their description."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    network = NETWORKS[name]
    x, more = network.sample(batch), network.more(batch)

    module = _instance(network)
    # The exporter would take a batch of 1 for a constant.
    example, axes = (network.sample(2), *network.more(2)), torch.export.ShapesCollection()
    for each in example:
        axes[each] = {0: torch.export.Dim("batch")}
    torch.onnx.export(
        module,
        example,
        folder / "reloadable.onnx",
        dynamic_shapes=axes.dynamic_shapes(module, example),
        optimize=False,
        verbose=False,
    )
    if network.pretrained:
        _freeze_unsaved(module, folder / "reloadable.onnx")
    case = {
        "network": name,
        "layers": list(map(_describe, module)) if isinstance(module, nn.Sequential) else [],
        "shape": x.shape,
        "dtype": str(x.numpy().dtype),
        "more": [each.shape for each in more],
    }
    for index, each in enumerate(more, 1):
        each.numpy().tofile(folder / f"input-{index}.bin")
    x.numpy().tofile(folder / "input.bin")
    return module, (x, *more), case


def _operations(module: nn.Module, inputs: tuple[torch.Tensor, ...], trains: bool) -> int:
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        y = module(*inputs)
        if trains:
            y.sum().backward()
    return int(counter.get_total_flops())


def _write_inference(
    network: Network, inputs: tuple[torch.Tensor, ...], folder: Path, checkpoints: int
) -> list[list[float]]:
    expected = []
    graph = onnx.load(folder / "reloadable.onnx", load_external_data=False).graph
    exported = {tensor.name for tensor in graph.initializer}
    for index in range(checkpoints):
        module = _instance(network)
        # Of tied weights, a file holds one: that which the exporter has kept.
        buffers = {name: each for name, each in module.named_buffers() if name in exported}
        weights = sorted(
            (module.state_dict() | buffers).items(), key=lambda item: item[0] in exported
        )
        distinct = dict(
            {weight.data_ptr(): (name, weight.contiguous()) for name, weight in weights}.values()
        )
        save_file(distinct, folder / f"weights-{index}.safetensors")
        frozen = folder / f"frozen-{index}.onnx"
        torch.onnx.export(module, inputs, frozen, external_data=False, verbose=False)
        expected.append(_reference(module, inputs))
    return expected


def _write_narrow(
    network: Network, inputs: tuple[torch.Tensor, ...], folder: Path, dtype: str
) -> list[list[float]]:
    from huggingface_hub import hf_hub_download

    expected = []
    for index, source in enumerate(network.pretrained or [None]):
        module, path = store_as(_instance(network), dtype), folder / f"weights-{index}.safetensors"
        if source:
            shutil.copyfile(hf_hub_download(source, "model.safetensors"), path)
            module.load_state_dict(load_file(path))
        else:
            save_file(module.state_dict(), path)
        expected.append(_reference(module, inputs))
    return expected


def _freeze_unsaved(module: nn.Module, path: Path) -> None:
    """Make constants of the buffers that a published checkpoint lacks."""
    model = onnx.load(path, load_external_data=False)
    unsaved = dict(module.named_buffers()).keys() - module.state_dict().keys()
    for tensor in [each for each in model.graph.initializer if each.name in unsaved]:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
        model.graph.initializer.remove(tensor)
    onnx.save(model, path)


def _reference(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> list[float]:
    y = module.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    return list((y[0] if isinstance(y, tuple) else y).flatten().tolist())


def _write_training(network: Network, x: torch.Tensor, folder: Path) -> list[list[float]]:
    module = _instance(network)
    save_file(module.state_dict(), folder / "weights-0.safetensors")
    target = torch.randn_like(module(x))
    _write_target(target, folder)

    optimizer = torch.optim.Adam(module.double().train().parameters(), RATE)
    expected = []
    for _ in range(CHECKED_CALLS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(x.double()), target.double())
        loss.backward()
        optimizer.step()
        expected.append([loss.item()])
    return expected


def _write_target(target: torch.Tensor, folder: Path) -> None:
    (folder / "training.json").write_text(json.dumps({"rate": RATE, "target": target.tolist()}))


def _instance(network: Network) -> nn.Module:
    """Draw weights, and give batch norms the kind of values that training leaves.

    A new batch norm is the identity, which hides a wrong fold and lets activations blow up.
    """
    module = network.build()
    norms = {name: m for name, m in module.named_modules() if isinstance(m, nn.BatchNorm2d)}
    for name, norm in norms.items():
        # Trained residual branches end in small scales. Large ones amplify rounding errors.
        scale = 0.2 if name.endswith(".bn3") else 1.0
        nn.init.uniform_(norm.weight, 0.5 * scale, 1.5 * scale)
        nn.init.normal_(norm.bias, std=0.2 * scale)
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            module.train()(network.sample(CALIBRATION_BATCH))
    return module.eval()


def _describe(layer: nn.Module) -> dict[str, object]:
    stride = {"stride": layer.stride[0]} if isinstance(layer, nn.Conv2d) else {}
    return {"kind": type(layer).__name__, **stride}


if __name__ == "__main__":
    # The exporter remarks on its own deprecations.
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    write(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]), sys.argv[5])
