"""The measurements as Markdown tables and as a chart."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from limits import Limit
from measure import COMPILE, OPTIMIZE, ORIGINAL, Outcome, cell, markdown, ratio_text, speedup

MARKS = {
    COMPILE: ("onnxloop compile", "o", "#0b5cad"),
    OPTIMIZE: ("onnxloop optimize", "o", "#7db9ee"),
    "jax": ("JAX port", "D", "#e08a1e"),
    "openvino": ("OpenVINO", "s", "#8a6bbe"),
    "onnxscript": ("onnxscript", "^", "#6b6b6b"),
    "onnxslim": ("onnxslim", "x", "#9a9a9a"),
    "onnxsim": ("onnxsim", "+", "#9a9a9a"),
}


@dataclass(frozen=True)
class Row:
    group: str
    workload: str
    size: str
    outcomes: dict[str, Outcome]
    limit: Limit | None


def table(rows: list[Row], peers: list[str]) -> str:
    names = [*peers, OPTIMIZE, COMPILE]
    lines = [[row.workload, *(cell(row.outcomes, name) for name in (ORIGINAL, *names)), _gap(row)] for row in rows]
    ratios = [[ratio for row in rows if (ratio := speedup(row.outcomes, name))] for name in names]
    for label, figure in (("geometric mean", geometric_mean), ("median", median), ("worst", min)):
        cells = [
            ratio_text(figure(column)) + ("" if len(column) == len(rows) else f" (of {len(column)})") if column else "-"
            for column in ratios
        ]
        lines.append([f"**{label}**", "", *cells, ""])
    return markdown(["workload", ORIGINAL, *names, "compile's time over the limit"], lines)


def _gap(row: Row) -> str:
    compiled = row.outcomes.get(COMPILE)
    if row.limit is None or not isinstance(compiled, float):
        return "-"
    return f"{ratio_text(compiled / row.limit.milliseconds)} ({row.limit.kind})"


def chart(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnxloop"})
    rows = sorted(rows, key=lambda row: speedup(row.outcomes, COMPILE) or 0)
    figure = Figure(figsize=(8.5, 1.6 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for order, (name, (label, marker, color)) in enumerate(MARKS.items()):
        points = [(ratio, index) for index, row in enumerate(rows) if (ratio := speedup(row.outcomes, name))]
        if points:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, color=color, zorder=10 - order)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,g}x")
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_yticks(range(len(rows)), [row.workload for row in rows])
    axes.set_xlabel(f"Speed over the original in ONNX Runtime ({rows[0].size} size, one thread)")
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
