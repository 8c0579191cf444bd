"""An export trains as its module does, or its training is refused with the cause."""

import copy
import random

import numpy as np
import pytest
import steadygraph as sg
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import StochasticDepth


def assert_steps_as_pytorch(module, file, x):
    """Also that another runtime runs the file as the module runs in eval mode."""
    torch.testing.assert_close(file.run(x=x)[0], copy.deepcopy(module).eval()(x).detach())
    trainer, output = sg.Trainer(sg.load(file.path), "mse", "sgd", lr=0.1), module(x)
    trainer.step(x, torch.ones_like(output).detach())
    functional.mse_loss(output, torch.ones_like(output)).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    for name, ours in trainer.weights().items():
        torch.testing.assert_close(torch.tensor(ours), module.state_dict()[name], msg=name)


def target_under(context):
    def forward(self, x):
        with context():
            target = self.fc(x.flip(0)).amax(1, keepdim=True) + self.other(x)
        return self.fc(x) + self.other(x) - target.clone()

    return forward


def edited_target(self, x):
    target = self.fc(x).detach()
    target[:, 0] = 0
    return self.other(self.fc(x)) - target


def written_under_no_grad(self, x):
    hidden, total = self.fc(x), torch.zeros_like(x)
    with torch.no_grad():
        total += hidden
        part = hidden[:, :1]
    total += self.other(x)
    return total * hidden * part


def frozen_for_a_while(self, x):
    self.other.requires_grad_(False)
    self.fc.bias.requires_grad = False
    first = self.other(self.fc(x))
    self.requires_grad_(True)
    return first + self.fc(x)


def with_a_cache(self, x):
    if not hasattr(self, "table"):
        self.table = torch.arange(3).sin()
    return self.other(self.fc(x).detach() + self.table)


STOPS = {
    "frozen for a while": frozen_for_a_while,
    "with a cache": with_a_cache,
    "detach": lambda self, x: self.other(self.fc(x).detach()) * self.fc(x),
    "torch.detach": lambda self, x: self.other(x) * torch.detach(self.fc(x)),
    "data": lambda self, x: self.fc(x) * self.other(x).data + x @ self.other.weight.data,
    "no_grad": target_under(torch.no_grad),
    "set_grad_enabled": target_under(lambda: torch.set_grad_enabled(False)),
    "inference_mode": target_under(torch.inference_mode),
    "edited target": edited_target,
    "written under no_grad": written_under_no_grad,
}


@pytest.mark.parametrize("stop", STOPS)
def test_a_stopped_gradient_stays_stopped(export, net, stop):
    module = net(STOPS[stop], other=nn.Linear(3, 3))
    with torch.no_grad():
        file = export(module)
    assert_steps_as_pytorch(module, file, torch.randn(5, 3))


def test_frozen_parts_stay_frozen_and_are_still_restored(export, net):
    parts = {"fixed": nn.Linear(3, 3).requires_grad_(False), "still": nn.BatchNorm1d(3).eval()}
    parts["moving"] = nn.BatchNorm1d(3, momentum=0.3)
    module = net(lambda self, x: self.still(self.fixed(self.moving(self.fc(x)).tanh())), **parts)
    file = export(module)
    assert "fixed.weight" in file.manifest["buffers"]
    assert_steps_as_pytorch(module, file, torch.randn(5, 3))


def attend(self, x):
    """Each of 40 keys has the same weight and a value of its own, so the weights show."""
    rows, values = x[:, None, :1, None] * 0, torch.eye(40)[None, None]
    dropout = 0.25 if self.training else 0.0
    return 40 * functional.scaled_dot_product_attention(
        rows, values[..., :1], values, None, dropout
    )


DROPOUTS = {
    "layer": (nn.Dropout(0.25), False),
    "in place": (nn.Dropout(0.25, inplace=True), False),
    "channels": (nn.Dropout2d(0.25), True),
    "stochastic depth": (StochasticDepth(0.25, "row"), True),
    "function": (lambda self, x: functional.dropout(x, 0.25, self.training), False),
    "attention": (lambda self, x: attend(self, x.flatten(1)), False),
}


def seen_in_training(file, x):
    """With a target of 0 and a gain for each element, a step shows each element's square."""
    trainer = sg.Trainer(sg.load(file.path, seed=1), "mse", "sgd", lr=x.numel() / 2)
    trainer.step(x, np.zeros_like(trainer.run(x)["output"]))
    return np.sqrt((1 - trainer.weights()["gain"]).clip(0))


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("kind", DROPOUTS)
def test_dropout_drops_in_training_alone(export, net, kind, mode):
    (drop, shares_draws), x = DROPOUTS[kind], torch.ones(200, 2, 4, 5)

    def forward(self, x):
        dropped = self.drop(x * 1) if isinstance(drop, nn.Module) else drop(self, x)
        return dropped.reshape(x.shape) * self.gain

    module = getattr(net(forward, drop=drop, gain=nn.Parameter(x.clone())).train(), mode)()
    file = export(module, x, dynamic_axes={})
    torch.testing.assert_close(file.run(x=x)[0], x)
    np.testing.assert_allclose(sg.load(file.path).run(x)["output"], x, rtol=1e-5)
    seen = seen_in_training(file, x)
    dropped = seen < 0.01
    np.testing.assert_allclose(seen[~dropped], 4 / 3, rtol=1e-4)
    assert 0.17 < dropped.mean() < 0.33
    assert (dropped.all((2, 3)) == dropped.any((2, 3))).all() == shares_draws


@pytest.mark.parametrize(
    "layer",
    [
        lambda p: nn.LSTM(4, 4, 2, dropout=p, batch_first=True),
        lambda p: nn.RNN(4, 4, 2, dropout=p, batch_first=True),
        lambda p: nn.MultiheadAttention(4, 2, p, batch_first=True),
    ],
)
def test_the_dropout_inside_a_layer_is_kept(export, net, layer):
    def forward(self, x):
        return self.layer(*[x] * (3 if isinstance(self.layer, nn.MultiheadAttention) else 1))[0]

    def distinct_losses(module):
        trainer = sg.Trainer(sg.load(export(module, x).path), lr=0)
        return len({trainer.step(x, x) for _ in range(3)})

    x, frozen = torch.randn(3, 5, 4), net(forward, layer=layer(0.5).eval())
    assert distinct_losses(net(forward, layer=layer(0.5))) == 3
    assert distinct_losses(frozen) == 1


def test_dropout_that_is_always_on_stays_on(export, net):
    module = net(lambda self, x: functional.dropout(x, 0.25))
    seen = sg.load(export(module).path, seed=0).run(np.ones((999, 3)))["output"]
    assert set(np.unique(seen)) == {0, np.float32(1) / np.float32(0.75)}
    assert 0.2 < (seen == 0).mean() < 0.3


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x + self.training)


def test_a_layer_that_differs_by_mode_is_kept_in_both(export, net):
    module = net(lambda self, x: self.fc(self.layer(x) + x), layer=Shifted(3, 3))
    assert_steps_as_pytorch(module, export(module), torch.randn(5, 3))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        if self.training:
            self.mean = x.detach().mean(0)
        return x - self.mean


class Masking(nn.Module):
    def forward(self, x):
        return x * (x.long() & 1) if self.training else x


class Jittering(nn.Module):
    def forward(self, x):
        return x * random.random() if self.training else x


def clamped_through_data(self, x):
    hidden = self.fc(x)
    hidden.data.clamp_(-0.1, 0.1)
    return hidden * 2


def hooked(self, x):
    if (hidden := self.fc(x)).requires_grad:
        hidden.register_hook(lambda gradient: gradient / 2)
    return hidden


def through_layer(self, x):
    return self.layer(self.fc(x))


UNTRAINABLE = {
    "ReversedBackward": (lambda self, x: Reversed.apply(self.fc(x)), None),
    "writes `layer.mean`": (through_layer, Averaging()),
    "BatchNorm1d.* has no `momentum`": (through_layer, nn.BatchNorm1d(3, momentum=None)),
    "Masking.* cannot be exported in training mode": (through_layer, Masking()),
    "`Net` computes something else": (lambda self, x: self.fc(x) + self.training, None),
    "writes in place": (clamped_through_data, None),
    "register_hook": (hooked, None),
    "`Net` computes something": (
        lambda s, x: x * 2 if s.training and torch.rand([]) < 0.1 else s.fc(x),
        None,
    ),
    "Python's or NumPy's generator": (through_layer, Jittering()),
}


@pytest.mark.parametrize("words", UNTRAINABLE)
def test_what_no_file_can_record_runs_and_is_not_trained(export, net, words):
    forward, layer = UNTRAINABLE[words]
    module, x = net(forward, layer=layer), torch.randn(5, 3)
    with torch.inference_mode():
        model = sg.load(export(module).path)
    np.testing.assert_allclose(model.run(x)["output"], module.eval()(x).detach(), atol=1e-6)
    with pytest.raises(sg.Error, match=f"(?s)cannot be trained.*{words}"):
        sg.Trainer(model)
    if layer:
        module.train().layer.eval()
        assert_steps_as_pytorch(module, export(module), x)
