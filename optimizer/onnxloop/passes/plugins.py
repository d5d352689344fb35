"""The passes of other packages: a `Pass`, or a plain function on an ordinary graphsurgeon graph."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.graph.exchange import Exchange
from onnxloop.graph.ir import Graph, Node, Weight
from onnxloop.graph.names import Names
from onnxloop.graph.symbolic import Poly, Symbol, as_atom
from onnxloop.graph.verifier import verify
from onnxloop.ops.infer import infer_anew
from onnxloop.passes.catalog import PASSES
from onnxloop.passes.journal import Entry, Journal, Settings
from onnxloop.passes.manager import Pass, Stage, structure_of
from onnxloop.passes.rewriting import Context, GraphPass

PASS_GROUP = "onnxloop.passes"
_CHANGED = "changed the graph"


@dataclass(frozen=True)
class Script:
    """A function that edits a `gs.Graph`, or returns another. It runs once, before any `Pass`."""

    name: str
    edit: Callable[[gs.Graph], Any]
    summary: str
    stage = Stage.CLEAN


@cache
def installed_passes() -> tuple[Pass | Script, ...]:
    found: dict[str, Pass | Script] = {}
    for point in sorted(entry_points(group=PASS_GROUP), key=lambda point: point.name):
        try:
            entry = point.load()
        except Exception as error:
            raise OnnxloopError(f"cannot load the installed pass {point.value}: {one_line(error)}") from error
        if isinstance(entry, Pass):
            entry = replace(entry, run=partial(_run_pass, entry.run))
        elif callable(entry):
            entry = Script(point.name, entry, (inspect.getdoc(entry) or point.value).splitlines()[0])
        else:
            raise OnnxloopError(f"the installed pass {point.value} is neither a Pass nor a function")
        if entry.name in {*found, *(ours.name for ours in PASSES)}:
            raise OnnxloopError(f"the installed pass {point.value} has the name of another, {entry.name!r}")
        found[entry.name] = entry
    return tuple(found.values())


def run_scripts(model: onnx.ModelProto, settings: Settings, journal: Journal) -> onnx.ModelProto:
    """`model` itself if none changes it."""
    for script in installed_passes():
        if isinstance(script, Script) and script.name not in settings.skip:
            journal.add(failure := Entry(script.name, True, "", "", "failed"))  # stays if this raises
            with redirect_stdout(sys.stderr):  # where graphsurgeon logs
                exchange = Exchange(model)
                returned = script.edit(graph := exchange.imported())
                edited = exchange.exported(returned if isinstance(returned, gs.Graph) else graph)
                changed = edited != exchange.exported(exchange.imported())
            del journal.entries[failure]
            if changed:
                model = edited
                journal.add(Entry(script.name, True, "", "", _CHANGED))
    return model


def _run_pass(run: GraphPass, graph: Graph, context: Context) -> None:
    """Another's pass may edit as graphsurgeon allows, so the graph is put in order and verified after it."""

    def state() -> list[object]:
        weights = [value for value in graph.values() if isinstance(value, Weight)]
        return [*structure_of(graph), *((weight, _Same(weight.source)) for weight in weights)]

    before = state()
    with redirect_stdout(sys.stderr), _exportable(graph):
        run(graph, context)
    graph.adopt_nodes()
    _disconnect_strays(graph)
    graph.toposort(mode="nodes")
    infer_anew(graph)
    verify(graph)
    if state() != before and not any(entry.done for entry in context.entries):
        context.entries.append(Entry(context.name, True, "", "", _CHANGED))


@dataclass(eq=False)
class _Same:
    """Compares by identity, and keeps the object alive."""

    held: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.held is other.held


class _NamedSize(Poly, str):  # type: ignore[misc]
    """A symbolic size that is also text, which is how graphsurgeon knows one."""

    __array_ufunc__ = None

    def __new__(cls, size: Poly, name: str) -> "_NamedSize":
        return str.__new__(cls, name)

    def __init__(self, size: Poly, name: str):
        Poly.__init__(self, size.terms)

    def __ne__(self, other: object) -> bool:
        return not self == other


@contextmanager
def _exportable(graph: Graph) -> Iterator[None]:
    """Gives the graph unique names, its functions and sizes that `gs.export_onnx` can write."""
    graph.normalize()
    graph.functions = map(OnnxImporter.import_function, graph.function_protos)
    names = Names()

    @cache
    def named(size: Poly) -> Poly:
        atom = as_atom(size)
        return _NamedSize(size, names.claim((isinstance(atom, Symbol) and atom.name) or "size"))

    proven = {value: (value.shape, value.content) for value in graph.values() if not isinstance(value, Weight)}
    for value in proven:
        value.shape = value.shape and tuple(size if isinstance(size, int) else named(size) for size in value.shape)
    try:
        yield
    finally:
        graph.adopt_nodes()
        for value in {*proven, *graph.values()}:
            if not isinstance(value, Weight):
                value.shape, value.content = proven.get(value, (None, None))


def _disconnect_strays(graph: Graph) -> None:
    """graphsurgeon leaves nodes without outputs, and those taken out of `nodes`, to a `cleanup` that may not come."""
    kept = {node for node in graph.walk() if node.outputs}
    readers = [user for value in graph.values() if graph.defines(value) for user in value.users]
    for node in [*graph.walk(), *readers]:
        if isinstance(node, Node) and node not in kept:
            node.remove()
