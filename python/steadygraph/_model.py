"""A compiled graph with its weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from steadygraph import _native
from steadygraph._devices import DeviceInfo
from steadygraph._errors import ArgumentError, Error, of_kind
from steadygraph._follower import Follower
from steadygraph._records import TensorInfo, Version
from steadygraph._restorable import Restorable
from steadygraph._rules import Location, whole_number
from steadygraph.memory import Estimate

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Weights = dict[str, NDArray[Any]]

ModelFile = Location | bytes | bytearray | memoryview

PICKLE_FORMAT = 1
# The format fixes the keys of `settings`, and lets the parts gain optional ones.
OPTIONAL_PARTS = ("seed", "dtype", "follower_threads", "precision", "sizes")


@dataclass(frozen=True)
class Settings:
    """The arguments of `load`."""

    device: str
    state: dict[str, str]
    capacity: dict[str, int]
    in_place: bool
    threads: int | None = None
    restore_timeout: float = 10.0
    poll_interval: float | None = None
    seed: int | None = None
    dtype: str = "f32"
    follower_threads: int | None = None
    precision: str = "f32"
    sizes: dict[str, int] = field(default_factory=dict)

    def options(self, initial_weights: bool = True) -> _native.Options:
        least = {"threads": 1, "follower_threads": 1, "seed": 0}
        given = {name: getattr(self, name) for name in least if getattr(self, name) is not None}
        numbers: dict[str, Any] = {
            name: whole_number(name, value, least[name]) for name, value in given.items()
        }
        return _native.Options(replace(self, **numbers), initial_weights)

    def with_state(self, graph: _native.Graph) -> _native.Graph:
        if not (self.state or self.capacity):
            return graph
        return graph.with_state(list(self.state.items()), sizes_of(self.capacity))


def name_of(dtype: object) -> str:
    """PyTorch's types and NumPy's `dtype`s print as their names, and NumPy's classes have them."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype)


def carried(state: Mapping[str, str] | None) -> dict[str, str]:
    if state and not isinstance(state, Mapping):
        names = [state] if isinstance(state, str) else list(state)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in names):
            example = {name: f"next_{name}" for name in map(str, names)}
            raise ArgumentError(
                "`state` must map each input to the output that is its next value, as in "
                f"{example}, and is {state!r}"
            )
        return dict(names)
    return dict(state or {})


def sizes_of(sizes: Mapping[str, int] | None) -> list[tuple[str, int]]:
    return [(name, whole_number(name, size)) for name, size in (sizes or {}).items()]


@dataclass(frozen=True)
class Source:
    """All that makes a model again, given its weights."""

    outline: bytes
    settings: Settings
    why_not_restorable: str | None

    def start(self, graph: _native.Graph, version: Version, initial_weights: bool = True) -> Model:
        graph, options = self.settings.with_state(graph), self.settings.options(initial_weights)
        return Model._of(_native.Core(graph, options, astuple(version)), self)

    def graph(self, weights: Weights) -> _native.Graph:
        sizes = sizes_of(self.settings.sizes)
        return _native.Graph.fill(self.outline, list(weights.items()), sizes)


def read_graph(path: ModelFile, sizes: Mapping[str, int] | None) -> tuple[_native.Graph, bytes]:
    """Also gives the file without its weights."""
    if isinstance(path, bytes | bytearray | memoryview):
        return _native.Graph.load_bytes(bytes(path), sizes_of(sizes))
    return _native.Graph.load(path, sizes_of(sizes))


def load(
    path: ModelFile,
    *,
    threads: int | None = None,
    device: str | DeviceInfo = "cpu",
    state: Mapping[str, str] | None = None,
    capacity: Mapping[str, int] | None = None,
    in_place: bool = False,
    restore_timeout: float = 10.0,
    poll_interval: float | None = None,
    seed: int | None = None,
    dtype: object = "f32",
    precision: object = "f32",
    initial_weights: bool = True,
    follower_threads: int | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Model:
    """Compiles an ONNX file, with its own weights as version 0.

    Args:
        path: The file, or its bytes if it has no external data. It is not read again.
        threads: The most for a run or a restore. The default is one per core; small work uses one.
        device: "cpu", "cuda" or "cuda:N".
        state: Maps an input to the output that is its next value. Sessions keep such pairs.
        capacity: The most that each growing size of the state may reach, as in `{"past": 1024}`.
        in_place: Holds the weights once and not twice. Runs then pause while a restore writes.
        restore_timeout: The seconds that a restore waits for a pinned session.
        poll_interval: The seconds between a follower's looks. The default is 0.02, and 1 on S3.
        seed: Makes the random draws repeat. By default they differ in each process.
        dtype: The type that large weights are stored in: "f32", "bf16" or "f16", or the like of
            `torch.bfloat16`. Inputs, outputs and sums stay as they are.
        precision: With "tf32" or "bf16", a GPU rounds the operands of products and convolutions so,
            and uses its tensor cores. A device that has none for it computes in "f32".
        initial_weights: If false, the file's weights are not read. Runs are then refused until the
            first restore, which must feed all variables.
        follower_threads: The most for a follower's restore. The default is 1 on the CPU, which
            leaves `threads` to the runs, and `threads` on a GPU.
        sizes: Fixes named sizes of the inputs, as in `{"samples": 512}`. A file needs this if it
            branches on a size, and both branches are valid.
    """
    settings = Settings(
        str(device),
        carried(state),
        dict(capacity or {}),
        in_place,
        threads,
        restore_timeout,
        poll_interval,
        seed,
        name_of(dtype),
        follower_threads,
        name_of(precision),
        dict(sizes_of(sizes)),
    )
    settings.options()
    graph, outline = read_graph(path, sizes)
    source = Source(outline, settings, graph.why_not_restorable())
    return source.start(graph, Version(0), bool(initial_weights))


def estimate(
    path: ModelFile,
    sizes: Mapping[str, int] | None = None,
    *,
    train: bool = False,
    device: str | DeviceInfo = "cpu",
    state: Mapping[str, str] | None = None,
    capacity: Mapping[str, int] | None = None,
    in_place: bool = False,
    dtype: object = "f32",
) -> Estimate:
    """The memory that `load` would take, with restores and runs at sizes such as `{"batch": 256}`.

    With `train`, it is that of a `Trainer` with its defaults. It takes none, and needs no GPU.
    """
    settings = Settings(
        str(device), carried(state), dict(capacity or {}), in_place, dtype=name_of(dtype)
    )
    try:
        graph = read_graph(path, None)[0]
    except Error as error:
        if not sizes or error.kind != "Unsupported":
            raise
        # The file may load only with its sizes fixed.
        graph, sizes = read_graph(path, sizes)[0], None
    if train and (state or capacity):
        raise ArgumentError("a trainer keeps no state, so `train` takes no `state` or `capacity`")
    if train:
        from steadygraph._trainer import Recipe

        graph = _native.Trainer.graph(graph, Recipe())
    else:
        graph = settings.with_state(graph)
    return Estimate._of(graph.estimate(settings.options(), sizes_of(sizes)))


class Model(_native.Runner, Restorable):
    """A graph, compiled once, whose weights can be replaced for ever at no cost in memory.

    `load` makes one. Runs never wait for a restore, and each output comes from exactly one version.
    Threads may share it, a forked child inherits it, and it pickles with its live weights.
    """

    __slots__ = ("__weakref__", "_core", "_followers", "_source", "_tensors")

    _source: Source
    _tensors: list[tuple[TensorInfo, ...]]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        raise TypeError("`steadygraph.load` makes a Model")

    @classmethod
    def _of(cls, core: _native.Core, source: Source) -> Self:
        _native.prepare_for_forks()
        model = super().__new__(cls, core)
        model._core, model._source, model._followers = core, source, []
        model._tensors = [tuple(tensors) for tensors in core.tensors()]
        return model

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What a run takes."""
        return self._tensors[0]

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What a run gives."""
        return self._tensors[1]

    @property
    def state(self) -> tuple[TensorInfo, ...]:
        """What a session keeps between runs, under the names that it had as inputs."""
        return self._tensors[2]

    @property
    def variables(self) -> tuple[TensorInfo, ...]:
        """The weights, under the names by which checkpoints feed them."""
        return self._tensors[3]

    @property
    def node_count(self) -> int:
        """The number of nodes in the graph. No restore changes it."""
        return self._core.node_count()

    @property
    def why_not_restorable(self) -> str | None:
        """Why restores of this file are refused, and the cure, if they are."""
        return self._source.why_not_restorable

    def snapshot(self) -> Self:
        """An independent model with a copy of the live weights, such as an opponent for self-play.

        It follows nothing, and shares the compiled programs. `copy.deepcopy` does the same.
        """
        return self._of(self._core.snapshot(), self._source)

    def trim(self) -> None:
        """Gives back the standby weights, the buffers of restores, and the arenas of `run`."""
        self._trim_sessions()
        self._core.trim()

    def __copy__(self) -> Self:
        return self.snapshot()

    def __deepcopy__(self, memo: object) -> Self:
        return self.snapshot()

    def __reduce__(self) -> tuple[Any, ...]:
        # A child that multiprocessing starts goes on following, as it would if it were forked. Any
        # other pickle may be a saved opponent, which must stay as it is.
        context = sys.modules.get("multiprocessing.context")
        is_for_child = context is not None and context.get_spawning_popen() is not None
        followers = [one for one in self._followers if is_for_child and not one.closed]
        followed = [(one._location, one._rules, one._shared) for one in followers]
        weights, version = self._core.weights()
        # Plain data, so that the classes here may change under a stored pickle.
        parts = asdict(self._source)
        parts |= {"weights": weights, "version": asdict(version), "followed": followed}
        parts |= {name: parts["settings"].pop(name) for name in OPTIONAL_PARTS}
        return unpickle, (PICKLE_FORMAT, parts)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(one.name for one in side) for side in self._tensors[:2])
        text = f"steadygraph.Model ({inputs}) -> ({outputs}), version {self.version}"
        precision = self._core.describe_precision()
        return f"<{text}>" if precision == "f32" else f"<{text}, precision {precision}>"


def unpickle(found: int, parts: dict[str, Any]) -> Model:
    """Stored pickles name this function, so it keeps its name and its place."""
    if found > PICKLE_FORMAT:
        raise of_kind(
            "Unsupported",
            f"it has version {found} of the pickled model format, and steadygraph "
            f"{_native.VERSION} reads up to version {PICKLE_FORMAT}; upgrade steadygraph",
        )
    optional = {name: parts[name] for name in OPTIONAL_PARTS if name in parts}
    settings = Settings(**parts["settings"], **optional)
    source = Source(parts["outline"], settings, parts["why_not_restorable"])
    model = source.start(source.graph(parts["weights"]), Version(**parts["version"]))
    for location, rules, shared in parts["followed"]:
        model._keep(Follower(model._core, location, rules, None, shared=shared, is_new=False))
    return model
