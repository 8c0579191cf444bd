"""Spaces, settings, callbacks, workers, and environments that go wrong."""

import os
import signal
import threading
import time
import traceback
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import psutil
import pytest
import steadygraph as sg
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from steadygraph.agents import DQN, PPO, SAC
from steadygraph.rollout._arrays import split
from toy_envs import (
    CHOICE,
    CHOICES,
    FORCES,
    PARTS,
    PIXELS,
    VECTOR,
    EnvironmentBrokeError,
    Faulty,
    Noise,
    die,
    hang,
    raise_error,
)

TINY = {
    PPO: {"n_steps": 16, "batch_size": 8, "n_epochs": 1, "threads": 1},
    SAC: {"batch_size": 8, "learning_starts": 8, "train_freq": 8, "threads": 1},
    DQN: {"batch_size": 8, "learning_starts": 8, "train_freq": 8, "threads": 1},
}
NESTED = spaces.Tuple([spaces.Discrete(3), spaces.Dict(actions=spaces.Box(0, 9, (), np.int32))])


def same_weights(a, b):
    theirs = b.weights()
    return all(np.array_equal(weight, theirs[name]) for name, weight in a.weights().items())


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space"),
    [
        (PPO, PARTS, CHOICES),
        (PPO, NESTED, spaces.Box(-0.1, 0.1, (2, 3), np.float64)),
        (PPO, spaces.Dict(actions=VECTOR, value=VECTOR), spaces.MultiDiscrete([2, 2], np.int32)),
        (PPO, spaces.Box(0, 9, (5,), np.uint8), spaces.Box(-1, 1, ())),
        (SAC, PIXELS, FORCES),
        (SAC, PARTS, spaces.Box(np.float32([1, 0]), np.float32([1, 2]))),
        (DQN, spaces.Box(0, 255, (40, 36), np.uint8), CHOICE),
        (DQN, spaces.Box(0, 255, (2, 36, 40, 3), np.uint8), CHOICE),
        (DQN, spaces.MultiDiscrete([[2, 3], [4, 5]]), CHOICE),
    ],
)
def test_any_runtime_runs_the_policy_as_predict_does(
    algorithm, observation_space, action_space, tmp_path
):
    env = Noise(observation_space, action_space)
    agent = algorithm(env, dir=tmp_path, normalize=True, **TINY[algorithm]).learn(32)
    assert agent.metrics["train/n_updates"] > 0
    assert all(action_space.contains(step[1]) for step in env.steps)
    observations = batch_space(observation_space, 5).sample()
    actions = agent.predict(observations)
    assert batch_space(action_space, 5).contains(actions)
    assert batch_space(action_space, 5).contains(agent.predict(observations, deterministic=False))
    assert action_space.contains(np.asarray(agent.predict(observation_space.sample())))

    model, parts = sg.load(tmp_path / "policy.onnx"), split(observations).values()
    inputs = {
        it.name: part.astype(it.dtype).reshape(5, *it.shape[1:])
        for it, part in zip(model.inputs, parts, strict=True)
    }
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["actions"], inputs)
    np.testing.assert_allclose(found.reshape(actions.shape), actions, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "settings", "words"),
    [
        (PPO, {"env": partial(Noise, spaces.Text(5))}, "observation space is Text"),
        (PPO, {"env": partial(Noise, spaces.Dict(a=spaces.Sequence(VECTOR)))}, "`a` is Sequence"),
        (PPO, {"env": partial(Noise, spaces.Discrete(3, start=1))}, "`start`"),
        (PPO, {"env": partial(Noise, VECTOR, spaces.Dict(a=CHOICE))}, "action space is Dict"),
        (PPO, {"env": partial(Noise, VECTOR, spaces.Box(0, 9, (1,), int))}, "Box of floats"),
        (SAC, {}, "Discrete.* SAC needs a Box"),
        (SAC, {"env": partial(Noise, VECTOR, spaces.Box(0, np.inf))}, "finite bounds"),
        (DQN, {"env": partial(Noise, VECTOR, FORCES)}, "DQN needs a Discrete"),
        (PPO, {"env": "nowhere:Arm-v0"}, "no `nowhere:Arm-v0`"),
        (PPO, {"n_timesteps": 1e5}, "pass it to `learn`"),
        (PPO, {"env": "Nowhere-v0"}, "no `Nowhere-v0`"),
        (PPO, {"env": "MlpPolicy", "n_envs": "CartPole-v1"}, "environment comes first"),
        (PPO, {"env": partial(gym.make_vec, "CartPole-v1", 2)}, "`n_envs`"),
        (PPO, {"env": Noise(), "n_envs": 2}, "`n_envs`"),
        (PPO, {"n_envs": 3, "workers": 2}, "must divide"),
        (PPO, {"gama": 0.9}, "did you mean `gamma`"),
        (PPO, {"gamma": 1.5}, "`gamma`"),
        (PPO, {"n_steps": 0.5}, "`n_steps`"),
        (PPO, {"learning_rate": lambda remaining: float("nan")}, "`learning_rate`"),
        (PPO, {"learning_rate": "cos_3e-4"}, "`learning_rate`"),
        (PPO, {"policy": "CnnPolicy"}, "`CnnPolicy` needs an image"),
        (PPO, {"policy_kwargs": {"optimizer_class": object}}, "`optimizer_class`"),
        (PPO, {"policy_kwargs": {"activation_fn": "swirl"}}, "`activation_fn`"),
        (PPO, {"normalize": {"norm_observations": True}}, "`norm_observations`"),
        (PPO, {"dir": "s3://bucket/run"}, "`dir`"),
        (DQN, {"train_freq": (1, "episode")}, "`train_freq"),
        (DQN, {"policy_kwargs": {"net_arch": {"pi": [4]}}}, "`net_arch`"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(algorithm, settings, words, tmp_path):
    with pytest.raises(sg.ArgumentError, match=words):
        algorithm(**{"env": Noise, "dir": tmp_path / "run", **settings})
    assert not (tmp_path / "run").exists()


def test_a_replay_buffer_that_cannot_fit_is_refused_before_the_first_step():
    env = Noise(PIXELS)
    agent = DQN(env, buffer_size=10**10, **TINY[DQN])
    with pytest.raises(sg.OutOfMemoryError, match="`buffer_size`"):
        agent.learn(10**10)
    assert not env.steps
    assert agent.learn(16).buffered_transitions == 16


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seed_repeats_the_training_and_another_does_not(workers):
    def trained(seed):
        with PPO(partial(Noise, VECTOR, FORCES), 2, seed, workers=workers, **TINY[PPO]) as agent:
            return agent.learn(100)

    assert same_weights(trained(1), trained(1))
    assert workers or not same_weights(trained(None), trained(None))


def test_callbacks_and_schedules_follow_the_rounds():
    seen, rates = [], []
    agent = PPO(Noise, 2, learning_rate=lambda remaining: remaining / 100, **TINY[PPO])
    watch = [
        lambda it: seen.append(it.num_timesteps),
        lambda it: rates.append(it.metrics["train/learning_rate"]),
    ]
    agent.learn(100, watch).learn(1e9, lambda it: np.float32(it.num_timesteps) < 150)
    agent.learn(160, watch, reset_num_timesteps=False, eval_freq=64, n_eval_episodes=20)
    assert seen == [32, 64, 96, 128, 192, 224, 256, 288, 320]
    assert rates == pytest.approx(np.array([7.5, 5, 2.5, 0, 4, 3, 2, 1, 0]) / 1000)
    assert agent.evaluate(20, seed=1) == agent.evaluate(20, seed=1) != agent.evaluate(20)
    with pytest.raises(sg.ArgumentError, match="learning already"):
        agent.learn(1, lambda it: it.learn(1))


def test_the_progress_bar_reaches_its_end(capsys):
    DQN(Noise, **TINY[DQN]).learn(80, progress_bar=True)
    assert "100% [####################] 80 steps  return " in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_arrives_with_its_traceback_and_the_agent_goes_on(workers):
    with PPO(partial(Faulty, raise_error), workers=workers, **TINY[PPO]) as agent:
        with pytest.raises(EnvironmentBrokeError, match="on fire") as caught:
            agent.learn(100)
        assert "in raise_error" in "".join(traceback.format_exception(caught.value))
        assert (agent.num_timesteps, agent.learn(32).num_timesteps) == (32, 64)


@pytest.mark.parametrize(
    ("fault", "space", "error", "words"),
    [
        (lambda r: (r[0] * np.nan, *r[1:]), VECTOR, sg.NonFiniteError, "`obs` holds NaN"),
        (lambda r: (r[0], np.inf, *r[2:]), VECTOR, sg.NonFiniteError, "reward inf"),
        (lambda r: (r[0], np.array([np.nan]), *r[2:]), VECTOR, sg.NonFiniteError, "reward NaN"),
        (lambda r: (r[0], 1e30, *r[2:]), VECTOR, sg.NonFiniteError, "reward 1e30"),
        (lambda r: (r[0], None, *r[2:]), VECTOR, sg.InputError, "reward"),
        (lambda r: (r[0][:2], *r[1:]), VECTOR, sg.InputError, r"shape \[2\]"),
        (lambda r: r[:4], VECTOR, sg.InputError, "terminated, truncated"),
        (lambda r: (3, *r[1:]), CHOICE, sg.InputError, "holds 3"),
        (lambda r: (r[0] / 255, *r[1:]), PIXELS, sg.InputError, "are not uint8"),
        (lambda r: ({}, *r[1:]), PARTS, sg.InputError, "`arm` is missing"),
    ],
)
def test_a_bad_step_is_named_and_loses_no_checkpoint(fault, space, error, words, tmp_path):
    settings = {"dir": tmp_path, "normalize": True, **TINY[DQN]}
    agent = DQN(Faulty(fault, observation_space=space), **settings).learn(24)
    with pytest.raises(error, match=words):
        agent.learn(100)
    resumed = DQN(Noise(space), **settings)
    assert resumed.num_timesteps == resumed.buffered_transitions == 32
    assert same_weights(resumed, agent)


def test_observations_of_other_types_than_the_space_are_converted():
    def sloppy(result):
        observation = {key: np.asarray(part).tolist() for key, part in result[0].items()}
        return observation, np.float16([1]), 0, np.False_, None

    assert DQN(Faulty(sloppy, observation_space=PARTS), **TINY[DQN]).learn(48).num_timesteps == 48


@pytest.mark.parametrize(("fault", "words"), [(die, "it ended"), (hang, "it was silent")])
def test_a_worker_that_dies_or_hangs_is_replaced(fault, words, caplog):
    patience = 300 if fault is die else 3
    with PPO(
        partial(Faulty, fault), 2, workers=2 if fault is die else 1, patience=patience, **TINY[PPO]
    ) as agent:
        first = agent.learn(32).worker_ids
        last = agent.learn(64).worker_ids
    assert words in caplog.text and not set(first) & set(last)
    assert not any(map(psutil.pid_exists, first + last))


class Echo(gym.Env):
    """Its reward is its action, so a return tells which weights chose it."""

    observation_space, action_space = spaces.Box(0, 0, (1,)), spaces.Box(-99, 99, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), action[0], True, False, {}


def test_workers_share_one_copy_of_each_rounds_weights():
    settings = {"policy_kwargs": {"log_std_init": -12}, "learning_rate": 0, "stats_window_size": 32}
    with PPO(Echo, 2, workers=2, **settings, **TINY[PPO]) as agent:
        for bias in range(5):
            agent.restore({"action_net.bias": np.float32([bias])}, only="action_net.bias")
            assert agent.learn(1).metrics["rollout/ep_rew_mean"] == pytest.approx(bias, abs=1e-3)
        for worker in map(psutil.Process, agent.worker_ids):
            assert any("memfd" in mapping.path for mapping in worker.memory_maps())


def test_environments_are_closed_unless_they_were_given():
    made, given = [], Noise()
    with PPO(lambda: made.append(Noise()) or made[-1], 2, **TINY[PPO]) as agent:
        agent.learn(1).evaluate(3)
        assert [env.is_closed for env in made] == [False, False, True, True]
    with PPO(given, **TINY[PPO]) as agent:
        agent.learn(1).evaluate(3)
    assert all(env.is_closed for env in made) and not given.is_closed
    with pytest.raises(sg.ArgumentError, match="new environment"):
        PPO(lambda: given, 2).learn(1)


def test_a_signal_ends_a_long_round():
    agent = PPO(Noise, **TINY[PPO] | {"n_epochs": 10**9})

    def interrupt():
        while not agent.num_timesteps:
            time.sleep(0.01)
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGUSR1)

    former = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            agent.learn(1)
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert agent.metrics["train/n_updates"] > 0


def test_stacked_colour_frames_are_convolved_as_channels():
    agent = DQN(partial(Noise, spaces.Box(0, 255, (4, 36, 40, 3), np.uint8)))
    assert agent.weights()["q_net.features_extractor.cnn.0.weight"].shape == (32, 12, 8, 8)


def test_bytes_that_are_no_image_are_normalised():
    agent = PPO(partial(Noise, spaces.Box(0, 255, (5,), np.uint8)), normalize=True, **TINY[PPO])
    assert agent.learn(64).weights()["obs_rms.mean"].min() > 60


@pytest.mark.parametrize(("algorithm", "actions"), [(DQN, CHOICE), (SAC, FORCES)])
def test_learning_starts_may_be_above_the_buffer_size(algorithm, actions):
    settings = TINY[algorithm] | {"buffer_size": 16, "learning_starts": 40}
    agent = algorithm(partial(Noise, VECTOR, actions), **settings)
    assert [agent.learn(steps).metrics["train/n_updates"] for steps in (40, 8)] == [0, 1]


def test_an_evaluation_ends_where_the_episodes_do_not(caplog):
    class Endless(Noise):
        def step(self, action):
            return self.observation, 1.0, False, False, {}

    assert PPO(Endless).evaluate(2) == (30_000, 0)
    assert "ended after 30000 steps" in caplog.text


def test_an_evaluation_makes_no_more_environments_than_the_training():
    made = []
    PPO(lambda: made.append(Noise()) or made[-1], n_envs=2).evaluate(9)
    assert len(made) == 3 and all(env.is_closed for env in made[1:])


def test_settings_may_be_text_as_in_the_rl_zoo():
    text = {
        "learning_rate": "3e-3",
        "normalize": "{'norm_obs': True, 'norm_reward': False}",
        "policy_kwargs": " dict(activation_fn=nn.ReLU,\n net_arch=dict(pi=[4], vf=[5]))",
    }
    values = {
        "learning_rate": 3e-3,
        "normalize": {"norm_reward": False},
        "policy_kwargs": {"activation_fn": "relu", "net_arch": {"pi": [4], "vf": [5]}},
    }
    assert same_weights(*(PPO(Noise, seed=0, **TINY[PPO], **it).learn(32) for it in (text, values)))


def test_predict_refuses_a_nan():
    with pytest.raises(sg.NonFiniteError, match="`obs`"):
        PPO(Noise).predict([0, np.nan, 0])
