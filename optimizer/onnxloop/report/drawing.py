"""A loop's body as an SVG drawing, coloured by what became of each operator."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

from onnxloop.passes.pipeline import Stage, all_passes
from onnxloop.record import Box
from onnxloop.report.layout import Spot, arrange
from onnxloop.report.markup import tag

FATES = {
    "ahead": "moved before the loop",
    "behind": "moved after the loop",
    "inward": "moved into the step",
    "merged": "merged or replaced",
    "removed": "removed",
    "fused": "in a kernel",
    "kept": "left in the loop",
}
_MOVES = {
    "hoist": "ahead",
    "unswitch": "ahead",
    "batch-inputs": "ahead",
    "batch-outputs": "behind",
    "last-values": "behind",
}
_ROW, _HEIGHT, _LETTER, _MARGIN, _LONGEST_LABEL = 42, 20, 6.7, 4, 20
_HALF_PAGE = 560
_LEAST_SCALE = 0.6  # a drawing that would have to be smaller scrolls


def fate_before(box: Box) -> str:
    if not box.rewrite:
        return "fused" if box.fused else "kept"
    tidies = any(entry.name == box.rewrite and entry.stage <= Stage.STRUCTURE for entry in all_passes())
    return _MOVES.get(box.rewrite) or ("removed" if tidies else "merged")


def fate_after(box: Box) -> str:
    if box.fused:
        return "fused"
    return "inward" if box.rewrite == "sink" else "merged" if fate_before(box) == "merged" else "kept"


def draw(boxes: list[Box], after: bool, obstacles: Mapping[str, str]) -> Element:
    """`obstacles` has, by node, why a rewrite passed it over."""
    labels = [box.label if len(box.label) <= _LONGEST_LABEL else box.label[: _LONGEST_LABEL - 1] + "…" for box in boxes]
    spots = arrange([box.reads for box in boxes], [_LETTER * len(label) + 14 for label in labels])
    width = max((spot.x + spot.width / 2 for spot in spots), default=0) + 2 * _MARGIN
    height = max((spot.row for spot in spots), default=0) * _ROW + _HEIGHT + 2 * _MARGIN
    edges = [_edge(spot, lower) for spot in spots for lower in spot.below]
    shapes = [_shape(*parts, after, obstacles) for parts in zip(boxes, labels, spots, strict=False)]
    return tag(
        "svg.body.wide" if width > _HALF_PAGE / _LEAST_SCALE else "svg.body",
        tag("path.edges", d="".join(edges)),
        shapes,
        viewBox=f"{-_MARGIN} {-_MARGIN} {width:.0f} {height}",
        style=f"width:{width:.0f}px;min-width:{width * _LEAST_SCALE:.0f}px",
        role="img",
        aria_label=f"The loop's body {'after' if after else 'before'} the rewrites",
    )


def _edge(upper: Spot, lower: Spot) -> str:
    top, bottom = upper.row * _ROW + _HEIGHT, lower.row * _ROW
    middle, through = (top + bottom) // 2, "" if lower.width else f"v{_HEIGHT}"
    return f"M{upper.x:.0f} {top}C{upper.x:.0f} {middle} {lower.x:.0f} {middle} {lower.x:.0f} {bottom}{through}"


def _shape(box: Box, label: str, spot: Spot, after: bool, obstacles: Mapping[str, str]) -> Element:
    fate = (fate_after if after else fate_before)(box) if box.node else "port"
    story = f"made by {box.rewrite}" if after else f"{FATES.get(fate)}, by {box.rewrite}"
    obstacle = obstacles.get(box.node, "") if after else ""
    tip = "\n".join(filter(None, [box.node, box.about, box.rewrite and story, obstacle]))
    top, corner = spot.row * _ROW, 4 if box.node else _HEIGHT / 2
    return tag(
        f"g.{fate}.{'blocked' if obstacle else ''}",
        tag("title", tip),
        tag("rect", x=spot.x - spot.width / 2, y=top, width=spot.width, height=_HEIGHT, rx=corner),
        tag("text", label, x=spot.x, y=top + _HEIGHT / 2),
    )
