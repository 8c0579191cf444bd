"""Branches, loops and named sizes in ONNX files, against PyTorch and ONNX Runtime."""

import pickle

import numpy as np
import onnxruntime
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_onnx_ops import assert_as_onnx_runtime, draw, encoded, floats
from torch import nn


class Detector(nn.Module):
    """As silero-vad does, it squeezes a dynamic axis, and feeds a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(1, 8, 16, 16), nn.LSTM(8, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, audio):
        features = self.conv(audio[:, None]).relu().squeeze(-1)
        return self.head(self.lstm(features[None])[0][0])


def test_the_only_valid_branch_is_kept_and_runs_check_it(path):
    module, audio = Detector().eval(), torch.randn(3, 20)
    axes = {"x": {0: "batch", 1: "samples"}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(module, audio, path, dynamo=False, dynamic_axes=axes, **names)
    assert b"then_branch" in path.read_bytes()
    model = sg.load(path, threads=1)
    assert_allclose(model.run(audio)["y"], module(audio).detach(), atol=1e-5)
    with pytest.raises(sg.InputError, match=r"only one branch of If .* samples = 32"):
        model.run(torch.randn(3, 32))


def branching(test, then, otherwise, inputs=""):
    return encoded(f"""(float[batch, n] x{inputs}) => (float[] y) <int64[1] four = {{4}}> {{
        length = Shape<start=1>(x)
        {test}
        y = If<then_branch=a () => (p) {{ p = {then} }},
            else_branch=b () => (q) {{ q = {otherwise} }}>(c) }}""")


@pytest.mark.parametrize(
    ("test", "holds", "fails"),
    [
        ("c = Equal(length, four)", 4, 5),
        ("c = Less(length, four)", 3, 4),
        ("c = GreaterOrEqual(length, four)", 4, 3),
        ("d = Cast<to=1>(length) e = Constant<value_float=4.0>() c = Less(d, e)", 3, 4),
        ("d = Less(length, four) c = Not(d)", 4, 3),
        ("d = Sub(length, four) c = Cast<to=9>(d)", 3, 4),
    ],
)
def test_either_branch_may_be_the_valid_one(test, holds, fails):
    branches = ["Tanh(x)", "Transpose<perm=[0, 2, 1]>(x)"]
    for (then, otherwise), good, bad in [(branches, holds, fails), (branches[::-1], fails, holds)]:
        model = sg.load(branching(test, then, otherwise), threads=1)
        assert_allclose(model.run(draw(2, good))["y"], np.tanh(draw(2, good)), atol=1e-6)
        with pytest.raises(sg.InputError, match="only one branch of If `y`"):
            model.run(draw(2, bad))


def test_two_valid_branches_need_a_fixed_size(path):
    data = branching("c = Less(length, four)", "Neg(x)", "Abs(x)")
    path.write_bytes(data)
    with pytest.raises(sg.Error, match=r'both branches are valid; fix `n` .*sizes=\{"n": N\}'):
        sg.load(data)
    for source, n, function in [(path, 3, np.negative), (data, 4, np.abs)]:
        model = pickle.loads(pickle.dumps(sg.load(source, sizes={"n": n}, threads=1)))
        assert model.inputs[0].shape == ("batch", n)
        assert_array_equal(model.run(draw(2, n))["y"], function(draw(2, n)))
    assert sg.estimate(path, {"batch": 2, "n": 3}).total_bytes > 0
    with pytest.raises(sg.ArgumentError, match=r"no size `m` to fix: .* `batch`, `n`"):
        sg.load(data, sizes={"m": 3})


def test_a_fixed_size_meets_what_the_export_assumes(export, net):
    path = export(net(lambda self, x: self.fc(x))).path
    assert sg.load(path, sizes={"batch": 5}).outputs[0].shape == (5, 3)


def test_a_branch_on_an_inputs_value_is_refused_by_that_input():
    data = branching("c = Equal(rate, four)", "Neg(x)", "Abs(x)", ", int64[1] rate")
    with pytest.raises(sg.Error, match="`c` depends on the values of the input `rate`"):
        sg.load(data)


def test_many_branches_are_refused_and_not_all_tried():
    def step(at):
        return f"""k{at} = Constant<value_ints=[{at}]>()
        c{at} = Less(length, k{at})
        x{at} = If<then_branch=a () => (p) {{ p = Neg(x) }},
            else_branch=b () => (q) {{ q = Abs(x) }}>(c{at})"""

    steps = "\n".join(map(step, range(1, 40)))
    text = f"(float[n] x) => (float[] y) {{ length = Shape(x) {steps} y = Flatten<axis=3>(x) }}"
    with pytest.raises(sg.Error, match=r"too many combinations .*--size n=N"):
        sg.load(encoded(text))


def keras_like(count="none", start="zero", step="one", test="Less(float_time, float_limit)"):
    """As tf2onnx does, it carries its counter, its limit, its sequence and its weights,
    and compares counts as floats."""
    return encoded(f"""(float[steps, batch, 3] x) => (float[] last, float[] all, int32[] end)
    <{floats("w", 3, 3)}, int64 none = {{9223372036854775807}}, int64 three = {{3}},
    int32 zero = {{0}}, int32 one = {{1}}, int32 two = {{2}}> {{
        shape = Shape(x)
        steps = Gather(shape, zero)
        length = Cast<to=6>(steps)
        float_start = Cast<to=1>({start})
        float_length = Cast<to=1>(length)
        starts = Less(float_start, float_length)
        first = Gather(x, zero)
        end, last, a, b, c, all = Loop<body=step (int64 i, bool going, int32 time, float[] h,
            int32 limit, float[] xs, float[] kernel) => (bool goes_on, int32 next_time,
            float[] next_h, int32 same_limit, float[] same_xs, float[] same_kernel, float[] kept) {{
            item = Gather(xs, time)
            product = MatMul(h, kernel)
            sum = Sub(item, product)
            next_h = Tanh(sum)
            kept = Identity(next_h)
            largest = ReduceMax<keepdims=0>(next_h)
            rounded = Cast<to=6>(largest)
            next_time = Add(time, {step})
            float_time = Cast<to=1>(next_time)
            float_limit = Cast<to=1>(limit)
            in_time = {test}
            in_count = Less(i, {count})
            goes_on = And(in_time, in_count)
            same_limit = Identity(limit)
            same_xs = Identity(xs)
            same_kernel = Identity(kernel)
        }}>({count}, starts, {start}, first, length, x, w) }}""")


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"test": "Less(next_time, limit)"},
        {"count": "steps"},
        {"count": "three"},
        {"start": "one", "step": "two"},
    ],
)
def test_a_loop_that_counts_in_its_body(form):
    for steps in (2, 5, 6):
        assert_as_onnx_runtime(keras_like(**form), draw(steps, 2, 3))


def test_a_loops_weights_are_restored():
    model, x = sg.load(keras_like(), threads=1), draw(4, 2, 3)
    model.restore({"w": np.zeros((3, 3), "f")})
    assert_allclose(model.run(x)["all"], np.tanh(x), atol=1e-6)


@pytest.mark.parametrize(
    "form", [{"test": "Less(rounded, limit)"}, {"step": "rounded"}, {"step": "time"}]
)
def test_a_loop_that_is_not_counted_is_refused(form):
    with pytest.raises(sg.Error, match="its body decides during a run when it ends"):
        sg.load(keras_like(start="one", **form))


@pytest.mark.parametrize(
    "step",
    [
        "item = Gather(x, i) next = Sub(item, h) kept = Cast<to=1>(i)",
        "next = Identity(h) kept = Neg(h)",
        "next = Tanh(h) kept, at = TopK(next, k)",
    ],
)
def test_a_loop_that_states_its_count(step):
    data = encoded(f"""(float[n, 12] x) => (float[] y, float[] all)
    <int64 zero = {{0}}, bool yes = {{1}}, int64[1] k = {{10}}> {{
        shape = Shape(x)
        count = Gather(shape, zero)
        first = Gather(x, zero)
        y, all = Loop<body=b (int64 i, bool go, float[] h) => (bool go_on, float[] next,
            float[] kept) {{ go_on = Identity(go) {step} }}>(count, yes, first) }}""")
    for steps in (1, 7):
        assert_as_onnx_runtime(data, draw(steps, 12))


@pytest.mark.parametrize("change", ["Concat<axis=0>(h, h)", "ReduceSum(h)"])
def test_a_carry_that_changes_its_shape_is_refused(change):
    text = f"""(float[2] x) => (float[] y) <int64 n = {{2}}> {{
        y = Loop<body=b (i, go, h) => (go, next) {{ next = {change} }}>(n, "", x) }}"""
    with pytest.raises(sg.Error, match=r"`h` changes from \[2\] to"):
        sg.load(encoded(text))


def test_an_input_that_is_only_passed_through_may_have_any_length():
    data = encoded("""(float[n, 4] obs, float[n, 4] mask, float[n] state_ins)
        => (float[n, 4] y, float[n, 4] same, float[n] state_outs) {
        y = Mul(obs, mask)
        same = Identity(mask)
        copy = Identity(state_ins)
        state_outs = Identity(copy) }""")
    model, given = sg.load(data, threads=1), {"obs": draw(5, 4), "mask": draw(5, 4)}
    for length in (0, 1, 5, 7):
        inputs = {**given, "state_ins": draw(length)}
        wanted = onnxruntime.InferenceSession(data).run(["state_outs"], inputs)[0]
        assert_array_equal(model.run(inputs)["state_outs"], wanted)
    with pytest.raises(sg.InputError, match="mask"):
        model.run({**inputs, "mask": draw(2, 4)})
    session = sg.load(data, state={"state_ins": "state_outs"}, threads=1).session()
    assert_array_equal(session.run(given)["y"], given["obs"] * given["mask"])


@pytest.mark.parametrize("element", ["double", "float", "float16", "int64"])
def test_an_input_that_is_passed_through_keeps_every_bit(element):
    data = encoded(f"""({element}[n] x) => ({element}[n] same, {element}[n] via_float) {{
        copy = Identity(x)
        same = Identity(copy)
        single = Cast<to = 1>(x)
        via_float = CastLike(single, x) }}""")
    dtype = np.dtype({"float": "float32"}.get(element, element))
    extremes = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    x = np.array([1000.123456789, extremes.max, extremes.min, 1e-300], dtype)
    found = sg.load(data, threads=1).run(x)
    assert_array_equal(found["same"], x, strict=True)
    assert found["via_float"][0] == x[0].astype(np.float32)


def test_an_input_that_is_only_passed_through_hinders_no_reserve_and_no_reset():
    data = encoded("""(float[n, 4] obs, float[n, 4] h, float[n] dummy)
        => (float[n, 4] y, float[n, 4] next_h, float[n] same) {
        y = Add(obs, h)
        next_h = Identity(y)
        same = Identity(dummy) }""")
    sg.load(data, threads=1).session().reserve(n=3)
    session, obs = sg.load(data, state={"h": "next_h", "dummy": "same"}).session(), draw(3, 4)
    session.run(obs)
    session.reset_state(1)
    assert_array_equal(session.run(obs)["y"], obs * [[2], [1], [2]])


def test_a_refusal_names_quantization_and_a_pointer_file():
    text = "(float[2] x) => (uint8[2] y) <float s = {1}> { y = QuantizeLinear(x, s) }"
    with pytest.raises(sg.Error, match="the model is quantized"):
        sg.load(encoded(text))
    with pytest.raises(sg.Error, match="Git LFS pointer"):
        sg.load(b"version https://git-lfs.github.com/spec/v1\n")
