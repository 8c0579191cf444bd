"""Following with waits, callbacks, holds and the log, and beside pins and forks."""

import gc
import logging
import queue
import signal
import threading
import weakref

import numpy as np
import pytest
import steadygraph as sg

OBS = np.zeros((1, 4))


def logit(model):
    return model.run(OBS)["logits"][0, 0]


def test_it_waits_for_the_first_checkpoint_or_says_why_none_came(model, constant, tmp_path):
    with pytest.raises(sg.RestoreError, match=r"within 10ms.*holds no checkpoint") as caught:
        model.follow(tmp_path, wait=0.01)
    assert caught.value.kind == "NotFound"
    for mistake in (-1, float("nan")):
        with pytest.raises(sg.ArgumentError, match="`wait`"):
            model.follow(tmp_path, wait=mistake)
    publisher = sg.Publisher(tmp_path)
    threading.Timer(0.2, publisher.publish, [constant(1), 1]).start()
    follower = model.follow(tmp_path, wait=60)
    assert (logit(model), follower.wait_for(1, 0).step, follower.wait_for(2, 0.01)) == (1, 1, None)
    status = follower.status
    assert status.age_seconds >= 0
    assert status.restore_seconds > 0
    manual = model.restore(constant(5)).version
    assert follower.status.version == follower.wait_newer(status.version, 0) == manual


def test_a_callback_hears_each_restore_and_may_raise_or_close(model, constant, tmp_path, caplog):
    publisher, heard = sg.Publisher(tmp_path), queue.Queue()

    def on_restore(report):
        if report.step == 3:
            follower.close()
        heard.put((report.step, logit(model)))
        assert report.step != 2, "the callback's own fault"

    publisher.publish(constant(1), 1)
    follower = model.follow(tmp_path, on_restore=on_restore)
    assert heard.get_nowait() == (1, 1)
    for step in (2, 3):
        publisher.publish(constant(step), step)
        assert heard.get(timeout=60) == (step, step)
    assert follower.closed
    assert "the callback's own fault" in caplog.text


def test_a_callback_that_refers_to_its_model_does_not_keep_it(policy, tmp_path):
    def start():
        model = sg.load(policy)
        return weakref.ref(model.follow(tmp_path, on_restore=lambda _: model.version))

    follower = start()
    gc.collect()
    assert follower() is None


def test_restores_and_refusals_are_logged(model, constant, tmp_path, caplog):
    caplog.set_level(logging.INFO, "steadygraph")
    with sg.Publisher(tmp_path) as publisher:
        publisher.publish(constant(1), 1)
    (tmp_path / "gen9999999999999-step000000002.safetensors").write_bytes(b"100%s damaged")
    model.follow(tmp_path).close()
    assert [(record.name, record.levelname) for record in caplog.records] == [
        ("steadygraph", "INFO"),
        ("steadygraph", "WARNING"),
    ]
    assert "step000000002" in caplog.messages[1]


def test_following_again_replaces_the_follower(model, constant, tmp_path):
    old, new = (sg.Publisher(tmp_path / name) for name in ("old", "new"))
    first = model.follow(tmp_path / "old")
    new.publish(constant(1), 1)
    second = model.follow(tmp_path / "new")
    old.publish(constant(2), 2)
    assert (first.closed, first.wait_newer(), second.wait_newer(timeout=0.1)) == (True, None, None)
    assert logit(model) == 1


def test_a_hold_takes_followers_back_until_it_is_released(model, constant, tmp_path):
    publisher = sg.Publisher(tmp_path, keep=2)
    held, _ = (publisher.publish(constant(step), step) for step in (1, 2))
    follower = model.follow(tmp_path)
    with pytest.raises(sg.NotFoundError, match="step 7"):
        sg.hold(tmp_path, 7)
    before = model.version
    assert sg.hold(tmp_path, 1) == held
    for step in range(3, 9):
        publisher.publish(constant(step), step)
    assert (follower.wait_newer(before, 60).step, follower.status.held_step) == (1, 1)
    assert (sg.release(tmp_path), follower.wait_for(8, 60).step) == (1, 8)
    assert publisher.retention_error is None


def test_state_tells_the_oldest_version_that_it_rests_on(parsed):
    text = """(float[n] x, float[n] h) => (float[n] y, float[n] next) <float w = {1}>
        { y = Mul(h, w) next = Add(h, x) }"""
    model = parsed(text, state={"h": "next"})
    session, x = model.session(), np.ones(2)

    def versions():
        outputs = session.run(x)
        return outputs.version.sequence, outputs.state_version.sequence

    def restore():
        model.restore({"w": np.float32(2)})

    assert versions() == (0, 0)
    restore()
    session.reset_state(0)
    assert versions() == (1, 0)
    restore()
    session.reset_state(1)
    assert versions() == (2, 1)
    session.reset_state()
    assert versions() == (2, 2)
    session.on_swap("reset")
    restore()
    assert versions() == (3, 3)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("is_behind_follower", [False, True])
def test_ctrl_c_ends_a_wait_for_a_pin(policy, constant, tmp_path, in_place, is_behind_follower):
    model = sg.load(policy, in_place=in_place, restore_timeout=1e6)
    session = model.session()
    session.pin()
    if not in_place:
        model.restore(constant(1))
    if is_behind_follower:
        sg.Publisher(tmp_path).publish(constant(2), 2)
        model.follow(tmp_path)
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        model.restore(constant(3))
    signal.signal(signal.SIGINT, former)
    threading.Timer(0.2, session.unpin).start()
    model.restore(constant(4))
    assert logit(model) in ((2, 4) if is_behind_follower else (4,))


@pytest.mark.parametrize("in_place", [False, True])
def test_no_fork_waits_for_a_pin_and_no_child_keeps_one(script, in_place):
    script(f"""
        import os, signal, threading, time

        signal.alarm(100)
        model = sg.load(POLICY, in_place={in_place}, restore_timeout=1e6)
        publisher, weights, session = sg.Publisher("out"), model.weights(), model.session()
        follower, pinned = model.follow("out"), session.pin()
        manual = threading.Thread(target=lambda: [model.restore(weights) for _ in range(2)])
        manual.start()
        publisher.publish(weights, step=1)
        time.sleep(0.3)
        if not (child := os.fork()):
            signal.alarm(100)
            assert follower.wait_for(5) and session.run(np.zeros((1, 4))).version.step == 5
            os._exit(0)
        for step in range(2, 6):
            publisher.publish(weights, step=step)
            time.sleep(0.05)
        assert os.waitpid(child, 0)[1] == 0
        assert session.run(np.zeros((1, 4))).version == pinned
        session.unpin()
        manual.join()
        publisher.publish(weights, step=6)
        assert follower.wait_for(6)
    """)


def test_the_interpreter_ends_cleanly_amid_callbacks(script):
    for _ in range(10):
        script("""
            import time

            model, publisher = sg.load(POLICY, poll_interval=0), sg.Publisher("out")
            model.follow("out", on_restore=lambda report: time.sleep(0.001))
            for step in range(20):
                publisher.publish(model.weights(), step)
        """)


def test_a_blocked_callback_is_reported_and_holds_up_no_close(model, constant, tmp_path):
    publisher, entered, go_on = sg.Publisher(tmp_path), threading.Event(), threading.Event()
    with model.follow(tmp_path, on_restore=lambda _: (entered.set(), go_on.wait())) as follower:
        publisher.publish(constant(1), 1)
        assert entered.wait(60)
        assert follower.wait_newer(timeout=1.1) is None
        assert "`on_restore`" in str(follower.status.last_error)
    go_on.set()


def test_a_forked_child_goes_on_from_where_its_parent_was(script):
    script("""
        import os

        model, publisher = sg.load(POLICY), sg.Publisher("out")
        weights, session = model.weights(), model.session()
        publisher.publish(weights, step=1)
        follower, pinned = model.follow("out"), session.pin()
        manual = model.restore(weights, step=42).version
        if not (child := os.fork()):
            assert session.run(np.zeros((1, 4))).version == pinned
            assert follower.wait_newer(timeout=0.2) is None and model.version == manual
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_store_that_hangs_holds_up_no_wait_and_no_ctrl_c(script):
    script(
        """
        import os, pytest, signal, socket, threading

        signal.alarm(100)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        silent = socket.create_server(("127.0.0.1", 0))
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        model = sg.load(POLICY, poll_interval=0.01)
        with pytest.raises(sg.RestoreError, match="no answer"):
            model.follow("s3://bucket/run", wait=0.1)
        for call in (model.follow, model.restore):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                call("s3://bucket/run")
        """,
        AWS_ACCESS_KEY_ID="mock",
        AWS_SECRET_ACCESS_KEY="mock",
        AWS_REGION="us-east-1",
        AWS_READ_TIMEOUT="1h",
        NO_PROXY="127.0.0.1",
    )
