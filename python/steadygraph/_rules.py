"""How a checkpoint's keys are matched with a model's variables."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import TypedDict

from steadygraph._errors import ArgumentError

Location = str | os.PathLike[str]
CheckpointFile = Location | bytes | bytearray
Names = str | Iterable[str] | None
Rule = tuple[str, str, str]


class Rules(TypedDict, total=False):
    """A name is whole or a leading part, as `fc1` is of `fc1.weight`. `*` stands for any text."""

    select: str | None
    """The branch of a nested checkpoint, or any prefix, to take."""
    rename: Mapping[str, str] | None
    """Maps a prefix of the keys to one of the variables."""
    tie: Mapping[str, str] | None
    """Maps a key to the variable that it is another name for."""
    only: Names
    """The variables to restore. The others keep their values, and other keys are passed over."""
    ignore: Names
    """Keys that the model does not use."""
    keep: Names
    """Variables that keep their values."""
    transpose: Names
    """Keys that are stored as `[in, out]` or `[height, width, in, out]`."""
    allow_infinite: Names
    """Variables that may hold infinities, as masks do."""


def names(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def listed(rules: Mapping[str, object]) -> list[Rule]:
    """As the extension takes them."""
    found: list[Rule] = []
    for rule, given in rules.items():
        if rule not in Rules.__annotations__:
            raise TypeError(f"`{rule}` is not one of {', '.join(Rules.__annotations__)}")
        if given is None:
            continue
        if rule in ("rename", "tie"):
            if not isinstance(given, Mapping):
                raise TypeError(f"`{rule}` maps the checkpoint's names to the model's")
            found += [(rule, key, variable) for key, variable in given.items()]
        elif isinstance(given, Iterable) and (rule != "select" or isinstance(given, str)):
            each = names(given)
            # Without the rule, everything would be restored.
            if rule == "only" and not each:
                raise ArgumentError("`only` names no variable")
            found += [(rule, name, "") for name in each]
        else:
            raise TypeError(f"`{rule}` takes names, and not {type(given).__name__}")
    return found


def whole_number(name: str, number: int, least: int = 0) -> int:
    if not least <= (number := operator.index(number)) < 2**64:
        raise ArgumentError(f"`{name}` must be from {least} up, and below 2**64, and not {number}")
    return number
