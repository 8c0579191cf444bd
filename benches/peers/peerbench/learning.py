"""Measures a learning row: our agent beside Stable-Baselines3's and SBX's, with equal settings."""

from contextlib import ExitStack

from . import BenchmarkError, contestant, machine
from .race import THREAD_COUNTS, time_in_turns
from .results import Entry, Result
from .rows import LearningRow
from .sides import OURS, SB3, SBX, guest

# A slice takes the peers several seconds.
MAX_ROUNDS = 5
GUESTS = [(OURS, "steadygraph", ""), (SB3, "sb3", "stable_baselines3"), (SBX, "sb3", "sbx")]


def measure(row: LearningRow, rounds: int) -> Result:
    """Let every entry train for the row's timesteps once in each round."""
    task: dict[str, object] = {"algorithm": row.algorithm, "env": row.env, "envs": row.envs}
    task |= {"timesteps": row.timesteps, "settings": row.settings}
    with ExitStack() as stack:
        field = []
        for side, program, module in GUESTS:
            for threads in (count for count in THREAD_COUNTS if count <= len(machine.cores())):
                own = task | {"module": module, "threads": threads}
                command, entry = guest(f"{program}_learner"), Entry(side.title, threads)
                field.append(stack.enter_context(contestant.launch(entry, command, own)))
                if (taken := field[-1].outputs()) != [[row.timesteps]]:
                    raise BenchmarkError(f"{entry} took {taken} timesteps, not {row.timesteps}")
        load = time_in_turns(field, min(rounds, MAX_ROUNDS), 0)
    return Result(row, [each.entry for each in field], foreign_load=load)
