"""Measures a generation row: our language model beside llama.cpp's."""

import json
import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from . import BenchmarkError, contestant, machine, paths
from .race import THREAD_COUNTS, time_in_turns
from .results import Entry, Result
from .rows import GenerationRow
from .sides import LLAMA_CPP, OURS, PLAIN, guest

# A round of 32 sequences takes about a minute.
MAX_ROUNDS = 5
CASE = paths.FIXTURES / "generation" / "case.json"
SIDES = {side.title: side for side in (OURS, LLAMA_CPP)}
TOLERANCES = {OURS.title: 1e-3, LLAMA_CPP.title: 0.5}


def measure(row: GenerationRow, rounds: int) -> Result:
    """Time every entry once in each round, in shuffled order."""
    if not CASE.exists():
        subprocess.run([*guest("generation_fixtures"), CASE], check=True)
    threads = min(max(THREAD_COUNTS), len(machine.cores()))
    ways = [(OURS, PLAIN), (LLAMA_CPP, PLAIN), (LLAMA_CPP, "flash attention")]
    entries = [Entry(side.title, threads, way) for side, way in ways]
    order, turns = random.Random(0), range(min(rounds, MAX_ROUNDS))
    if row.job == "start":
        for entry in [entry for _ in turns for entry in order.sample(entries, len(entries))]:
            began = time.perf_counter()
            with _started(row, entry) as each:
                assert each.process.stdout
                if not each.process.stdout.readline():
                    raise BenchmarkError(f"{entry} gave no token")
                entry.samples.append(time.perf_counter() - began)
        return Result(row, entries)
    with ExitStack() as stack:
        field = [stack.enter_context(_started(row, entry)) for entry in entries]
        for each in field:
            _check(each)
        load = time_in_turns(field, len(turns), 0)
    return Result(row, entries, foreign_load=load)


@contextmanager
def _started(row: GenerationRow, entry: Entry) -> Iterator[contestant.Contestant]:
    task: dict[str, object] = {"job": row.job, "sequences": row.sequences, "case": str(CASE)}
    task |= {"threads": entry.threads, "convention": entry.convention}
    with contestant.launch(entry, guest(f"{SIDES[entry.side].name}_generator"), task) as started:
        yield started


def _check(subject: contestant.Contestant) -> None:
    pairs = zip(subject.outputs()[0], json.loads(CASE.read_text())["logprobs"], strict=True)
    for index, (found, wanted) in enumerate(pairs):
        if not abs(found - wanted) <= TOLERANCES[subject.entry.side]:
            raise BenchmarkError(f"{subject.entry}: token {index} has {found}, not {wanted}")
