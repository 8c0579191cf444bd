"""The `.zip` of a Stable-Baselines3 model, whose settings decide what its weights compute."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Collection, Mapping
from typing import Any

from steadygraph._errors import RestoreError
from steadygraph._rules import Location, Rules, names

SERIALIZED = ":serialized:"


def settings_of(checkpoint: Location) -> dict[str, Any] | None:
    """Gives None for any other checkpoint, and for a damaged one, which the restore refuses."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            settings = json.loads(archive.read("data"))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        return None
    return settings if isinstance(settings, dict) and "policy_class" in settings else None


def check(
    settings: Mapping[str, Any], activation: str | None, usual: str, weights: Collection[str]
) -> None:
    """Refuses weights that fit the agent's shapes, and would act otherwise than they learnt to.

    `activation` is the agent's, and `usual` is the algorithm's default.
    """
    # A class is stored as its `repr`, such as <class 'torch.nn.modules.activation.ReLU'>.
    stored = str((settings.get("policy_kwargs") or {}).get("activation_fn", usual))
    theirs = stored.rpartition(".")[2].strip("'>").lower()
    if activation not in (None, theirs):
        raise mismatch(
            f"the model's `activation_fn` is {theirs}, and this agent's is {activation}; "
            "set it in `policy_kwargs`"
        )
    # Only PPO keeps the raw and the normalised form of the same observation.
    seen, raw = (settings.get(key) or {} for key in ("_last_obs", "_last_original_obs"))
    was_normalized = "n_epochs" in settings and raw and raw.get(SERIALIZED) != seen.get(SERIALIZED)
    if was_normalized and not any(name.startswith("obs_rms") for name in weights):
        raise mismatch(
            "the model learnt under `VecNormalize`, whose statistics its file lacks; make the "
            "agent with `normalize=True`, and restore the file with `keep=['obs_rms', 'ret_rms']` "
            "and the statistics with `only='obs_rms'`"
        )


def mismatch(message: str) -> RestoreError:
    error = RestoreError(message)
    error.kind = "Mismatch"
    return error


def with_its_rules(rules: Rules, weights: Collection[str]) -> Rules:
    """Adds the rules for the few names that differ."""
    rules = rules.copy()
    if any(name.startswith("target.q_net.") for name in weights):
        rules["rename"] = {"q_net_target": "target.q_net", **(rules.get("rename") or {})}
    # The entropy's weight is not in `policy.pth`.
    if "log_ent_coef" in weights:
        rules["keep"] = ["log_ent_coef", *names(rules.get("keep"))]
    return rules
