"""Short runs that must learn. `scripts/check-agents` has the long ones."""

from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import steadygraph as sg
import torch
from gymnasium import spaces
from steadygraph.agents import DQN, PPO, SAC
from steadygraph.rollout import Worker
from toy_envs import CHOICE, CHOICES, FORCES, Match, Quadrant

SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "threads": 1, "seed": 0}
QUICK = {
    PPO: {"n_envs": 4, "n_steps": 64, "learning_rate": 3e-3, "threads": 1, "seed": 0},
    SAC: {"batch_size": 64, "learning_rate": 3e-3, "ent_coef": "auto_0.05", **SMALL},
    DQN: {"learning_rate": 3e-3, "train_freq": 1, "target_update_interval": 50, **SMALL},
}
CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}


def judged(agent, make_env, episodes=20):
    """The mean greedy return, in Gymnasium with no code of ours but `predict`."""
    env, total = make_env(), 0.0
    for seed in range(episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(agent.predict(observation))
            total, is_over = total + reward, terminated or truncated
    return total / episodes


def is_reached_by_two_seeds(train, env, goal):
    """Of three, as in `scripts/check-agents`. The third is trained only if it is needed."""
    scores = (judged(train(seed), partial(gym.make, env), 5) for seed in range(3))
    return len(list(islice((score for score in scores if score >= goal), 2))) == 2


def test_ppo_solves_cartpole():
    settings = {"learning_rate": "lin_1e-3", "clip_range": "lin_0.2", "threads": 1, **CARTPOLE}
    train = lambda seed: PPO("CartPole-v1", 8, seed, **settings).learn(50_000)  # noqa: E731
    assert is_reached_by_two_seeds(train, "CartPole-v1", 475)


def test_sac_swings_the_pendulum_up():
    settings = {"learning_rate": 3e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
    train = lambda seed: SAC("Pendulum-v1", 1, seed, threads=1, **settings).learn(7000)  # noqa: E731
    assert is_reached_by_two_seeds(train, "Pendulum-v1", -300)


@pytest.mark.parametrize(
    ("algorithm", "space", "timesteps"),
    [(PPO, CHOICES, 6000), (PPO, FORCES, 10_000), (SAC, FORCES, 2000), (DQN, CHOICE, 1500)],
)
def test_with_normalisation_badly_scaled_observations_are_learnt(algorithm, space, timesteps):
    make_env = partial(Match, space, offset=5000, scale=100)
    agent = algorithm(make_env, normalize=True, **QUICK[algorithm])
    assert judged(agent, make_env) < -0.4
    assert judged(agent.learn(timesteps), make_env) > -0.05


@pytest.mark.parametrize(("algorithm", "side"), [(PPO, 36), (DQN, 8)])
def test_an_image_task_is_learnt(algorithm, side):
    settings = (
        QUICK[algorithm] | {"learning_rate": 1e-3} | ({"n_epochs": 4} if algorithm is PPO else {})
    )
    agent = algorithm(partial(Quadrant, side), **settings).learn(2000)
    assert judged(agent, partial(Quadrant, side), 40) > 0.9
    assert any("cnn" in name for name in agent.weights()) == (side == 36)


class Loop(gym.Env):
    """Pays 1 in every step, and ends after each. The next episode starts elsewhere."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(1)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        return self.state, float(self.state), self.terminates, not self.terminates, {}


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_only_a_truncated_episode_is_bootstrapped_and_from_its_last_observation(
    algorithm, terminates
):
    settings = QUICK[algorithm] | {"policy_kwargs": {"net_arch": []}, "learning_rate": "lin_0.03"}
    weights = algorithm(partial(Loop, terminates), gamma=0.5, **settings).learn(4000).weights()
    layer = "value_net" if algorithm is PPO else "q_net.q_net.0"
    values = weights[f"{layer}.weight"][0] + weights[f"{layer}.bias"]
    np.testing.assert_allclose(values, [0, 1 if terminates else 2], atol=0.03)


def mlp(inputs, outputs):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 32), torch.nn.ELU(), torch.nn.Linear(32, outputs)
    )


def test_exported_networks_learn_and_their_weights_go_back_to_pytorch(net, tmp_path):
    obs, make_env = torch.zeros(2, 2), partial(Match, FORCES)
    two_heads = net(lambda self, x: (self.a(x), self.b(x)), a=mlp(2, 2), b=mlp(2, 1), fc=None)
    actor = net(lambda self, x: self.fc(x).chunk(2, dim=1), fc=mlp(2, 4))
    critic = net(lambda self, x, action: self.fc(torch.cat([x, action], 1)), fc=mlp(4, 1))
    paths = [tmp_path / name for name in ("both.onnx", "actor.onnx", "critic.onnx")]
    for module, arguments, path in zip(
        [two_heads, actor, critic], [obs, obs, (obs, obs)], paths, strict=True
    ):
        sg.export(module, arguments, path)
    sac = SAC(make_env, network=paths[1:], **QUICK[SAC] | {"policy_kwargs": None})
    assert judged(sac.learn(2000), make_env) > -0.05
    ppo = PPO(make_env, network=paths[0], **QUICK[PPO]).learn(10_000)
    assert judged(ppo, make_env) > -0.05

    weights = {name: torch.tensor(it) for name, it in ppo.weights().items() if name != "log_std"}
    two_heads.load_state_dict(weights)
    inside = np.float32([[0, 1], [-0.5, 2]])
    np.testing.assert_allclose(
        ppo.predict(inside), two_heads(torch.tensor(inside))[0].detach(), atol=1e-5
    )
    with pytest.raises(sg.ArgumentError, match=r"needs \(batch, 3\)"):
        DQN(partial(Match, CHOICE), network=paths[0])


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_batches_of_rollout_workers_are_learnt_from(algorithm, path):
    """Half of these steps only reset an environment, and would teach that nothing matters."""
    make_env = partial(Match, FORCES)
    agent = algorithm(
        make_env, **QUICK[algorithm] | ({"gradient_steps": 60} if algorithm is SAC else {})
    )
    agent.export(path, deterministic=False)
    model = sg.load(path, threads=1)
    workers = [
        Worker(model, gym.vector.SyncVectorEnv([make_env] * 4), 64, seed=seed) for seed in (0, 9)
    ]
    for _ in range(30):
        model.restore(agent.update(worker.collect() for worker in workers).weights())
    assert agent.num_timesteps == 30 * 256
    assert judged(agent, make_env) > -0.05
