"""Where a model can run."""

from dataclasses import dataclass

from steadygraph import _native


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """The processor or a GPU. It may be given to `load` as the `device`."""

    device: str
    """Such as "cpu" or "cuda:0"."""
    name: str
    """A GPU's model, or the processor's fastest instruction set."""
    total_bytes: int
    compute_capability: tuple[int, int] | None = None

    def __str__(self) -> str:
        return self.device


def devices() -> list[DeviceInfo]:
    """The processor, and then each GPU that a driver sees. It opens none.

    Like any use of CUDA, it leaves processes that are forked from this one unable to use a GPU.
    """
    return [DeviceInfo("cpu", *_native.cpu()), *(DeviceInfo(*gpu) for gpu in _native.gpus())]
