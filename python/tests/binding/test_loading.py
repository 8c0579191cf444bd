"""Loading streams a file's weights, and a model may start with none."""

import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from safetensors.numpy import save_file
from torch import nn


def chain(path, layers, width, **saving):
    """Writes a chain of matrix products with ONNX's own library, and gives its weights."""
    random = np.random.default_rng(0)
    weights = {f"w{at}": random.random((width, width), "f") / width for at in range(layers)}
    nodes = [
        helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]) for at in range(layers)
    ]
    ends = [[helper.make_tensor_value_info(f"x{at}", 1, ["batch", width])] for at in (0, layers)]
    initializers = [numpy_helper.from_array(weight, name) for name, weight in weights.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", *ends, initializers)), path, **saving)
    return weights


@pytest.mark.parametrize("is_external", [False, True])
def test_loading_takes_the_bank_and_little_more(script, tmp_path, is_external):
    chain(tmp_path / "large.onnx", 16, 1024, save_as_external_data=is_external)
    growths = script("""
    def peak():
        line = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
        return int(line.split()[1]) // 1024

    sg.load(POLICY)
    start = peak()
    for options in ({"initial_weights": False}, {"dtype": "bf16"}, {}):
        sg.load("large.onnx", threads=2, **options)
        print(peak() - start)
    """)
    for growth, bank in zip(map(int, growths.split()), (0, 32, 64), strict=True):
        assert bank - 8 <= growth <= bank + 8


def test_a_file_for_each_tensor_takes_few_descriptors_and_none_stays(script, tmp_path):
    weights = chain(
        tmp_path / "many.onnx", 200, 20, save_as_external_data=True, all_tensors_to_one_file=False
    )
    np.savez(tmp_path / "wanted.npz", **weights)
    script("""
    import os, resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    before = len(os.listdir("/proc/self/fd"))
    model = sg.load("many.onnx")
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    np.testing.assert_equal(model.weights(), dict(np.load("wanted.npz")))
    """)


def test_a_field_that_the_skim_does_not_know_is_no_obstacle(tmp_path):
    weights = chain(path := tmp_path / "group.onnx", 2, 64)
    empty_group = bytes([0x7B, 0x7C])
    path.write_bytes(path.read_bytes() + empty_group)
    np.testing.assert_equal(sg.load(path).weights(), weights)


class WithTables(nn.Module):
    """Has a large constant and a large frozen buffer, neither of which a checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2000)
        self.constant = torch.linspace(0, 1, 2000)
        self.register_buffer("frozen", torch.linspace(1, 2, 2000), persistent=False)

    def forward(self, x):
        return self.linear(x) * self.frozen + self.constant


def test_a_model_without_initial_weights_keeps_what_no_checkpoint_holds(tmp_path, obs):
    sg.export(WithTables(), torch.zeros(2, 4), path := tmp_path / "tables.onnx")
    models = [sg.load(path, initial_weights=False, in_place=it) for it in (False, True)]
    path.write_bytes(b"")
    module = WithTables()
    wanted = module(torch.from_numpy(obs)).detach()
    for model in models:
        assert "frozen" in [variable.name for variable in model.variables]
        for use in (lambda it: it.run(obs), sg.Model.weights, sg.Model.snapshot, pickle.dumps):
            with pytest.raises(sg.ArgumentError, match="without initial weights"):
                use(model)
        with pytest.raises(sg.RestoreError, match=r"leaves out `linear\.bias`"):
            model.restore(module.state_dict(), only="linear.weight")
        for _ in range(3):
            model.restore(module.state_dict())
            assert_allclose(model.run(obs)["output"], wanted, atol=1e-5)
        assert_array_equal(
            pickle.loads(pickle.dumps(model)).run(obs)["output"], model.run(obs)["output"]
        )


def test_the_command_line_takes_a_dtype_and_needs_no_weight_that_it_replaces(tmp_path):
    weights = chain(tmp_path / "model.onnx", 2, 256, save_as_external_data=True, location="data")
    save_file(weights, tmp_path / "weights.safetensors")
    save_file({"x0": np.ones((1, 256), "f")}, tmp_path / "in.safetensors")
    # As f16 the file's own weights would overflow.
    data = tmp_path / "data"
    data.write_bytes(np.full(data.stat().st_size // 4, 1e6, "f").tobytes())

    def command(text):
        words = [sys.executable, "-m", "steadygraph", *text.split()]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    run = "run model.onnx --dtype f16 --input in.safetensors --output out.safetensors"
    assert command(f"{run} --weights weights.safetensors").returncode == 0
    assert "overflows" in command(f"{run} --weights weights.safetensors --only w0").stderr
    estimates = [command(f"estimate model.onnx --json --dtype {it}") for it in ("f32", "bfloat16")]
    wide, narrow = (json.loads(it.stdout)["weights_bytes"] for it in estimates)
    assert wide == 2 * narrow
    assert "must be f32, bf16 or f16" in command("estimate model.onnx --dtype int8").stderr


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_model_loads_from_its_bytes(path, kind):
    weights, x = chain(path, 2, 64), np.ones((3, 64), "f")
    data = kind(path.read_bytes())
    path.unlink()
    model = sg.load(data, threads=1)
    assert_allclose(model.run(x)["x2"], x @ weights["w0"] @ weights["w1"], rtol=1e-5)
    model.restore({**weights, "w1": np.eye(64, dtype="f")})
    assert_allclose(pickle.loads(pickle.dumps(model)).run(x)["x2"], x @ weights["w0"], rtol=1e-5)
    assert sg.estimate(data, {"batch": 3}).total_bytes > 2 * 64 * 64 * 4
    with pytest.raises(sg.Error, match=r"the model's bytes: .* truncated"):
        sg.load(data[:-100])


def test_bytes_take_no_external_data_from_the_working_directory(path, monkeypatch):
    chain(path, 1, 64, save_as_external_data=True, location="data")
    monkeypatch.chdir(path.parent)
    with pytest.raises(sg.Error, match="`w0` lies in the external data `data`; load the model by"):
        sg.load(path.read_bytes())
