"""Files that the Rust tests cannot make, through the binary that `cargo test` has built."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file, save_file

BINARY = Path(__file__).parents[2] / "target/debug/steadygraph"


def run(path, inputs, weights=None, flags=()):
    """Gives the first output, or the message of a refusal."""
    given, taken, checkpoint = (path.with_name(name) for name in ("in", "out", "weights"))
    save_file(inputs, given)
    command = [BINARY, "run", path, "--input", given, "--output", taken, *flags]
    if weights is not None:
        save_file(weights, checkpoint)
        command += ["--weights", checkpoint]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode in (0, 1), done.stderr
    return done.stderr if done.returncode else next(iter(load_file(taken).values()))


def chain(path, shape, steps, initializers=""):
    """Writes a model of steps that each read `{x}`."""
    names = ["x", *(f"x{index}" for index in range(1, len(steps))), "y"]
    body = "\n".join(
        f"{names[index + 1]} = {step.format(x=names[index])}" for index, step in enumerate(steps)
    )
    head = f"g (float[{shape}] x) => (float[] y) <{initializers}>"
    text = f'<ir_version: 9, opset_import: ["" : 20]> {head} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


def assert_as_onnx_runtime(path, x):
    wanted = onnxruntime.InferenceSession(path).run(None, {"x": x})[0]
    np.testing.assert_allclose(run(path, {"x": x}), wanted, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "step",
    [
        'Conv<auto_pad="SAME_UPPER", strides=[2]>({x}, w)',
        'MaxPool<auto_pad="SAME_LOWER", kernel_shape=[3], strides=[2]>({x})',
        "MaxPool<ceil_mode=1, kernel_shape=[3], pads=[1, 1], strides=[2]>({x})",
        "AveragePool<ceil_mode=1, kernel_shape=[2], pads=[1, 0], strides=[2]>({x})",
        "Slice({x}, two, minus_two, two)",
    ],
)
def test_symbolic_lengths_stay_small_through_a_deep_network(path, step):
    constants = "float[1,1,3] w = {0.2, 0.7, 0.1}, int64[1] two = {2}, int64[1] minus_two = {-2}"
    for depth, length in [(3, 21), (3, 32), (40, 999)]:
        assert_as_onnx_runtime(chain(path, "1,1,n", [step] * depth, constants), ramp(1, 1, length))


def test_a_length_that_does_explode_is_refused(path):
    step = 'MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2], strides=[3]>({x})'
    assert "too complex" in run(chain(path, "1,1,n", [step] * 40), {"x": ramp(1, 1, 9)})


def test_an_initializer_that_decides_a_shape_is_a_constant(path):
    step = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">({x}, , s)'
    chain(path, "1,1,h,w", [step], "float[4] s = {1, 1, 2, 3}")
    assert_as_onnx_runtime(path, ramp(1, 1, 3, 4))
    assert "as a constant" in run(path, {"x": ramp(1, 1, 3, 4)}, {"s": ramp(4)})


def test_nothing_is_computed_from_a_rank_that_is_wrong(path):
    chain(path, "n,1,3", ["Squeeze({x})", "Softmax<axis=0>({x})"])
    assert_as_onnx_runtime(path, ramp(2, 1, 3))
    assert "needs 2 <= n" in run(path, {"x": ramp(1, 1, 3)})


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("LeakyRelu<alpha: int = 2>({x})", "`alpha`"),
        ("Softmax<axis: float = 1.0>({x})", "`axis`"),
        ("Conv<kernel_shape=[2]>({x}, w)", "kernel_shape"),
        ("RNN<hidden_size=2>({x}, w, r)", "hidden_size"),
        ('RNN<hidden_size=1, direction="bidirectional">({x}, w, r)', "direction"),
        ("Split<axis=2>({x}, two)", "add up"),
    ],
)
def test_a_node_that_contradicts_itself_is_refused(path, step, words):
    constants = "float[1,1,3] w = {1, 2, 3}, float[1,1,1] r = {1}, int64[1] two = {2}"
    assert words in run(chain(path, "1,1,3", [step], constants), {"x": ramp(1, 1, 3)})


RECIPES = {
    "default": {},
    "raw": {"optimize": False},
    "legacy": {"dynamo": False},
    "unfolded": {"dynamo": False, "do_constant_folding": False},
    "safe legacy": {
        "dynamo": False,
        "do_constant_folding": False,
        "keep_initializers_as_inputs": True,
    },
}
# Each starts at a value that lets an optimiser drop a use of it.
TRAPS = {
    "used twice": (1.0, lambda self, x: self.fc(x) * self.t + torch.tanh(self.fc(x) + self.t)),
    "added": (0.0, lambda self, x: (self.fc(x) + self.t) * torch.sigmoid(self.t * x)),
    "mask": ([True, False, True], lambda self, x: self.fc(x).masked_fill(~self.t, 0.0)),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("trap", TRAPS)
def test_a_restore_is_right_or_refused(path, net, trap, recipe):
    start, forward = torch.tensor(TRAPS[trap][0]), TRAPS[trap][1]
    is_float = start.is_floating_point()
    module = net(forward, t=(torch.nn.Parameter if is_float else torch.nn.Buffer)(start)).eval()
    x = torch.randn(2, 3)
    torch.onnx.export(module, (x,), path, input_names=["x"], verbose=False, **RECIPES[recipe])
    changed = {k: v + 0.5 if v.is_floating_point() else ~v for k, v in module.state_dict().items()}
    module.load_state_dict(changed)
    outcome = run(path, {"x": x.numpy()}, {key: value.numpy() for key, value in changed.items()})
    if isinstance(outcome, str):
        assert recipe not in ("raw", "safe legacy") and "export it again" in outcome
    else:
        np.testing.assert_allclose(outcome, module(x).detach(), atol=1e-5)


def test_the_command_fixes_a_named_size(path):
    chain(path, "2,n", ["ReduceProd<keepdims=0>({x}, one)"], "int64[1] one = {1}")
    assert "`--size n=N`" in run(path, {"x": ramp(2, 3)})
    got = run(path, {"x": ramp(2, 3)}, flags=["--size", "n=3"])
    np.testing.assert_allclose(got, ramp(2, 3).prod(1), rtol=1e-6)


def test_pixels_of_a_named_size_are_flattened_for_a_product(path):
    def weight(name, *shape):
        return f"float{list(shape)} {name} = {{{', '.join(map(str, ramp(*shape).flat))}}}"

    steps = ["Conv({x}, w)", "Reshape({x}, rows)", "Gemm<transB=1>({x}, fc)"]
    constants = [weight("w", 4, 1, 2), weight("fc", 2, 12), "int64[2] rows = {0, 12}"]
    assert_as_onnx_runtime(chain(path, "b,1,n", steps, ", ".join(constants)), ramp(2, 1, 4))
