"""Arguments, names and axes, and what an export leaves behind."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import steadygraph as sg
import torch
from torch import nn
from torch.distributions import Distribution


def test_importing_loads_no_framework():
    code = "import sys, steadygraph; assert not {'torch', 'onnx', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(sg.__file__).parents[1])


def test_an_example_of_one_row_leaves_the_batch_dynamic(export):
    module = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True).eval()
    file = export(module, torch.randn(1, 3, 4))
    assert file.inputs == {"src": ["batch", 3, 4]}
    for batch in (1, 7):
        x = torch.randn(batch, 3, 4)
        torch.testing.assert_close(file.run(src=x)[0], module(x))


def test_dicts_name_inputs_and_outputs(export, net):
    def forward(self, obs, scale, *, shift):
        y = self.fc(obs["near"] - 2 * obs["far"]) * scale + shift
        return {"y": y, "again": y, "nothing": None, "echo": shift}

    x = torch.randn(2, 3)
    args = ({"near": x, "far": np.ones((2, 3), np.float32)}, 2.0)
    file = export(net(forward), args, kwargs={"shift": x})
    assert list(file.inputs) == ["near", "far", "shift"]
    assert file.outputs == ["y", "again", "echo"]


def test_axes_can_all_be_fixed(export):
    assert export(nn.Linear(3, 2), dynamic_axes={}).inputs == {"input": [2, 3]}


@pytest.mark.parametrize("layer", [nn.LSTM, nn.RNN])
def test_recurrent_layers_keep_their_length_dynamic(export, layer):
    module = layer(3, 4)
    axes = {"x": {0: "seq", 1: "batch"}}
    file = export(module, torch.randn(1, 1, 3), input_names=["x"], dynamic_axes=axes)
    assert file.inputs == {"x": ["seq", "batch", 3]}
    assert sorted(file.manifest["parameters"]) == sorted(module.state_dict())
    x = torch.randn(9, 1, 3)
    torch.testing.assert_close(file.run(x=x)[0], module(x)[0])


def test_a_buffer_keeps_its_name_when_an_op_has_it_too(export, net):
    module = net(lambda self, x: self.fc(x - self.mean).mean(1) + 1, mean=nn.Buffer(torch.ones(3)))
    file = export(module)
    onnx.checker.check_model(file.model, full_check=True)
    assert file.manifest["buffers"] == ["mean"]


def test_the_file_holds_no_local_path(export, net, path):
    export(net(lambda self, x: self.fc(x).relu()))
    assert b".py" not in path.read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_weights_can_lie_in_a_second_file(export, path):
    module = nn.Linear(3, 200)
    x = torch.randn(4, 3)
    torch.testing.assert_close(export(module, external_data=True).run(input=x)[0], module(x))
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_module_is_left_as_it_was(export, dtype):
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).to(dtype)
    module[0].eval()
    x = torch.randn(2, 3, dtype=dtype)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    addresses = [tensor.data_ptr() for tensor in module.state_dict().values()]
    generator = torch.get_rng_state()
    file = export(module, x)
    assert file.initializers["0.weight"].data_type == onnx.TensorProto.FLOAT
    assert [part.training for part in module.modules()] == [True, False, True, True]
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert addresses == [tensor.data_ptr() for tensor in module.state_dict().values()]
    assert torch.equal(generator, torch.get_rng_state())
    assert Distribution._validate_args


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": (1, 2)}, "hold no tensor"),
        ({"args": torch.randn(2, 4)}, "fails on the example"),
        ({"input_names": ["a", "b"]}, "2 names for 1 tensors"),
        ({"output_names": [""]}, "not empty"),
        ({"output_names": ["bias"]}, "`bias` names both"),
        ({"dynamic_axes": {"obs": {0: "batch"}}}, "the inputs are `input`"),
        ({"dynamic_axes": {"input": {2: "seq"}}}, "has 2 axes"),
        ({"dynamic_axes": {"input": {1: "width"}}}, "cannot export"),
        ({"keep": ["wieght"]}, "`keep` names `wieght`"),
        ({"ignore": ["bias"]}, "use `keep`"),
        ({"prefix": "policy."}, "`prefix` is `policy.`"),
    ],
)
def test_bad_arguments_are_named(export, path, options, message):
    with pytest.raises(sg.ExportError, match=message):
        export(nn.Linear(3, 2), **options)
    assert not list(path.parent.iterdir())


def test_unequal_batches_are_refused(export):
    with pytest.raises(sg.ExportError, match="`batch` is 1 on axis 0 of `hx`"):
        export(nn.GRU(3, 4, batch_first=True), (torch.randn(2, 5, 3), torch.randn(1, 2, 4)))


def test_a_module_without_data_is_refused(export):
    with pytest.raises(sg.ExportError, match="hold no data"):
        export(nn.LazyLinear(2))


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(sg.ExportError, match="folder that exists"):
        sg.export(nn.Linear(3, 2), torch.randn(2, 3), tmp_path / "missing/model.onnx")


def test_an_op_that_onnx_lacks_is_named(export, net):
    with pytest.raises(sg.ExportError, match=r"(?s)cummax.*in terms of others"):
        export(net(lambda self, x: self.fc(x).cummax(1).values))
