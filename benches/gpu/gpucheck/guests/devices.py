"""All that differs between PyTorch on a GPU and its rehearsal on the CPU."""

from collections.abc import Callable

import torch

Work = Callable[[], torch.Tensor]

WARM_UP_CALLS = 3


class Gpu:
    """The first GPU."""

    name = "cuda"

    def __init__(self) -> None:
        # Looked up once, since that costs microseconds.
        self.wait: Callable[[], None] = torch.cuda.current_stream().synchronize
        # A graph has only the addresses of what its work uses. And destroying one can spoil a
        # capture that is under way, or free a cuBLAS workspace that another graph shares.
        self._kept: list[tuple[torch.cuda.CUDAGraph, Work]] = []

    def choose_kernels(self, precision: str) -> None:
        """Set the precision of later eager calls and captures. A graph keeps its own."""
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        # The reference is not timed, and autotuning in f64 is slow.
        torch.backends.cudnn.benchmark = precision != "f64"

    def pinned(self, like: torch.Tensor) -> torch.Tensor:
        """A copy in pinned memory."""
        return like.pin_memory()

    def capture(self, work: Work) -> Work:
        """Give a replay of the work, which runs a few times first."""
        # Autotuning and lazy set-up must be over, and on a stream other than the default.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_CALLS):
                work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        self._kept.append((graph, work))
        with torch.cuda.graph(graph, stream=side):
            output = work()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


class Cpu:
    """Goes through the same motions."""

    name = "cpu"

    def choose_kernels(self, precision: str) -> None:
        """The CPU has no TF32, and no autotuning."""

    def wait(self) -> None:
        """Nothing is ever pending."""

    def pinned(self, like: torch.Tensor) -> torch.Tensor:
        """A plain copy."""
        return like.clone()

    def capture(self, work: Work) -> Work:
        """The warm-up alone, whose effects a training step has to undo here too."""
        for _ in range(WARM_UP_CALLS):
            work()
        return work


Device = Gpu | Cpu
