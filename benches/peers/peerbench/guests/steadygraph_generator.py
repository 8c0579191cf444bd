"""Our language model, with its default settings."""

from time import perf_counter
from typing import Any

import steadygraph as sg

from .generator import DECODED_TOKENS, serve


class Ours:
    """Every time is that of whole calls."""

    def __init__(self, task: dict[str, Any]) -> None:
        self.model = sg.LanguageModel(task["folder"], threads=task["threads"])

    def score(self, ids: list[int]) -> list[float]:
        return self.model.score([ids])[0]

    def read(self, prompts: list[list[int]], more: int = 0) -> float:
        began = perf_counter()
        self.model.generate(prompts, max_tokens=1 + more, ignore_eos=True)
        return perf_counter() - began

    def decode(self, prompts: list[list[int]]) -> float:
        return self.read(prompts, DECODED_TOKENS) - self.read(prompts)


if __name__ == "__main__":
    serve(Ours)
