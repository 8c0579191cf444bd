"""A language model's end of the protocol in `peerbench.contestant`.

Its outputs are the log-probabilities of a text, and each time that it gives is for one token.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

PROMPT_TOKENS = 128
DECODED_TOKENS = 64


class Generator(Protocol):
    """What a side does. The times are in seconds."""

    def score(self, ids: list[int]) -> list[float]:
        """The log-probabilities of all the tokens but the first."""

    def read(self, prompts: list[list[int]]) -> float:
        """The time from the prompts to the logits of their next tokens."""

    def decode(self, prompts: list[list[int]]) -> float:
        """The time of `DECODED_TOKENS` further tokens for each prompt."""


def serve(load: Callable[[dict[str, Any]], Generator]) -> None:
    """Load the model, and time the job that the harness asks for until input ends."""
    task = json.loads(sys.argv[1])
    task |= json.loads(Path(task["case"]).read_text())
    generator, draw = load(task), random.Random(0)
    tokens = range(task["vocabulary"])
    prompts = [draw.choices(tokens, k=PROMPT_TOKENS) for _ in range(task["sequences"])]
    if task["job"] == "start":
        print(generator.read(prompts), flush=True)
        return
    print(json.dumps([generator.score(task["ids"])]), flush=True)
    decodes = task["job"] == "decode"
    for _ in sys.stdin:
        seconds = generator.decode(prompts) if decodes else generator.read(prompts)
        print(seconds / len(prompts) / (DECODED_TOKENS if decodes else PROMPT_TOKENS), flush=True)
