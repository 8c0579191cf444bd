"""A worker in another process follows Stable-Baselines3 while it learns."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import stable_baselines3 as sb3
import steadygraph as sg
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from steadygraph.sb3 import PublishCallback, export

WORKER = """
import pickle, sys, gymnasium as gym, steadygraph as sg
from steadygraph.rollout import Worker
path, location, env = sys.argv[1:]
model = sg.load(path, threads=1)
worker = Worker(model, gym.make_vec(env, 4), 64, seed=0)
seen = model.version
follower = model.follow(location)
while seen := follower.wait_newer(seen):
    pickle.dump(worker.collect(), sys.stdout.buffer)
    sys.stdout.flush()
assert "torch" not in sys.modules
"""


class Compare(BaseCallback):
    """Holds training after each publication until the worker has sent a batch of that version."""

    def __init__(self, worker, path, location):
        super().__init__()
        self.worker, self.location = worker, location
        self.untrained, self.probe = sg.load(path), sg.load(path)
        self.steps, self.has_learned = [], False

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        step = self.model.num_timesteps
        if step in self.steps or self.probe.restore(self.location).version.step != step:
            return
        batch = pickle.load(self.worker.stdout)
        assert batch.version.step == step
        raw = np.concatenate(batch.observations)
        wrapper = self.model.get_vec_normalize_env()
        obs = wrapper.normalize_obs(raw) if wrapper else raw
        theirs, _ = self.model.predict(obs, deterministic=True)
        np.testing.assert_allclose(np.concatenate(batch.actions), theirs, atol=1e-5, strict=True)
        self.steps.append(step)
        self.has_learned |= not np.allclose(self.untrained.run(raw)["actions"], theirs, atol=0.01)

    _on_training_end = _on_rollout_start


ON_POLICY = {"n_steps": 64, "n_epochs": 2, "learning_rate": 3e-3}
OFF_POLICY = {"train_freq": 8, "batch_size": 32, "buffer_size": 2000, "learning_rate": 3e-3}


@pytest.mark.parametrize(
    ("algorithm", "env", "wrap", "options"),
    [
        (sb3.PPO, "CartPole-v1", lambda envs: envs, ON_POLICY),
        (sb3.PPO, "Pendulum-v1", VecNormalize, ON_POLICY),
        (sb3.SAC, "Pendulum-v1", VecNormalize, OFF_POLICY),
    ],
    ids=["ppo-cartpole", "ppo-pendulum", "sac-pendulum"],
)
def test_a_worker_gives_predicts_actions_at_each_version(path, full, algorithm, env, wrap, options):
    model = algorithm("MlpPolicy", wrap(make_vec_env(env, 2)), seed=0, device="cpu", **options)
    export(model, path, deterministic=True)
    location = path.with_name("run")
    command = [sys.executable, "-c", WORKER, path, location, env]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            compare = Compare(worker, path, location)
            total = 128 * (100 if full else 10)
            with PublishCallback(location, every=128) as publish:
                model.learn(total, callback=[publish, compare])
            assert compare.steps == list(range(0, total + 1, 128)) and compare.has_learned
            assert worker.wait(100) == 0
        finally:
            worker.kill()


def test_each_learn_is_a_generation_and_ends_with_its_last_weights(path):
    model = sb3.A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    export(model, path)
    ours, location = sg.load(path), path.with_name("run")
    callback = PublishCallback(location, finish=False)
    versions = []
    for steps in (20, 10):
        model.learn(steps, callback=callback)
        versions.append(ours.restore(location).version)
    assert [version.step for version in versions] == [20, 10]
    assert versions[0].generation < versions[1].generation
    assert not (location / ".finished").exists()
    np.testing.assert_array_equal(
        ours.weights()["policy.action_net.bias"], model.policy.action_net.bias.detach()
    )
    with pytest.raises(ValueError, match="`every`"):
        PublishCallback(location, every=0)


def test_workers_are_sent_home_by_closing_and_not_by_the_end_of_a_learn(path):
    model = sb3.A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    export(model, path)
    location = path.with_name("run")
    with PublishCallback(location) as callback:
        for _ in range(3):
            model.learn(10, callback=callback, reset_num_timesteps=False)
            assert not (location / ".finished").exists()
    status = sg.load(path).follow(location).status
    assert (status.finished, status.version.step) == (True, 30)


def test_workers_are_sent_home_by_a_clean_exit_alone(tmp_path):
    program = """if True:
        import multiprocessing, sys
        from stable_baselines3 import A2C
        from steadygraph.sb3 import PublishCallback

        def train(folder, error):
            model = A2C("MlpPolicy", "CartPole-v1", device="cpu")
            for _ in range(2):
                model.learn(5, callback=PublishCallback(folder))
            if error:
                raise error

        errors = {"child": None, "crashed child": ValueError, "failed child": SystemExit(1)}
        for case in errors.items():
            child = multiprocessing.get_context("fork").Process(target=train, args=case)
            child.start()
            child.join()
        train(sys.argv[1], {"crashed": ValueError, "failed": SystemExit(1)}.get(sys.argv[1]))
    """
    for name in ("main", "crashed", "failed"):
        subprocess.run([sys.executable, "-c", program, name], cwd=tmp_path, capture_output=True)
    runs = {run.name: (run / ".finished").exists() for run in tmp_path.iterdir()}
    ended = {"main": True, "child": True}
    assert runs == ended | dict.fromkeys(
        ["crashed", "failed", "crashed child", "failed child"], False
    )
