"""Older opsets, `TopK`, `MaxPool`'s indices and composite functions, against others' results."""

import numpy as np
import onnx
import onnxruntime
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal


def encoded(text, opset=20):
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g {text}").SerializeToString()


def assert_as_onnx_runtime(data, x):
    session, got = onnxruntime.InferenceSession(data), sg.load(data, threads=1).run(x)
    for output, wanted in zip(session.get_outputs(), session.run(None, {"x": x}), strict=True):
        assert_allclose(got[output.name], wanted, rtol=1e-5, atol=1e-6, strict=True)


def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f")


def floats(name, *shape):
    numbers = ", ".join(f"{number:.3f}" for number in 0.5 + np.abs(draw(*shape)).ravel())
    return f"float{list(shape)} {name} = {{{numbers}}}"


def scales(height, width):
    return f"float[4] s = {{1, 1, {height}, {width}}}"


SCAN = """last, y = Scan<num_scan_inputs=1, directions=[1], body=b (h, item) => (next, kept) {
    next = Add(h, item)
    kept = Tanh(next)
}>("", h0, x)"""
OLDER_FORMS = [
    (9, "y = Clip<min=-0.5, max=0.25>(x)", ""),
    (10, "y = Clip<max=0.25>(x)", ""),
    (9, "y = Slice<starts=[1, -3], ends=[9223372036854775807, -1], axes=[2, 3]>(x)", ""),
    (7, "y = Slice<starts=[1], ends=[2]>(x)", ""),
    (10, "y = Slice(x, a, b, c, b)", "int64[1] a = {4}, int64[1] b = {-2}, int64[1] c = {2}"),
    (9, "y = Pad<pads=[0, 0, 1, 2, 0, 0, -1, 1], value=1.5>(x)", ""),
    (10, 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect">(x)', ""),
    (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)", ""),
    (8, 'y = Upsample<scales=[1.0, 1.0, 2.0, 1.5], mode="linear">(x)', ""),
    (9, "y = Upsample(x, s)", scales(2, 3)),
    (9, 'y = Upsample<mode="linear">(x, s)', scales(2, 2.6)),
    (10, "y = Resize(x, s)", scales(0.6, 1.7)),
    (10, 'y = Resize<mode="linear">(x, s)', scales(0.6, 1.7)),
    (9, "y, at = TopK<k=2, axis=2>(x)", ""),
    (10, "y, at = TopK(x, k)", "int64[1] k = {3}"),
    (9, "top, at = TopK<k=2>(x) low = Neg(top) y = Scatter<axis=3>(x, at, low)", ""),
    (9, "y = Softmax(x)", ""),
    (9, "y = LogSoftmax<axis=2>(x)", ""),
    (9, "a, y = Split<axis=3, split=[2, 4]>(x)", ""),
    (9, "a = ReduceSum<axes=[1]>(x) b = Squeeze<axes=[1]>(a) y = Unsqueeze<axes=[0]>(b)", ""),
    (7, "y = Dropout<ratio=0.3>(x)", ""),
    (8, "y = BatchNormalization<spatial=1>(x, w, w, w, w)", floats("w", 3)),
    (7, "y = BatchNormalization<spatial=0>(x, w, w, w, w)", floats("w", 3, 5, 6)),
    (7, "y = PRelu(x, w)", floats("w", 3, 1, 1)),
    (7, "y = AveragePool<kernel_shape=[2, 3], pads=[1, 1, 1, 1]>(x)", ""),
    (9, 'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)', floats("w", 3, 1, 3, 3)),
    (9, "y = ConvTranspose<output_shape=[10, 12], strides=[2, 2]>(x, w)", floats("w", 3, 1, 3, 3)),
    (8, SCAN, floats("h0", 2, 5, 6)),
]


@pytest.mark.parametrize(("opset", "nodes", "constants"), OLDER_FORMS)
def test_the_forms_of_opsets_7_to_10(opset, nodes, constants):
    text = f"(float[2, 3, 5, 6] x) => (float[] y) <{constants}> {{ {nodes} }}"
    assert_as_onnx_runtime(encoded(text, opset), draw(2, 3, 5, 6))


def test_a_negative_class_counts_from_the_end_only_since_opset_11():
    text = """(int64[1] x) => (float[] y) <int64 depth = {2}, float[2] values = {0, 1}> {
        y = OneHot(x, depth, values) }"""
    rows = [sg.load(encoded(text, opset)).run(np.array([-1]))["y"][0] for opset in (10, 11)]
    assert_array_equal(rows, [[0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("node", "cause"), [("PRelu(x, x)", ""), ("Add<broadcast=1>(x, x)", r" \(.*broadcast.*\)")]
)
def test_a_form_from_before_opset_7_is_refused_for_that(node, cause):
    with pytest.raises(sg.Error, match=f"its form in opset 6 is not supported{cause}; convert"):
        sg.load(encoded(f"(float[2] x) => (float[2] y) {{ y = {node} }}", 6))


@pytest.mark.parametrize("opset", [4, 6])
def test_an_op_that_has_not_changed_since_an_older_opset_runs(opset):
    data, x = encoded("(float[2] x) => (float[4] y) { y = Concat<axis=0>(x, x) }", opset), draw(2)
    assert_array_equal(sg.load(data).run(x)["y"], np.concatenate([x, x]))


FUNCTIONS = ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"]


@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_within_6_ulp_on_its_whole_domain(op):
    spread = np.arange(0, 0x7F80_0000, 20_011, dtype=np.uint32).view("f")
    near_one = (0x3F80_0000 + np.arange(-2000, 2000)).astype(np.uint32).view("f")
    x = np.concatenate([spread, near_one, np.float32([89.4, 89.5, 3.4e38, np.inf, np.nan])])
    x = np.concatenate([x, -x])
    got = sg.load(encoded(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}"), threads=1).run(x)["y"]
    exact = getattr(torch, op.lower())(torch.tensor(x).double())
    rounded = exact.float().numpy()
    is_finite = np.isfinite(rounded)
    assert_array_equal(got[~is_finite], rounded[~is_finite])
    errors = np.abs(got[is_finite] - exact.numpy()[is_finite])
    assert (errors / np.spacing(np.abs(rounded[is_finite]))).max() <= 6


def gradient(nodes, w):
    """Gives the gradient of the sum of `y` for `w`, as one step of plain SGD moves that."""
    text = f"""(float[1] x) => (float loss) <{floats("w", len(w))}, int64[1] k = {{9}}> {{
        {nodes}
        scaled = Mul(y, x)
        loss = ReduceSum<keepdims=0>(scaled) }}"""
    model = sg.load(encoded(text), threads=1)
    model.restore({"w": w})
    trainer = sg.Trainer(model, minimize="loss", optimizer="sgd", lr=1.0)
    trainer.step({"x": np.float32([1024])})
    return (w - trainer.weights()["w"]) / 1024


@pytest.mark.parametrize("op", [*FUNCTIONS, "TopK"])
def test_a_gradient_is_pytorchs(op):
    inside = [0.0, 1e-20, -0.3, 0.6, 0.99]
    points = {"Acos": inside, "Asin": inside, "Atanh": inside, "Acosh": [1.01, 2.0, 30.0]}
    w = torch.tensor(points.get(op, [*inside, 1.0, -1.0, 1.5, -7.0, 20.0]), requires_grad=True)
    (w.topk(9).values if op == "TopK" else getattr(torch, op.lower())(w)).sum().backward()
    nodes = "y, at = TopK(w, k)" if op == "TopK" else f"y = {op}(w)"
    assert_allclose(gradient(nodes, w.detach().numpy()), w.grad, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dynamo", [False, True])
def test_log1p_keeps_small_numbers(path, net, dynamo):
    x = torch.tensor([1e-12, -3e-8, 0.5, -1.0])
    module = net(lambda self, x: x.log1p()).eval()
    torch.onnx.export(module, (x,), path, dynamo=dynamo, optimize=False, output_names=["y"])
    assert_allclose(sg.load(path).run(x)["y"], x.log1p(), rtol=1e-6)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 7, 12, "n"])
def test_top_k_orders_ties_infinities_and_nan_as_a_stable_sort(k, largest):
    count = "Shape<start=1, end=2>(x)" if k == "n" else f"Constant<value_ints=[{k}]>()"
    limits = {"float": np.finfo("f"), "int64": np.iinfo("i8"), "uint8": np.iinfo("u1")}
    for name, limit in limits.items():
        text = f"""({name}[batch, n, 3] x) => ({name}[] y, int64[] at) {{
            k = {count}
            y, at = TopK<axis=1, largest={largest}>(x, k) }}"""
        special = [np.nan, np.inf, -np.inf] if name == "float" else []
        pool = np.array([limit.min, limit.max, 1, 2, *special], limit.dtype)
        x = np.random.default_rng(0).choice(pool, (5, 12, 3))
        got = sg.load(encoded(text), threads=1).run(x)
        wanted = torch.tensor(x).sort(dim=1, descending=bool(largest), stable=True)
        for output, full in zip(("y", "at"), wanted, strict=True):
            assert_array_equal(got[output], full[:, : 12 if k == "n" else k].numpy(), strict=True)


def test_top_k_of_too_few_is_refused():
    text = "(float[n] x) => (float[] y) <int64[1] k = {3}> { y, at = TopK(x, k) }"
    with pytest.raises(sg.InputError, match="needs 3 <= n"):
        sg.load(encoded(text)).run(draw(2))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("lengths", "window"),
    [
        ([9], "kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1"),
        ([7, 8], "kernel_shape=[3, 2], pads=[1, 1, 2, 0], dilations=[2, 3]"),
        ([6, 5], 'kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"'),
        ([4, 5, 6], "kernel_shape=[2, 2, 3], strides=[1, 2, 2], pads=[1, 0, 1, 0, 1, 1]"),
    ],
)
def test_max_pool_gives_the_first_index_of_each_maximum(lengths, window, order):
    axes = ", ".join("dhw"[: len(lengths)])
    text = f"""(float[n, 3, {axes}] x) => (float[] y, int64[] at) {{
        y, at = MaxPool<{window}, storage_order={order}>(x) }}"""
    assert_as_onnx_runtime(encoded(text), draw(2, 3, *lengths).round())
