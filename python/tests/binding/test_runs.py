"""Arrays in, and arrays out."""

import pickle
import threading
import time
import tracemalloc
from types import MappingProxyType

import numpy as np
import onnxruntime
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal


def test_a_run_agrees_with_onnx_runtime(model, policy, obs):
    outputs = model.run({"obs": obs})
    wanted = onnxruntime.InferenceSession(policy).run(None, {"obs": obs})[0]
    assert_allclose(outputs["logits"], wanted, atol=1e-6, strict=True)
    assert (list(outputs), outputs.version) == (["logits"], sg.Version(0))
    assert pickle.loads(pickle.dumps(outputs)).version == outputs.version
    assert model.inputs == (sg.TensorInfo("obs", np.dtype("float32"), ("batch", 4)),)
    assert model.variables[0].shape == (64, 4)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.tolist(),
        lambda x: torch.from_numpy(x).requires_grad_(),
        lambda x: torch.from_numpy(x).double(),
        lambda x: torch.from_numpy(x).T.contiguous().T,
        lambda x: torch.from_numpy(np.concatenate([x * 2, x]))[3:],
        np.asfortranarray,
        unaligned,
        OnlyDLPack,
    ],
)
def test_any_type_and_layout_gives_the_same(model, obs, disguise):
    wanted = model.run({"obs": obs})["logits"]
    for inputs in ({"obs": disguise(obs)}, MappingProxyType({"obs": disguise(obs)}), disguise(obs)):
        assert_array_equal(model.run(inputs)["logits"], wanted, strict=True)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_an_input_that_fits_is_not_copied(parsed, wrap):
    model = parsed("(float[n] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    x = wrap(np.ones(1 << 18, np.float32))
    model.run(x)
    tracemalloc.start()
    total = model.run(x)["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total.shape, total, peak < 1 << 16) == ((), 1 << 18, True)


def test_an_empty_batch_runs(model):
    for empty in (np.zeros((0, 4)), torch.zeros(0, 4)):
        assert model.run(empty)["logits"].shape == (0, 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"observation": np.zeros((1, 4))}, "mapping of `obs`, and got `observation`"),
        ({"obs": np.zeros((1, 4)), "more": 1}, "`more`"),
        ({}, "got none"),
        ({"obs": np.zeros(4)}, r"must be f32\[batch, 4\]"),
        ({"obs": np.zeros((1, 4), complex)}, "complex128"),
        ({"obs": None}, "object"),
        ({"obs": [[1, 2], [3]]}, "cannot be read"),
        ({"obs": torch.zeros(1, 4).to_sparse()}, "cannot be read"),
        ({"obs": torch.zeros(1, 4, device="meta")}, "cannot be read"),
    ],
)
def test_a_wrong_input_is_named(model, obs, inputs, message):
    with pytest.raises(sg.InputError, match=message):
        model.run(inputs)
    model.run(obs)


def test_integers_convert_only_without_loss(parsed):
    model = parsed("(uint8[n] x) => (uint8[n] y) { y = Identity(x) }")
    for fitting in (np.array([0, 255]), torch.tensor([0, 255]), [0, 255]):
        assert_array_equal(model.run(fitting)["y"], np.array([0, 255], np.uint8), strict=True)
    for unfit in (np.array([256]), torch.tensor([-1]), np.array([0.5]), torch.ones(1)):
        with pytest.raises(sg.InputError, match="must be uint8"):
            model.run(unfit)


def test_bfloat16_is_float32_to_numpy(parsed):
    model = parsed("(bfloat16[n] x) => (bfloat16[n] y) { y = Neg(x) }")
    x = torch.randn(100)
    for given in (x, x.bfloat16(), x.numpy()):
        assert_array_equal(model.run(given)["y"], -x.bfloat16().float().numpy(), strict=True)


def test_a_later_run_leaves_outputs_alone(model, obs):
    first = model.run(obs)["logits"]
    kept = first.copy()
    model.run(-obs)
    assert_array_equal(first, kept)
    assert first.flags.owndata


def test_out_is_filled_whatever_its_strides(model, obs):
    for target in (np.zeros((3, 2), np.float32), np.zeros((3, 5, 2), np.float32)[:, 1]):
        assert model.run(obs, out={"logits": target})["logits"] is target
        assert_array_equal(target, model.run(obs)["logits"])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"logits": np.zeros((3, 2))}, "of float32"),
        ({"logits": np.broadcast_to(np.float32(0), (3, 2))}, "writable"),
        ({"logits": np.zeros((2, 3), np.float32)}, r"shape \[3, 2\]"),
        ({"other": np.zeros((3, 2), np.float32)}, "not among the outputs"),
    ],
)
def test_a_wrong_out_is_named(model, obs, out, message):
    with pytest.raises(sg.InputError, match=message):
        model.run(obs, out=out)


def test_a_long_run_lets_other_threads_go_on(model):
    # Quick runs first, which teach it to keep the GIL.
    rows, took = 1, 0
    while took < 0.02:
        began = time.thread_time()
        model.run(np.zeros((rows := rows * 2, 4)))
        took = time.thread_time() - began
    batch, span, ticks = np.zeros((rows * 8, 4), np.float32), [], []

    def work():
        span.append(time.monotonic())
        model.run(batch)
        span.append(time.monotonic())

    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        ticks.append(time.monotonic())
        time.sleep(0.001)
    margin = (span[1] - span[0]) / 10
    assert any(span[0] + margin < tick < span[1] - margin for tick in ticks)


def test_each_output_of_many_threads_is_of_its_version(model, constant):
    model.restore(constant(0), step=0)
    is_done, wrong = threading.Event(), []

    def act(batch):
        while not is_done.is_set():
            outputs = model.run(np.ones((batch, 4)))
            if not (outputs["logits"] == outputs.version.step).all():
                wrong.append(outputs)
            time.sleep(0)

    threads = [threading.Thread(target=act, args=(batch,)) for batch in (1, 2, 64)]
    for thread in threads:
        thread.start()
    for step in range(1, 100):
        model.restore(constant(step), step=step)
    is_done.set()
    for thread in threads:
        thread.join()
    assert not wrong


def test_loading_names_what_is_wrong(policy, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        sg.load(tmp_path / "absent.onnx")
    with pytest.raises(sg.ModelError, match="not an ONNX model"):
        sg.load(__file__)
    for options in ({"threads": -1}, {"device": "gpu"}, {"restore_timeout": -1}):
        with pytest.raises(sg.ArgumentError):
            sg.load(policy, **options)


def test_two_outputs_cannot_share_an_array(parsed):
    model = parsed("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Abs(x) }")
    with pytest.raises(sg.InputError, match="`z` has another output's array"):
        model.run(np.ones(2), out=dict.fromkeys("yz", np.empty(2, "f")))
