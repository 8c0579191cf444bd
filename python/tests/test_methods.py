"""Exports of a module's method, as agents in the style of CleanRL need."""

from functools import partial
from types import MethodType

import pytest
import steadygraph as sg
import torch
from torch import distributed, nn
from torch.distributions import Categorical, Distribution, Normal


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """`torch.compile` turns the validation of distributions off for the whole process."""
    monkeypatch.setattr(Distribution, "_validate_args", True)


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


class DiscreteAgent(nn.Module):
    """A PPO agent with no `forward`."""

    def __init__(self):
        super().__init__()
        self.critic, self.actor = mlp(1), mlp(3)

    def get_value(self, x):
        return self.critic(x)

    def get_action_and_value(self, x, action=None):
        policy = Categorical(logits=self.actor(x))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)


class ContinuousAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor_mean = mlp(1), mlp(2)
        self.actor_logstd = nn.Parameter(torch.zeros(1, 2))

    def get_action_and_value(self, x, action=None):
        mean = self.actor_mean(x)
        policy = Normal(mean, self.actor_logstd.expand_as(mean).exp())
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action).sum(1), policy.entropy().sum(1), self.critic(x)


class SacActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = mlp(2), mlp(2)
        self.action_scale = nn.Buffer(torch.tensor([2.0, 0.5]))
        self.action_bias = nn.Buffer(torch.tensor([0.0, 1.0]))

    def forward(self, x):
        return self.mean(x), self.log_std(x).tanh() - 1.5

    def get_action(self, x):
        mean, log_std = self(x)
        policy = Normal(mean, log_std.exp())
        sample = policy.rsample()
        squashed = sample.tanh()
        log_prob = policy.log_prob(sample)
        log_prob -= torch.log(self.action_scale * (1 - squashed.pow(2)) + 1e-6)
        scaled = [y * self.action_scale + self.action_bias for y in (squashed, mean.tanh())]
        return scaled[0], log_prob.sum(1, keepdim=True), scaled[1]


def restored(path, module):
    """The exported file, restored from a checkpoint of the module with other weights."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    torch.save(module.state_dict(), path.with_name("agent.pt"))
    model = sg.load(path)
    model.restore(path.with_name("agent.pt"))
    return model


def run(model, **inputs):
    return [torch.tensor(array) for array in model.run(inputs).values()]


@pytest.mark.parametrize("kind", [DiscreteAgent, ContinuousAgent])
def test_a_ppo_agent_samples_and_scores_its_own_actions(export, path, kind):
    agent = kind()
    file = export(agent.get_action_and_value, torch.zeros(1, 4))
    assert file.inputs == {"x": ["batch", 4]}
    assert sorted(file.manifest["parameters"]) == sorted(agent.state_dict())
    x = torch.randn(1, 4).repeat(4000, 1)
    outputs = run(restored(path, agent), x=x)
    torch.testing.assert_close(outputs, list(agent.get_action_and_value(x, outputs[0])))
    ours, theirs = outputs[0].float(), agent.get_action_and_value(x)[0].float()
    torch.testing.assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), atol=0.1, rtol=0)


@pytest.mark.parametrize("kind", [DiscreteAgent, ContinuousAgent])
def test_an_optional_argument_is_an_input_when_it_is_given(export, path, kind):
    agent, x = kind(), torch.randn(5, 4)
    action = agent.get_action_and_value(x)[0]
    file = export(agent.get_action_and_value, (x[:2], action[:2]))
    assert list(file.inputs) == ["x", "action"]
    outputs = run(restored(path, agent), x=x, action=action)
    torch.testing.assert_close(outputs, list(agent.get_action_and_value(x, action)))


def test_a_sac_actor_gives_the_log_probability_of_its_squashed_action(export, path):
    actor, x = SacActor(), torch.randn(50, 4)
    file = export(actor.get_action, torch.zeros(1, 4))
    assert sorted(file.manifest["buffers"]) == ["action_bias", "action_scale"]
    action, log_prob, greedy = run(restored(path, actor), x=x)
    mean, log_std = actor(x)
    transforms = [
        torch.distributions.TanhTransform(),
        torch.distributions.AffineTransform(actor.action_bias, actor.action_scale),
    ]
    policy = torch.distributions.TransformedDistribution(Normal(mean, log_std.exp()), transforms)
    torch.testing.assert_close(log_prob[:, 0], policy.log_prob(action).sum(1), atol=2e-3, rtol=0)
    torch.testing.assert_close(greedy, actor.get_action(x)[2])


class Decorated(DiscreteAgent):
    @torch.no_grad()
    def without_gradients(self, x):
        return self.critic(x)

    @torch.inference_mode()
    def in_inference_mode(self, x):
        return self.critic(x)

    def scaled(self, scale, x):
        return scale * self.critic(x)


@pytest.mark.parametrize(
    "method_of",
    [
        lambda agent: agent.get_value,
        lambda agent: agent.without_gradients,
        lambda agent: agent.in_inference_mode,
        lambda agent: MethodType(torch.compile(DiscreteAgent.get_value), agent),
        lambda agent: torch.compile(agent.get_value),
        lambda agent: partial(agent.scaled, 1.0),
    ],
)
def test_a_wrapped_method_keeps_its_names_and_passes_over_unused_weights(export, path, method_of):
    agent, x = Decorated(), torch.randn(5, 4)
    file = export(method_of(agent), torch.zeros(1, 4))
    assert sorted(file.manifest["unused"]) == sorted(agent.actor.state_dict(prefix="actor."))
    torch.testing.assert_close(run(restored(path, agent), x=x), [agent.critic(x)])


@pytest.fixture
def data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield nn.parallel.DistributedDataParallel
    distributed.destroy_process_group()


def test_a_wrapped_modules_checkpoint_restores_into_its_method(export, path, data_parallel):
    agent, x = DiscreteAgent(), torch.randn(5, 4)
    compiled, parallel = torch.compile(agent), data_parallel(agent)
    for wrapper, method in [(compiled, compiled.get_value), (parallel, parallel.module.get_value)]:
        export(method, x)
        torch.testing.assert_close(run(restored(path, wrapper), x=x), [agent.critic(x)])
        with pytest.raises(sg.ExportError, match="DiscreteAgent has no `forward`"):
            export(wrapper, x)


class Faulty(DiscreteAgent):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def bakes_in_a_weight(self, x):
        self.calls += 1
        return self.critic(x) * self.scale

    def explores_in_training(self, x):
        return self.actor(x) + 1 if self.training else self.actor(x)


def test_the_proof_refuses_a_method_and_leaves_the_module_as_it_was(export, path):
    agent = Faulty()
    agent.scale = agent.actor[0].bias.detach()[:1]
    before = {key: value.clone() for key, value in agent.state_dict().items()}
    attributes = set(vars(agent))
    with pytest.raises(sg.ExportError, match="disagrees with PyTorch"):
        export(agent.bakes_in_a_weight, torch.randn(2, 4))
    torch.testing.assert_close(dict(agent.state_dict()), before, rtol=0, atol=0)
    assert (set(vars(agent)), agent.calls, agent.training) == (attributes, 0, True)
    assert Distribution._validate_args
    assert not path.exists()


def test_a_method_that_branches_on_the_mode_is_not_trained_as_in_eval_mode(export):
    agent, x = Faulty(), torch.randn(2, 4)
    assert "why_not_trainable" not in export(agent.get_value, x).manifest
    reason = export(agent.explores_in_training, x).manifest["why_not_trainable"]
    assert "`Faulty` computes something else in training mode" in reason


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (DiscreteAgent(), "no `forward`; pass the method.*`get_action_and_value`, `get_value`"),
        (lambda x: x, "`<lambda>` is a plain function"),
        (DiscreteAgent.get_value, "`get_value` is a plain function"),
        (Normal(0.0, 1.0).log_prob, "method of a Normal, which is no module"),
        (DiscreteAgent, "`DiscreteAgent` is a class"),
        ({}, "it is a dict"),
    ],
)
def test_what_is_neither_a_module_nor_its_method_is_refused(export, target, message):
    with pytest.raises(sg.ExportError, match=message):
        export(target)
