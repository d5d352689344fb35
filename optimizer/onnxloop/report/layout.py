"""Places an acyclic graph in rows, with few crossings and with lanes for the edges that skip rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

_GAP, _SWEEPS = 10, 6
_GRAVITY = 0.97  # keeps unconnected parts from drifting apart


@dataclass(eq=False)
class Spot:
    row: int
    width: float = 0  # none for a lane
    x: float = 0  # of its middle
    above: list["Spot"] = field(default_factory=list)
    below: list["Spot"] = field(default_factory=list)


def arrange(reads: Sequence[Sequence[int]], widths: Sequence[float]) -> list[Spot]:
    """A spot for each node, and then the lanes. A node reads only earlier ones; the leftmost edge is at 0."""
    spots = [Spot(row, width) for row, width in zip(_rows(reads), widths, strict=True)]
    lanes: dict[tuple[int, int], Spot] = {}  # the readers of one node share its lane
    for target, sources in zip(list(spots), reads, strict=True):
        for source in sources:
            path = [lanes.setdefault((source, row), Spot(row)) for row in range(spots[source].row + 1, target.row)]
            for upper, lower in pairwise([spots[source], *path, target]):
                if upper not in lower.above:
                    lower.above.append(upper)
                    upper.below.append(lower)
    spots += lanes.values()
    rows = [[spot for spot in spots if spot.row == row] for row in sorted({spot.row for spot in spots})]
    order = _depth_first(spots)
    for row in rows:
        _settle(row, order)
    for sweep in range(2 * _SWEEPS + 1):
        for row in rows[:: -1 if sweep % 2 else 1]:
            _settle(row, {spot: _GRAVITY * fmean(near.x for near in _pulling(spot, sweep) or [spot]) for spot in row})
    left = min((spot.x - spot.width / 2 for spot in spots), default=0)
    for spot in spots:
        spot.x -= left
    return spots


def _rows(reads: Sequence[Sequence[int]]) -> list[int]:
    """As early as possible, except that a side branch waits until it is needed."""
    rows: list[int] = []
    for sources in reads:
        rows.append(max((rows[source] + 1 for source in sources), default=0))
    latest: dict[int, int] = {}
    for node in reversed(range(len(reads))):
        rows[node] = latest.get(node, rows[node])
        for source in reads[node]:
            latest[source] = min(latest.get(source, rows[node]), rows[node] - 1)
    return rows


def _depth_first(spots: list[Spot]) -> dict[Spot, float]:
    """A first order, from the results up, in which the parts of one expression lie together."""
    order: dict[Spot, float] = {}
    pending = [spot for spot in reversed(spots) if not spot.below]
    while pending:
        if (spot := pending.pop()) not in order:
            order[spot] = len(order) / len(spots)
            pending += reversed(spot.above)
    return order


def _pulling(spot: Spot, sweep: int) -> list[Spot]:
    """The first sweeps look one way, which untangles; the last look both ways, which straightens."""
    if sweep > _SWEEPS:
        return spot.above + spot.below
    return (spot.below if sweep % 2 else spot.above) or spot.above + spot.below


def _settle(row: list[Spot], wishes: dict[Spot, float]) -> None:
    """Each spot as near its wish as the others allow: spots that would overlap move as one block."""
    row.sort(key=wishes.__getitem__)
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP)
    blocks: list[list[float]] = []
    for spot, offset in zip(row, offsets, strict=True):
        blocks.append([wishes[spot] - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = [fmean(block) for block in blocks for _ in block]
    for spot, offset, start in zip(row, offsets, starts, strict=True):
        spot.x = start + offset
