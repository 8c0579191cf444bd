"""Losses that are exported from PyTorch train as they do there."""

import copy

import numpy as np
import pytest
import steadygraph as sg
import torch
from torch import nn


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.critic_target = mlp(3, 2), mlp(5, 1), mlp(5, 1)

    def forward(self, obs, action, reward):
        def value(critic, action):
            return critic(torch.cat([obs, action], 1))[:, 0]

        chosen = self.actor(obs).tanh()
        error = (
            value(self.critic, action) - reward - 0.9 * value(self.critic_target, chosen.detach())
        )
        return {
            "actor_loss": -value(self.critic, chosen).mean(),
            "critic_loss": error.square().mean(),
            "errors": error,
        }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    module, folder = ActorCritic(), tmp_path_factory.mktemp("losses")
    batch = {"obs": torch.randn(7, 3), "action": torch.randn(7, 2), "reward": torch.randn(7)}
    sg.export(module, tuple(batch.values()), folder / "loss.onnx")
    sg.export(module.actor, batch["obs"], folder / "actor.onnx")
    return module, batch, folder


@pytest.fixture
def case(exported):
    module, batch, folder = exported
    return copy.deepcopy(module), batch, sg.load(folder / "loss.onnx")


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return pytest.approx(loss.item(), abs=1e-6)


def assert_same_weights(trainer, module):
    weights = trainer.weights()
    for name, wanted in module.state_dict().items():
        np.testing.assert_allclose(weights[name], wanted, atol=1e-6, err_msg=name)


def test_one_loss_trains_all_that_it_depends_on(case):
    module, batch, model = case
    trainer, adam = sg.Trainer(model, minimize="critic_loss"), torch.optim.Adam(module.parameters())
    for done in range(5):
        outputs = module(**batch)
        assert trainer.step(batch) == step(adam, outputs["critic_loss"])
        assert (
            list(trainer.outputs) == ["actor_loss", "errors"]
            and trainer.outputs.version.step == done
        )
        np.testing.assert_allclose(trainer.outputs["errors"], outputs["errors"].detach(), atol=1e-6)
    assert_same_weights(trainer, module)


def test_optimizers_share_weights_move_a_target_resume_and_publish(case, exported, tmp_path):
    module, batch, model = case
    losses = {
        "critic_loss": {"only": "critic", "lr": 1e-2},
        "actor_loss": {"only": "actor", "optimizer": "sgd", "momentum": 0.9},
    }
    make = lambda: sg.Trainer(model, minimize=losses, targets={"critic_target": "critic"})  # noqa: E731
    optimizers = {
        "critic_loss": torch.optim.Adam(module.critic.parameters(), 1e-2),
        "actor_loss": torch.optim.SGD(module.actor.parameters(), 0.05, 0.9),
    }
    trainer = make()
    for tau in (1.0, 0.1, 0.0, 0.3):
        trainer.save(tmp_path / "saved.safetensors")
        (trainer := make()).resume(tmp_path / "saved.safetensors")
        trainer.lr["actor_loss"] = 0.05
        for name, optimizer in optimizers.items():
            assert trainer.step(batch, minimize=name) == step(optimizer, module(**batch)[name])
        trainer.move_targets(tau)
        for own, other in zip(
            module.critic_target.parameters(), module.critic.parameters(), strict=True
        ):
            own.data.lerp_(other.data, tau)
    assert_same_weights(trainer, module)

    with sg.Publisher(tmp_path / "run") as publisher:
        trainer.publish(publisher)
    worker = sg.load(exported[2] / "actor.onnx")
    assert worker.restore(tmp_path / "run", select="actor").version.step == 8
    (actions,) = worker.run(batch["obs"]).values()
    np.testing.assert_allclose(actions, module.actor(batch["obs"]).detach(), atol=1e-6)


def test_two_trainers_hand_each_other_their_parts(case):
    module, batch, model = case
    parts = {"critic": module.critic, "actor": module.actor}
    trainers = {name: sg.Trainer(model, minimize=f"{name}_loss", only=name) for name in parts}
    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in parts.items()}
    for own, other in [("critic", "actor"), ("actor", "critic")] * 3:
        assert trainers[own].step(batch) == step(optimizers[own], module(**batch)[f"{own}_loss"])
        trainers[other].restore(trainers[own].weights(), only=own)
    assert_same_weights(trainers["critic"], module)


def test_no_optimizer_trains_a_target(case):
    _, batch, model = case
    trainer = sg.Trainer(model, minimize="critic_loss", targets={"critic_target": "critic"})
    trainer.step(batch)
    changed = [
        name for name, it in model.weights().items() if (it != trainer.weights()[name]).any()
    ]
    assert {name.split(".")[0] for name in changed} == {"critic"}


def test_mistakes_are_named(case):
    _, batch, model = case
    both = {"actor_loss": {}, "critic_loss": {}}
    refusals = [
        ({"minimize": "loss"}, "no output of floats `loss`"),
        ({"minimize": "errors"}, r"`errors` is \[batch\]; return its mean"),
        ({"minimize": "actor_loss", "loss": "mse"}, "leave `loss`"),
        ({"minimize": list(both)}, "maps such names"),
        ({"minimize": {"actor_loss": {"rate": 1}}}, "no setting `rate`"),
        ({"minimize": both, "targets": {"target": "critic"}}, "no variable under `target`"),
        ({"minimize": both, "targets": {"critic_target": "actor"}}, "another shape"),
        ({"minimize": both, "targets": {"critic": "critic"}}, "no other"),
    ]
    for settings, words in refusals:
        with pytest.raises(sg.ArgumentError, match=words):
            sg.Trainer(model, **settings)
    trainer = sg.Trainer(model, minimize=both)
    with pytest.raises(sg.ArgumentError, match="say which"):
        trainer.step(batch)
    with pytest.raises(sg.ArgumentError, match="no `targets`"):
        trainer.move_targets()
    with pytest.raises(TypeError, match="among its inputs"):
        trainer.step(batch, batch["reward"])
    with pytest.raises(sg.NonFiniteError):
        trainer.step(batch | {"reward": batch["reward"] / 0}, minimize="critic_loss")
    assert trainer.steps == 0
