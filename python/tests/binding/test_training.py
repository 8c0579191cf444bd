"""Training steps on a loaded model."""

import numpy as np
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from torch import nn, optim

TARGET = np.array([[1, 0], [0, 3], [-2, 1]], np.float32)


@pytest.mark.parametrize(
    ("loss", "optimizer", "target", "their_loss", "their_optimizer"),
    [
        ("mse", "sgd", TARGET, nn.MSELoss, optim.SGD),
        ("huber", "rmsprop", TARGET, nn.HuberLoss, optim.RMSprop),
        ("cross_entropy", "adamw", np.array([1, 0, 1]), nn.CrossEntropyLoss, optim.AdamW),
    ],
)
def test_steps_agree_with_pytorch(model, obs, loss, optimizer, target, their_loss, their_optimizer):
    layers = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)]
    module = nn.Sequential(*layers)
    version = model.restore(module.state_dict()).version
    ours, theirs = sg.Trainer(model, loss, optimizer), their_optimizer(module.parameters())
    for rate in (1e-3, 2e-3, 5e-4, 1e-3):
        ours.lr = theirs.param_groups[0]["lr"] = rate
        wanted = their_loss()(module(torch.from_numpy(obs)), torch.from_numpy(target))
        assert_allclose(ours.step({"obs": obs}, target), wanted.item(), rtol=1e-3)
        theirs.zero_grad(), wanted.backward(), theirs.step()
    assert (ours.steps, ours.run(obs).version.step, model.version) == (4, 4, version)


def test_a_trainer_resumes_bit_for_bit_and_publishes(model, obs, tmp_path):
    first, second = sg.Trainer(model), sg.Trainer(model)
    first.step(obs, TARGET)
    first.save(tmp_path / "saved.safetensors")
    second.resume(tmp_path / "saved.safetensors")
    assert [first.step(obs, TARGET) for _ in "ab"] == [second.step(obs, TARGET) for _ in "ab"]
    second.publish(sg.Publisher(tmp_path / "out"))
    assert model.restore(tmp_path / "out").version.step == 3
    for name, weight in first.weights().items():
        assert_array_equal(model.weights()[name], weight)
    # A trainer's weights are not packed, so its products add their terms in another order.
    assert_allclose(model.run(obs)["logits"], first.run(obs)["logits"], rtol=0, atol=2e-7)


def test_only_the_named_variables_move_and_nan_moves_none(model, obs):
    trainer, before = sg.Trainer(model, only="4"), model.weights()
    with pytest.raises(sg.NonFiniteError):
        trainer.step(obs, TARGET * np.nan)
    assert trainer.steps == 0
    trainer.step(obs, TARGET)
    moved = [name for name, weight in trainer.weights().items() if (weight != before[name]).any()]
    assert moved == ["4.bias", "4.weight"]


def test_wrong_options_are_named(model):
    for options in ({"loss": "l1"}, {"optimizer": "lion"}, {"output": "value"}, {"momentum": 1}):
        with pytest.raises(sg.ArgumentError):
            sg.Trainer(model, **options)


def test_errors_name_a_part_of_the_step_and_no_rust_source(model, obs):
    trainer = sg.Trainer(model, "cross_entropy")
    for batch, labels in [(obs, [0, 1, 2]), (obs, [0, 1, -1]), (obs[:0], [])]:
        with pytest.raises(sg.InputError, match="the loss: ") as refusal:
            trainer.step(batch, np.array(labels, np.int64))
        assert ".rs:" not in str(refusal.value)


def test_weights_alone_are_published_beside_what_a_resume_needs(model, obs, tmp_path):
    trainer, publisher = sg.Trainer(model), sg.Publisher(tmp_path, keep=1)
    for step in range(1, 5):
        trainer.step(obs, TARGET)
        path = (trainer.publish if step == 2 else trainer.publish_weights)(publisher)
    assert load_file(path).keys() == model.weights().keys()
    assert model.restore(tmp_path).version.step == 4
    trainer.resume(tmp_path)
    assert trainer.steps == 2
