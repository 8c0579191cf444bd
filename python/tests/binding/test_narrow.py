"""Weights that are stored in bf16 or f16, against PyTorch with its weights rounded alike."""

import mmap
import pickle

import ml_dtypes
import numpy as np
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import save_file
from torch import nn

NARROW = {"bf16": torch.bfloat16, "f16": torch.float16}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(150, 64), nn.Linear(64, 150, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids).tanh())


MODELS = {
    "linear": (
        lambda: nn.Sequential(nn.Linear(70, 130), nn.Tanh(), nn.Linear(130, 67)),
        lambda: torch.randn(3, 70),
    ),
    "convolutional": (
        lambda: nn.Sequential(nn.Conv2d(16, 40, 3, padding=1), nn.ReLU(), nn.Conv2d(40, 128, 1)),
        lambda: torch.randn(2, 16, 6, 6),
    ),
    "recurrent": (Recurrent, lambda: torch.randn(2, 3, 64)),
    "tied": (Tied, lambda: torch.randint(150, (2, 5))),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a model's file, its module and an input."""
    folder, made = tmp_path_factory.mktemp("narrow"), {}

    def get(name):
        if name not in made:
            torch.manual_seed(0)
            module, example = (make() for make in MODELS[name])
            sg.export(module, example, folder / f"{name}.onnx")
            made[name] = folder / f"{name}.onnx", module, example
        return made[name]

    return get


def assert_agrees(model, name, state, dtype, example):
    """Matrices are rounded, and biases are not."""
    rounded = {key: (it.to(dtype) if it.ndim > 1 else it).float() for key, it in state.items()}
    for key, weight in model.weights().items():
        assert weight.dtype == np.float32
        assert_array_equal(weight, rounded[key], key)
    module = MODELS[name][0]()
    module.load_state_dict(rounded)
    assert_allclose(model.run(example)["output"], module(example).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_pytorch(exported, tmp_path, name, dtype):
    path, module, example = exported(name)
    model = sg.load(path, dtype=dtype)
    assert_agrees(model, name, module.state_dict(), NARROW[dtype], example)

    wide = MODELS[name][0]().state_dict()
    converted = model.restore(wide).converted
    assert converted == {it.name: "f32" for it in model.variables if len(it.shape) > 1}
    assert_agrees(model, name, wide, NARROW[dtype], example)

    narrow = {key: it.to(NARROW[dtype]) for key, it in MODELS[name][0]().state_dict().items()}
    save_file(narrow, tmp_path / "narrow.safetensors")
    for checkpoint in (narrow, tmp_path / "narrow.safetensors"):
        assert not model.restore(checkpoint).converted
        assert_agrees(model, name, narrow, NARROW[dtype], example)


@pytest.mark.parametrize("dtype", NARROW)
def test_values_round_to_nearest_even_as_in_pytorch(exported, dtype):
    path = exported("linear")[0]
    # Every few finite bit patterns, the ties above them, and the neighbours of those.
    top = torch.tensor(torch.finfo(NARROW[dtype]).max, dtype=NARROW[dtype]).view(torch.int16)
    bits = torch.linspace(0, int(top) - 1, 1500).short()
    low, high = ((bits + it).view(NARROW[dtype]).float() for it in (0, 1))
    ties = low + (high - low) / 2
    values = torch.cat([ties, ties.nextafter(low), ties.nextafter(high)])
    weight = torch.cat([values, -values, torch.zeros(100)]).reshape(130, 70)
    model = sg.load(path, dtype=dtype)
    model.restore({"0.weight": weight}, only="0.weight")
    assert_array_equal(model.weights()["0.weight"], weight.to(NARROW[dtype]).float())


def test_an_overflow_is_refused_by_name_and_changes_nothing(exported):
    path, module, example = exported("linear")
    state = {key: it.clone() for key, it in module.state_dict().items()}
    state["2.weight"][1, 2] = 65520
    model = sg.load(path, dtype="f16")
    for rules in ({}, {"allow_infinite": "2.weight"}):
        with pytest.raises(sg.RestoreError, match=r"`2\.weight`.*132.*overflows.*f16") as refusal:
            model.restore(state, **rules)
        assert refusal.value.kind == "NonFinite"
    assert_agrees(model, "linear", module.state_dict(), torch.float16, example)
    sg.load(path, dtype="bf16").restore(state)


def test_the_type_may_be_spelled_as_in_pytorch_and_numpy(exported):
    path = exported("linear")[0]
    spellings = {
        "f32": ["float32", torch.float, np.float32],
        "bf16": ["bfloat16", "torch.bfloat16", torch.bfloat16, ml_dtypes.bfloat16],
        "f16": ["float16", "half", "fp16", torch.half, np.float16, np.dtype("e")],
    }
    for name, others in spellings.items():
        wanted = sg.load(path, dtype=name).weights()
        for other in others:
            np.testing.assert_equal(sg.load(path, dtype=other).weights(), wanted)
    for wrong in ("int8", torch.float64, "", None, 16):
        for call in (sg.load, sg.estimate):
            with pytest.raises(sg.ArgumentError, match="must be f32, bf16 or f16"):
                call(path, dtype=wrong)
    with pytest.raises(sg.ArgumentError, match="follower_threads"):
        sg.load(path, follower_threads=0)


def test_pickles_snapshots_and_estimates_keep_the_type(exported):
    path, module, example = exported("linear")
    model = sg.load(path, dtype=torch.bfloat16, follower_threads=2)
    for copy in (pickle.loads(pickle.dumps(model)), model.snapshot()):
        copy.restore(module.state_dict())
        assert_agrees(copy, "linear", module.state_dict(), torch.bfloat16, example)
    sizes = [sg.estimate(path, {"batch": 1}, dtype=it).weights_bytes for it in ("f32", "bf16")]
    # Each size is rounded up to a page, from a length that depends on the instruction set.
    assert abs(sizes[0] - sizes[1] - 2 * 130 * (70 + 67)) < mmap.PAGESIZE


def test_an_array_of_bfloat16_goes_in_bit_for_bit(exported):
    model = sg.load(exported("linear")[0], dtype="bf16")
    weight = np.linspace(-3, 3, 70 * 130).reshape(70, 130).astype(ml_dtypes.bfloat16).T
    assert not model.restore({"0.weight": weight}, only="0.weight").converted
    assert_array_equal(model.weights()["0.weight"], weight.astype(np.float32))
