"""Draws each row's ratio and target as an SVG chart."""

import math
from html import escape

from .results import Result
from .rows import GenerationRow, LearningRow, SolveRow, SpeedRow, is_limit

LABELS, PLOT, MARGIN, PITCH, TOP = 250, 520, 60, 20, 50
MET, AHEAD, BEHIND = "#2a7d4f", "#d79a1e", "#c0392b"
TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)


def svg(results: list[Result]) -> str:
    """One bar for each row that has a peer, from a ratio of 1 on a logarithmic axis."""
    kinds = SpeedRow | SolveRow | GenerationRow | LearningRow
    results = [one for one in results if isinstance(one.row, kinds) and not is_limit(one.row)]
    figures = [x for result in results for x in (result.ratio, result.row.target)]
    low, high = min([0.5, *figures]) / 1.1, max([2, *figures]) * 1.1
    width, bottom = LABELS + PLOT + MARGIN, TOP + PITCH * len(results)

    def x(ratio: float) -> float:
        return round(LABELS + PLOT * math.log(ratio / low) / math.log(high / low), 1)

    parts = [f'<rect width="{width}" height="{bottom + 30}" fill="white"/>']
    parts.append(_text(10, 20, "The best peer's time over ours. A tick marks the target."))
    for place, (colour, meaning) in enumerate(
        [(MET, "target met"), (AHEAD, "faster, but short of it"), (BEHIND, "slower")]
    ):
        key = 10 + 170 * place
        parts.append(f'<rect x="{key}" y="29" width="10" height="10" fill="{colour}"/>')
        parts.append(_text(key + 15, 38, meaning))
    for tick in (tick for tick in TICKS if low <= tick <= high):
        parts.append(_line(x(tick), TOP, bottom, "#444" if tick == 1 else "#ddd"))
        parts.append(_text(x(tick), bottom + 16, f"{tick:g}", "middle"))
    for index, result in enumerate(results):
        top, (left, right) = TOP + PITCH * index, sorted([x(1), x(result.ratio)])
        colour = MET if result.met else AHEAD if result.ratio >= 1 else BEHIND
        bar = f'x="{left}" y="{top + 4}" width="{right - left:.1f}" height="12" fill="{colour}"'
        parts += [f"<rect {bar}/>", _line(x(result.row.target), top + 1, top + 19, "black")]
        parts.append(_text(LABELS - 8, top + 14, result.row.title, "end"))
        parts.append(_text(max(right, x(result.row.target)) + 6, top + 14, f"{result.ratio:.3g}"))
    frame = f'viewBox="0 0 {width} {bottom + 30}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<line x1="{x}" x2="{x}" y1="{top}" y2="{bottom}" stroke="{colour}"/>'
