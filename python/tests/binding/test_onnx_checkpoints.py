"""A newer ONNX file of a model's own graph is a checkpoint, and any other file is refused."""

import os
import pickle

import numpy as np
import onnx
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from torch import nn

X = torch.randn(2, 4, 40)


class Folded(nn.Module):
    """The exporter folds the batch norm, and stores the linear layer's weight transposed."""

    def __init__(self, gain=2.0):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Linear(40, 40)
        self.last, self.gain = nn.Linear(40, 40), gain
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.last(self.head(self.norm(self.conv(x))).tanh()) * self.gain


def export(module, path):
    torch.onnx.export(module.eval(), (X,), path, dynamo=False, output_names=["y"])
    return path


def output(model):
    return model.run(X.numpy())["y"]


@pytest.mark.parametrize("in_place", [False, True])
def test_folded_weights_restore_as_they_load(tmp_path, in_place):
    model = sg.load(export(Folded(), tmp_path / "first.onnx"), in_place=in_place)
    module = Folded()
    with pytest.raises(sg.Error, match="only newer ONNX files") as refusal:
        model.restore(module.state_dict())
    assert refusal.value.kind == "NotRestorable"
    newer = export(module, tmp_path / "newer.onnx")
    with pytest.raises(sg.Error, match="restore all of them"):
        model.restore(newer, only="head")
    copy = pickle.loads(pickle.dumps(model))
    model.restore(newer)
    copy.restore(newer.read_bytes())
    assert_allclose(output(model), module(X).detach(), atol=1e-5)
    for restored in (model, copy):
        assert_array_equal(output(restored), output(sg.load(newer)))


def test_a_folder_as_ml_agents_writes_it_is_followed(tmp_path):
    model = sg.load(export(Folded(), tmp_path / "Walker.onnx"))
    with model.follow(tmp_path) as follower:
        for step in (999, 1999):
            module, before = Folded(), model.version
            torch.save({"Policy": module.state_dict()}, tmp_path / f"Walker-{step}.pt")
            export(module, tmp_path / f"Walker-{step}.onnx")
            follower.wait_newer(before, timeout=30)
            assert_allclose(output(model), module(X).detach(), atol=1e-5)


def test_another_graph_is_refused_with_its_cause(tmp_path):
    model, merged = sg.load(export(Folded(), tmp_path / "first.onnx")), Folded()
    merged.last.bias.data.copy_(merged.head.bias)
    for module, words in [(merged, "lacks `last.bias`.* merged"), (Folded(3.0), "node Constant")]:
        with pytest.raises(sg.RestoreError, match=words):
            model.restore(export(module, tmp_path / "other.onnx"))
    assert model.version.sequence == 0


def write(path, value=1.0, *, order=(0, 1), op="Add", size=600, opset=17, external=False):
    tensors = {"w": np.full((size, 2), value, "f"), "order": np.array(order)}
    nodes = [helper.make_node(op, ["x", "w"], ["s"], name=f"node of {value}")]
    nodes.append(helper.make_node("Gather", ["s", "order"], ["y"], axis=1))
    x, y = (helper.make_tensor_value_info(name, 1, [None, 2]) for name in "xy")
    initializers = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    options = {"location": f"{path.name}.data", "size_threshold": 0}
    onnx.save(model, path, save_as_external_data=external, **options)
    return path


def test_only_the_values_of_variables_may_differ(tmp_path):
    model = sg.load(write(tmp_path / "first.onnx"))
    for change, words in [
        ({"order": (1, 0)}, "value of `order` differs"),
        ({"op": "Sub"}, "node Sub"),
        ({"size": 601}, "shape of `w`"),
        ({"opset": 18}, "opsets"),
    ]:
        with pytest.raises(sg.RestoreError, match=words):
            model.restore(write(tmp_path / "other.onnx", 2.0, **change))

    newer = write(tmp_path / "newer.onnx", 3.0, external=True)
    model.restore(newer)
    assert_array_equal(model.weights()["w"], np.full((600, 2), 3))
    with pytest.raises(sg.RestoreError, match="from its path"):
        model.restore(newer.read_bytes())
    (tmp_path / "newer.onnx.data").write_bytes(b"short")
    with pytest.raises(sg.RestoreError, match="ends early"):
        model.restore(newer)
    newer.write_bytes(newer.read_bytes().replace(b"newer.onnx.data", b"../er.onnx.data"))
    with pytest.raises(sg.RestoreError, match="not inside its folder"):
        model.restore(newer)


def test_a_trainer_takes_its_own_graph(policy):
    trainer, changed = sg.Trainer(sg.load(policy)), onnx.load(policy)
    tensor = changed.graph.initializer[0]
    wanted = numpy_helper.to_array(tensor) + 1
    tensor.CopyFrom(numpy_helper.from_array(wanted, tensor.name))
    trainer.restore(changed.SerializeToString())
    assert_array_equal(trainer.weights()[tensor.name], wanted)


def test_external_data_of_another_save_is_refused(tmp_path):
    model = sg.load(write(tmp_path / "first.onnx"))
    newer = write(tmp_path / "newer.onnx", 3.0, external=True)
    os.utime(newer, (0, newer.stat().st_mtime - 60))
    with pytest.raises(sg.RestoreError, match="two saves"):
        model.restore(newer)
