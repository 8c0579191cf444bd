"""GPUs, on the stand-in driver that `scripts/test cuda` builds."""

import pytest
import steadygraph as sg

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
def on_stand_in(script, root, tmp_path):
    folder = root / "target/standin"
    if not (folder / "libcuda.so").exists():
        pytest.skip("run `tests/cuda/standin/build target/standin` first")
    (tmp_path / "libcuda.so.1").symlink_to(folder / "libcuda.so")
    return lambda text: script(text, LD_LIBRARY_PATH=f"{folder}:{tmp_path}")


def test_the_processor_is_always_a_device(policy):
    cpu = sg.devices()[0]
    assert sg.load(policy, device=cpu).device == "cpu"
    with pytest.raises(sg.DeviceError):
        sg.load(policy, device="cuda:99")


def test_tensors_on_the_gpu_go_in_as_they_are(on_stand_in):
    on_stand_in(f"""{PRODUCER}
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


def test_a_forked_child_gets_an_error_for_the_gpu_and_has_the_processor(on_stand_in):
    on_stand_in("""
    import os

    gpu, obs = sg.load(POLICY, device="cuda"), np.zeros((1, 4))
    gpu.run(obs)
    if not (child := os.fork()):
        np.testing.assert_raises_regex(sg.DeviceError, "forked", gpu.run, obs)
        sg.load(POLICY).run(obs)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """)
