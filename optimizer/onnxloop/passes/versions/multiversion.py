"""A model is rewritten once for any input and, where that gains, once more for the usual ones.

model(x[B,8], h[B,8])   ->   If(the two B differ) { general version } else { version for one B }

A dimension's name is no promise, and a size may be too large for the float32 that it is computed in. The second
version assumes otherwise, and an If tests that at each run. Both read the same weights.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import onnx

from onnxloop.analysis.equality import frozen
from onnxloop.analysis.usual_inputs import likely_equal, may_overflow
from onnxloop.graph.ir import TENSOR, Constant, Graph, Node, Stored, Value, Weight, is_plain
from onnxloop.graph.load import Model
from onnxloop.graph.loop import Loop
from onnxloop.graph.order import sort_nodes
from onnxloop.graph.protos import GENERAL
from onnxloop.graph.save import save
from onnxloop.graph.symbolic import symbols
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import declare_inputs, infer_graph, same_named_axes
from onnxloop.ops.table import is_listed
from onnxloop.passes.cleanup.common import share_constants
from onnxloop.passes.journal import Entry, Journal, Settings
from onnxloop.passes.ort.near_weights import bring_weights_near
from onnxloop.passes.versions.assumptions import (
    Assumptions,
    Groups,
    counted_in_int32,
    promised,
    require_equal,
    require_int32_sizes,
)
from onnxloop.passes.versions.file_size import constant_bytes, limit_growth
from onnxloop.passes.versions.shared_weights import derive_weights

MULTIVERSION = "multiversion"
_MOST_ELEMENTS = 2**22  # of the weights of a model without loops: ONNX Runtime packs them for each version

Prepare = Callable[[Assumptions, Journal], Model | None]
Optimize = Callable[[Graph, Journal], None]


@dataclass
class Multiversioned:
    """Its graphs are in the loop view, and must be lowered before `written`."""

    versions: list[Model]  # the last is the one that usual inputs take
    assumed: Assumptions
    promised: Groups
    narrowed: list[str]  # inputs whose sizes are counted in int32
    has_loops: bool
    constant_bytes: int  # of the original

    def written(self, journal: Journal) -> onnx.ModelProto:
        model, *usual = self.versions
        for version in self.versions if self.has_loops or journal.rewrites_done() else ():
            _hide_dim_names(version.graph)
        for version in self.versions[: 1 if self.assumed.small else None]:
            require_int32_sizes(version.graph, self.narrowed)
        if usual:
            model = _joined(model, usual[0], self.assumed)
        require_equal(model.graph, self.promised)
        limit_growth(model.graph, self.constant_bytes)
        return save(model)


def multiversion(
    proto: onnx.ModelProto, prepare: Prepare, optimize: Optimize, settings: Settings, journal: Journal, vectorized: bool
) -> Multiversioned | None:
    """The journal gets what was done to the version that usual inputs take. Kernels are `vectorized`."""
    if (general := prepare(Assumptions(), journal)) is None:
        return None
    graph = general.graph
    facts = promised(proto), counted_in_int32(graph), _has_loops(graph), constant_bytes(graph)
    result = Multiversioned([general], Assumptions(), *facts)
    guess = Assumptions(likely_equal(graph), result.has_loops and may_overflow(graph))
    if MULTIVERSION in settings.skip or not any(guess) or not _can_branch(graph) or not _is_affordable(graph):
        optimize(graph, journal)
        return result
    optimize(graph, Journal())
    infer_graph(graph)
    if not (result.has_loops or _has_loops(graph) or (vectorized and _is_innermost(guess, graph))):
        guess = Assumptions()  # the test would cost more than it gains
    usual = prepare(guess, journal)
    assert usual is not None
    optimize(usual.graph, journal)
    infer_graph(usual.graph)
    if not any(guess):
        result.versions = [usual]
    elif _form(graph, vectorized) != _form(usual.graph, vectorized):
        result.versions, result.assumed = [general, usual], guess
        entry = Entry(MULTIVERSION, True, "", "", f"kept a general version for inputs {_exceptions(guess)}")
        journal.entries = {entry: None} | journal.entries  # the other rewrites built on it
    return result


def _exceptions(guess: Assumptions) -> str:
    cases = ["whose axes of one name differ"] * bool(guess.equal) + ["with a size or count over 2^23"] * guess.small
    return " or ".join(cases)


def _has_loops(graph: Graph) -> bool:
    return any(node.op in ("Loop", "Scan") for node in graph.walk())


def _can_branch(graph: Graph) -> bool:
    """Another's operator may have a state, or need the main graph."""
    plain = all(value.type == TENSOR and is_plain(value.dtype) for value in graph.outputs)
    known = all(isinstance(node, Loop) or not node.domain or is_listed(node) for node in graph.walk())
    return plain and known and not graph.notes.sparse_initializer


def _is_affordable(graph: Graph) -> bool:
    weights = {value for node in graph.walk() for value in node.inputs if isinstance(value, Weight)}
    return _has_loops(graph) or sum(weight.size for weight in weights) <= _MOST_ELEMENTS


def _is_innermost(guess: Assumptions, graph: Graph) -> bool:
    """Whether vectors would run along an axis that may have to broadcast."""
    last = {(value.name, value.rank - 1) for value in graph.inputs if value.shape}
    return any(axis in last for group in guess.equal for axis in group)


def _form(graph: Graph, vectorized: bool) -> Hashable:
    """Equal for graphs that compute alike. Kernels also gain from each size that is known to be another."""
    numbers: dict[Value, int] = {}

    def key(value: Value) -> Hashable:
        if isinstance(value, Constant):
            return value.dtype, value.shape, tuple(value.array.flat) if value.dtype.kind == "O" else value.digest
        return value.name if isinstance(value, Stored) else numbers.setdefault(value, len(numbers))

    def describe(scope: Graph) -> Hashable:
        inputs = tuple(map(key, scope.inputs))
        return inputs, tuple(map(step, scope.live_nodes())), tuple(map(key, scope.outputs))

    def step(node: Node) -> Hashable:
        attrs = tuple((name, describe(a) if isinstance(a, Graph) else frozen(a)) for name, a in node.attrs.items())
        fixed = isinstance(node, Loop) and all(map(node.keeps_shape, node.carries))  # only then it can be a Scan
        return node.op, attrs, fixed, tuple(map(key, node.inputs)), tuple(map(key, node.outputs))

    structure = describe(graph)
    return structure, vectorized and len(symbols(*(size for value in numbers for size in value.shape or ())))


def _hide_dim_names(graph: Graph) -> None:
    """ONNX Runtime would take one axis's buffer or size for another of that name. It does not see through a Reshape."""
    shapes = {value.name: value.shape for value in graph.inputs}
    unequal = [axes for axes in same_named_axes(graph) if len({shapes[name][axis] for name, axis in axes}) > 1]
    misleading = {name for axes in unequal for name, _ in axes}
    for value in graph.inputs:
        if value.name in misleading and value.users:
            measure = Node("Shape", [value], [Value("shape")])
            view = Node("Reshape", [value, measure.output], [Value(value.name, onnx.ValueInfoProto())])
            view.output.dtype, view.output.shape, view.output.inferred = value.dtype, value.shape, True
            value.replace_with(view.output, keep=[measure, view])
            graph.append(measure)
            graph.append(view)
    if misleading:
        sort_nodes(graph)


def _joined(general: Model, usual: Model, assumed: Assumptions) -> Model:
    inputs = [Value(value.name, value.declared) for value in usual.graph.inputs]
    root = Graph(usual.graph.opset, inputs, usual.graph.name)
    root.notes = usual.graph.notes
    declare_inputs(root)
    for branch, name in ((general.graph, GENERAL), (usual.graph, "usual")):
        for own, shared in zip(branch.inputs, inputs, strict=True):
            own.replace_with(shared)
        branch.set_inputs([])
        branch.name, branch.notes, branch.spare = name, onnx.GraphProto(), []
    results = [Value(info.name) for info in usual.outputs]
    branches = {"else_branch": usual.graph, "then_branch": general.graph}  # what is written first keeps its names
    root.set_outputs(root.append(Node("If", [assumed.broken(Builder(root))], results, branches, "version")).outputs)
    share_constants(root)
    stored: dict[bytes, Value] = {}
    for value in {value: None for node in root.walk() for value in node.reads() if isinstance(value, Stored)}:
        value.replace_with(stored.setdefault(value.source.SerializeToString(), value))
    derive_weights(general.graph, usual.graph)
    bring_weights_near(root)
    return Model(root, usual.header, usual.outputs)
