"""State, seeds and pins."""

import numpy as np
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal

SUM = """(float[batch, 1] x, float[batch, 1] sum) => (float[batch, 1] y, float[batch, 1] next)
    <float[1] w = {1}> { next = Add(sum, x) y = Mul(next, w) }"""
ONES = np.ones((2, 1))


@pytest.fixture
def summing(parsed):
    return parsed(SUM, state={"sum": "next"}, restore_timeout=0.05)


def sums(session):
    return session.run(ONES)["y"].ravel().tolist()


def test_a_session_keeps_resets_and_takes_state(summing):
    session = summing.session()
    assert (session.state(), summing.state[0].name) == (None, "sum")
    assert [sums(session), sums(session)] == [[1, 1], [2, 2]]
    saved = session.state()
    session.reset_state(1)
    assert sums(session) == [3, 1]
    session.set_state(saved)
    assert sums(session) == [3, 3]
    session.reset_state()
    assert sums(session) == [1, 1]
    with pytest.raises(sg.ArgumentError, match="session"):
        summing.run(ONES)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_mask_resets_the_environments_that_it_marks(summing, kind):
    session = summing.session()
    session.reset_state(kind([True, False]))
    sums(session)
    for mask, wanted in [([False, True], [2, 1]), ([False, False], [3, 2]), ([True, True], [1, 1])]:
        session.reset_state(kind(mask))
        assert sums(session) == wanted
    for wrong, why in [([True], "1 flag"), ([0, 1], "one bool"), ([0.0, 1.0], "one bool")]:
        with pytest.raises(sg.ArgumentError, match=why):
            session.reset_state(kind(wrong))
    assert sums(session) == [2, 2]


def test_a_lone_bool_is_a_mask_and_a_lone_integer_an_index(summing):
    session, one = summing.session(), np.ones((1, 1))
    session.run(one)
    for env, wanted in [(False, 2), (np.False_, 3), (True, 1), (np.True_, 1), (np.int64(0), 1)]:
        session.reset_state(env)
        assert session.run(one)["y"].item() == wanted


@pytest.mark.parametrize(("policy", "wanted"), [("keep", 20), ("reset", 10), ("pin", 2)])
def test_the_caller_chooses_what_a_swap_does(summing, policy, wanted):
    session = summing.session()
    session.on_swap(policy)
    sums(session)
    summing.restore({"w": np.array([10.0])})
    assert sums(session) == [wanted, wanted]


def test_a_forgotten_pin_is_named_by_its_line(summing):
    session, weights = summing.session(), summing.weights()
    pinned = session.pin()
    summing.restore(weights)
    with pytest.raises(sg.RestoreError, match=r"session made at .*test_sessions\.py:\d+") as caught:
        summing.restore(weights)
    assert (caught.value.kind, session.run(ONES).version) == ("Busy", pinned)
    session.unpin()
    assert summing.restore(weights).version == session.run(ONES).version > pinned


def test_a_cache_grows_up_to_its_capacity(root):
    kinds = [f"{layer}.{part}" for layer in "01" for part in ("key", "value")]
    state = {f"past.{kind}": f"present.{kind}" for kind in kinds}
    model = sg.load(root / "tests/fixtures/models/gpt2/sg.onnx", state=state, capacity={"past": 3})
    whole, session = model.session().run([[1, 2, 3]])["logits"], model.session()
    for token in (1, 2, 3):
        assert_allclose(session.run([[token]])["logits"][0, 0], whole[0, token - 1], atol=1e-5)
    with pytest.raises(sg.InputError, match="capacity"):
        session.run([[4]])


def test_draws_follow_the_seed(parsed):
    session = parsed("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }").session()
    draws = []
    for seed in (1, 2, 1):
        session.seed(seed)
        draws.append(session.run(np.zeros(4))["y"])
    assert_array_equal(draws[0], draws[2])
    assert (draws[0] != draws[1]).all()


def test_reserved_memory_makes_runs_warm_and_is_given_back(model):
    session, idle = model.session(), model.memory().committed_bytes
    session.reserve(batch=500)
    reserved = model.memory()
    session.run(np.zeros((500, 4)))
    assert model.memory() == reserved
    session.trim()
    assert model.memory().committed_bytes == idle < reserved.committed_bytes


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "wrong", [np.zeros((3, 1), "f"), np.zeros(2, "f"), np.zeros((2, 1)), [[0.0], [0.0]]]
)
def test_a_wrong_out_moves_neither_the_state_nor_the_draws(parsed, has_run, wrong):
    noisy = SUM.replace("next = Add(sum, x)", "noise = RandomNormalLike(x) next = Add(sum, noise)")
    model = parsed(noisy, state={"sum": "next"})
    refused, untouched = model.session(), model.session()
    for session in (refused, untouched):
        session.seed(1)
        if has_run:
            sums(session)
    with pytest.raises(sg.InputError, match="in `out`, `y` must"):
        refused.run(ONES, out={"y": wrong})
    right = np.zeros((2, 1), "f")
    refused.run(ONES, out={"y": right})
    assert [right.ravel().tolist(), sums(refused)] == [sums(untouched), sums(untouched)]


def test_a_wrong_out_takes_no_room_in_a_cache(parsed):
    text = """(float[n] x, float[past] seen) => (float[m] y, float[m] next)
        { next = Concat<axis = 0>(seen, x) y = Neg(next) }"""
    session = parsed(text, state={"seen": "next"}, capacity={"past": 2}).session()
    out = {"y": np.zeros(1, "f")}
    session.run([1], out=out)
    with pytest.raises(sg.InputError, match=r"shape \[2\], not \[1\]"):
        session.run([2], out=out)
    assert session.run([3])["y"].tolist() == [-1, -3]
