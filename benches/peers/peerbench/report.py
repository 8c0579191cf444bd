"""Presents results, as Markdown and as JSON."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from . import paths
from .results import Result
from .rows import Row, SpeedRow, is_limit
from .sides import OURS, PEERS, SB3, SBX

TIMES = "\N{MULTIPLICATION SIGN}"

# In cores. A busy neighbour slows the two-thread entries most, which bends the ratios.
NOTABLE_LOAD = 0.05


def markdown(results: list[Result], setting: dict[str, str]) -> str:
    """The verdicts, every side's best figure, and the setting."""
    header = ["row", OURS.title, "best peer", "ratio", "spread", "target", "met", "of peak"]
    verdicts = _table(header, [_verdict(result) for result in results])

    compared = [result for result in results if len(result.best) > 2]
    measured = {side for result in compared for side in result.best}
    sides = [side.title for side in (OURS, *PEERS, SB3, SBX) if side.title in measured]
    figures = _table(["row", *sides], [_figures(result, sides) for result in compared])

    notes = "\n".join(f"- {key.capitalize()}: {text}" for key, text in setting.items())
    for result in results:
        if absent := _absent(result.row):
            notes += f"\n- Not in {result.row.title}: {absent}, for want of a ready-made network"
        if (load := result.foreign_load or 0) > NOTABLE_LOAD:
            notes += f"\n- **Disturbed:** {result.row.title}: others used {load:.0%} of a core"
    return "\n\n".join([verdicts, *[figures] * bool(compared), notes])


def write_json(results: list[Result], setting: dict[str, str]) -> Path:
    """Save every sample in a new file, and return its path."""
    rows = [
        {
            "name": result.row.name,
            "unit": result.unit,
            "ours": result.ours.median,
            "best_peer": result.peer.side,
            "ratio": result.ratio,
            "spread": result.spread,
            "target": result.row.target,
            "met": result.met,
            "share_of_peak": result.share_of_peak,
            "foreign_load": result.foreign_load,
            "entries": [asdict(entry) for entry in result.entries],
        }
        for result in results
    ]
    path = paths.PRODUCTS / f"results-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.json"
    path.write_text(json.dumps({"setting": setting, "rows": rows}, indent=2) + "\n")
    return path


def _verdict(result: Result) -> list[str]:
    row, ours, peer, unit = result.row, result.ours, result.peer, result.unit
    low, high = result.spread
    return [
        row.title,
        f"{_number(ours.median)} {unit}{ours.setup}",
        f"{peer.side} {_number(peer.median)} {unit}{peer.setup}",
        f"{_number(result.ratio)}{TIMES}",
        f"{_number(low)} to {_number(high)}",
        f"{row.target:g} {unit}" if is_limit(row) else f"{row.target:.3g}{TIMES}",
        "yes" if result.met else "**no**",
        f"{result.share_of_peak:.0%}" if result.share_of_peak else "",
    ]


def _figures(result: Result, sides: list[str]) -> list[str]:
    best = result.best
    cells = [_number(best[side].median) if side in best else "" for side in sides]
    return [f"{result.row.title}, {result.unit}", *cells]


def _absent(row: Row) -> str:
    if not isinstance(row, SpeedRow) or row.from_python:
        return ""
    invited = [peer for peer in PEERS if peer.is_invited(row)]
    return " and ".join(peer.title for peer in invited if not peer.enters(row))


def _number(value: float) -> str:
    """Three significant digits, or the whole part if that is longer."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
