"""Rollouts for TRL's `GRPOTrainer`, from a copy of its model that is kept in step with it.

trainer = GRPOTrainer(model, reward_funcs=reward, rollout_func=steadygraph.trl.rollout_func, ...)
"""

from __future__ import annotations

import copy
import itertools
import math
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from steadygraph._errors import ArgumentError
from steadygraph._language_model import LanguageModel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from trl import GRPOTrainer

__all__ = ["Rollouts", "rollout_func"]


class Rollouts:
    """A `rollout_func`. Each call restores the trainer's weights and generates with its settings.

    Args:
        model: The copy that generates. By default one is made at a trainer's first call, on the
            trainer's device.
        options: Arguments of `LanguageModel` for that one, such as `dtype` or `threads`.
    """

    def __init__(self, model: LanguageModel | None = None, **options: Any) -> None:  # noqa: ANN401
        if model is not None and options:
            raise ArgumentError("give a model, or the options to make one with, and not both")
        self._model, self._options = model, options
        self._copies: weakref.WeakKeyDictionary[Any, LanguageModel] = weakref.WeakKeyDictionary()

    def __call__(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        _check_settings(trainer)
        model = self._in_step_with(trainer)
        # The trainer repeats each prompt, and its repeats can share one reading of it.
        runs = [(ids, len(list(run))) for ids, run in itertools.groupby(_ids(prompts, trainer))]
        n = math.gcd(*(count for _, count in runs))
        distinct = [ids for ids, count in runs for _ in range(count // n)]
        completions = model.generate(
            distinct,
            n=n,
            max_tokens=trainer.max_completion_length,
            temperature=trainer.temperature,
            top_p=trainer.top_p,
            top_k=trainer.top_k if (trainer.top_k or 0) > 0 else None,
            # The trainer's own tokens end a completion, so that it can tell which were cut short.
            stop=getattr(trainer, "eos_token_ids", None) or [trainer.processing_class.eos_token_id],
            ignore_eos=True,
            # The trainer seeds, saves and resumes this generator, differently in each process.
            seed=torch.randint(2**63 - 1, (len(distinct),)),
        )
        return {
            "prompt_ids": [one.prompt_ids for one in completions],
            "completion_ids": [one.token_ids for one in completions],
            "logprobs": [one.logprobs for one in completions],
        }

    def _in_step_with(self, trainer: GRPOTrainer) -> LanguageModel:
        trained = trainer.accelerator.unwrap_model(trainer.model)
        weights, model = _weights(trained), self._model or self._copies.get(trainer)
        if model is None:
            model = self._copies[trainer] = _copy(trained.config, weights, self._options)
        if model.device == "cpu":
            weights = {name: tensor.cpu() for name, tensor in weights.items()}
        report = model.restore(weights, step=trainer.state.global_step)
        # The merged weights are f32, so only a narrower model converts them.
        if hasattr(trained, "peft_config") and "f32" in report.converted.values():
            raise ArgumentError('rounding would lose small updates of LoRA; use dtype="f32"')
        return model


rollout_func = Rollouts()
"""`Rollouts` with its defaults."""


def _check_settings(trainer: GRPOTrainer) -> None:
    unsupported = {
        "min_p": trainer.min_p,
        "repetition_penalty": trainer.repetition_penalty != 1,
        "generation_kwargs": trainer.args.generation_kwargs,
        "tools": getattr(trainer, "tools", None),
        "max_completion_length=None": trainer.max_completion_length is None,
    }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise ArgumentError(f"steadygraph's rollouts do not support {', '.join(used)}")


def _ids(prompts: list[Any], trainer: GRPOTrainer) -> list[list[int]]:
    """The trainer's tokenizer reads them, since it may have a template or tokens of its own."""
    tokenizer = trainer.processing_class
    if isinstance(prompts[0], str):
        # A prompt that was rendered beforehand has its first token already.
        has_start = tokenizer.bos_token is not None and prompts[0].startswith(tokenizer.bos_token)
        return tokenizer(prompts, add_special_tokens=not has_start)["input_ids"]
    return tokenizer.apply_chat_template(
        prompts,
        chat_template=getattr(trainer, "chat_template", None),
        add_generation_prompt=True,
        return_dict=True,
        **trainer.chat_template_kwargs,
    )["input_ids"]


@torch.no_grad()
def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The weights under transformers' names, with any LoRA merged into copies in f32."""
    if not hasattr(model, "peft_config"):
        return dict(model.state_dict())
    weights, base = {}, model.get_base_model()
    for name, tensor in base.state_dict().items():
        # Of a module that is trained in full, PEFT keeps the original and a copy for each adapter.
        plain = name.replace(f".modules_to_save.{model.active_adapter}.", ".")
        if not any(part in plain for part in (".lora_", ".original_module.", ".modules_to_save.")):
            weights[plain.replace(".base_layer.", ".")] = tensor
    for name, layer in base.named_modules():
        if not hasattr(layer, "base_layer") or layer.merged or layer.disable_adapters:
            continue
        is_plain = isinstance(layer.base_layer, torch.nn.Linear) and hasattr(layer, "lora_A")
        if not is_plain or getattr(layer, "lora_variant", None) or any(layer.lora_bias.values()):
            raise ArgumentError(f"`{name}` is not plain LoRA on a linear layer")
        for adapter in set(layer.active_adapters) & set(layer.lora_A):
            a, b = (factor[adapter].weight.float() for factor in (layer.lora_A, layer.lora_B))
            key = f"{name}.weight"
            weights[key] = torch.addmm(weights[key].float(), b, a, alpha=layer.scaling[adapter])
    return weights


def _copy(
    config: PreTrainedConfig, weights: dict[str, torch.Tensor], options: dict[str, Any]
) -> LanguageModel:
    """The trained model may have no folder, or differ from the one that it came from."""
    from safetensors.torch import save_file

    device = next(iter(weights.values())).device
    saved = {name: tensor.contiguous() for name, tensor in weights.items()}
    config, head = copy.deepcopy(config), weights.get("lm_head.weight")
    # PEFT may have parted an output layer from the embedding, to train it.
    config.tie_word_embeddings = (
        head is None or head.data_ptr() == weights["model.embed_tokens.weight"].data_ptr()
    )
    if config.tie_word_embeddings:
        saved.pop("lm_head.weight", None)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(saved, Path(folder) / "model.safetensors")
        return LanguageModel(
            folder, **{"device": str(device) if device.type == "cuda" else "cpu", **options}
        )
