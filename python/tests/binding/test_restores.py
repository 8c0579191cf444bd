"""Restoring, publishing and following."""

import copy
import gc
import io
import pickle
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import steadygraph as sg
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn


@pytest.fixture
def module():
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )


def logit(model):
    return model.run(np.zeros((1, 4)))["logits"][0, 0]


@pytest.mark.parametrize("in_place", [False, True])
def test_state_dicts_and_files_restore(policy, module, obs, tmp_path, in_place):
    model, wanted = sg.load(policy, in_place=in_place), module(torch.from_numpy(obs)).detach()
    nested = {"model": module.state_dict(), "epoch": 3, "note": "text"}
    torch.save(nested, tmp_path / "step-9.pt")
    strided = {key: value.t().contiguous().t() for key, value in module.state_dict().items()}
    for checkpoint, options, step in [
        (module.state_dict(), {"step": 7}, 7),
        (dict(module.named_parameters()), {}, None),
        (strided, {}, None),
        (nested, {"select": "model"}, None),
        (tmp_path, {}, 9),
    ]:
        before = model.version
        report = model.restore(checkpoint, **options)
        assert before < report.version == model.version == sg.Version(before.sequence + 1, step)
        assert_allclose(model.run(obs)["logits"], wanted, atol=1e-6)


def test_bytes_restore_into_models_and_trainers(policy, module):
    file = io.BytesIO()
    torch.save({"model": module.state_dict()}, file)
    model = sg.load(policy)
    trainer = sg.Trainer(model)
    for target, data in [(model, file.getvalue()), (trainer, bytearray(file.getvalue()))]:
        with pytest.raises(sg.RestoreError, match="truncated"):
            target.restore(data[:-1])
        target.restore(data, select="model")
        for name, value in module.state_dict().items():
            assert_array_equal(target.weights()[name], value)


def test_weights_are_copied_and_converted(model, module):
    weights = module.bfloat16().state_dict()
    assert model.restore(weights).converted["0.bias"] == "bf16"
    wanted = weights["0.bias"].float().numpy()
    weights["0.bias"].zero_()
    assert_array_equal(model.weights()["0.bias"], wanted)


def test_a_part_is_restored_under_other_names(model, constant):
    model.restore(constant(1))
    part = {"head.bias": np.broadcast_to(5.0, 2), "critic": np.zeros(1, np.int16)}
    report = model.restore(part, only="4.bias", rename={"head.": "4."})
    assert (report.bound, report.ignored) == ({"head.bias": "4.bias"}, ("critic",))
    assert (logit(model), len(report.kept), "5 kept" in str(report)) == (5, 5, True)


def test_a_refusal_changes_nothing(model, constant, tmp_path):
    version = model.restore(constant(1)).version
    (tmp_path / "bad.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{]")
    for checkpoint, kind, message in [
        (constant(np.nan), "NonFinite", "4.bias"),
        ({**constant(2), "extra": np.zeros(1)}, "Mismatch", "extra"),
        ({**constant(2), "4.bias": np.zeros(2, complex)}, "InvalidInput", "4.bias"),
        (tmp_path / "bad.safetensors", "Corrupt", "bad"),
        (tmp_path / "absent", "NotFound", "absent"),
    ]:
        with pytest.raises(sg.RestoreError, match=message) as caught:
            model.restore(checkpoint)
        assert pickle.loads(pickle.dumps(caught.value)).kind == kind
        assert (model.version, logit(model)) == (version, 1)
    with pytest.raises(sg.ArgumentError, match="names no variable"):
        model.restore(constant(2), only=[])
    with pytest.raises(TypeError, match="ignored"):
        model.restore(constant(2), ignored="critic")


def test_a_pickle_that_is_not_read_whole_is_refused_for_that(model, constant):
    appended = pickle.dumps(constant(1)) + pickle.dumps(constant(2))
    oldest = [(pickle.dumps(constant(1), protocol), "protocol 0 or 1") for protocol in (0, 1)]
    for data, message in [(appended, "several pickles"), *oldest]:
        with pytest.raises(sg.RestoreError, match=message):
            model.restore(data)


def test_a_follower_sees_each_publication_until_the_end(model, constant, tmp_path):
    with model.follow(tmp_path) as follower, sg.Publisher(tmp_path, keep=2) as publisher:
        assert follower.wait_newer(timeout=0.01) is None
        for mistake in (0.01, 0, "step"):
            with pytest.raises(TypeError, match="`timeout=`"):
                follower.wait_newer(mistake)
        for step in (1, 2, 3):
            before = model.version
            publisher.publish(constant(step), step=step)
            version = follower.wait_newer(before, timeout=60)
            assert (version.step, version.generation) == (logit(model), publisher.generation)
        with pytest.raises(sg.NonFiniteError):
            publisher.publish(constant(np.inf), step=4)
        with pytest.raises(sg.Error, match="another publisher"):
            sg.Publisher(tmp_path)
        publisher.finish()
        assert follower.wait_newer() is None
    assert (follower.closed, follower.status.finished, follower.status.restores) == (True, True, 3)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    with pytest.raises(sg.ArgumentError, match="closed"):
        publisher.publish(constant(5), step=5)


def test_a_follower_tells_why_it_is_stale(model, tmp_path):
    follower = model.follow(tmp_path)
    sg.Publisher(tmp_path).publish({"other": torch.ones(1)}, step=1)
    eventually(lambda: follower.status.refused == 1)
    assert follower.status.last_error.kind == "Mismatch"
    with pytest.raises(sg.RestoreError, match="`other`"):
        model.follow(tmp_path)
    assert not follower.closed


def followers():
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    return sum(name.startswith("steadygraph-fol") for name in names)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_following_lasts_as_long_as_a_session_of_the_model(policy, constant, tmp_path):
    gc.collect()
    model, before = sg.load(policy), followers()
    model.follow(tmp_path)
    session = model.session()
    del model
    sg.Publisher(tmp_path).publish(constant(4), step=1)
    eventually(lambda: logit(session) == 4)
    session = None
    eventually(lambda: followers() == before)


def test_a_wait_ends_on_ctrl_c_and_on_close(model, tmp_path):
    follower = model.follow(tmp_path)
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        follower.wait_newer()
    signal.signal(signal.SIGINT, former)
    threading.Timer(0.1, follower.close).start()
    assert follower.wait_newer() is None


@pytest.mark.parametrize(
    "duplicate", [sg.Model.snapshot, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_stays_as_it_was(model, constant, tmp_path, duplicate):
    publisher = sg.Publisher(tmp_path)
    publisher.publish(constant(1), step=1)
    follower = model.follow(tmp_path)
    opponent = duplicate(model)
    assert opponent.version == model.version
    publisher.publish(constant(2), step=2)
    follower.wait_newer(opponent.version)
    time.sleep(0.1)
    assert (logit(opponent), logit(model)) == (1, 2)


def test_the_last_step_in_the_background_is_written_at_exit(script, model, tmp_path):
    script("""
        publisher = sg.Publisher("out", in_background=True)
        for step in range(5):
            publisher.publish(sg.load(POLICY).weights(), step=step)
    """)
    assert model.restore(tmp_path / "out").version.step == 4
