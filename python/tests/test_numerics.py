"""Values and settings on which a plain translation of an op goes wrong."""

import itertools

import numpy as np
import onnxruntime
import pytest
import steadygraph as sg
import torch
import toys
from torch import nn
from torch.nn import functional

SCALES = [0.3, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.4, 1.6, 1 / 3, 2 / 3]
LENGTHS = [7, 10, 14, 20, 25, 38, 64, 84, 160, 210]


@pytest.mark.parametrize(
    ("mapping", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")]
)
def test_resize_picks_the_pixels_that_onnx_runtime_picks(path, mapping, rounding):
    targets = [("float", "t", s) for s in SCALES] + [("int64", ", t", n) for n in LENGTHS]
    for length, (dtype, place, target) in itertools.product(LENGTHS, targets):
        model = toys.model(
            path,
            f"""(float[1, 1, {length}] x) => (float[] y) <{dtype}[3] t = {{1, 1, {target}}}> {{
                y = Resize<coordinate_transformation_mode="{mapping}", nearest_mode="{rounding}">(
                    x, , {place})
            }}""",
        )
        x = np.arange(length, dtype="f")[None, None]
        wanted = onnxruntime.InferenceSession(path).run(None, {"x": x})[0]
        np.testing.assert_array_equal(model.run(x)["y"], wanted, f"{length} to {target}")


def test_an_export_picks_the_pixels_that_pytorch_picks(export, net):
    ways = [{"scale_factor": s} for s in SCALES] + [{"size": n} for n in LENGTHS]
    ways = [way | {"mode": mode} for way in ways for mode in ("nearest", "nearest-exact")]
    module = net(lambda self, x: [functional.interpolate(x, **way) for way in ways])
    x = torch.randn(2, 1, 14, 20)
    for ours, wanted in zip(
        sg.load(export(module, x).path).run(x).values(), module(x), strict=True
    ):
        np.testing.assert_array_equal(ours, wanted)


def test_logarithms_of_exponentials_do_not_overflow(export, net):
    def forward(self, x):
        loss = functional.binary_cross_entropy_with_logits(x, x * 0 + 0.3, reduction="none")
        return loss, functional.logsigmoid(x), x.logaddexp(-x), x.logaddexp2(x), x.logcumsumexp(1)

    module, x = net(forward), torch.tensor([[-500.0, 0.5, 300.0]])
    for ours, wanted in zip(sg.load(export(module).path).run(x).values(), module(x), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-5, atol=1e-30)


def attention_node(path, mask_shape):
    shape = "float[1, 2, 4, 8]"
    text = f"({shape} q, {shape} k, float{mask_shape} mask) => (float[] y)"
    return toys.model(path, f"{text} {{ y = Attention(q, k, k, mask) }}", opset=23)


@pytest.mark.parametrize("mask_shape", [[1, 1, 4, 1], [4, 1], [1, 2, 1, 4], [4, 4]])
def test_attention_broadcasts_its_mask_and_hides_no_nan(path, mask_shape):
    model, (q, k) = attention_node(path, mask_shape), torch.randn(2, 1, 2, 4, 8)
    mask = torch.randn(mask_shape)
    mask.view(-1, mask_shape[-1])[0] = -torch.inf
    q[0, 1, 3, 0] = torch.nan
    wanted = functional.scaled_dot_product_attention(q, k, k, mask)
    ours = model.run({"q": q, "k": k, "mask": mask})["y"]
    assert np.isnan(ours[0, 1, 3]).all()
    np.testing.assert_allclose(ours[0, :, :3], wanted[0, :, :3], atol=1e-5)


def test_gemm_with_a_beta_of_zero_does_not_read_its_addend(path):
    text = "(float[1, 1] a, float[1] c) => (float[] y) { y = Gemm<beta = 0.0>(a, a, c) }"
    assert toys.model(path, text).run({"a": [[3.0]], "c": [np.nan]})["y"] == 9


NORMALISERS = {
    "divided": lambda self, x: ((x - self.mean) / self.std).float(),
    "narrowed first": lambda self, x: (x - self.mean).float() / self.std.float(),
    "multiplied": lambda self, x: (self.std.reciprocal() * (self.mean - x[:, :3])).float(),
    "cleaned first": lambda self, x: ((x.nan_to_num() * 1 - self.mean) / self.std).float(),
    "batch norm": lambda self, x: functional.batch_norm(x, self.mean, self.std**2).float(),
    "unscaled": lambda self, x: (x - self.mean).float(),
}


@pytest.mark.parametrize("kind", NORMALISERS)
def test_a_float64_normaliser_is_right_or_refused(export, net, kind):
    def statistics(mean, std):
        return {"mean": torch.tensor(mean).double(), "std": torch.full([3], std).double()}

    buffers = {name: nn.Buffer(value) for name, value in statistics([0] * 3, 1.0).items()}
    module = net(NORMALISERS[kind], **buffers, fc=None)
    model = sg.load(export(module, torch.zeros(1, 3).double()).path)
    model.restore(fair := statistics([0.1, -50, 1e3 if kind == "unscaled" else 1e9], 1e7))
    with pytest.raises(sg.RestoreError, match=r"position 2, .* are float64"):
        model.restore(statistics([0, 0, 1.8e9], 30.0))
    module.load_state_dict(fair)
    x = fair["mean"] + torch.randn(4, 3) * (1 if kind == "unscaled" else 1e7)
    np.testing.assert_allclose(model.run(x)["output"], module(x), atol=1e-4)


def test_a_float64_batch_norm_is_right_or_refused(export):
    module = nn.BatchNorm1d(3).double()
    model = sg.load(export(module, torch.randn(2, 3).double()).path)
    module.running_mean += 1.8e9
    with pytest.raises(sg.RestoreError, match="float64"):
        model.restore(module.state_dict())


def test_a_constant_feature_passes_a_float64_normaliser(export, net):
    mean, std = nn.Buffer(torch.zeros(3).double()), nn.Buffer(torch.ones(3).double())
    module = net(lambda self, x: (x - self.mean) / (self.std + 1e-8), mean=mean, std=std, fc=None)
    model = sg.load(export(module, torch.zeros(1, 3).double()).path)
    model.restore({"mean": np.float64([0.1, 70.3, 1]), "std": np.float64([0, 1e-17, 2])})
    np.testing.assert_allclose(model.run([[0.1, 70.3, 2]])["output"], [[0, 0, 0.5]])


def test_an_outlier_leaves_outputs_that_give_it_no_weight(export):
    masked = nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False)
    masked.weight[:, :, 2] = 0
    module, x = nn.Sequential(nn.MaxPool2d(1), masked), torch.randn(2, 64, 16, 16)
    model = sg.load(export(module, x).path)
    x[0, 3, 10, 10] = 1e9
    np.testing.assert_allclose(model.run(x)["output"][:, :, 9], module(x)[:, :, 9], atol=1e-4)


def test_the_difference_of_two_float64_inputs_is_right_or_refused(export, net):
    module = net(lambda self, x: (x[:, 1:] - x[:, :1]).float())
    model = sg.load(export(module, torch.randn(2, 3).double()).path)
    np.testing.assert_allclose(model.run([[1e9, 2e9, 0.5]])["output"], [[1e9, -1e9]])
    with pytest.raises(sg.InputError, match="float64"):
        model.run([[1.8e9, 1.8e9 + 5, 0]])
