"""What transformers models declare about their own checkpoints, read without requiring it."""

import re
import sys
from collections.abc import Sequence

from torch import nn

from steadygraph._exporter.borrowing import identity

# Buffers that older checkpoints hold, in places where today's models have none.
ONCE_SAVED = ("rotary_emb.inv_freq", "position_ids")


def base_prefixes(module: nn.Module, variables: Sequence[Sequence[str]]) -> list[str]:
    """Prefixes of base models that hold, under one of its names, every variable of the graph."""
    prefixes = [
        f"{path}.{base}.".lstrip(".")
        for path, part in module.named_modules()
        if isinstance(base := getattr(part, "base_model_prefix", None), str) and base
    ]
    return [
        prefix
        for prefix in prefixes
        if variables and all(any(key.startswith(prefix) for key in keys) for keys in variables)
    ]


def saved_names(module: nn.Module, path: str = "") -> dict[str, str]:
    """The other name under which `save_pretrained` writes each key that it only renames."""
    saving = sys.modules.get("transformers.modeling_utils")
    revert = getattr(saving, "revert_weight_conversion", None)
    if saving is None or revert is None:
        return {}
    if not isinstance(module, saving.PreTrainedModel):
        found = (saved_names(child, f"{path}{name}.") for name, child in module.named_children())
        return {key: name for names in found for key, name in names.items()}
    state = module.state_dict()
    keys: dict[object, list[str]] = {}
    for key, tensor in state.items():
        keys.setdefault(identity(tensor), []).append(key)
    names: dict[object, list[str]] = {}
    for name, tensor in revert(module, dict(state)).items():
        if name in state and identity(tensor) != identity(state[name]):
            # One name then stands for two tensors, and no checkpoint says for which.
            return {}
        names.setdefault(identity(tensor), []).append(name)
    # Tied keys are one tensor, so it does not matter which of them gets which name.
    pairs = (zip(own, names.get(tensor, []), strict=False) for tensor, own in keys.items())
    return {path + key: path + name for some in pairs for key, name in some if name not in state}


def ignorable_keys(module: nn.Module) -> list[str]:
    """Wildcard patterns for the keys that `from_pretrained` passes over."""
    found = []
    for path, part in module.named_modules():
        if not hasattr(part, "_keys_to_ignore_on_load_unexpected"):
            continue
        expressions = sorted(part._keys_to_ignore_on_load_unexpected or ())
        buffers = [name for name, _ in part.named_buffers()]
        expressions += [f"{end}$" for end in ONCE_SAVED if any(b.endswith(end) for b in buffers)]
        prefix = f"{path}." if path else ""
        found += [prefix + pattern for text in expressions for pattern in wildcards(text)]
    return found


def wildcards(expression: str) -> list[str]:
    """Translates a regular expression for `re.search`. One too rich for that yields nothing."""
    if (rest := expression.removeprefix(r"(^|\.)")) != expression:
        return wildcards(f"^{rest}") + wildcards(rf"\.{rest}")
    text = expression[1:] if expression.startswith("^") else f".*{expression}"
    text = text[:-1] if text.endswith("$") else f"{text}.*"
    pieces = [piece.replace(r"\.", ".") for piece in re.split(r"(?:(?<!\\)\.[*+]|\\d\+)+", text)]
    return ["*".join(pieces)] if all(re.fullmatch(r"[\w.]*", piece) for piece in pieces) else []
