"""The result as tables for a person."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple

from rich import box
from rich.console import Console
from rich.table import Table

from onnxloop.errors import printable
from onnxloop.provider.placement import HOST, Placement
from onnxloop.record import Result
from onnxloop.report import wording
from onnxloop.report.wording import Row


def show(result: Result, titled: bool = False) -> None:
    console = _console()
    if titled:
        console.print(printable(f"\n{result.source}"), style="bold underline", soft_wrap=True)
    if result.command == "inspect":
        _show_loops(console, result)
        for title, side in zip(wording.side_titles(result), wording.footprints(result), strict=False):
            _show_section(console, f"Memory {title}", wording.peak_rows(side))
    if result.placement:
        _show_placement(console, result)
    console.print(_summary(result))
    for line, style in (*wording.verdict_lines(result), *wording.file_lines(result)):
        console.print(printable(line), style=style, soft_wrap=True)


def show_passes(passes: Mapping[str, str]) -> None:
    _console().print(_facts((name, [summary]) for name, summary in passes.items()))


def _console() -> Console:
    # Names from a model are text: never markup, and never an emoji code.
    return Console(markup=False, emoji=False, highlight=False)


def _summary(result: Result) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_header=bool(result.before))
    for title in wording.side_titles(result):
        table.add_column(title, justify="right")
    for label, cells in wording.summary_rows(result):
        table.add_row(label, *cells, style="bold" if label == "time" else None)
    return table


def _show_loops(console: Console, result: Result) -> None:
    # A loop that re-rolling made is only in the result, or only in the journal once it is compiled.
    facts = {loop.name: loop for loop in result.loops}
    remaining = {loop.name: loop for loop in result.remaining_loops}
    names = dict.fromkeys([*facts, *remaining, *(entry.loop for entry in result.rewrites if entry.loop), ""])
    for name in names:
        loop = facts.get(name) or remaining.get(name)
        rows = wording.loop_rows(loop) if loop else []
        rows += wording.holding_rows(result, name)
        rows += wording.entry_rows(entry for entry in result.rewrites if entry.loop == name)
        if name in remaining:
            rows.append(("remains", [wording.operators(remaining[name].operators)]))
        _show_section(console, f"Loop {name}" if name else "Outside loops", rows)


def _show_section(console: Console, title: str, rows: list[Row]) -> None:
    if rows:
        console.print(printable(title), style="bold")
        console.print(_facts(rows))
        console.print()


def _show_placement(console: Console, result: Result) -> None:
    console.print("Predicted for the CUDA provider", style="bold")
    table = Table("", "", box=box.SIMPLE_HEAD)
    for title in ("launches", "copies", "syncs"):
        table.add_column(title, justify="right")
    strays = []
    for side, placements in (("before", result.placement), ("after", result.remaining_placement)):
        for placement in placements:
            scope = f"each step of {placement.operator} {placement.loop}" if placement.loop else "outside loops"
            table.add_row(side, printable(scope), *map(str, astuple(placement.cost)))
        if lines := _on_host(placements):
            strays.append((f"on the CPU {side}", lines))
    console.print(table)
    if strays:
        console.print(_facts(strays))


def _on_host(placements: list[Placement]) -> list[str]:
    groups: dict[tuple[str, str], Counter[str]] = {}
    for placement in placements:
        for node in placement.nodes:
            if node.device == HOST:
                groups.setdefault((placement.loop or "outside loops", node.reason), Counter())[node.operator] += 1
    return [f"{scope}: {wording.counted(counts)}: {reason}" for (scope, reason), counts in groups.items()]


def _facts(rows: Iterable[Row]) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, lines in rows:
        table.add_row(printable(label), printable("\n".join(wording.shortened(lines))))
    return table
