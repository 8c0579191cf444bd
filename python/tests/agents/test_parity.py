"""On one fixed batch, each algorithm computes what Stable-Baselines3 does."""

import inspect
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import steadygraph as sg
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from steadygraph import agents
from steadygraph.rollout import Batch
from toy_envs import CHOICE, CHOICES, FORCES, PARTS, PIXELS, VECTOR, Noise

TOLERANCE = 1e-5
ENVS, STEPS = 2, 24


def reference(algorithm, observation_space, action_space, **settings):
    policy = {id(PIXELS): "CnnPolicy", id(PARTS): "MultiInputPolicy"}.get(id(observation_space))
    envs = make_vec_env(partial(Noise, observation_space, action_space), ENVS, seed=0)
    model = algorithm(policy or "MlpPolicy", envs, seed=0, device="cpu", **settings)
    model.set_logger(Logger(None, []))
    return model, [env.unwrapped for env in envs.envs]


def weights_of(model):
    """Its weights under our names. PPO lists its one extractor three times."""
    weights = {
        name.replace("q_net_target.", "target.q_net."): tensor.numpy().copy()
        for name, tensor in model.policy.state_dict().items()
        if not name.startswith(("pi_features", "vf_features"))
    }
    if getattr(model, "log_ent_coef", None) is not None:
        weights["log_ent_coef"] = model.log_ent_coef.detach().numpy()[0].copy()
    return weights


def assert_same_step(agent, model, before, names):
    ours, theirs = agent.weights(), weights_of(model)
    assert ours.keys() == theirs.keys()
    assert max(np.abs(theirs[name] - before[name]).max() for name in ours) > 5 * TOLERANCE
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=TOLERANCE, err_msg=name)
    for name in (f"train/{name}" for name in names):
        wanted = pytest.approx(model.logger.name_to_value[name], abs=TOLERANCE)
        assert agent.metrics[name] == wanted, name


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return np.stack(rows)


def batch_of(envs, **extras):
    """The steps that the environments have kept."""
    steps = list(zip(*(env.steps for env in envs), strict=True))
    columns = [stacked([stacked([it[at] for it in step]) for step in steps]) for at in range(6)]
    observations, actions, rewards, _, terminated, truncated = columns
    endings = [it[3] for step in steps for it in step if it[4] or it[5]]
    assert terminated.any() and truncated.any()
    return Batch(
        sg.Version(0),
        observations,
        actions,
        np.float32(rewards),
        terminated,
        truncated,
        valid=np.ones_like(terminated),
        episode_starts=None,
        extras=extras,
        state={},
        last_observations=stacked([it[3] for it in steps[-1]]),
        final_observations=stacked(endings),
        episode_returns=np.zeros(0),
    )


@pytest.mark.parametrize(
    ("observation_space", "action_space", "settings"),
    [
        (VECTOR, CHOICE, {}),
        (VECTOR, CHOICES, {"ent_coef": 0.05, "learning_rate": 3e-3, "clip_range": 0.02}),
        (VECTOR, FORCES, {"ent_coef": 0.01, "clip_range_vf": 0.01, "normalize_advantage": False}),
        (spaces.Discrete(5), FORCES, {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [4, 6]}}}),
        (VECTOR, CHOICE, {"policy_kwargs": {"activation_fn": torch.nn.ELU}, "gae_lambda": 0.5}),
        (PIXELS, CHOICE, {"n_epochs": 1}),
        (PARTS, FORCES, {"n_epochs": 1}),
    ],
)
def test_ppo(observation_space, action_space, settings):
    settings = {"n_steps": STEPS, "batch_size": ENVS * STEPS, "n_epochs": 3, **settings}
    model, envs = reference(sb3.PPO, observation_space, action_space, **settings)
    agent = agents.PPO(partial(Noise, observation_space, action_space), **settings)
    agent.restore(before := weights_of(model))
    drawn = []

    def record(local, _):
        drawn.append({name: np.array(local[name].tolist()) for name in ("actions", "log_probs")})
        return True

    model.learn(ENVS * STEPS, record)
    drawn = stacked(drawn)
    agent.update(batch_of(envs, sampled_actions=drawn["actions"], log_probs=drawn["log_probs"]))
    names = ["policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction"]
    # Its `loss` is the last minibatch's, and ours is their mean.
    names += ["explained_variance", *["loss"] * (settings["n_epochs"] == 1)]
    assert_same_step(agent, model, before, names)


def test_ppo_stops_at_the_step_where_stable_baselines3_does():
    settings = {"n_steps": STEPS, "batch_size": ENVS * STEPS, "n_epochs": 30, "target_kl": 1e-3}
    model, envs = reference(sb3.PPO, VECTOR, CHOICE, learning_rate=1e-3, **settings)
    agent = agents.PPO(Noise, learning_rate=1e-3, **settings)
    agent.restore(before := weights_of(model))
    log_probs = []
    model.learn(1, lambda local, _: log_probs.append(local["log_probs"].numpy()) or True)
    batch = batch_of(envs, log_probs=np.stack(log_probs))
    batch.extras["sampled_actions"] = batch.actions
    assert 1 < agent.update(batch).metrics["train/n_updates"] < 30
    assert_same_step(agent, model, before, [])


def feed(model, minibatch, observation_space):
    """Makes its replay buffer give our minibatch."""

    def observations(parts):
        parts = [torch.tensor(part) for part in parts]
        if observation_space is PARTS:
            return dict(zip(PARTS, parts, strict=True))
        return parts[0].permute(0, 3, 1, 2) if observation_space is PIXELS else parts[0]

    actions = minibatch["actions"].reshape(len(minibatch["rewards"]), -1)
    if isinstance(model, sb3.SAC):
        actions = model.policy.scale_action(actions)
    sample = ReplayBufferSamples(
        observations(minibatch["observations"]),
        torch.tensor(actions),
        observations(minibatch["next_observations"]),
        torch.tensor(minibatch["terminated"]).float()[:, None],
        torch.tensor(minibatch["rewards"])[:, None],
    )
    model.replay_buffer.sample = lambda *_, **__: sample


def off_policy_pair(name, observation_space, action_space, settings):
    settings = {"buffer_size": 100, "batch_size": 32, "learning_starts": 40, **settings}
    model, _ = reference(getattr(sb3, name), observation_space, action_space, **settings)
    make_env = partial(Noise, observation_space, action_space)
    agent = getattr(agents, name)(make_env, seed=0, train_freq=1, **settings)
    agent.restore(weights_of(model))
    return agent.learn(40), model


@pytest.mark.parametrize(
    ("observation_space", "settings"),
    [
        (VECTOR, {}),
        (VECTOR, {"ent_coef": 0.2, "tau": 0.3, "policy_kwargs": {"n_critics": 3, "net_arch": [9]}}),
        (spaces.Discrete(5), {"ent_coef": "auto_0.1", "target_entropy": 3, "gamma": 0.5}),
    ],
)
def test_sac(observation_space, settings, monkeypatch):
    agent, model = off_policy_pair("SAC", observation_space, FORCES, settings)
    before = weights_of(model)
    names = ["critic_loss", "actor_loss", "ent_coef"]
    names += ["ent_coef_loss"] * (model.log_ent_coef is not None)
    for _ in range(3):
        minibatch = agent.learn(1)._inner.last_minibatch()
        feed(model, minibatch, observation_space)
        # It draws for the current observations first, and we for the next ones.
        noise = list(torch.tensor(minibatch["noise"]).reshape(2, 32, 2))
        draw = lambda *_, noise=noise, **__: noise.pop()  # noqa: E731
        monkeypatch.setattr(torch.distributions.normal, "_standard_normal", draw)
        model.train(1, 32)
        assert_same_step(agent, model, before, names)


@pytest.mark.parametrize(
    ("observation_space", "settings"),
    [
        (VECTOR, {}),
        (VECTOR, {"target_update_interval": 2, "tau": 0.3, "max_grad_norm": 0.01}),
        (PIXELS, {}),
        (PARTS, {"target_update_interval": 2}),
    ],
)
def test_dqn(observation_space, settings):
    agent, model = off_policy_pair("DQN", observation_space, CHOICE, settings)
    before, model.n_envs, model._n_calls = weights_of(model), 1, 40
    for _ in range(3):
        feed(model, agent.learn(1)._inner.last_minibatch(), observation_space)
        model._on_step()
        model.train(1, 32)
        assert_same_step(agent, model, before, ["loss"])


@pytest.mark.parametrize("name", ["PPO", "SAC", "DQN"])
def test_every_setting_has_its_default_or_is_refused_by_name(name):
    ours = inspect.signature(getattr(agents, name)).parameters
    make_env = partial(Noise, VECTOR, FORCES if name == "SAC" else CHOICE)
    theirs = dict(list(inspect.signature(getattr(sb3, name)).parameters.items())[2:-1])
    getattr(agents, name)(
        make_env, **{key: it.default for key, it in theirs.items() if key != "device"}
    )
    for key, parameter in theirs.items():
        if key in ours:
            assert ours[key].default == parameter.default, key
        elif key not in agents._agent.Options.__annotations__:
            with pytest.raises(sg.ArgumentError, match=f"`{key}=7` is not supported"):
                getattr(agents, name)(make_env, **{key: 7})


def test_initial_weights_have_the_same_distribution():
    model, _ = reference(sb3.PPO, PIXELS, FORCES, policy_kwargs={"net_arch": [700]})
    ours = agents.PPO(partial(Noise, PIXELS, FORCES), policy_kwargs={"net_arch": [700]}).weights()
    for name, theirs in weights_of(model).items():
        pair = [weight.reshape(len(weight), -1) for weight in (ours[name], theirs)]
        spectra = [np.linalg.svd(matrix, compute_uv=False) for matrix in pair]
        np.testing.assert_allclose(*spectra, rtol=5e-3, err_msg=name)


def test_the_statistics_are_those_of_vec_normalize():
    envs = []

    def make_env():
        envs.append(Noise(spaces.Box(100, 101, (3,))))
        return envs[-1]

    agent = agents.PPO(make_env, ENVS, n_steps=STEPS, gamma=0.9, normalize=True).learn(
        5 * ENVS * STEPS
    )
    batch, observed, returned = batch_of(envs), RunningMeanStd(shape=(3,)), RunningMeanStd()
    running = np.zeros(ENVS)
    for step in range(5 * STEPS):
        observed.update(batch.observations[step].astype(np.float64))
        returned.update(running := running * 0.9 + batch.rewards[step])
        running[batch.terminated[step] | batch.truncated[step]] = 0
    weights = agent.weights()
    for name, statistics in [("obs_rms", observed), ("ret_rms", returned)]:
        for part in ("mean", "var", "count"):
            wanted = getattr(statistics, part)
            np.testing.assert_allclose(weights[f"{name}.{part}"], wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "observation_space", "action_space", "policy_kwargs"),
    [
        ("PPO", VECTOR, FORCES, {"activation_fn": torch.nn.LeakyReLU}),
        ("PPO", PIXELS, FORCES, {}),
        ("PPO", spaces.Box(0, 255, (7, 7, 3), np.uint8), FORCES, {}),
        ("SAC", VECTOR, FORCES, {}),
        ("DQN", VECTOR, CHOICE, {}),
    ],
)
def test_its_saved_model_acts_the_same_here(
    name, observation_space, action_space, policy_kwargs, tmp_path
):
    settings = {"policy_kwargs": policy_kwargs} | ({} if name == "PPO" else {"buffer_size": 9})
    model, _ = reference(getattr(sb3, name), observation_space, action_space, **settings)
    model.save(tmp_path / "model.zip")
    policy_kwargs.pop("use_sde", None)
    agent = getattr(agents, name)(partial(Noise, observation_space, action_space), **settings)
    agent.restore(tmp_path / "model.zip")
    observations = np.stack([observation_space.sample() for _ in range(20)])
    wanted = model.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(agent.predict(observations), wanted, atol=TOLERANCE)


def test_its_saved_model_is_refused_where_it_would_act_otherwise(tmp_path):
    path, make_env = tmp_path / "model.zip", partial(Noise, VECTOR, FORCES)
    sb3.PPO("MlpPolicy", make_env(), policy_kwargs={"activation_fn": torch.nn.ReLU}).save(path)
    with pytest.raises(sg.RestoreError, match="is relu, and this agent's is tanh"):
        agents.PPO(make_env).restore(path)

    envs = VecNormalize(make_vec_env(make_env))
    model = sb3.PPO("MlpPolicy", envs, n_steps=64).learn(64)
    model.save(path)
    with pytest.raises(sg.RestoreError, match="VecNormalize"):
        agents.PPO(make_env).restore(path)
    agent = agents.PPO(make_env, normalize=True)
    agent.restore(path, keep=["obs_rms", "ret_rms"])
    statistics = {name: np.asarray(value) for name, value in vars(envs.obs_rms).items()}
    agent.restore({"obs_rms": statistics}, only="obs_rms")
    observation = VECTOR.sample()
    wanted = model.predict(envs.normalize_obs(observation), deterministic=True)[0]
    np.testing.assert_allclose(agent.predict(observation), wanted, atol=TOLERANCE)
