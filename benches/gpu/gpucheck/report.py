"""The table, and the file of all figures."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .rows import Row, Verdict

COLUMNS = ["check", "steadygraph", "PyTorch eager", "PyTorch, CUDA graphs", "goal", "met"]
WIDEST_CELL = 160
METHOD = (
    "Times are medians of interleaved rounds, with the 10th to the 90th percentile, from the"
    " host's input to the host's output, in f32 without TF32. Runs and steps that name a precision"
    " have their inputs and outputs on the GPU, and one wait in each call."
)
REHEARSAL = (
    "**REHEARSAL: THIS IS NO GPU.** The stand-in driver and PyTorch both ran on the CPU. It shows"
    " that the runner works, and nothing about any GPU."
)


def write(out: Path, setting: dict[str, Any], rows: list[Row]) -> str:
    """Write both files, and give the table."""
    results = {"setting": setting, "rows": [asdict(row) for row in rows]}
    (out / "results.json").write_text(json.dumps(results, indent=1))
    lines = [_heading(setting), "", REHEARSAL if setting["rehearsal"] else METHOD, ""]
    lines += [_line(COLUMNS), _line(["---"] * len(COLUMNS))]
    lines += [_line([r.title, r.result, r.eager, r.graphs, r.goal, r.verdict]) for r in rows]
    table = "\n".join([*lines, "", _conclusion(setting, rows), ""])
    (out / "table.md").write_text(table, encoding="utf-8")
    return table


def _heading(setting: dict[str, Any]) -> str:
    return (
        f"## {'REHEARSAL on ' if setting['rehearsal'] else ''}{setting['name']},"
        f" driver {setting['driver']} (CUDA {setting['cuda']}), commit {setting['commit']}\n\n"
        f"Compute capability {setting['compute_capability']},"
        f" {'with' if setting['cublas'] else 'WITHOUT'} cuBLAS,"
        f" PyTorch {setting['pytorch'] or 'absent'}."
    )


def _line(cells: list[str]) -> str:
    plain = [" ".join(cell.replace("|", "/").split()) for cell in cells]
    short = [cell if len(cell) <= WIDEST_CELL else f"{cell[:WIDEST_CELL]}…" for cell in plain]
    return f"| {' | '.join(short)} |"


def _conclusion(setting: dict[str, Any], rows: list[Row]) -> str:
    counts = {
        "Required rows that did not pass": sum(row.fails for row in rows),
        "Speed goals missed": sum(row.verdict == Verdict.SLOWER for row in rows),
        "To review": sum(row.verdict == Verdict.SUSPECT for row in rows),
        "Optional rows unfinished": sum(row.is_unfinished and not row.required for row in rows),
        "Stages not run": ", ".join(setting["stages_not_run"]),
    }
    outcome = "Failed" if any(row.fails for row in rows) else "Passed"
    if setting["stages_not_run"]:
        outcome += ", in part"
    if setting["rehearsal"]:
        outcome += ", as a rehearsal"
    notes = [f"{what}: {count}." for what, count in counts.items() if count]
    return " ".join([f"**{outcome}.**", *notes])
