import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import steadygraph as sg
import toys
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.testing import assert_array_equal
from steadygraph.rollout import Worker

CARTPOLE = Path(__file__).parents[2] / "examples/cartpole"
LENGTHS = (1, 3, 4, 11)

every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


def counters(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, env=toys.Counter):
    # Without copies, the environments overwrite what they returned before.
    return kind([partial(env, length) for length in LENGTHS], copy=False, autoreset_mode=mode)


def greedy(outputs):
    return next(iter(outputs.values())).argmax(-1)


@every_mode
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_the_valid_steps_are_those_of_each_environment_alone(path, mode, kind):
    envs = counters(mode, kind)
    batches = list(islice(Worker(toys.echo(path), envs, 5), 8))
    envs.close()
    assert {batch.observations.shape for batch in batches} == {(5, 4, 2)}
    assert all(batch.valid.all() for batch in batches) == (mode != AutoresetMode.NEXT_STEP)
    for index, length in enumerate(LENGTHS):
        alone = toys.Counter(length)
        obs, _ = alone.reset()
        for batch in batches:
            assert not (batch.episode_starts & ~batch.valid).any()
            for step in batch.valid[:, index].nonzero()[0]:
                at = (step, index)
                assert_array_equal(batch.observations[at], obs)
                assert batch.episode_starts[at] == (alone.time == 0)
                obs, *outcome, _ = alone.step(None)
                assert [batch.rewards[at], batch.terminated[at], batch.truncated[at]] == outcome
                assert_array_equal(batch.next_observations()[at], obs)
                if any(outcome[1:]):
                    obs, _ = alone.reset()
        assert alone.episode >= 3
    for batch in batches:
        lengths = batch.final_observations[:, 1]
        assert_array_equal(batch.episode_returns, lengths * (lengths + 1) / 2)


@every_mode
def test_state_starts_anew_with_each_episode(path, mode):
    text = """(float[batch, 2] obs, float[batch, 1] count, bool[batch] episode_starts)
    => (float[batch, 1] actions, float[batch, 1] next, bool[batch] told) {
        one = Constant<value_float = 1.0>()
        next = Add(count, one)
        actions = Identity(count)
        told = Identity(episode_starts)
    }"""
    model = toys.model(path, text, state={"count": "next"})
    for batch in islice(Worker(model, counters(mode), 5), 4):
        assert_array_equal(batch.actions[batch.valid, 0], batch.observations[batch.valid, 1])
        assert_array_equal(batch.state["count"], batch.actions[0])
        assert_array_equal(batch.extras["told"], batch.episode_starts)

    with pytest.raises(ValueError, match=r"nothing feeds `count`.*`state=`"):
        Worker(sg.load(path), counters(mode), 5)


@every_mode
def test_the_mode_is_not_taken_from_another_environments_metadata(path, mode):
    envs = counters(mode)
    envs.metadata["autoreset_mode"] = next(other for other in AutoresetMode if other != mode)
    ours, wanted = (Worker(toys.echo(path), each, 9).collect() for each in (envs, counters(mode)))
    assert_array_equal(ours.valid, wanted.valid)
    assert_array_equal(ours.next_observations(), wanted.next_observations())


def nested(length):
    real = spaces.Box(0, np.inf, (1,), np.float64)
    space = spaces.Dict({"episode": spaces.Discrete(99), "clock": spaces.Tuple([real])})

    def nest(obs):
        return {"episode": int(obs[0]), "clock": (obs[1:].astype(np.float64),)}

    return gym.wrappers.TransformObservation(toys.Counter(length), nest, space)


@every_mode
def test_inputs_are_fed_by_name_from_observations_and_info(path, mode):
    text = """(float[batch, 1] hint, float[batch, 1] "clock.0", float[batch, 1] episode)
    => (float[batch, 1] actions) {
        one = Sub(hint, "clock.0")
        actions = Add(one, episode)
    }"""
    for batch in islice(Worker(toys.model(path, text), counters(mode, env=nested), 5), 3):
        obs, following, valid = batch.observations, batch.next_observations(), batch.valid
        assert_array_equal(batch.actions[..., 0], obs["episode"] + 1)
        assert_array_equal(batch.extras["hint"], obs["clock.0"] + 1)
        assert_array_equal(following["episode"][valid], obs["episode"][valid])
        assert_array_equal(following["clock.0"][valid], obs["clock.0"][valid] + 1)


def test_a_restore_during_a_batch_shows_in_the_next(path):
    model = toys.echo(path)
    restores = iter([None, None, 7])

    def on_step():
        if step := next(restores, None):
            model.restore({"w": np.float32([step])}, step=step)

    worker = Worker(model, SyncVectorEnv([partial(toys.Counter, 99, on_step)]), 5)
    first, second = worker.collect(), worker.collect()
    assert (first.version.step, set(first.actions.flat)) == (None, {0})
    assert (second.version.step, set(second.actions.flat)) == (7, {7})
    assert first.final_observations.shape == (0, 2)


def test_a_seed_repeats_and_no_seed_does_not(path):
    text = """(float[batch, 4] obs) => (float[batch, 4] noise) { noise = RandomNormalLike(obs) }"""
    model = toys.model(path, text)
    first, again, other, another = (
        Worker(model, gym.make_vec("CartPole-v1", 2), 30, act=greedy_of_two, seed=seed).collect()
        for seed in (5, 5, None, None)
    )
    assert_array_equal(first.observations, again.observations)
    assert not np.array_equal(other.extras["noise"], another.extras["noise"])
    assert not np.array_equal(other.observations[0], another.observations[0])


def greedy_of_two(outputs):
    return outputs["noise"][:, :2].argmax(-1)


def test_a_trained_policy_lasts_until_the_time_limit_without_pytorch():
    script = f"""
import sys, gymnasium as gym, steadygraph as sg
from steadygraph.rollout import Worker
model = sg.load({str(CARTPOLE / "policy.onnx")!r})
model.restore({str(CARTPOLE / "checkpoints")!r})
act = lambda outputs: outputs[model.outputs[0].name].argmax(-1)
batch = Worker(model, gym.make_vec("CartPole-v1", 4), 500, act=act, seed=0).collect()
assert list(batch.episode_returns) == [500] * 4 and batch.truncated[-1].all()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_mistakes_are_named(path):
    model = sg.load(CARTPOLE / "policy.onnx")
    envs = gym.make_vec("CartPole-v1", 3)
    with pytest.raises(TypeError, match="make_vec"):
        Worker(model, gym.make("CartPole-v1"), 5)
    with pytest.raises(TypeError, match=r"steadygraph\.load"):
        Worker("policy.onnx", envs, 5)
    with pytest.raises(ValueError, match="`steps`"):
        Worker(model, envs, 0, act=greedy)
    with pytest.raises(ValueError, match=r"no output `actions`.*act="):
        Worker(model, envs, 5)
    with pytest.raises(ValueError, match=r"shape \(3, 1\).*take \(3,\)"):
        Worker(model, envs, 5, act=lambda outputs: greedy(outputs)[:, None]).collect()


@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (5, 1)])
def test_forked_children_play_their_own_episodes_unless_a_seed_was_given(seed, distinct):
    program = f"""if True:
        import os, gymnasium, steadygraph as sg
        from steadygraph.rollout import Worker

        model, envs = sg.load({str(CARTPOLE / "policy.onnx")!r}), gymnasium.make_vec("CartPole-v1")
        worker = Worker(model, envs, 50, act=lambda out: out["logits"].argmax(-1), seed={seed})
        for _ in range(3):
            if not os.fork():
                print(worker.collect().last_observations.tolist(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """
    lines = subprocess.check_output([sys.executable, "-c", program], timeout=300).splitlines()
    assert (len(lines), len(set(lines))) == (3, distinct)
