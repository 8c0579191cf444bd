"""Generating and scoring with a language model whose weights are replaced in flight."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

from steadygraph import _native
from steadygraph._devices import DeviceInfo
from steadygraph._errors import InputError
from steadygraph._model import Settings, name_of
from steadygraph._records import Completion
from steadygraph._restorable import Restorable
from steadygraph._rules import Location, whole_number

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class LanguageModel(Restorable):
    """A Llama, Mistral, Qwen2, Qwen3 or SmolLM3 model, whose weights are replaced between tokens.

    `restore` and `follow` also take a PEFT LoRA adapter, which is merged with the last whole
    checkpoint. Calls from several threads are batched together. It needs no PyTorch.

    Args:
        folder_or_name: What `save_pretrained` wrote, or a model's name on the Hugging Face Hub.
        device: "cpu", "cuda" or "cuda:N".
        dtype: The type that the weights are stored in: "auto" for the checkpoint's own, or "f32",
            "bf16" or "f16". Under an adapter they are f32, as activations and logits always are.
        threads: The most for a step or a restore. The default is one per core.
        precision: With "bf16" or "tf32", a GPU uses its tensor cores.
        max_step_tokens: The most tokens in a step; longer prompts are read in chunks.
        max_sequences: The most sequences that run at once; others wait.
        cache_limit: The most memory for keys and values, in bytes or as in "2GiB". By default it
            is what the memory budget leaves.
        in_place, restore_timeout, poll_interval, follower_threads: As for `steadygraph.load`.
    """

    def __init__(
        self,
        folder_or_name: Location,
        device: str | DeviceInfo = "cpu",
        dtype: object = "auto",
        threads: int | None = None,
        *,
        precision: object = "f32",
        max_step_tokens: int | None = None,
        max_sequences: int | None = None,
        cache_limit: int | str | None = None,
        in_place: bool = False,
        restore_timeout: float = 10.0,
        poll_interval: float | None = None,
        follower_threads: int | None = None,
    ) -> None:
        options = Settings(
            str(device),
            state={},
            capacity={},
            in_place=in_place,
            threads=threads,
            restore_timeout=restore_timeout,
            poll_interval=poll_interval,
            follower_threads=follower_threads,
            precision=name_of(precision),
        ).options()
        if isinstance(cache_limit, str):
            cache_limit = _native.parse_size(cache_limit)
        limits = [
            optional_number("max_step_tokens", max_step_tokens),
            optional_number("max_sequences", max_sequences),
            optional_number("cache_limit", cache_limit),
        ]
        stored = None if name_of(dtype) == "auto" else name_of(dtype)
        _native.prepare_for_forks()
        self._model = _native.LanguageModel(folder_or_name, options, stored, limits)
        self._core, self._followers, self._name = self._model.core(), [], str(folder_or_name)

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its completion may have together."""
        return self._model.context_length()

    def generate(
        self,
        prompts: str | Iterable[Prompt],
        n: int = 1,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: str | int | Iterable[str | int] | None = (),
        ignore_eos: bool = False,
        seed: int | Iterable[int] | None = None,
        *,
        top_logprobs: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Gives a flat list of `n` completions for each prompt in turn.

        With a seed, a completion is the same alone or in any batch. Ctrl-C ends the call.

        Args:
            prompts: Each is a text, a list of token ids, or a list of chat messages.
            temperature: Divides the logits, for the log-probabilities too. 0 is greedy.
            top_p, top_k: Draw only from the likeliest tokens. They change no log-probability.
                A `top_k` of 0 or -1 is off, as in TRL and vLLM.
            stop: Strings and token ids that end a completion. Its text ends before them.
            ignore_eos: Goes on past the model's end-of-sequence tokens.
            seed: One number, or one for each prompt. Equal prompts with equal seeds get equal
                completions; the `n` of one prompt differ.
            top_logprobs: Also reports this many of the likeliest tokens at each position.
            chat_template_kwargs: Further variables for the template, such as `tools`.
        """
        given = [native_prompt(one, chat_template_kwargs) for one in each_prompt(prompts)]
        stops = [] if stop is None else plain(stop)
        stops = [stops] if isinstance(stops, str | int) else list(stops)
        settings = {
            "n": whole_number("n", n, 1),
            "max_tokens": whole_number("max_tokens", max_tokens, 1),
            "temperature": float(temperature),
            "top_p": float(top_p),
            "top_k": None if top_k in (0, -1) else optional_number("top_k", top_k),
            "top_logprobs": whole_number("top_logprobs", top_logprobs),
            "stop": [one for one in stops if isinstance(one, str)],
            "stop_token_ids": token_ids(one for one in stops if not isinstance(one, str)),
            "ignore_eos": bool(ignore_eos),
            "seeds": seeds_of(seed, len(given)),
        }
        return self._model.generate(given, settings)

    def score(
        self, sequences: Iterable[Sequence[int]], temperature: float = 1.0
    ) -> list[list[float]]:
        """For each list of token ids, the log-probabilities of all its tokens but the first.

        On the same weights and at the same temperature they are exactly those of `generate`.
        """
        return self._model.score([token_ids(ids) for ids in sequences], float(temperature))

    def encode(
        self, prompt: Prompt, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids that `generate` would read for a prompt."""
        return self._model.encode(native_prompt(prompt, chat_template_kwargs))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these tokens, without the special ones."""
        return self._model.decode(token_ids(ids))

    def trim(self) -> None:
        """Gives back the standby weights and the buffers of restores. The cache goes by itself."""
        self._core.trim()

    def __reduce__(self) -> str:
        raise TypeError("a LanguageModel cannot be pickled; load it in the other process")

    def __repr__(self) -> str:
        where = f"{self._name!r} on {self.device}"
        return f"<steadygraph.LanguageModel {where}, version {self.version}>"


def optional_number(name: str, number: int | None) -> int | None:
    return None if number is None else whole_number(name, number, 1)


def plain(values: object) -> Any:  # noqa: ANN401
    """Arrays and tensors become lists, or numbers if they have no axes."""
    return values.tolist() if hasattr(values, "tolist") else values


def seeds_of(seed: int | Iterable[int] | None, prompts: int) -> list[int] | None:
    if (given := plain(seed)) is None:
        return None
    each = given if isinstance(given, Iterable) else [given] * prompts
    return [whole_number("seed", one) for one in each]


def each_prompt(prompts: str | Iterable[Prompt]) -> list[Prompt]:
    """One prompt without a list around it is taken as such, since its parts are no prompts."""
    if isinstance(prompts, Mapping):
        raise InputError("`prompts` is a mapping; give a list of texts, id lists or conversations")
    listed = [prompts] if isinstance(prompts, str) else [plain(one) for one in plain(prompts)]
    is_one = listed and isinstance(listed[0], Mapping | SupportsIndex)
    return [listed] if is_one else listed  # type: ignore[list-item]


def token_ids(ids: Iterable[object]) -> list[int]:
    try:
        if isinstance(ids, str | bytes | Mapping):
            raise TypeError(f"this is a {type(ids).__name__}")
        listed = list(map(operator.index, plain(ids)))
    except TypeError as cause:
        raise InputError(f"expected a list of token ids: {cause}") from None
    for extreme in (min(listed, default=0), max(listed, default=0)):
        if not 0 <= extreme < 2**32:
            raise InputError(f"the token {extreme} is not in the vocabulary")
    return listed


def native_prompt(
    prompt: Prompt, variables: Mapping[str, Any] | None
) -> str | list[int] | dict[str, str]:
    try:
        if isinstance(prompt, str):
            return prompt.encode().decode()
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            chat = {**(variables or {}), "messages": prompt}
            return {"chat": json.dumps(chat, allow_nan=False, default=dict)}
    except (TypeError, ValueError) as cause:
        raise InputError(f"a prompt is neither valid text nor plain JSON: {cause}") from None
    return token_ids(prompt)
