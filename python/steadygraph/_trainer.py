"""Training steps on a loaded model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, get_args

from steadygraph import _native
from steadygraph._errors import ArgumentError, Error, ModelError, of_restore, quoted
from steadygraph._model import name_of
from steadygraph._records import Outputs, RestoreReport, Usage, Version
from steadygraph._restorable import restore_into
from steadygraph._rules import CheckpointFile, Location, Names, Rules, names, whole_number

if TYPE_CHECKING:
    from collections.abc import Sequence

    from steadygraph._model import Model, Weights
    from steadygraph._publisher import Publisher

Loss = Literal["mse", "huber", "cross_entropy"]
Optimizer = Literal["adam", "adamw", "sgd", "rmsprop"]


@dataclass(frozen=True)
class Objective:
    """The position of an output, and the optimizer for its loss."""

    output: int = 0
    optimizer: Optimizer = "adam"
    momentum: float | None = None
    square_decay: float | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    only: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Recipe:
    """What the extension builds the steps from. With no `loss`, the outputs are the losses."""

    loss: Loss | None = "mse"
    objectives: tuple[Objective, ...] = (Objective(),)
    targets: tuple[tuple[str, str], ...] = ()


def position(what: str, name: str, known: Sequence[str]) -> int:
    if name not in known:
        raise ArgumentError(f"no {what} `{name}` among {quoted(known)}")
    return known.index(name)


def objective_of(model: Model, output: str, settings: dict[str, Any], is_loss: bool) -> Objective:
    position("output of floats", output, [it.name for it in model.outputs if it.dtype.kind == "f"])
    position("optimizer", settings["optimizer"], get_args(Optimizer))
    index = [one.name for one in model.outputs].index(output)
    if is_loss and any(length != 1 for length in model.outputs[index].shape):
        shape = ", ".join(map(str, model.outputs[index].shape))
        raise ArgumentError(f"a loss is one number, and `{output}` is [{shape}]; return its mean")
    return Objective(index, **{**settings, "only": names(settings["only"])})


class Trainer:
    """Trains a private copy of a model's live weights.

    With `minimize`, an output of the model is the loss, so a loss is any PyTorch module that you
    export. With `loss`, an output approaches a target that each step is given.

    The model is not changed: hand it the result with `model.restore(trainer.weights())`, or through
    `publish`. A trainer is for one thread at a time. Each optimizer computes what its namesake in
    `torch.optim` does, with the same defaults.

    Args:
        model: It gives the graph, the device, the precision, the threads and the seed too.
        loss: The mean over all terms: "mse", which is the default; "huber", with a delta of 1; or
            "cross_entropy", which takes logits with the classes last, and integer labels.
        lr: The learning rate. Assigning to `trainer.lr` compiles nothing.
        minimize: The name of the output that is the loss. For several losses with an optimizer
            each, a mapping from each name to the settings in which it differs from the arguments
            here, as in `{"critic_loss": {"only": "critic"}, "actor_loss": {"only": "actor"}}`.
        targets: Maps the name of each target network to that of the network which it follows. No
            optimizer trains it, and `move_targets` moves it.
        output: The output that `loss` is of. The default is the first of floats.
        momentum: Also Adam's first beta.
        square_decay: Adam's second beta, and RMSprop's alpha.
        clip_norm: Scales the gradients down together to at most this norm.
        only: Trains just the variables under these names.
        precision: Replaces the model's. The weights and the optimizer's state stay in float32.

    Attributes:
        lr: The learning rate. If `minimize` is a mapping, it is a dict with one for each loss.
        outputs: With `minimize`, the last step's outputs other than the losses, from before its
            update.
    """

    def __init__(
        self,
        model: Model,
        loss: Loss | None = None,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        *,
        minimize: str | Mapping[str, Mapping[str, Any]] | None = None,
        targets: Mapping[str, str] | None = None,
        output: str | None = None,
        momentum: float | None = None,
        square_decay: float | None = None,
        epsilon: float | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        only: Names = None,
        precision: object = None,
    ) -> None:
        if model.state:
            raise ArgumentError("a trainer keeps no state; load the model without `state`")
        floats = [one.name for one in model.outputs if one.dtype.kind == "f"]
        if not floats:
            raise ModelError("the model has no output of floats to train on")
        if minimize is None:
            loss, minimize = loss or "mse", floats[0] if output is None else output
            position("loss", loss, get_args(Loss))
        elif loss is not None or output is not None:
            raise ArgumentError(
                "`minimize` names the loss itself, so leave `loss` and `output` out"
            )
        losses = {minimize: {}} if isinstance(minimize, str) else minimize
        if not (losses and isinstance(losses, Mapping)) or not all(
            isinstance(own, Mapping) for own in losses.values()
        ):
            raise ArgumentError(
                "`minimize` is an output's name, or maps such names to their settings, as in "
                "{'critic_loss': {'only': 'critic'}, 'actor_loss': {'only': 'actor'}}"
            )
        common = {
            "optimizer": optimizer,
            "lr": lr,
            "momentum": momentum,
            "square_decay": square_decay,
            "epsilon": epsilon,
            "weight_decay": weight_decay,
            "clip_norm": clip_norm,
            "only": names(only),
        }
        objectives, rates = [], {}
        for name, own in losses.items():
            for key in own:
                position("setting", key, list(common))
            chosen: dict[str, Any] = {**common, **own}
            rates[name] = chosen.pop("lr")
            objectives.append(objective_of(model, name, chosen, is_loss=loss is None))
        self._recipe = Recipe(loss, tuple(objectives), tuple((targets or {}).items()))
        self._losses = list(losses)
        settings = model._source.settings
        if precision is not None:
            settings = replace(settings, precision=name_of(precision))
        options = settings.options()
        graph = _native.Trainer.graph(model._source.graph(model.weights()), self._recipe)
        self._inner = _native.Trainer(graph, options)
        self.lr: Any = lr if isinstance(minimize, str) else rates
        self.outputs = Outputs()
        self.outputs.version = Version(0, 0)

    @property
    def steps(self) -> int:
        """The number of steps so far, those before a resume included."""
        return self._inner.steps()

    @property
    def precision(self) -> str:
        """That of its products, which is "f32" on a device that lacks the one asked for."""
        return self._inner.precision()

    def step(self, inputs: object, target: object = None, *, minimize: str | None = None) -> float:
        """Takes one step on inputs as `Model.run` takes them, and gives the loss before it.

        Args:
            inputs: All of the model's inputs.
            target: What the output should be, for a trainer with a `loss`.
            minimize: Which loss to step on, for a trainer with several.

        Raises:
            NonFiniteError: The loss or a gradient is not finite. Nothing changed.
        """
        if (target is None) != (self._recipe.loss is None):
            raise TypeError(
                f"a step on the loss {self._recipe.loss!r} needs a `target`"
                if target is None
                else "the model computes the loss, so pass any target among its inputs"
            )
        if minimize is None and len(self._losses) > 1:
            raise ArgumentError(f"say which of {quoted(self._losses)} to step on, with `minimize=`")
        index = 0 if minimize is None else position("loss", minimize, self._losses)
        rate = self.lr[self._losses[index]] if isinstance(self.lr, dict) else self.lr
        loss, others = self._inner.step(index, inputs, target, rate)
        if others is not None:
            self.outputs = others
        return loss

    def move_targets(self, tau: float = 1.0) -> None:
        """Moves each of the `targets` this fraction of the way to its source; 1 copies it."""
        if not self._recipe.targets:
            raise ArgumentError("the trainer has no `targets`, such as {'critic_target': 'critic'}")
        if not 0 <= tau <= 1:
            raise ArgumentError(f"`tau` must be from 0 to 1, and not {tau}")
        self._inner.move_targets(tau)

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

    def restore(
        self, checkpoint: CheckpointFile | Mapping[str, Any], **rules: Unpack[Rules]
    ) -> RestoreReport:
        """Takes just the weights from any checkpoint or mapping, with the rules of `Model.restore`.

        So two trainers can share weights: `actor.restore(critic.weights(), only="critic")`.
        """
        return restore_into(self._inner.restore, self._inner.assign, checkpoint, rules)

    def memory(self) -> Usage:
        """Every block of memory that the trainer holds."""
        return self._inner.memory()

    def trim(self) -> None:
        """Gives the arenas back. The next step takes what it needs."""
        self._inner.trim()

    def __repr__(self) -> str:
        precision = self._inner.describe_precision()
        return f"<steadygraph.Trainer at step {self.steps}, precision {precision}>"
