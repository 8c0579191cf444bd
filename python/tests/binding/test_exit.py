"""Programs that end while other threads are inside our calls."""

import pytest

# The program lingers once the interpreter is ending, so that each thread asks for the GIL by then.
PROGRAM = """
    import collections, logging, os, sys, threading, time

    model, obs = sg.load(POLICY, poll_interval=0.001), np.ones((256, 4))
    weights, is_inside = model.weights(), threading.Event()

    def stay(*arguments):
        is_inside.set()
        while True:
            time.sleep(0.001)

    class Stays:
        __array__ = __fspath__ = stay

    class StaysInMapping(collections.UserDict):
        __len__ = __contains__ = items = stay

    class StaysInTypeCheck:
        __class__ = property(stay)

    class Lingers:
        def __del__(self, sleep=time.sleep, write=os.write):
            sleep(0.2)
            write(1, b"ended")

    def start(work):
        threading.Thread(target=work, daemon=True).start()

    sys.modules["lingering"] = Lingers()
"""


def ends_well(script, text):
    assert script(f"{PROGRAM}{text}\n    assert is_inside.wait(100)") == "ended"


@pytest.mark.parametrize(
    "call",
    [
        "model.run(Stays())",
        "model.run(StaysInMapping())",
        "model.run(obs, out=StaysInMapping())",
        "model.run(obs, out=StaysInTypeCheck())",
        "session.run(Stays())",
        "session.reserve(StaysInMapping())",
        "session.set_state(StaysInMapping())",
        "model.restore({'0.bias': Stays()})",
        "model.restore(Stays())",
        "sg.load(Stays())",
        "sg.Publisher(Stays())",
        "sg.hold(Stays(), 1)",
        "publisher.publish({'w': Stays()}, 1)",
        "trainer.step(obs, Stays())",
        "trainer.run(Stays())",
        "trainer.save(Stays())",
    ],
)
def test_a_daemon_thread_is_in_python_code_that_its_first_call_has_called(script, call):
    text = f"""
    session, publisher, trainer = model.session(), sg.Publisher("out"), sg.Trainer(model)
    start(lambda: {call})"""
    ends_well(script, text)


@pytest.mark.parametrize(
    "call", ["follower.status", "model.version", "model.memory()", "session.on_swap('none')"]
)
def test_a_daemon_thread_is_making_a_record_or_an_error(script, call):
    text = f"""
    follower, session = model.follow("none"), model.session()
    sg.Version.__init__ = sg._records.Block.__init__ = sg.Error.__init__ = stay
    start(lambda: {call})"""
    ends_well(script, text)


def test_daemon_threads_repeat_every_kind_of_call(script):
    text = """
    follower, trainer, session = model.follow("none"), sg.Trainer(model), model.session()
    jobs = [
        lambda: model.run(obs),
        lambda: model.run(obs.tolist()),
        lambda: session.run(obs, out={"logits": np.zeros((2, 256), "f").T}),
        lambda: model.restore(weights),
        lambda: trainer.step(obs, obs[:, :2]),
        lambda: follower.status,
        lambda: follower.wait_newer(timeout=0.001),
        lambda: sg.load(POLICY).snapshot().weights(),
        lambda: sg.memory.Snapshot().blocks,
    ]
    all_have_run = threading.Barrier(len(jobs), is_inside.set)

    def repeat(job):
        job(), all_have_run.wait()
        while True:
            job()

    for job in jobs:
        start(lambda job=job: repeat(job))"""
    ends_well(script, text)


def test_followers_are_in_a_callback_and_in_the_log(script):
    text = """
    publisher, other, both = sg.Publisher("out"), model.snapshot(), threading.Barrier(2)

    def log(record):
        if "step 2" in record.getMessage():
            both.wait(), stay()

    model.follow("out", on_restore=lambda report: (both.wait(), stay()))
    other.follow("other")
    logging.getLogger("steadygraph").setLevel("INFO")
    logging.getLogger("steadygraph").addFilter(log)
    publisher.publish(weights, 1), sg.Publisher("other").publish(weights, 2)"""
    ends_well(script, text)


def test_a_thread_that_has_called_us_can_still_exit_by_itself(script):
    script("""
    import _thread, ctypes, os, queue, time

    model, ids = sg.load(POLICY), queue.Queue()

    def work():
        model.run(np.ones((1, 4)))
        ids.put(_thread.get_native_id())
        ctypes.CDLL(None).pthread_exit(None)

    _thread.start_new_thread(work, ())
    task = f"/proc/self/task/{ids.get()}"
    while os.path.exists(task):
        time.sleep(0.01)
    """)


def test_no_step_is_lost_while_a_daemon_thread_publishes_in_the_background(script, tmp_path):
    printed = script("""
    import atexit, itertools, threading

    # It is called after the package's own handler.
    atexit.register(lambda: print(steps[-1]))
    publisher, steps = sg.Publisher("out", keep=10**6, in_background=True), []
    has_begun = threading.Event()

    def train():
        for step in itertools.count():
            publisher.publish({"w": np.zeros(1 << 18, "f")}, step)
            steps.append(step), has_begun.set()

    threading.Thread(target=train, daemon=True).start()
    has_begun.wait()
    """)
    newest = max(file.stem for file in (tmp_path / "out").glob("*.safetensors"))
    assert int(newest.rpartition("step")[2]) >= int(printed)


def test_a_daemon_thread_has_made_a_longjmp_since_its_first_call(script):
    text = """
    import io, PIL.Image

    PIL.Image.new("RGB", (32, 32)).save(saved := io.BytesIO(), "JPEG")
    damaged = bytearray(saved.getvalue())
    table = damaged.index(bytes([0xFF, 0xC4])) + 5
    damaged[table : table + 16] = bytes([0xFF] * 16)

    def work():
        model.run(obs)
        try:
            PIL.Image.open(io.BytesIO(damaged)).load()
        except OSError:
            model.run(Stays())

    start(work)"""
    ends_well(script, text)


def test_a_publisher_can_be_closed_after_its_daemon_thread_was_stopped(script):
    script("""
    import threading, time

    class Learner:
        def __del__(self):
            self.publisher.close()

    learner, other_module = Learner(), {}
    learner.publisher = sg.Publisher("out", in_background=True)
    exec("def work(p, w): [p.publish(w, step) for step in range(10**9)]", other_module)
    arguments = learner.publisher, {"w": np.zeros(1 << 20, "f")}
    threading.Thread(target=other_module["work"], args=arguments, daemon=True).start()
    time.sleep(0.2)
    """)
