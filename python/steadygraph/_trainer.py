"""Training steps on a loaded model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Unpack, get_args

from steadygraph import _native
from steadygraph._errors import ArgumentError, Error, ModelError, of_restore, quoted
from steadygraph._model import name_of
from steadygraph._records import Outputs, RestoreReport, Usage
from steadygraph._rules import Location, Names, Rules, listed, names, whole_number

if TYPE_CHECKING:
    from collections.abc import Sequence

    from steadygraph._model import Model, Weights
    from steadygraph._publisher import Publisher

Loss = Literal["mse", "huber", "cross_entropy"]
Optimizer = Literal["adam", "adamw", "sgd", "rmsprop"]


@dataclass(frozen=True)
class Recipe:
    """What the extension builds a step from."""

    loss: Loss = "mse"
    output: int = 0
    optimizer: Optimizer = "adam"
    momentum: float | None = None
    square_decay: float | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    only: list[str] = field(default_factory=list)


def position(what: str, name: str, known: Sequence[str]) -> int:
    if name not in known:
        raise ArgumentError(f"no {what} `{name}` among {quoted(known)}")
    return known.index(name)


class Trainer:
    """Trains a private copy of a model's live weights, so that one output approaches a target.

    The model is not changed: hand it the result with `model.restore(trainer.weights())`, or through
    `publish`. A trainer is for one thread at a time. Each optimizer computes what its namesake in
    `torch.optim` does, with the same defaults.

    Args:
        model: It gives the graph, the device, the precision, the threads and the seed too.
        loss: The mean over all terms. "cross_entropy" takes logits with the classes last, and
            integer labels; "huber" has a delta of 1.
        output: The output that the loss is of. The default is the first of floats.
        lr: The learning rate. Assigning to `trainer.lr` compiles nothing.
        momentum: Also Adam's first beta.
        square_decay: Adam's second beta, and RMSprop's alpha.
        clip_norm: Scales the gradients down together to at most this norm.
        only: Trains just the variables under these names.
        precision: Replaces the model's. The weights and the optimizer's state stay in float32.
    """

    def __init__(
        self,
        model: Model,
        loss: Loss = "mse",
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        *,
        output: str | None = None,
        momentum: float | None = None,
        square_decay: float | None = None,
        epsilon: float | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        only: Names = None,
        precision: object = None,
    ) -> None:
        position("loss", loss, get_args(Loss))
        position("optimizer", optimizer, get_args(Optimizer))
        if model.state:
            raise ArgumentError("a trainer keeps no state; load the model without `state`")
        floats = [one.name for one in model.outputs if one.dtype.kind == "f"]
        if not floats:
            raise ModelError("the model has no output of floats to train on")
        output = floats[0 if output is None else position("output of floats", output, floats)]
        recipe = Recipe(
            loss=loss,
            output=[one.name for one in model.outputs].index(output),
            optimizer=optimizer,
            momentum=momentum,
            square_decay=square_decay,
            epsilon=epsilon,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
            only=names(only),
        )
        settings = model._source.settings
        if precision is not None:
            settings = replace(settings, precision=name_of(precision))
        options = settings.options()
        graph = _native.Trainer.graph(model._source.graph(model.weights()), recipe)
        self._inner = _native.Trainer(graph, options)
        self.lr = lr

    @property
    def steps(self) -> int:
        """The number of steps so far, those before a resume included."""
        return self._inner.steps()

    @property
    def precision(self) -> str:
        """That of its products, which is "f32" on a device that lacks the one asked for."""
        return self._inner.precision()

    def step(self, inputs: object, target: object) -> float:
        """Takes one step on inputs as `Model.run` takes them, and gives the loss before it.

        Raises:
            NonFiniteError: The loss or a gradient is not finite. Nothing changed.
        """
        return self._inner.step(inputs, target, self.lr)

    def run(self, inputs: object) -> Outputs:
        """As `Model.run`, on the trainer's weights. The version's step is `steps`."""
        return self._inner.run(inputs)

    def weights(self) -> Weights:
        """A copy of the weights by name, without the optimizer's state."""
        return self._inner.weights()

    def seed(self, seed: int) -> None:
        """Restarts the random draws."""
        self._inner.seed(whole_number("seed", seed))

    def save(self, path: Location) -> None:
        """Writes the weights, the optimizer and the step atomically. The model restores from it."""
        self._inner.save(path)

    def publish(self, publisher: Publisher) -> str:
        """Publishes what `save` writes as step `steps`, and gives the file's path."""
        return self._inner.publish(publisher._inner, True)

    def publish_weights(self, publisher: Publisher) -> str:
        """Publishes the weights alone, for workers: with Adam, a third of the bytes.

        Nothing can resume from them, so call `publish` now and then, in its place or after it at
        the same step. Weights alone never push those checkpoints out of the folder.
        """
        return self._inner.publish(publisher._inner, False)

    def resume(self, checkpoint: Location) -> None:
        """Goes on bit for bit from a trainer's checkpoint or a folder's newest. `lr` is kept.

        In a folder, it passes over later files of `publish_weights`.
        """
        try:
            self._inner.resume(checkpoint)
        except Error as cause:
            raise of_restore(cause) from None

    def restore(self, checkpoint: Location, **rules: Unpack[Rules]) -> RestoreReport:
        """Takes just the weights from any checkpoint's file, with the rules of `Model.restore`."""
        try:
            return self._inner.restore(checkpoint, listed(rules))
        except Error as cause:
            raise of_restore(cause) from None

    def memory(self) -> Usage:
        """Every block of memory that the trainer holds."""
        return self._inner.memory()

    def trim(self) -> None:
        """Gives the arenas back. The next step takes what it needs."""
        self._inner.trim()

    def __repr__(self) -> str:
        precision = self._inner.describe_precision()
        return f"<steadygraph.Trainer at step {self.steps}, precision {precision}>"
