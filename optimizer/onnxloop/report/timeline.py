"""The predicted bytes along one run, as an SVG chart."""

from itertools import groupby
from xml.etree.ElementTree import Element

from rich.filesize import decimal

from onnxloop.record import Point
from onnxloop.report.markup import tag

_WIDTH, _HEIGHT, _LEFT, _TOP, _FOOT, _MOST_BARS = 480, 130, 62, 8, 28, 240


def chart(timeline: list[Point], most_bytes: int) -> Element:
    """A bar for each node, or for the highest of several neighbours. `most_bytes` is the top of the scale."""
    stride = -(-len(timeline) // _MOST_BARS)
    runs = [timeline[start : start + stride] for start in range(0, len(timeline), stride)]
    points = [max(run, key=lambda point: point.bytes) for run in runs]
    width, highest = _WIDTH / len(points), max(points, key=lambda point: point.bytes)
    parts = []
    for share in (0, 0.5, 1):
        y = _HEIGHT * (1 - share)
        parts += [
            tag("path.grid", d=f"M0 {y}h{_WIDTH}"),
            tag("text.tick", decimal(round(most_bytes * share)), x=-6, y=y),
        ]
    for position, point in enumerate(points):
        height = max(_HEIGHT * point.bytes / max(most_bytes, 1), 1)
        tip = tag("title", f"{point.node}: {decimal(point.bytes)}" + (f"\nin {point.loop}" if point.loop else ""))
        kind = "rect.peak" if point is highest else "rect"
        parts.append(tag(kind, tip, x=position * width, y=_HEIGHT - height, width=width + 0.1, height=height))
    start = 0
    for loop, inside in groupby(points, key=lambda point: point.loop):
        count = len(list(inside))
        if loop:
            parts.append(
                tag("path.span", tag("title", loop), d=f"M{start * width:.1f} {_HEIGHT + 5}h{count * width:.1f}")
            )
        start += count
    caption = "nodes in the order in which they run" + ("; loops are underlined" if any(p.loop for p in points) else "")
    parts.append(tag("text", caption, x=0, y=_HEIGHT + 19))
    box = f"{-_LEFT} {-_TOP} {_WIDTH + _LEFT} {_HEIGHT + _TOP + _FOOT}"
    return tag("svg.chart", parts, viewBox=box, role="img", aria_label="Live bytes at each node")
