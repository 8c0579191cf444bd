"""llama.cpp, through its C interface."""

import ctypes
import sys
from time import perf_counter
from typing import Any

import llama_cpp as llama
import numpy as np

from .generator import DECODED_TOKENS, PROMPT_TOKENS, serve

# A sequence, a position in it, its token, and whether its logits are wanted.
Row = tuple[int, int, int, bool]

SILENCE = llama.llama_log_callback(lambda *_: None)


class LlamaCpp:
    """Only the calls of `llama_decode` are timed."""

    def __init__(self, task: dict[str, Any]) -> None:
        llama.llama_log_set(SILENCE, ctypes.c_void_p())
        llama.llama_backend_init()
        path, self.vocabulary = task["gguf"].encode(), task["vocabulary"]
        model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_seq_max = task["sequences"]
        settings.n_ctx = task["sequences"] * (PROMPT_TOKENS + DECODED_TOKENS)
        settings.n_batch = task["sequences"] * PROMPT_TOKENS
        settings.n_threads = settings.n_threads_batch = task["threads"]
        settings.flash_attn_type = int(task["convention"] == "flash attention")
        self.context = llama.llama_init_from_model(model, settings)
        self.batch = llama.llama_batch_init(settings.n_batch, 0, 1)

    def step(self, rows: list[Row]) -> float:
        batch = self.batch
        batch.n_tokens = len(rows)
        for index, (sequence, position, token, is_wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, is_wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        began = perf_counter()
        if status := llama.llama_decode(self.context, batch):
            sys.exit(f"llama_decode gave {status}")
        return perf_counter() - began

    def score(self, ids: list[int]) -> list[float]:
        self.step([(0, position, token, True) for position, token in enumerate(ids)])
        rows = [llama.llama_get_logits_ith(self.context, row) for row in range(len(ids) - 1)]
        logits = np.array([np.ctypeslib.as_array(row, [self.vocabulary]) for row in rows], float)
        return (logits[range(len(rows)), ids[1:]] - np.logaddexp.reduce(logits, 1)).tolist()

    def read(self, prompts: list[list[int]]) -> float:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        return self.step(
            [
                (sequence, position, token, position == len(prompt) - 1)
                for sequence, prompt in enumerate(prompts)
                for position, token in enumerate(prompt)
            ]
        )

    def decode(self, prompts: list[list[int]]) -> float:
        self.read(prompts)
        return sum(
            self.step([(at, len(ids) + nth, ids[nth], True) for at, ids in enumerate(prompts)])
            for nth in range(DECODED_TOKENS)
        )


if __name__ == "__main__":
    serve(LlamaCpp)
