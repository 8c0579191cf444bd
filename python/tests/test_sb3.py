"""Exported Stable-Baselines3 models against their own `predict`."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import steadygraph as sg
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from steadygraph.sb3 import LSTM_STATE, export, state_dict

VECTOR = spaces.Box(-1.0, 1.0, (3,))
FAR = spaces.Box(np.float32([-1, 1e4, 5]), np.float32([1, 1e4 + 0.1, 50]))
LOPSIDED = spaces.Box(np.float32([-0.1, 0.0]), np.float32([0.2, 7.0]))
IMAGE = spaces.Box(0, 255, (36, 38, 3), np.uint8)
CHOICE = spaces.Discrete(4)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def env(observation_space, action_space):
    return DummyVecEnv([lambda: Noise(observation_space, action_space)])


def make(algorithm, envs, policy="MlpPolicy", policy_kwargs=(), **options):
    if issubclass(algorithm, sb3.common.off_policy_algorithm.OffPolicyAlgorithm):
        options["buffer_size"] = 1
    narrow = {"net_arch": [9], **dict(policy_kwargs)}
    return algorithm(policy, envs, policy_kwargs=narrow, device="cpu", seed=0, **options)


def draw(space, count):
    batched = gym.vector.utils.batch_space(space, count)
    batched.seed(1)
    return batched.sample()


@torch.no_grad()
def retrain(model):
    """Changes all that training would."""
    for parameter in model.policy.parameters():
        parameter += torch.randn_like(parameter) * 0.5 / parameter.shape[-1] ** 0.5
    model.get_env().reset()
    for _ in range(20):
        model.get_env().step(draw(model.action_space, 1))


def exported_then_retrained(model, path, deterministic=True, **options):
    export(model, path, deterministic=deterministic)
    ours = sg.load(path, **options)
    retrain(model)
    ours.restore(state_dict(model))
    return ours


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("algorithm", "observed", "actions"),
    [
        (sb3.PPO, VECTOR, LOPSIDED),
        (sb3.A2C, spaces.MultiDiscrete([3, 5]), spaces.MultiDiscrete([2, 4])),
        (sb3.SAC, VECTOR, LOPSIDED),
        (sb3.TD3, spaces.MultiBinary(5), spaces.Box(1.0, 4.0, (2, 3))),
        (sb3.DQN, spaces.Discrete(16), CHOICE),
    ],
    ids=["clipped", "multi-discrete", "scaled", "matrix", "greedy"],
)
def test_the_file_acts_as_predict_and_takes_a_saved_model(path, algorithm, observed, actions):
    model = make(algorithm, env(observed, actions))
    ours = exported_then_retrained(model, path)
    obs = draw(observed, 50)
    assert_same(ours.run({"obs": obs})["actions"], model.predict(obs, deterministic=True)[0])

    retrain(model)
    model.save(path.with_name("saved.zip"))
    ours.restore(path.with_name("saved.zip"))
    assert_same(ours.run({"obs": obs})["actions"], model.predict(obs, deterministic=True)[0])


def test_a_dict_goes_in_as_the_environment_gives_it(path):
    observed = spaces.Dict({"camera": IMAGE, "joints": FAR, "gear": CHOICE})
    envs = VecNormalize(env(observed, LOPSIDED), norm_obs_keys=["joints"], clip_obs=1.5)
    # A spread a millionth of the mean, and without the weight of the initial guess.
    envs.obs_rms["joints"].count = 1e-20
    small = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
    model = make(sb3.SAC, envs, "MultiInputPolicy", small)
    ours = exported_then_retrained(model, path)
    obs = draw(observed, 20)
    theirs, _ = model.predict(envs.normalize_obs(obs), deterministic=True)
    assert_same(ours.run(obs)["actions"], theirs)

    with pytest.raises(sg.RestoreError, match="vec_env"):
        ours.restore(model.policy.state_dict())


def test_a_recurrent_policy_forgets_where_an_episode_starts(path):
    lstm = {"lstm_hidden_size": 5, "n_lstm_layers": 2}
    model = make(sb3_contrib.RecurrentPPO, env(VECTOR, LOPSIDED), "MlpLstmPolicy", lstm)
    session = exported_then_retrained(model, path, state=LSTM_STATE).session()
    state, random = None, np.random.default_rng(0)
    for obs in draw(VECTOR, 60).reshape(20, 3, 3):
        starts = random.random(3) < 0.2
        theirs, state = model.predict(obs, state, starts, deterministic=True)
        assert_same(session.run({"obs": obs, "episode_starts": starts})["actions"], theirs)
        assert_same(session.state()["lstm_c"], state[1])


def assert_same_distribution(ours, theirs):
    """By the Kolmogorov-Smirnov distance, which chance takes past this once in 30,000."""
    assert ours.shape == theirs.shape
    columns = (np.sort(a.reshape(len(a), -1).T.round(4)) for a in (ours, theirs))
    for first, second in zip(*columns, strict=True):
        both = np.concatenate([first, second])
        gap = first.searchsorted(both, "right") - second.searchsorted(both, "right")
        assert np.abs(gap).max() < np.sqrt(11 * len(first))


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [(sb3.PPO, LOPSIDED), (sb3.PPO, spaces.MultiBinary(3)), (sb3.SAC, LOPSIDED)],
    ids=["normal", "bernoulli", "squashed"],
)
def test_the_file_samples_as_predict(path, algorithm, actions):
    model = make(algorithm, env(VECTOR, actions))
    ours = exported_then_retrained(model, path, deterministic=False)
    obs = draw(VECTOR, 1).repeat(20_000, axis=0)
    assert_same_distribution(ours.run({"obs": obs})["actions"], model.predict(obs)[0])


def test_state_dependent_noise_is_drawn_afresh(path):
    model = make(sb3.SAC, env(VECTOR, LOPSIDED), use_sde=True)
    ours = exported_then_retrained(model, path, deterministic=False)
    obs = draw(VECTOR, 1).repeat(20_000, axis=0)
    model.actor.reset_noise(len(obs))
    assert_same_distribution(ours.run({"obs": obs})["actions"], model.predict(obs)[0])


def test_masked_actions_are_never_sampled(path):
    model = make(sb3_contrib.MaskablePPO, env(VECTOR, CHOICE))
    ours = exported_then_retrained(model, path, deterministic=False)
    obs = draw(VECTOR, 1).repeat(20_000, axis=0)
    mask = np.tile([True, False, True, True], (len(obs), 1))
    actions = ours.run({"obs": obs, "action_mask": mask})["actions"]
    assert set(actions) == {0, 2, 3}
    assert_same_distribution(actions, model.predict(obs, action_masks=mask)[0])


def test_the_exploration_rate_travels_with_the_weights(path):
    model = make(sb3.DQN, env(VECTOR, CHOICE))
    ours = exported_then_retrained(model, path, deterministic=False)
    obs = draw(VECTOR, 1).repeat(20_000, axis=0)
    best = np.eye(4)[model.predict(obs[0], deterministic=True)[0]]
    for rate in (0.0, 0.4, 1.0):
        model.exploration_rate = rate
        ours.restore(state_dict(model))
        shares = np.bincount(ours.run({"obs": obs})["actions"], minlength=4) / len(obs)
        np.testing.assert_allclose(shares, rate / 4 + (1 - rate) * best, atol=0.02)


def test_statistics_that_cannot_go_into_the_file_are_refused(path):
    model = make(sb3.PPO, VecFrameStack(VecNormalize(env(VECTOR, CHOICE)), 2))
    with pytest.raises(sg.ExportError, match="wrap `VecNormalize` around `VecFrameStack`"):
        export(model, path)
    with pytest.raises(sg.ExportError, match="expected an algorithm"):
        export(model.policy, path)


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3.PPO])
def test_a_model_loaded_without_its_statistics_is_refused(path, algorithm):
    def loaded(envs):
        make(algorithm, envs).learn(5).save(path.with_name("saved.zip"))
        return algorithm.load(path.with_name("saved.zip"), device="cpu")

    export(loaded(VecFrameStack(env(VECTOR, CHOICE), 2)), path)
    with pytest.raises(sg.ExportError, match="would not normalise"):
        export(loaded(VecNormalize(VecFrameStack(env(VECTOR, CHOICE), 2))), path)
