"""Samples, and the figures that follow from them."""

from dataclasses import dataclass, field
from itertools import product
from statistics import median, quantiles

from .rows import ControlRow, GenerationRow, LearningRow, Row, SolveRow, SpeedRow, is_limit
from .sides import OURS, PEERS, PLAIN, SBX


@dataclass
class Entry:
    """One way of running a side, with a sample from each round. Less is better."""

    side: str
    threads: int | None = None
    convention: str = PLAIN
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        """The median over the rounds."""
        return median(self.samples)

    @property
    def setup(self) -> str:
        """What sets it apart from the side's other entries, as a suffix."""
        parts = [f"{self.threads} thread{'s' * (self.threads > 1)}"] if self.threads else []
        if self.convention != PLAIN:
            parts.append(self.convention)
        return f" ({', '.join(parts)})" if parts else ""

    def __str__(self) -> str:
        """Name the entry."""
        return self.side + self.setup


@dataclass
class Result:
    """A measured row. `foreign_load` is the cores' worth that others used meanwhile."""

    row: Row
    entries: list[Entry]
    foreign_load: float | None = None
    share_of_peak: float | None = None

    @property
    def unit(self) -> str:
        """The unit of the samples."""
        if isinstance(self.row, GenerationRow):
            return "s" if self.row.job == "start" else "µs"
        units = {SpeedRow: "µs", ControlRow: "µs", LearningRow: "µs", SolveRow: "s"}
        return units.get(type(self.row), "MiB")

    @property
    def best(self) -> dict[str, Entry]:
        """Each side's best entry, the best side first."""
        best: dict[str, Entry] = {}
        for entry in sorted(self.entries, key=lambda entry: entry.median):
            best.setdefault(entry.side, entry)
        return best

    @property
    def ours(self) -> Entry:
        """Our best entry."""
        return self.best[OURS.title]

    @property
    def peer(self) -> Entry:
        """The best entry of any peer that counts for the target."""
        against = self.row.against if isinstance(self.row, SpeedRow | LearningRow) else ()
        left_out = {OURS.title} | {
            peer.title for peer in (*PEERS, SBX) if against and peer.name not in against
        }
        return next(entry for side, entry in self.best.items() if side not in left_out)

    @property
    def ratio(self) -> float:
        """The best peer's figure over ours."""
        if isinstance(self.row, SolveRow):
            return self.peer.median / self.ours.median
        return median(self._ratios())

    @property
    def spread(self) -> tuple[float, float]:
        """The 10th and 90th percentiles of the ratio."""
        ratios = self._ratios()
        deciles = quantiles(ratios, n=10, method="inclusive") if ratios[1:] else ratios
        return deciles[0], deciles[-1]

    @property
    def met(self) -> bool:
        """Whether the row reaches its target."""
        if is_limit(self.row):
            return self.ours.median <= self.row.target
        return self.ratio >= self.row.target

    def _ratios(self) -> list[float]:
        if isinstance(self.row, SolveRow):
            # A seed that is lucky for one side means nothing to the other.
            return [theirs / ours for theirs, ours in product(self.peer.samples, self.ours.samples)]
        # Pairing by round cancels slow changes in the machine's speed.
        pairs = zip(self.peer.samples, self.ours.samples, strict=True)
        return [theirs / ours for theirs, ours in pairs]
