"""GPUs: a real one if there is any, and else the stand-in driver that `scripts/test cuda` builds.

Each test has a process of its own, since CUDA does not survive the forks of other tests.
"""

import pytest

# What CuPy or JAX would hand over: NumPy's own capsule, pointed at memory of the driver's.
PRODUCER = """
    import ctypes as c

    driver, context = c.CDLL("libcuda.so.1"), c.c_void_p()
    pointer_in = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
        ("PyCapsule_GetPointer", c.pythonapi)
    )

    class OnGpu:
        def __init__(self, array):
            self.array, self.address = array, c.c_uint64()
            size = c.c_size_t(array.nbytes)
            assert not driver.cuDevicePrimaryCtxRetain(c.byref(context), 0)
            assert not driver.cuCtxPushCurrent_v2(context)
            assert not driver.cuMemAlloc_v2(c.byref(self.address), size)
            assert not driver.cuMemcpyHtoD_v2(self.address, c.c_void_p(array.ctypes.data), size)
            assert not driver.cuCtxPopCurrent_v2(c.byref(context))

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            capsule = self.array.__dlpack__()
            header = (c.c_uint64 * 2).from_address(pointer_in(capsule, b"dltensor"))
            header[:] = self.address.value, 2
            return capsule
"""


@pytest.fixture
def has_gpu(script):
    return int(script("print(len(sg.devices()))")) > 1


@pytest.fixture
def with_pytorch(script, has_gpu):
    if not has_gpu:
        pytest.skip("PyTorch needs a real GPU")
    return script


@pytest.fixture
def on_gpu(script, has_gpu, root):
    if has_gpu:
        return script
    folder = root / "target/standin"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("run `tests/cuda/standin/build target/standin` first")
    return lambda text: script(text, LD_LIBRARY_PATH=str(folder))


def test_the_processor_is_always_a_device(script):
    script("""
    assert sg.load(POLICY, device=sg.devices()[0]).device == "cpu"
    np.testing.assert_raises(sg.DeviceError, sg.load, POLICY, device="cuda:99")
    """)


def test_tensors_on_the_gpu_go_in_as_they_are(on_gpu):
    on_gpu(f"""{PRODUCER}
    gpu, cpu = sg.load(POLICY, device=sg.devices()[1]), sg.load(POLICY)
    weights = {{name: weight / 2 for name, weight in cpu.weights().items()}}
    cpu.restore(weights)
    gpu.restore({{name: OnGpu(weight) for name, weight in weights.items()}})
    obs = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
    for given in (obs, OnGpu(obs)):
        np.testing.assert_allclose(gpu.run(given)["logits"], cpu.run(obs)["logits"], atol=1e-5)
    assert gpu.memory().gpu.live_bytes > 0
    for model, given, why in [(cpu, obs, "copy it to cpu"), (gpu, obs.T.copy().T, "contiguous")]:
        np.testing.assert_raises_regex(sg.InputError, why, model.run, OnGpu(given))
    """)


def test_outputs_that_stay_on_the_gpu_outlast_later_runs_and_their_model(on_gpu):
    on_gpu("""
    model, cpu = sg.load(POLICY, device="cuda"), sg.load(POLICY)
    session, batches = model.session(keep_outputs_on_device=True), np.random.rand(3, 5, 4)
    kept = [session.run(obs)["logits"] for obs in batches]
    assert (kept[0].shape, kept[0].dtype, kept[0].device) == ((5, 2), "float32", "cuda:0")
    assert np.asarray(session.run(np.zeros((0, 4)))["logits"]).shape == (0, 2)
    out = {"logits": np.zeros((5, 2), "f")}
    np.testing.assert_raises_regex(sg.ArgumentError, "host", session.run, batches[0], out=out)
    del session, model
    for obs, logits in zip(batches, kept):
        np.testing.assert_allclose(np.asarray(logits), cpu.run(obs)["logits"], atol=1e-5)
    on_cpu = cpu.session(keep_outputs_on_device=True).run(batches[0])["logits"]
    assert isinstance(on_cpu, np.ndarray)
    """)


def test_a_consumer_reads_an_output_through_dlpack_and_frees_it(on_gpu):
    on_gpu(f"""{PRODUCER}
    model, obs = sg.load(POLICY, device="cuda"), np.random.rand(5, 4)
    session, wanted = model.session(keep_outputs_on_device=True), model.run(obs)["logits"]

    def consume():
        # NumPy is the consumer, once the header points at a copy on the host.
        array, on_host = session.run(obs)["logits"], np.zeros_like(wanted)
        capsule = array.__dlpack__(stream=1, max_version=(1, 0))
        del array
        session.run(-obs)
        header = (c.c_uint64 * 2).from_address(pointer_in(capsule, b"dltensor"))
        assert header[1] == 2, "not cuda:0"
        assert not driver.cuDevicePrimaryCtxRetain(c.byref(context), 0)
        assert not driver.cuCtxPushCurrent_v2(context)
        to, size = c.c_void_p(on_host.ctypes.data), c.c_size_t(on_host.nbytes)
        assert not driver.cuMemcpyDtoH_v2(to, c.c_uint64(header[0]), size)
        assert not driver.cuCtxPopCurrent_v2(c.byref(context))
        header[:] = on_host.ctypes.data, 1
        holder = type("Holder", (), dict(__dlpack__=lambda *_, **__: capsule))
        np.testing.assert_array_equal(np.from_dlpack(holder()), wanted, strict=True)

    consume()
    warm = model.memory().committed_bytes
    for _ in range(20):
        consume()
        session.run(obs)["logits"].__dlpack__()
    assert model.memory().committed_bytes == warm
    np.testing.assert_raises(BufferError, np.from_dlpack, session.run(obs)["logits"], device="cpu")
    """)


def test_the_wait_for_a_tensor_leaves_another_threads_capture_alone(on_gpu):
    on_gpu(f"""{PRODUCER}
    from concurrent.futures import ThreadPoolExecutor

    model, obs = sg.load(POLICY, device="cuda"), np.ones((1, 4), np.float32)
    wanted, given = model.run(obs)["logits"], OnGpu(obs)
    stream, graph, mode = c.c_void_p(), c.c_void_p(), c.c_int(0)
    assert not driver.cuCtxPushCurrent_v2(context)
    assert not driver.cuStreamCreate(c.byref(stream), 1)
    getattr(driver, "standin_allow_capture", int)()
    # In the global mode, as PyTorch captures.
    assert not driver.cuStreamBeginCapture_v2(stream, 0)
    with ThreadPoolExecutor(1) as other:
        for outputs in other.map(model.run, [given] * 3):
            np.testing.assert_array_equal(outputs["logits"], wanted)
        assert not other.submit(driver.cuThreadExchangeStreamCaptureMode, c.byref(mode)).result()
    assert not driver.cuStreamEndCapture(stream, c.byref(graph))
    assert mode.value == 0, "the thread was left in our mode"
    """)


def test_a_forked_child_gets_an_error_for_the_gpu_and_has_the_processor(on_gpu):
    on_gpu("""
    import os

    gpu, obs = sg.load(POLICY, device="cuda"), np.zeros((1, 4))
    gpu.run(obs)
    if not (child := os.fork()):
        np.testing.assert_raises_regex(sg.DeviceError, "forked", gpu.run, obs)
        sg.load(POLICY).run(obs)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_model_on_the_gpu_pickles_and_trains(on_gpu):
    on_gpu("""
    import pickle

    gpu, cpu = pickle.loads(pickle.dumps(sg.load(POLICY, device="cuda"))), sg.load(POLICY)
    assert gpu.device == "cuda:0"
    obs = np.linspace(-1, 1, 8).reshape(2, 4)
    trainers = [sg.Trainer(model, optimizer="sgd", lr=0.01) for model in (gpu, cpu)]
    losses = [[trainer.step(obs, obs[:, :2]) for _ in range(3)] for trainer in trainers]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    """)


def test_the_precision_reaches_runs_pickles_and_trainers(on_gpu):
    on_gpu("""
    import pickle

    obs = np.linspace(-1, 1, 8).reshape(2, 4)
    full = sg.load(POLICY, device="cuda")
    assert full.precision == "f32" and "precision" not in repr(full)
    for precision, step in [("tf32", 2**-11), ("bf16", 2**-8)]:
        model = pickle.loads(pickle.dumps(sg.load(POLICY, device="cuda", precision=precision)))
        if model.precision != precision:
            assert "cuda:0 has no tensor cores" in repr(model)
            continue
        assert repr(model).endswith(f"precision {precision}>")
        got, wanted = model.run(obs)["logits"], full.run(obs)["logits"]
        assert 0 < abs(got - wanted).max() < 4 * step * abs(wanted).max()
        trainers = [sg.Trainer(model), sg.Trainer(full, precision=precision), sg.Trainer(full)]
        assert [one.precision for one in trainers] == [precision, precision, "f32"]
        losses = [[one.step(obs, obs[:, :2]) for _ in range(3)] for one in trainers]
        assert losses[0] == losses[1] != losses[2]
    """)


def test_the_processor_computes_in_f32_and_says_so(script):
    script("""
    model = sg.load(POLICY, precision="bf16")
    assert model.precision == sg.Trainer(model).precision == "f32"
    for either in (model, sg.Trainer(model)):
        assert "precision f32 (cpu has no tensor cores for bf16)" in repr(either)
    for make in (lambda **it: sg.load(POLICY, **it), lambda **it: sg.Trainer(model, **it)):
        np.testing.assert_raises_regex(sg.ArgumentError, "tf32 or bf16", make, precision="f16")
    """)


def test_the_gpu_waits_for_a_producers_stream_and_the_host_waits_once(on_gpu):
    on_gpu(f"""{PRODUCER}
    from steadygraph import _arrays

    model, obs = sg.load(POLICY, device="cuda"), np.ones((8, 4), np.float32)
    session, trainer = model.session(keep_outputs_on_device=True), sg.Trainer(model, lr=0)
    given, stream, target = OnGpu(obs), c.c_void_p(), obs[:, :2]
    assert not driver.cuCtxPushCurrent_v2(context)
    assert not driver.cuStreamSynchronize(None)
    assert not driver.cuStreamCreate(c.byref(stream), 1)
    # This is the stream that a run then takes for the producer's.
    _arrays.DLPACK_LEGACY_STREAM = stream.value

    def waits():
        count = getattr(driver, "standin_count", None)
        return count and count(b"cuStreamSynchronize", -1)

    calls = [session.run, model.run, trainer.run, lambda x: dict(logits=trainer.step(x, target))]
    for byte, call in enumerate(calls * 3, start=55):
        wanted = np.asarray(call(np.full((8, 16), byte, np.uint8).view("f"))["logits"])
        assert not driver.cuMemsetD8Async(given.address, byte, c.c_size_t(obs.nbytes), stream)
        before, got = waits(), call(given)["logits"]
        assert before is None or waits() == before + 1
        np.testing.assert_array_equal(np.asarray(got), wanted)
    """)


def test_an_output_outlasts_its_consumers_pending_work_with_no_wait_on_the_host(on_gpu):
    on_gpu(f"""{PRODUCER}
    model, batches = sg.load(POLICY, device="cuda"), np.random.rand(7, 5, 4)
    wanted = [model.run(obs)["logits"] for obs in batches]
    session, stream = model.session(keep_outputs_on_device=True), c.c_void_p()
    copies = [OnGpu(np.zeros((5, 2), "f")) for _ in batches]
    assert not driver.cuCtxPushCurrent_v2(context)
    assert not driver.cuStreamSynchronize(None)
    assert not driver.cuStreamCreate(c.byref(stream), 1)
    count = getattr(driver, "standin_count", None)

    def waits():
        return count and count(b"cuStreamSynchronize", -1) + count(b"cuEventSynchronize", -1)

    before = waits()
    for obs, copy in zip(batches, copies):
        capsule = session.run(obs)["logits"].__dlpack__(stream=stream.value)
        output = c.c_uint64.from_address(pointer_in(capsule, b"dltensor"))
        assert not driver.cuMemcpyDtoDAsync_v2(copy.address, output, c.c_size_t(40), stream)
        del capsule
    assert before is None or waits() == before + len(batches)
    # The last copy is still pending, so freeing its source has to wait.
    del session, model
    assert not driver.cuStreamSynchronize(stream)
    for copy, logits in zip(copies, wanted):
        to = c.c_void_p(copy.array.ctypes.data)
        assert not driver.cuMemcpyDtoH_v2(to, copy.address, c.c_size_t(40))
        np.testing.assert_array_equal(copy.array, logits)
    """)


MODULE = """
    import torch
    from torch import nn

    layers = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)]
    module, obs = nn.Sequential(*layers).cuda().requires_grad_(False), torch.randn(5, 4).cuda()
"""


def test_pytorchs_tensors_on_the_gpu_go_anywhere(with_pytorch):
    with_pytorch(f"""{MODULE}
    wanted = module(obs).cpu()
    sg.Publisher("out").publish(module.state_dict(), step=1)
    for device in ("cuda", "cpu"):
        for checkpoint in (module.state_dict(), "out"):
            model = sg.load(POLICY, device=device)
            model.restore(checkpoint)
            for given in (obs, obs.double(), obs.T.contiguous().T, obs.repeat(2, 1)[5:], obs.cpu()):
                np.testing.assert_allclose(model.run(given)["logits"], wanted, atol=1e-5)
    """)


def test_pytorch_takes_outputs_on_the_gpu_and_may_drop_them_with_work_pending(with_pytorch):
    with_pytorch(f"""{MODULE}
    model = sg.load(POLICY, device="cuda")
    model.restore(module.state_dict())
    session, other = model.session(keep_outputs_on_device=True), -obs.cpu()
    for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
        with torch.cuda.stream(stream):
            logits = torch.from_dlpack(session.run(obs)["logits"])
            torch.cuda._sleep(50_000_000)
            doubled = logits * 2
            del logits
            session.run(other)
            torch.testing.assert_close(doubled, module(obs) * 2)
    """)


def test_pytorchs_pending_work_is_waited_for(with_pytorch):
    with_pytorch(f"""{MODULE}
    model = sg.load(POLICY, device="cuda")
    for stream in [torch.cuda.default_stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            module[4].bias.add_(1)
            model.restore(module.state_dict())
            torch.cuda._sleep(50_000_000)
            logits = model.run(obs.neg_())["logits"]
            np.testing.assert_allclose(logits, module(obs).cpu(), atol=1e-5)
    """)


def test_pytorch_synchronizes_and_captures_beside_our_runs(with_pytorch):
    with_pytorch(f"""{MODULE}
    from concurrent.futures import ThreadPoolExecutor

    model, on_cpu, graph = sg.load(POLICY, device="cuda"), sg.load(POLICY), torch.cuda.CUDAGraph()
    batches = [np.zeros((batch, 4), np.float32) for batch in range(1, 300) for _ in range(3)]
    with ThreadPoolExecutor(1) as other:
        runs = other.submit(lambda: list(map(model.run, batches)))
        while not runs.done():
            torch.cuda.synchronize()
        runs.result()
        with torch.cuda.graph(graph):
            doubled = obs * 2
            for either in (model, on_cpu):
                other.submit(either.run, obs).result()
    graph.replay()
    assert torch.equal(doubled, obs * 2)
    """)


def test_restores_from_pytorch_leave_the_gpu_flat(with_pytorch):
    with_pytorch(f"""{MODULE}
    model, readings = sg.load(POLICY, device="cuda"), []
    for _ in range(2):
        for _ in range(500):
            model.restore(module.state_dict())
            model.run(obs.clone())
        readings.append((model.memory(), torch.cuda.memory_allocated()))
    assert readings[0] == readings[1]
    """)
