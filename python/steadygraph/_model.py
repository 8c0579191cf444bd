"""A compiled graph with its weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, replace
from typing import TYPE_CHECKING, Any, Self, Unpack

from steadygraph import _native
from steadygraph._devices import DeviceInfo
from steadygraph._errors import ArgumentError, Error, of_kind, of_restore
from steadygraph._follower import Follower, OnRestore
from steadygraph._records import RestoreReport, TensorInfo, Usage, Version
from steadygraph._rules import Location, Rules, listed, whole_number
from steadygraph.memory import Estimate

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Weights = dict[str, NDArray[Any]]

PICKLE_FORMAT = 1
# The format fixes the keys of `settings`, and lets the parts gain optional ones.
OPTIONAL_PARTS = ("seed", "dtype", "follower_threads", "precision")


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
        return _native.Graph.fill(self.outline, list(weights.items()))


def load(
    path: Location,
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
) -> Model:
    """Compiles an ONNX file, with its own weights as version 0.

    Args:
        path: The file. It is not read again.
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
    )
    settings.options()
    graph, outline = _native.Graph.load(path)
    source = Source(outline, settings, graph.why_not_restorable())
    return source.start(graph, Version(0), bool(initial_weights))


def estimate(
    path: Location,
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
    graph = _native.Graph.load(path)[0]
    if train and (state or capacity):
        raise ArgumentError("a trainer keeps no state, so `train` takes no `state` or `capacity`")
    if train:
        from steadygraph._trainer import Recipe

        graph = _native.Trainer.graph(graph, Recipe())
    else:
        graph = settings.with_state(graph)
    return Estimate._of(graph.estimate(settings.options(), sizes_of(sizes)))


class Model(_native.Runner):
    """A graph, compiled once, whose weights can be replaced for ever at no cost in memory.

    `load` makes one. Runs never wait for a restore, and each output comes from exactly one version.
    Threads may share it, a forked child inherits it, and it pickles with its live weights.
    """

    __slots__ = ("__weakref__", "_core", "_followers", "_source", "_tensors")

    _core: _native.Core
    _followers: list[Follower]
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
    def version(self) -> Version:
        """The version that a run which starts now will use."""
        return self._core.version()

    @property
    def device(self) -> str:
        """Where the weights live and the graph runs."""
        return self._core.device()

    @property
    def precision(self) -> str:
        """That of its products, which is "f32" on a device that lacks the one asked for."""
        return self._core.precision()

    @property
    def node_count(self) -> int:
        """The number of nodes in the graph. No restore changes it."""
        return self._core.node_count()

    @property
    def why_not_restorable(self) -> str | None:
        """Why restores of this file are refused, and the cure, if they are."""
        return self._source.why_not_restorable

    def restore(
        self,
        checkpoint: Location | Mapping[str, Any],
        *,
        step: int | None = None,
        **rules: Unpack[Rules],
    ) -> RestoreReport:
        """Replaces the weights, as one new version. They are copied, and nothing is kept.

        Args:
            checkpoint: A file, a folder (its newest) or an `s3://` URL; or a mapping of arrays or
                tensors, such as a `state_dict()`.
            step: The step of a mapping's version. A file tells its own.
            rules: Every variable must be fed and every key used, except as `select`, `rename`,
                `tie`, `only`, `ignore`, `keep`, `transpose` and `allow_infinite` declare.

        Raises:
            RestoreError: It was refused, and the old weights serve on.
        """
        declared = listed(rules)
        if hasattr(checkpoint, "state_dict") and not isinstance(checkpoint, Mapping):
            kind = type(checkpoint).__name__
            raise TypeError(
                f"expected a path or a mapping, and got a {kind}; pass its `state_dict()`"
            )
        if step is not None:
            step = whole_number("step", step)
            if not isinstance(checkpoint, Mapping):
                raise ArgumentError("`step` is for a mapping; a file tells its own")
        try:
            if not isinstance(checkpoint, Mapping):
                return self._core.restore(checkpoint, declared)
            from steadygraph._arrays import flatten

            return self._core.assign(list(flatten(checkpoint)), declared, step)
        except Error as cause:
            raise of_restore(cause) from cause.__cause__

    def follow(
        self,
        location: Location,
        *,
        wait: float | None = None,
        on_restore: OnRestore | None = None,
        shared: bool = False,
        **rules: Unpack[Rules],
    ) -> Follower:
        """Restores the newest checkpoint of a location, and keeps doing so in the background.

        The model keeps the follower, so a bare call is enough. An earlier one that feeds any of
        the same variables is closed.

        Args:
            location: A folder, one file that is rewritten, or an `s3://` URL. It need not exist.
            wait: The seconds to wait for the first checkpoint, so that nothing runs on untrained
                weights. By default it does not wait.
            on_restore: Called with the `RestoreReport` of each restore, on the follower's thread.
                For a restore that this call makes itself, it is called before this returns.
            shared: Holds the weights once for all of this user's processes that follow the location
                so, with the same model and rules. One restores, and all switch. Any may be killed
                or stopped at any time. It needs Linux.
            rules: Those of `restore`.

        Raises:
            RestoreError: The checkpoint that is there has other names or shapes than the model, or
                none was restored within `wait`. All else shows in the follower's `status`.
        """
        if wait is not None and not wait >= 0:
            raise ArgumentError(f"`wait` must be a number of seconds, and not {wait}")
        if on_restore is not None and not callable(on_restore):
            raise TypeError(f"`on_restore` must be a function, not a {type(on_restore).__name__}")
        declared = listed(rules)
        try:
            follower = Follower(
                self._core,
                location,
                declared,
                on_restore,
                wait=wait,
                shared=bool(shared),
                is_new=True,
            )
        except Error as cause:
            raise of_restore(cause) from None
        return self._keep(follower)

    def _keep(self, follower: Follower) -> Follower:
        self._followers = [*(other for other in self._followers if not other.closed), follower]
        return follower

    def weights(self) -> Weights:
        """A copy of the live weights by name, all of one version. Floats are float32.

        That is so for any `dtype`, since NumPy has no bfloat16, and widening loses nothing.
        """
        return self._core.weights()[0]

    def snapshot(self) -> Self:
        """An independent model with a copy of the live weights, such as an opponent for self-play.

        It follows nothing, and shares the compiled programs. `copy.deepcopy` does the same.
        """
        return self._of(self._core.snapshot(), self._source)

    def memory(self) -> Usage:
        """Every block of memory that the model and its sessions hold."""
        return self._core.memory()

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
