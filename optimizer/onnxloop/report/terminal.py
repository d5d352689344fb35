"""The result as tables for a person."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import TYPE_CHECKING

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from onnxloop.errors import printable
from onnxloop.journal import Entry
from onnxloop.provider.placement import HOST, Placement
from onnxloop.record import Check, Result, Timing

if TYPE_CHECKING:
    from onnxloop.passes.census import LoopFacts

MOST_LISTED, MOST_FILES = 12, 4


def show(result: Result, titled: bool = False) -> None:
    console = _console()
    if titled:
        console.print(printable(f"\n{result.source}"), style="bold underline", soft_wrap=True)
    if result.command == "inspect":
        _show_loops(console, result)
    if result.placement:
        _show_placement(console, result)
    console.print(_summary(result))
    for line, style in _closing_lines(result):
        console.print(printable(line), style=style, soft_wrap=True)


def show_passes(passes: Mapping[str, str]) -> None:
    _console().print(_facts(passes.items()))


def _console() -> Console:
    # Names from a model are text: never markup, and never an emoji code.
    return Console(markup=False, emoji=False, highlight=False)


def _summary(result: Result) -> Table:
    sides = [side for side in (result.before, result.after) if side]
    titles = ["original", "this"] if result.command == "run" else ["before", "after"]
    table = Table("", box=box.SIMPLE_HEAD, show_header=len(sides) > 1)
    for title in titles[-len(sides) :]:
        table.add_column(title, justify="right")
    table.add_row("nodes", *(f"{side.nodes:,}" for side in sides))
    table.add_row("loops", *(f"{side.loops:,}" for side in sides))
    if any(side.branches for side in sides):
        table.add_row("ifs", *(f"{side.branches:,}" for side in sides))
    table.add_row("constants", *(filesize.decimal(side.constant_bytes) for side in sides))
    if timing := result.timing:
        times = [time for time in (timing.before_ms, timing.after_ms) if time is not None]
        table.add_row("time", *(f"{time:,.3f} ms" for time in times), style="bold")
    return table


def _closing_lines(result: Result) -> Iterable[tuple[str, str]]:
    if result.command == "run" and (device := result.device):
        yield "Ran on " + ("CUDA." if device.name == "cuda" else f"the CPU. {device.reason}".strip()), ""
    if result.timing:
        yield _timing_line(result.timing), "bold"
    for fault in result.left_out:
        yield f"Left out {fault.rewrite}: {fault.reason}", "yellow"
    if result.check:
        yield _check_line(result.check)
        yield from ((f"Note: {note}.", "yellow") for note in result.check.notes)
    for gate in result.gates:
        yield f"{'Met' if gate.passed else 'Missed'} --{gate.name}: {gate.detail}.", "green" if gate.passed else "red"
    if result.written:
        listed = result.written if len(result.written) <= MOST_FILES else result.written[: MOST_FILES - 1]
        rest = f" and {len(result.written) - len(listed)} more files" if len(listed) < len(result.written) else ""
        yield f"Wrote {', '.join(map(str, listed))}{rest}", ""
    if result.command == "compile" and result.library_path:
        yield f"Load the library with SessionOptions.register_custom_ops_library({str(result.library_path)!r}).", "dim"
    elif result.command == "compile" and not result.library:
        yield "Nothing was compiled, so there is no library; `onnxloop inspect` says why.", "yellow"


def _timing_line(timing: Timing) -> str:
    subject = "Timed" if timing.speedup is None else f"{timing.speedup:,.2f}x the speed"
    threads = "1 thread" if timing.threads == 1 else f"{timing.threads} threads"
    caveat = "" if timing.runtime_optimizations else "; ONNX Runtime's optimizations were off for the larger model"
    return f"{subject} on {timing.inputs}, {threads}{caveat}."


def _check_line(check: Check) -> tuple[str, str]:
    if check.status == "passed":
        return f"Checked: same results on {check.probes} {'set' if check.probes == 1 else 'sets'} of inputs.", "green"
    if check.status == "differs":
        return f"Differs {check.reason}", "red"
    return f"Not checked: {check.reason}", "yellow"


def _show_loops(console: Console, result: Result) -> None:
    # A loop that re-rolling made is only in the result, or only in the journal once it is compiled.
    facts = {loop.name: loop for loop in result.loops}
    remaining = {loop.name: loop for loop in result.remaining_loops}
    names = dict.fromkeys([*facts, *remaining, *(entry.loop for entry in result.rewrites if entry.loop), ""])
    for name in names:
        loop = facts.get(name) or remaining.get(name)
        rows = _loop_rows(loop) if loop else []
        rows += _entry_rows([entry for entry in result.rewrites if entry.loop == name])
        if name in remaining:
            rows.append(("remains", _operators(remaining[name].operators)))
        if rows:
            console.print(printable(f"Loop {name}") if name else "Outside loops", style="bold")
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
            strays.append((f"on the CPU {side}", _listing(lines)))
    console.print(table)
    if strays:
        console.print(_facts(strays))


def _on_host(placements: list[Placement]) -> list[str]:
    groups: dict[tuple[str, str], Counter[str]] = {}
    for placement in placements:
        for node in placement.nodes:
            if node.device == HOST:
                groups.setdefault((placement.loop or "outside loops", node.reason), Counter())[node.operator] += 1
    return [f"{scope}: {_counted(counts)}: {reason}" for (scope, reason), counts in groups.items()]


def _loop_rows(loop: "LoopFacts") -> list[tuple[str, str]]:
    rows = [("steps", loop.trip + (", may exit early" if loop.early_exit else ""))]
    if loop.depth:
        rows.append(("depth", str(loop.depth)))
    lists = {"carries": loop.carries, "slices": loop.sliced, "stacks": loop.stacked, "captures": loop.captures}
    rows += [(label, _listing(items)) for label, items in lists.items() if items]
    return [*rows, ("per step", _operators(loop.operators))]


def _entry_rows(entries: list[Entry]) -> list[tuple[str, str]]:
    groups: dict[tuple[bool, str], list[str]] = {}
    for entry in sorted(entries, key=lambda entry: not entry.done):
        node = f"{entry.node}: " if entry.node and not entry.done else ""
        groups.setdefault((entry.done, entry.rewrite), []).append(f"{entry.rewrite}: {node}{entry.detail}")
    return [
        ("done" if done else "not done", _listing(list(dict.fromkeys(lines)))) for (done, _), lines in groups.items()
    ]


def _listing(items: list[str]) -> str:
    rest = [f"and {len(items) - MOST_LISTED} more (see --json)"] if len(items) > MOST_LISTED else []
    return "\n".join(items[:MOST_LISTED] + rest)


def _operators(counts: Mapping[str, int]) -> str:
    return f"{sum(counts.values())} operators: {_counted(counts)}"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {operator}" for operator, count in Counter(counts).most_common())


def _facts(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, printable(text))
    return table
