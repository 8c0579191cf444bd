"""`export_with`, on small exporters that treat weights as those of JAX and TensorFlow do."""

# Each test pairs an exporter with a function, and most of those are one line.
# ruff: noqa: E731

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
import steadygraph as sg
import torch
from onnx import helper, numpy_helper

X = np.zeros((1, 4), "f")
RANDOM = np.random.default_rng(0)
NAMES = itertools.count()


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("f")


def write(path, steps, inputs=(), as_nodes=False):
    """Chains ops that each take one constant. As real exporters do, it gives new names in each
    call, merges equal constants, and drops the addition of zeros and the product with ones."""
    nodes, constants, last = [], {}, "x"
    for op, operand, *attributes in steps:
        if not isinstance(operand, str):
            if (op == "Add" and not operand.any()) or (op == "Mul" and (operand == 1).all()):
                continue
            tensor = numpy_helper.from_array(np.array(operand), f"const_{next(NAMES)}")
            operand = constants.setdefault((operand.shape, operand.tobytes()), tensor).name
        nodes.append(helper.make_node(op, [last, operand], [f"v{len(nodes)}"], **dict(attributes)))
        last = nodes[-1].output[0]
    tensors = list(constants.values())
    if as_nodes:
        nodes[:0] = [helper.make_node("Constant", [], [t.name], value=t) for t in tensors]
    shapes = [("x", ["batch", 4]), *inputs]
    given = [helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes]
    result = helper.make_tensor_value_info(last, 1, None)
    save(path, helper.make_graph(nodes, "g", given, [result], [] if as_nodes else tensors))


def save(path, graph):
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, producer_name="tf2onnx", opset_imports=opsets, ir_version=9)
    onnx.save(model, path)


def layers():
    return {name: {"kernel": normal(4, 4), "bias": np.zeros(4, "f")} for name in ("a", "b")}


def forward(weights, x):
    a, b = weights["a"], weights["b"]
    return (x @ a["kernel"] + a["bias"]) @ b["kernel"] + b["bias"]


def export_layers(weights, path, **options):
    a, b = weights["a"], weights["b"]
    second = ("Gemm", b["kernel"].T, ("transB", 1))
    steps = [("MatMul", a["kernel"]), ("Add", a["bias"][None]), second, ("Add", b["bias"])]
    write(path, steps, **options)


def trained(tree):
    if isinstance(tree, dict):
        return {key: trained(value) for key, value in tree.items()}
    return normal(*tree.shape)


def assert_gives(model, wanted, x):
    (found,) = model.run(x).values()
    np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=1e-5)


def refusal(path, *arguments, **options):
    """A refusal leaves the older file, and nothing else."""
    path.write_text("older")
    with pytest.raises(sg.ExportError) as caught:
        sg.export_with(*arguments, X, path, **options)
    assert [file.read_text() for file in path.parent.iterdir()] == ["older"]
    return str(caught.value)


@pytest.mark.parametrize("as_nodes", [False, True])
def test_zero_biases_and_equal_kernels_follow_the_trainer(path, tmp_path, read, as_nodes):
    weights, x = layers(), normal(7, 4)
    weights["b"]["kernel"] = weights["a"]["kernel"].copy()
    sg.export_with(lambda w, p: export_layers(w, p, as_nodes=as_nodes), forward, weights, X, path)
    model = sg.load(path)
    assert_gives(model, forward(weights, x), x)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(theirs, forward(weights, x), atol=1e-5)
    assert "Gather" not in {node.op_type for node in read(path).graph.node}

    with sg.Publisher(tmp_path / "run") as publisher, model.follow(tmp_path / "run") as follower:
        for step in (1, 2):
            publisher.publish(weights := trained(weights), step)
            follower.wait_for(step, 30)
            assert_gives(model, forward(weights, x), x)
    with pytest.raises(sg.ModelError, match="train it in its own framework"):
        sg.Trainer(model)


ARRANGEMENTS = {
    "axes": ({"w": (2, 1, 3, 4)}, lambda w: w["w"].transpose(3, 2, 0, 1).reshape(4, 6), False),
    "split axis": ({"w": (4, 6)}, lambda w: w["w"].reshape(4, 2, 3).swapaxes(1, 2), False),
    "one element": ({"w": ()}, lambda w: np.broadcast_to(w["w"], (4, 2)), True),
    "reversed": ({"w": (4, 3)}, lambda w: w["w"][::-1], True),
    "part": ({"w": (5, 3)}, lambda w: w["w"][1:], True),
    "joined": ({"u": (2, 4), "v": (4, 1)}, lambda w: np.hstack([w["v"], w["u"].T]), True),
    "padded": ({"w": (3, 2)}, lambda w: np.pad(w["w"], (0, 1), constant_values=0.5), True),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_any_arrangement_of_the_elements_is_found(path, read, name):
    shapes, arrange, needs_indices = ARRANGEMENTS[name]
    weights, x = {key: np.ones(shape, "f") for key, shape in shapes.items()}, normal(3, 4)

    def matrix(weights):
        return arrange(weights).reshape(4, -1)

    exporter = lambda w, p: write(p, [("MatMul", matrix(w))])
    sg.export_with(exporter, lambda w, x: x @ matrix(w), weights, X, path)
    model = sg.load(path)
    model.restore(weights := trained(weights))
    assert_gives(model, x @ matrix(weights), x)
    assert ("Gather" in {node.op_type for node in read(path).graph.node}) == needs_indices


def test_weights_in_a_branch_or_returned_as_they_are_follow(path):
    def exporter(weights, path):
        def branch(name):
            result = helper.make_tensor_value_info(name, 1, [4])
            own = [numpy_helper.from_array(weights["bias"], name)]
            return helper.make_graph([], name, [], [result], own)

        nodes = [
            helper.make_node(
                "If", ["yes"], ["bias"], then_branch=branch("t"), else_branch=branch("e")
            ),
            helper.make_node("Add", ["x", "bias"], ["mean"]),
        ]
        tensors = {"yes": np.array(True), "spread": weights["log_std"]}
        ends = [("x", ["batch", 4]), ("spread", []), ("mean", ["batch", 4])]
        x, *results = (helper.make_tensor_value_info(name, 1, shape) for name, shape in ends)
        constants = [numpy_helper.from_array(value, name) for name, value in tensors.items()]
        save(path, helper.make_graph(nodes, "g", [x], results, constants))

    weights = {"bias": np.zeros(4, "f"), "log_std": np.zeros((), "f")}
    function = lambda w, x: {"mean": x + w["bias"], "spread": w["log_std"]}
    sg.export_with(exporter, function, weights, X, path)
    model = sg.load(path)
    model.restore(weights := trained(weights))
    outputs = model.run(X)
    assert outputs["spread"] == weights["log_std"]
    np.testing.assert_array_equal(outputs["mean"][0], weights["bias"])


# Apart from the first, these change the weights too little for any comparison of outputs to see.
FOLDS = {
    "scaled": lambda w: 2 * w,
    "absolute": np.abs,
    "clamped below": lambda w: np.maximum(w, -20),
    "clamped above": lambda w: np.minimum(w, 20),
    "epsilon": lambda w: w + np.float32(1e-8),
    "rounded": lambda w: (w.view("u4") & 0xFFFFFF00).view("f"),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_folded_weight_is_refused_unless_it_is_kept(path, name):
    weights, fold, x = {"kernel": normal(4, 4), "scale": np.full(4, 3, "f")}, FOLDS[name], X + 1
    exporter = lambda w, p: write(p, [("MatMul", w["kernel"]), ("Mul", fold(w["scale"]))])
    function = lambda w, x: x @ w["kernel"] * fold(w["scale"])
    assert "kept no copy of `scale`." in refusal(path, exporter, function, weights)

    sg.export_with(exporter, function, weights, X, path, keep="scale")
    model, later = sg.load(path), trained(weights)
    model.restore(later)
    assert_gives(model, function(later | {"scale": weights["scale"]}, x), x)


def test_a_weight_that_is_copied_and_also_folded_is_refused(path):
    exporter = lambda w, p: write(p, [("Mul", w["w"]), ("Add", w["w"] * np.float32(1e-9))])
    message = refusal(path, exporter, lambda w, x: x * w["w"], {"w": normal(4)})
    assert "a restore would leave it stale" in message


def test_a_weight_in_an_attribute_or_of_integers_is_refused(path):
    weights = {"kernel": normal(4, 4), "gain": np.float32(2), "order": np.arange(4)}

    def exporter(w, path):
        gemm = ("Gemm", w["kernel"], ("alpha", float(w["gain"])))
        write(path, [gemm, ("Gather", w["order"], ("axis", 1))])

    arguments = exporter, lambda w, x: (w["gain"] * x @ w["kernel"])[:, w["order"]], weights
    assert "`Gemm's alpha`" in refusal(path, *arguments, keep=["order"])
    assert "no copy of `order`" in refusal(path, *arguments, keep=["gain"])


def test_an_input_that_has_a_key_as_its_name_becomes_that_weight(path):
    weights, x = {"norm": {"scale": np.ones(4, "f")}, "bias": np.zeros(4, "f")}, normal(2, 4)
    steps = lambda w: [("Mul", "norm.scale"), ("Add", w["bias"])]
    function = lambda w, x: x * w["norm"]["scale"] + w["bias"]
    exporter = lambda w, p: write(p, steps(w), [("norm.scale", [4])])
    sg.export_with(exporter, function, weights, X, path)
    model = sg.load(path)
    model.restore(weights := trained(weights))
    assert_gives(model, function(weights, x), x)


def test_a_weight_that_both_functions_take_from_a_closure_is_refused(path):
    weights = layers()
    exporter = lambda w, p: export_layers(w | {"b": weights["b"]}, p)
    function = lambda w, x: forward(w | {"b": weights["b"]}, x)
    assert "does not depend on `b.kernel`, `b.bias`" in refusal(path, exporter, function, weights)
    assert "with changed weights" in refusal(path, exporter, forward, weights, ignore="b")


def test_only_keys_that_the_outputs_do_not_need_can_be_ignored(path):
    weights = layers() | {"critic/dense/kernel": normal(4, 1), "steps": np.int32(0)}
    arguments = export_layers, forward, weights
    assert "`ignore` covers `a.kernel`" in refusal(path, *arguments, ignore=["a"])
    assert "`keep` names `c`" in refusal(path, *arguments, keep=["c"])
    sg.export_with(*arguments, X, path, ignore=["critic", "steps"])
    model = sg.load(path)
    assert sorted(model.restore(weights).ignored) == ["critic/dense/kernel", "steps"]
    with pytest.raises(sg.RestoreError, match=r"c\.kernel"):
        model.restore(weights | {"c": {"kernel": normal(4, 4)}})


def test_functions_that_fail_or_disagree_are_refused(path):
    weights = layers()
    unbiased = lambda w, x: forward(w, x) - w["b"]["bias"]
    assert "with changed weights, the file disagrees" in refusal(
        path, export_layers, unbiased, weights
    )
    assert "wrote no ONNX file" in refusal(path, lambda w, p: None, forward, weights)
    assert "exporter failed: KeyError" in refusal(path, lambda w, p: w["c"], forward, weights)
    assert "function fails" in refusal(path, export_layers, lambda w, x: w["c"], weights)
    assert "has the outputs" in refusal(path, export_layers, lambda w, x: (x, x), weights)
    assert "there is NaN in `output`" in refusal(
        path, export_layers, lambda w, x: x * np.nan, weights
    )
    assert "wrap them" in refusal(path, export_layers, forward, [weights])
    assert "called `a.bias`" in refusal(path, export_layers, forward, weights | {"a.bias": X})


class Layer(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray


@dataclasses.dataclass(frozen=True)
class Stack:
    layers: list[Layer]
    name: str = "stack"


def test_lists_tuples_and_dataclasses_give_keys(path, tmp_path):
    def nest(plain):
        return {"net": Stack([Layer(**plain["a"]), Layer(**plain["b"])])}

    def plain(nested):
        return dict(zip("ab", (layer._asdict() for layer in nested["net"].layers), strict=True))

    exporter, function = lambda w, p: export_layers(plain(w), p), lambda w, x: forward(plain(w), x)
    sg.export_with(exporter, function, nest(layers()), X, path)
    model, weights, x = sg.load(path), trained(layers()), normal(2, 4)
    assert "net.layers.1.bias" in model.weights()
    with sg.Publisher(tmp_path / "run") as publisher:
        model.restore(publisher.publish(nest(weights), 1))
    assert_gives(model, forward(weights, x), x)


def test_the_weights_can_be_a_checkpoint(path, tmp_path):
    arguments = lambda w, p: write(p, [("MatMul", w["w"].T)]), lambda w, x: x @ w["w"].T
    for name in ("first", "second"):
        np.savez(tmp_path / name, w=(matrix := normal(2, 4)))
    sg.export_with(*arguments, tmp_path / "first.npz", X, path)
    model, x = sg.load(path), normal(2, 4)
    model.restore(tmp_path / "second.npz")
    assert_gives(model, x @ matrix.T, x)
    with sg.Publisher(tmp_path / "run") as publisher:
        publisher.publish({"w": torch.full((2, 4), 0.5, dtype=torch.bfloat16)}, 1)
    sg.export_with(*arguments, tmp_path / "run", X, path)
    assert_gives(sg.load(path), x @ np.full((4, 2), 0.5), x)
    with pytest.raises(sg.ExportError, match=r"third\.npz"):
        sg.export_with(*arguments, tmp_path / "third.npz", X, path)
