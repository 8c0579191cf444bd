"""Checks of an agent's settings, which name them as Stable-Baselines3 does."""

from __future__ import annotations

import ast
import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from steadygraph._errors import ArgumentError

Schedule: TypeAlias = float | str | Callable[[float], float]
"""A number, a function of the progress that remains from 1 to 0, or "lin_X" to fall from X to 0."""

LARGEST_FLOAT = 3e38
ACTIVATIONS = ("tanh", "relu", "elu", "leakyrelu", "gelu", "silu")
# Stable-Baselines3's settings that we lack, each with the value at which it does nothing.
ABSENT: dict[str, object] = {
    "use_sde": False,
    "sde_sample_freq": -1,
    "use_sde_at_warmup": False,
    "action_noise": None,
    "optimize_memory_usage": False,
    "n_steps": 1,
    "rollout_buffer_class": None,
    "rollout_buffer_kwargs": None,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": None,
    "_init_setup_model": True,
    "normalize_images": True,
    "optimizer_kwargs": None,
}


def number(name: str, value: object, least: float = 0, most: float = LARGEST_FLOAT) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        bounds = f" from {least:g}" * (least > -LARGEST_FLOAT)
        bounds += f" to {most:g}" if most < LARGEST_FLOAT else " up" * bool(bounds)
        raise ArgumentError(f"`{name}` must be a finite number{bounds}, and not {value!r}")
    return float(value)


def count(name: str, value: object, least: int = 1) -> int:
    """A whole float such as 1e6 counts too."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        whole = value if isinstance(value, numbers.Integral) else float(value)
        if least <= float(whole) <= 2**62 and whole == int(whole):
            return int(whole)
    raise ArgumentError(f"`{name}` must be a whole number from {least} up, and not {value!r}")


def env_count(given: object) -> int:
    """Stable-Baselines3 takes the environment in this place."""
    if isinstance(given, str) or callable(given) or hasattr(given, "step"):
        raise ArgumentError("the environment comes first, and then `n_envs`; no policy is needed")
    return count("n_envs", given)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"`{name}` must be True or False, and not {value!r}")
    return bool(value)


def norm_limit(value: object) -> float:
    """Infinity is the usual way to ask for no clipping."""
    return number("max_grad_norm", LARGEST_FLOAT if value == math.inf else value)


def typed(given: Any) -> Any:  # noqa: ANN401
    """The RL Zoo's YAML holds values as text, such as `3e-4` or `dict(activation_fn=nn.ReLU)`.

    Nothing is evaluated: a class becomes its name. Any other value is given back as it is.
    """

    def value_of(node: ast.expr) -> object:
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[]):
                return {keyword.arg: value_of(keyword.value) for keyword in node.keywords}
            case ast.Attribute():
                return node.attr
        return ast.literal_eval(node)

    try:
        return (
            value_of(ast.parse(given.strip(), mode="eval").body)
            if isinstance(given, str)
            else given
        )
    except (SyntaxError, ValueError, TypeError):
        return given


def schedule(name: str, given: Schedule) -> Callable[[float], float]:
    given = typed(given)
    if isinstance(given, str):
        start = suffix_number(name, given, "lin_")
        return lambda remaining: start * remaining
    if not callable(given):
        constant = number(name, given)
        return lambda remaining: constant
    number(name, given(1.0))
    return lambda remaining: number(name, given(remaining))


def suffix_number(name: str, text: str, prefix: str) -> float:
    try:
        value = float(text.removeprefix(prefix) if text.startswith(prefix) else "")
    except ValueError:
        raise ArgumentError(
            f"`{name}` is the text {text!r}; give a number, or text such as '{prefix}0.001'"
        ) from None
    return number(name, value)


def refuse_unknown(given: Mapping[str, object], known: Iterable[str], owner: str) -> None:
    known = list(known)
    for name, value in given.items():
        if name in known or (name in ABSENT and value == ABSENT[name]):
            continue
        if name in ABSENT:
            raise ArgumentError(f"`{name}={value!r}` is not supported by {owner}")
        if name == "n_timesteps":
            raise ArgumentError("`n_timesteps` is not a setting; pass it to `learn`")
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f"did you mean `{close[0]}`?" if close else f"it takes {', '.join(known)}"
        raise ArgumentError(f"`{name}` is not supported by {owner}; {hint}")


def mapping(name: str, given: object, known: Iterable[str]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"`{name}` must be a dict, and not {given!r}")
    refuse_unknown(given, known, f"`{name}`")
    return given


def normalization(given: object) -> dict[str, float | None]:
    """The limit of each thing that is normalised."""
    if (given := typed(given)) in (True, False):
        given = {"norm_obs": given, "norm_reward": given}
    own = mapping("normalize", given, ["norm_obs", "norm_reward", "clip_obs", "clip_reward"])
    return {
        f"clip_{what}": number(f"clip_{what}", own.get(f"clip_{what}", 10))
        if flag(f"norm_{what}", own.get(f"norm_{what}", True))
        else None
        for what in ("obs", "reward")
    }


def architecture(given: object, defaults: Mapping[str, Any], critic: str) -> dict[str, Any]:
    """Checks `policy_kwargs`. `critic` is the critic's key in a `net_arch` that is a dict."""
    known = {"net_arch": None, "features_extractor_kwargs": None, **defaults}
    own = {**known, **mapping("policy_kwargs", given or {}, known)}
    # A class of PyTorch's is known by its name, so that we need not import that.
    activation = str(getattr(own["activation_fn"], "__name__", own["activation_fn"]))
    if (plain := activation.lower().replace("_", "")) not in ACTIVATIONS:
        raise ArgumentError(f"`activation_fn` {activation} is not one of {', '.join(ACTIVATIONS)}")
    widths = ["features_dim", "cnn_output_dim"]
    features = mapping("features_extractor_kwargs", own["features_extractor_kwargs"] or {}, widths)
    arch = own["net_arch"]
    if critic and isinstance(arch, Mapping):
        parts = mapping("net_arch", arch, ["pi", critic])
        arch = [layer_widths(parts.get(key, [])) for key in ("pi", critic)]
    elif arch is not None:
        arch = [layer_widths(arch)] * 2
    return {
        "activation_fn": plain,
        "net_arch": arch and tuple(arch),
        "features_dim": next((count(*pair) for pair in features.items()), None),
        "ortho_init": flag("ortho_init", own.get("ortho_init", False)),
        "log_std_init": number("log_std_init", own.get("log_std_init", 0), -80, 80),
        "n_critics": count("n_critics", own.get("n_critics", 1)),
    }


def layer_widths(given: object) -> list[int]:
    if not isinstance(given, list | tuple):
        raise ArgumentError(f"`net_arch` must be a list of widths, and not {given!r}")
    return [count("net_arch", width) for width in given]
