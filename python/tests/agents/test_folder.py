"""An agent's folder: publishing, logs and resuming, from Python and from the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import steadygraph as sg
from steadygraph.agents import DQN, PPO, SAC
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import FORCES, PARTS, VECTOR, Faulty, Noise

ROOT = Path(__file__).parents[3]
SMALL = {"batch_size": 4, "learning_starts": 0, "train_freq": 10, "threads": 1}


def buffered(agent):
    """The distinct transitions in a replay buffer, from a sample that is far larger."""
    minibatch = agent.update([])._inner.last_minibatch()
    columns = [*minibatch["observations"], *minibatch["next_observations"]]
    columns += [minibatch[name] for name in ("actions", "rewards", "terminated")]
    return {b"".join(part.tobytes() for part in row) for row in zip(*columns, strict=True)}


def scalars(folder, tag):
    events = EventAccumulator(str(folder)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


@pytest.mark.parametrize("space", [VECTOR, PARTS])
def test_a_resumed_agent_has_the_same_replay_buffer_and_old_files_go(space, tmp_path):
    settings = SMALL | {"buffer_size": 25, "batch_size": 300, "policy": "MlpPolicy", "seed": 0}
    agent = DQN(partial(Noise, space), dir=tmp_path, **settings)
    for _ in range(9):
        agent.learn(10)
    names = sorted(path.stem.replace("0000000000", "") for path in (tmp_path / "replay").iterdir())
    assert names == ["60-70", "70-75", "75-80", "80-90"]
    resumed = DQN(
        partial(Noise, space), dir=shutil.copytree(tmp_path, tmp_path / "copy"), **settings
    )
    assert (resumed.num_timesteps, resumed.metrics["train/n_updates"]) == (90, 9)
    assert len(transitions := buffered(resumed)) == 25 and transitions == buffered(agent)


def test_a_rerun_does_the_rest_of_the_work(tmp_path):
    make = partial(SAC, partial(Noise, VECTOR, FORCES), dir=tmp_path, **SMALL)
    make().learn(30).learn(100, lambda agent: agent.num_timesteps < 60)
    assert make().learn(30).num_timesteps == 60
    assert make().learn(30).learn(100).num_timesteps == 130
    assert make(buffer_size=50).learn(20, reset_num_timesteps=False).num_timesteps == 150
    assert make(buffer_size=50).buffered_transitions == 50


def test_damage_costs_only_what_it_hit(tmp_path, caplog):
    agent = DQN(Noise, dir=tmp_path, **SMALL).learn(10).learn(10).learn(10)
    agent.close()
    for path in (max(tmp_path.glob("gen*")), min((tmp_path / "replay").iterdir())):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    resumed = DQN(Noise, dir=tmp_path, **SMALL)
    assert (resumed.num_timesteps, resumed.buffered_transitions) == (20, 10)
    assert "went back to step 20" in caplog.text and "10 of the replay buffer's 20" in caplog.text
    resumed.learn(40)
    assert DQN(Noise, dir=tmp_path, **SMALL).buffered_transitions == 30
    resumed.close()
    assert [step for step, _ in scalars(tmp_path, "train/loss")][-3:] in (
        [10, 20, 40],
        [20, 30, 40],
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "words"),
    [
        (DQN, "CartPole-v1", {}, "does not fit"),
        (PPO, "Acrobot-v1", {}, "does not fit"),
        (PPO, "CartPole-v0", {}, "its environment is CartPole-v1"),
        (PPO, "CartPole-v1", {"normalize": True}, "does not fit"),
        (PPO, "CartPole-v1", {"policy_kwargs": {"activation_fn": "relu"}}, "activation is tanh"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_another_agents_folder_is_refused_and_left_alone(algorithm, env, settings, words, tmp_path):
    PPO("CartPole-v1", dir=tmp_path, n_steps=8).learn(8).close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(sg.Error, match=words):
        algorithm(env, dir=tmp_path, **settings)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_two_agents_cannot_write_one_folder(tmp_path):
    first, second = (DQN(Noise, dir=tmp_path, **SMALL) for _ in range(2))
    with pytest.raises(sg.Error, match="publisher"):
        first.learn(10, lambda _: second.learn(10))
    with pytest.raises(sg.Error, match="another run has just saved"):
        second.learn(10)


def test_a_worker_follows_the_folder_until_the_agent_is_closed(tmp_path):
    observations = np.random.default_rng(0).normal(size=(9, 3))
    with SAC(partial(Noise, VECTOR, FORCES), dir=tmp_path, normalize=True, **SMALL) as agent:
        agent.learn(10)
        model = sg.load(tmp_path / "policy.onnx")
        follower = model.follow(tmp_path)
        assert follower.wait_for(agent.learn(50).num_timesteps, timeout=60).step == 60
        assert np.allclose(model.run(observations)["actions"], agent.predict(observations), 0, 1e-5)
        assert follower.status.last_error is None and not follower.status.finished
    assert follower.wait_newer(timeout=60) is None and follower.status.finished


def test_tensorboard_reads_what_the_metrics_file_has(tmp_path):
    PPO(Noise, dir=tmp_path, n_steps=32, clip_range="lin_0.2").learn(96, eval_freq=64).close()
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    for tag in ("rollout/ep_rew_mean", "train/clip_range", "train/loss", "eval/mean_reward"):
        wanted = [(line["step"], np.float32(line[tag])) for line in lines if tag in line]
        assert scalars(tmp_path, tag) == wanted and len(wanted) == (1 if "eval" in tag else 3)
    for _ in range(2):
        PPO(Noise, n_steps=32, tensorboard_log=tmp_path / "logs").learn(32)
    assert scalars(tmp_path / "logs/PPO_2", "time/fps")[0][0] == 32


def test_ctrl_c_saves(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        DQN(partial(Faulty, interrupt), dir=tmp_path, **SMALL).learn(100)
    assert DQN(Noise, dir=tmp_path, **SMALL).num_timesteps == 30


def test_each_releases_folder_resumes(tmp_path):
    for release in (ROOT / "tests/golden").iterdir():
        folder = shutil.copytree(release / "agent", tmp_path / release.name)
        settings = {"policy_kwargs": {"net_arch": [4]}, "normalize": True, "learning_starts": 4}
        agent = DQN("CartPole-v1", dir=folder, **settings)
        assert (agent.num_timesteps, agent.buffered_transitions) == (16, 16)
        assert agent.learn(32).buffered_transitions == 32


def train(folder, *arguments, **options):
    command = [sys.executable, "-m", "steadygraph", "train", *arguments, "--json", "--threads", "1"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, **options)


def report(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return json.loads(output)


def test_the_command_trains_until_the_environment_is_solved(tmp_path):
    settings = "n_envs=8 n_steps=32 batch_size=256 gae_lambda=.8 gamma=0.98"
    settings += " n_epochs=20 learning_rate=lin_1e-3"
    arguments = ["CartPole-v1", *(f"--set={it}" for it in settings.split())]
    assert report(train(tmp_path, *arguments))["evaluation_return"] >= 475
    assert (tmp_path / "runs/CartPole-v1-ppo/policy.onnx").exists()
    refused = report(train(tmp_path, "CartPole-v1", "--set", "use_sde=true"), status=1)["error"]
    assert refused["kind"] == "InvalidArgument" and "use_sde" in refused["message"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_command_resumes_after_a_signal_and_leaves_nothing_behind(ending, tmp_path):
    arguments = ["MountainCar-v0", "--algorithm", "dqn", "--dir", "run", "--set", "train_freq=50"]
    (temporary := tmp_path / "tmp").mkdir()
    with train(
        tmp_path, *arguments, "--workers", "1", env=os.environ | {"TMPDIR": str(temporary)}
    ) as first:
        while (
            not list(tmp_path.glob("run/replay/*.transitions"))
            or len(list(tmp_path.glob("run/gen*"))) < 2
        ):
            assert first.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(first.pid).children()
        first.send_signal(ending)
    deadline = time.monotonic() + 60
    while any(it.is_running() and it.status() != psutil.STATUS_ZOMBIE for it in workers):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert workers and not list(temporary.iterdir()) and not (tmp_path / "run/.finished").exists()
    resumed = DQN("MountainCar-v0", dir=tmp_path / "run")
    assert resumed.buffered_transitions == resumed.num_timesteps > 0
    end = report(train(tmp_path, *arguments, "--timesteps", str(resumed.num_timesteps + 100)))
    assert end["timesteps"] == end["resumed_from"] + 100 == resumed.num_timesteps + 100


def test_agents_need_no_pytorch_and_train_on_a_gpu():
    """It is a real GPU if there is one, and else the stand-in driver."""
    program = """if True:
        import sys, numpy as np
        from steadygraph.agents import DQN, PPO, SAC
        small = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 8, "seed": 0, "normalize": True}
        cases = [
            (PPO, "Pendulum-v1", {"n_steps": 8, "n_epochs": 2}),
            (SAC, "Pendulum-v1", {"learning_starts": 6}),
            (DQN, "CartPole-v1", {"learning_starts": 0}),
        ]
        for algorithm, env, settings in cases:
            cpu = algorithm(env, **small, **settings).learn(8)
            gpu = algorithm(env, device="cuda", **small, **settings).learn(8)
            assert gpu.metrics["train/n_updates"] == 2
            for name, weight in cpu.weights().items():
                np.testing.assert_allclose(gpu.weights()[name], weight, 1e-4, 2e-5, err_msg=name)
        assert "torch" not in sys.modules
    """
    probe = [sys.executable, "-c", "import steadygraph as sg; exit(len(sg.devices()) == 1)"]
    standin = {"LD_LIBRARY_PATH": str(ROOT / "target/standin")} if subprocess.call(probe) else {}
    if standin and not (ROOT / "target/standin/libcuda.so.1").exists():
        pytest.skip("run `tests/cuda/standin/build target/standin` first")
    subprocess.run([sys.executable, "-c", program], env=os.environ | standin, check=True)


def test_a_rerun_cannot_put_its_starting_weights_over_what_was_learnt(tmp_path):
    start = DQN(Noise).weights()
    agent = DQN(Noise, dir=tmp_path, **SMALL)
    agent.restore(start)
    agent.learn(20).restore(agent.weights())
    with pytest.raises(sg.ArgumentError, match="resumed at timestep 20"):
        DQN(Noise, dir=tmp_path, **SMALL).restore(start)


def test_an_agent_does_not_save_a_stray_checkpoint_into_its_folder(tmp_path):
    with pytest.raises(sg.ArgumentError, match="save it elsewhere"):
        DQN(Noise, dir=tmp_path, **SMALL).learn(10).save(tmp_path / "best.safetensors")
